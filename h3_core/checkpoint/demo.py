"""The demo model: H3's architecture, tiny, and trained on one scene, a ball that bounces with a tone.

It is written out as an official folder and then loaded like any other, so it takes the path that real weights take.
It has a twin with random weights, for checks that need every parameter to matter.
"""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np

from ..architecture import PUBLISHED_DIT, AudioVAEConfig, TextEncoderConfig, VideoVAEConfig
from ..errors import H3Error
from ..model.text_encoder.tokenizer import ADDED_TOKENS, MARKS
from ..weights.key_maps import FusedOrder
from .random_weights import random_weights

NAME = "demo"
NOTICE = 'The demo model is a toy that knows one scene. Try "A red ball bounces.", or green, blue or yellow.'

WEIGHTS = Path(__file__).with_name("demo_weights.npz")  # `python -m training` writes it
WEIGHTS_VERSION = 1
LATENT_WHITE = 3.0  # the first three channels of its video latents are red, green and blue, from 0 to this
COLOURS = {"red": (1.0, 0.0, 0.0), "green": (0.0, 1.0, 0.0), "blue": (0.0, 0.35, 1.0), "yellow": (1.0, 1.0, 0.0)}
RADIUS = 0.16  # of the ball, in sides of a square that has the frame's area
BYTE_TOKENS = 256
SPECIAL_TOKENS = (*MARKS, *ADDED_TOKENS)

Tensors = dict[str, np.ndarray]

# Attention heads keep their true size, so that every attention kernel accepts them.
DIT = replace(
    PUBLISHED_DIT, hidden=128, blocks=3, refiner_blocks=1, heads=8, ffn=256, text_dim=64, time_hidden=64, time_dim=32
)
VIDEO_VAE = VideoVAEConfig(  # the random twin's; the trained one has a narrower encoder and a wider decoder
    mean=(0.0,) * 24,
    std=(1.0,) * 24,
    widths=(32,) * 6,
    blocks_per_level=1,
    decoder_blocks=2,
    decoder_width=64,
    decoder_ffn=128,
    registers=4,
)
AUDIO_VAE = AudioVAEConfig(
    mean=(0.0,) * 32,
    std=(1.0,) * 32,
    encoder_width=2,
    encoder_strides=(2, 4, 4, 5, 5),
    trunk_width=64,
    decoder_width=128,
    decoder_strides=(5, 5, 2, 2, 2, 2, 2),
    decoder_kernels=(9, 9, 4, 4, 4, 4, 4),
    block_kernels=(3,),
    block_dilations=((1, 3, 5),),
)
TEXT_ENCODER = TextEncoderConfig(
    vocabulary=BYTE_TOKENS + len(SPECIAL_TOKENS),
    hidden=DIT.text_dim,
    layers=2,
    heads=2,
    kv_heads=1,
    head_dim=128,
    ffn=128,
    vision_hidden=32,
    vision_blocks=2,
    vision_ffn=64,
    vision_positions=64,
    vision_heads=2,
    deepstack_blocks=(0,),
)


@dataclass(frozen=True)
class _Model:
    """What differs between the demo and its random twin."""

    transformer: Tensors
    video_vae: Tensors
    audio_vae: Tensors
    text_encoder: Tensors
    norm_groups: int  # of the video encoder
    words: Sequence[str] = ()  # that have a token of their own


def build(parent: Path) -> Path:
    """Write the demo model into a folder in `parent`, unless it is already there, and return that folder."""
    return _ensure(parent / NAME, _trained_model)


def build_random(parent: Path) -> Path:
    """Do the same for its twin with seeded random weights, whose clips are noise."""
    return _ensure(parent / "random" / NAME, _random_model)


def _random_model() -> _Model:
    networks = [random_weights(config, FusedOrder.INTERLEAVED) for config in (DIT, VIDEO_VAE, AUDIO_VAE, TEXT_ENCODER)]
    transformer, video_vae, audio_vae, text_encoder = networks
    return _Model(transformer, video_vae, audio_vae, text_encoder, VIDEO_VAE.norm_groups)


def _trained_model() -> _Model:
    folders: dict[str, Tensors] = {}
    try:
        with np.load(WEIGHTS) as file:
            if file["version"] != WEIGHTS_VERSION:
                raise ValueError("it is of another release")
            for key in set(file.files) - {"version"}:
                folder, _, name = key.partition("/")
                folders.setdefault(folder, {})[name] = file[key].astype(np.float32)
    except (OSError, ValueError, BadZipFile) as error:
        raise H3Error(f"Cannot read the demo's weights, {WEIGHTS}: {error}. Install H3 Pool again.") from None
    other = folders["words"].pop("")
    words = {
        spelling: vector
        for word, vector in sorted(folders["words"].items())
        for spelling in (word, word.title(), word.upper())
    }
    text_encoder = _text_encoder(other, list(words.values()))
    return _Model(folders["transformer"], folders["video_vae"], folders["audio_vae"], text_encoder, 1, list(words))


def _text_encoder(other: np.ndarray, words: Sequence[np.ndarray]) -> Tensors:
    """Return an encoder whose states are little more than the trained embeddings, since its layers are random and weak.

    `words` are the colour words' embeddings, and `other` is the one that all bytes share.
    """
    config = replace(TEXT_ENCODER, vocabulary=TEXT_ENCODER.vocabulary + len(words))
    tensors = random_weights(config, FusedOrder.INTERLEAVED)
    for name, values in tensors.items():
        if name.endswith(("o_proj.weight", "down_proj.weight")) or ("merger" in name and "linear_fc2" in name):
            values *= 0.04
    table = tensors["language_model.embed_tokens.weight"]
    table *= 0.5  # what is left of the random rows tells one byte from another
    table[:BYTE_TOKENS] += other
    table[TEXT_ENCODER.vocabulary :] += np.stack(words)
    return tensors


def _ensure(folder: Path, make: Callable[[], _Model]) -> Path:
    if (folder / "model_index.json").exists():
        return folder
    model = make()
    try:
        _write_model(folder, model)
    except OSError as error:
        raise H3Error(
            f"Cannot write the demo model to {folder}: {error.strerror}. Free some space there, or set TMPDIR."
        ) from None
    return folder


def _write_model(folder: Path, model: _Model) -> None:
    video = {"latents_mean": VIDEO_VAE.mean, "latents_std": VIDEO_VAE.std, "norm_num_groups": model.norm_groups}
    vision = {"num_heads": TEXT_ENCODER.vision_heads, "deepstack_visual_indexes": TEXT_ENCODER.deepstack_blocks}
    _write_weights(folder / "transformer", model.transformer)
    _write_weights(folder / "video_vae" / "source", model.video_vae)
    _write_json(folder / "video_vae" / "config.json", video)
    _write_weights(folder / "audio_vae", model.audio_vae)
    _write_json(folder / "audio_vae" / "config.json", {"latents_mean": AUDIO_VAE.mean, "latents_std": AUDIO_VAE.std})
    _write_weights(folder / "text_encoder", {f"model.{name}": x for name, x in model.text_encoder.items()})
    _write_json(folder / "text_encoder" / "config.json", {"vision_config": vision})
    _write_tokenizer(folder / "tokenizer", model.words)
    # This file comes last, because it marks the folder as whole.
    _write_json(folder / "model_index.json", {"_minimax_h3": {"partition": "fl2va"}})


def _write_json(path: Path, value: Any) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(value), encoding="utf-8")


def _write_weights(folder: Path, tensors: Tensors) -> None:
    from safetensors.numpy import save

    folder.mkdir(parents=True, exist_ok=True)
    (folder / "model.safetensors").write_bytes(save({name: np.ascontiguousarray(x) for name, x in tensors.items()}))


def _write_tokenizer(folder: Path, words: Sequence[str]) -> None:
    """Write a vocabulary of one token for each byte and each of `words`, in the files that Qwen's tokenizer reads."""
    from tokenizers.pre_tokenizers import ByteLevel

    tokens = [*sorted(ByteLevel.alphabet()), *SPECIAL_TOKENS, *words]
    added = {
        index: {"content": token, "special": token in SPECIAL_TOKENS, "single_word": token in words}
        for index, token in enumerate(tokens)
        if index >= BYTE_TOKENS
    }
    _write_json(folder / "vocab.json", {token: index for index, token in enumerate(tokens)})
    (folder / "merges.txt").write_text("#version: 0.2\n", encoding="utf-8")
    _write_json(folder / "tokenizer_config.json", {"tokenizer_class": "Qwen2Tokenizer", "added_tokens_decoder": added})
