"""The demo model: H3's architecture, tiny, with seeded random weights. Its clips are noise.

It is written out as an official folder and then loaded like any other, so it takes the path that real weights take.
"""

import json
import math
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ..architecture import PUBLISHED_DIT, AudioVAEConfig, Config, TextEncoderConfig, VideoVAEConfig
from ..errors import H3Error
from ..model.text_encoder.tokenizer import ADDED_TOKENS, MARKS
from ..weights.key_maps import FusedOrder
from .audit import needed_tensors

NAME = "demo"
NOTICE = "The demo model has random weights: its clips are noise. It shows only that everything runs."

# Attention heads keep their true size, so that every attention kernel accepts them.
DIT = replace(
    PUBLISHED_DIT, hidden=128, blocks=3, refiner_blocks=1, heads=8, ffn=256, text_dim=64, time_hidden=64, time_dim=32
)
VIDEO_VAE = VideoVAEConfig(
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
    vocabulary=256 + len(MARKS) + len(ADDED_TOKENS),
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


def build(parent: Path) -> Path:
    """Write the demo model into a folder in `parent`, unless it is already there, and return that folder."""
    folder = parent / NAME
    if (folder / "model_index.json").exists():
        return folder
    from safetensors import SafetensorError

    try:
        _write_model(folder)
    except (OSError, SafetensorError) as error:
        raise H3Error(
            f"Cannot write the demo model to {folder} ({error}). Free some space there, or set TMPDIR (TEMP on "
            "Windows) to another folder."
        ) from None
    return folder


def _write_model(folder: Path) -> None:
    vision = {"num_heads": TEXT_ENCODER.vision_heads, "deepstack_visual_indexes": TEXT_ENCODER.deepstack_blocks}
    _write_weights(folder / "transformer", DIT)
    _write_weights(folder / "video_vae" / "source", VIDEO_VAE)
    _write_json(folder / "video_vae" / "config.json", {"latents_mean": VIDEO_VAE.mean, "latents_std": VIDEO_VAE.std})
    _write_weights(folder / "audio_vae", AUDIO_VAE)
    _write_json(folder / "audio_vae" / "config.json", {"latents_mean": AUDIO_VAE.mean, "latents_std": AUDIO_VAE.std})
    _write_weights(folder / "text_encoder", TEXT_ENCODER, prefix="model.")
    _write_json(folder / "text_encoder" / "config.json", {"vision_config": vision})
    _write_tokenizer(folder / "tokenizer")
    _write_json(folder / "model_index.json", {"_minimax_h3": {"partition": "fl2va"}})


def _write_json(path: Path, value: Any) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(value), encoding="utf-8")


def _write_weights(folder: Path, config: Config, prefix: str = "") -> None:
    from safetensors.numpy import save_file

    tensors = {prefix + name: values for name, values in random_weights(config, FusedOrder.INTERLEAVED).items()}
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / "model.safetensors")


def random_weights(config: Config, qkv: FusedOrder) -> dict[str, np.ndarray]:
    """Return seeded random values for every tensor of a network."""
    return random_tensors(needed_tensors(config, qkv, FusedOrder.STACKED, {}))


def random_tensors(shapes: Mapping[str, tuple[int, ...]], seed: int = 0) -> dict[str, np.ndarray]:
    """Return seeded random values for tensors with these names and shapes."""
    # Its uniform numbers are the same on every machine, which remote workers rely on.
    random = np.random.default_rng(seed)
    tensors = {}
    for name, shape in shapes.items():
        spread, centre = _uniform_range(name, shape)
        tensors[name] = ((2 * random.random(shape) - 1) * spread + centre).astype(np.float32)
    return tensors


def _uniform_range(name: str, shape: tuple[int, ...]) -> tuple[float, float]:
    """Return the half-width and the centre of the range that a tensor's values are drawn from.

    They are chosen so that activations neither vanish nor explode, and so that every layer affects the result.
    """
    if name.endswith("filter"):
        return 0.0, 1 / shape[-1]
    if name.endswith(("q_norm.weight", "k_norm.weight")):
        return 0.2, 1.6  # this makes attention sharp, so that a misplaced token changes the result
    if name.endswith("bias"):
        spread = 0.5 if "adaln" in name else 0.02
        return spread, 0.0
    if len(shape) == 1 or name.endswith("alpha"):
        return 0.2, 1.0
    # The audio decoder's convolutions get lower gains, which keep its waveform from clipping.
    if name.endswith("conv_post.weight"):
        gain = 0.1
    elif ".convs" in name:
        gain = 0.4
    else:
        gain = 1.0
    return gain * math.sqrt(3 / math.prod(shape[1:])), 0.0


def _write_tokenizer(folder: Path) -> None:
    """Write a vocabulary of one token for each byte, in the files that Qwen's tokenizer reads."""
    from tokenizers.pre_tokenizers import ByteLevel

    special = [*MARKS, *ADDED_TOKENS]
    tokens = sorted(ByteLevel.alphabet()) + special
    _write_json(folder / "vocab.json", {token: index for index, token in enumerate(tokens)})
    (folder / "merges.txt").write_text("#version: 0.2\n", encoding="utf-8")
    _write_json(
        folder / "tokenizer_config.json", {"tokenizer_class": "Qwen2Tokenizer", "additional_special_tokens": special}
    )
