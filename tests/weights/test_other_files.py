"""Files that hold more or less than one plain network, and relatives of H3 that are refused by name."""

import json
import re

import pytest
import torch
from safetensors.torch import load_file

from h3_core import H3Error
from h3_core.architecture import Part
from h3_core.checkpoint.checkpoint import open_checkpoint
from h3_core.weights.component import open_component
from support import layouts, quantise

PREFIXES = {  # as ComfyUI's Save Checkpoint writes them, with the second VAE beside the first
    "model": "model.diffusion_model.",
    "text_encoder": "text_encoders.qwen3vl_32b.transformer.",
    "video_vae": "vae.",
    "audio_vae": "audio_vae.",
}


def digests(checkpoint):
    return {part.value: component.digest for part, component in checkpoint.components.items()}


def test_attention_hints_change_nothing(single_files, tmp_path):
    hint = torch.tensor(list(b'{"attention": "comfy_kitchen_int8"}'), dtype=torch.uint8)
    hints = {f"blocks.{index}.attn.comfy_attention.config": hint for index in range(3)}
    hinted = open_checkpoint(layouts.save(tmp_path / "a.safetensors", load_file(single_files["model"]) | hints), {})
    assert digests(hinted) == digests(open_checkpoint(single_files["model"], {})) and not hinted.notices


@pytest.mark.parametrize("dit_prefix", [PREFIXES["model"], ""])
def test_an_all_in_one_checkpoint_is_its_four_files(single_files, tmp_path, dit_prefix):
    tensors = {role: load_file(path) for role, path in single_files.items()}
    tensors["model"] = quantise.transformer(single_files["model"], "pruned int8")
    apart = {Part(role): path for role, path in single_files.items() if role != "model"}
    expected = digests(open_checkpoint(layouts.save(tmp_path / "dit.safetensors", tensors["model"]), apart))
    prefixes = PREFIXES | {"model": dit_prefix}
    bundle = {prefixes[role] + name: x for role in tensors for name, x in tensors[role].items()}
    if dit_prefix:
        bundle["text_encoders.qwen3vl_32b.logit_scale"] = torch.ones(())
    path = layouts.save(tmp_path / "all.safetensors", bundle)
    assert digests(open_checkpoint(path, {})) == expected
    given = open_checkpoint(path, {Part.VIDEO_VAE: single_files["video_vae"]})
    assert given.components[Part.VIDEO_VAE].path == single_files["video_vae"]


def test_a_vae_may_keep_its_latent_statistics_in_its_metadata(single_files, tmp_path):
    tensors = load_file(single_files["audio_vae"])
    statistics = {name: tensors.pop(name).tolist() for name in ("latents_mean", "latents_std")}
    path = layouts.save(tmp_path / "vae.safetensors", tensors, {"minimax_h3_audio_vae": json.dumps(statistics)})
    assert (
        open_component(Part.AUDIO_VAE, path).config == open_component(Part.AUDIO_VAE, single_files["audio_vae"]).config
    )


def test_the_config_of_another_qwen_beside_an_encoder_is_not_used(single_files, tmp_path):
    path = layouts.save(tmp_path / "qwen.safetensors", load_file(single_files["text_encoder"]))
    alone = open_component(Part.TEXT_ENCODER, path).config
    for width, is_used in ((2560, False), (alone.hidden, True)):
        config = {"model_type": "qwen3_vl", "text_config": {"hidden_size": width, "rope_theta": 1e4}}
        (tmp_path / "config.json").write_text(json.dumps(config))
        assert open_component(Part.TEXT_ENCODER, path).config.rope_theta == (1e4 if is_used else alone.rope_theta)


def without(pattern):
    return lambda tensors: {name: x for name, x in tensors.items() if not re.search(pattern, name)}


def as_sol_vae(tensors):
    return {name.replace("transformer_blocks", "blocks"): x for name, x in without("x_embedder")(tensors).items()}


def with_second_blocks_but_one(tensors):
    seconds = {name.replace("block.0", "block.1"): x for name, x in tensors.items()}
    return without(r"down\.2\.block\.1")(seconds | tensors)


@pytest.mark.parametrize(
    ("role", "name", "change", "message"),
    [
        ("model", "a", without("audio_"), "is MiniMax-H3-Image.*Load Diffusion Model"),
        ("model", "P-H3-Image_bf16", dict, "transformer of P-H3-Image"),
        ("video_vae", "p_h3_image_vae_fp16", dict, "video VAE of P-H3-Image.*Load VAE"),
        ("video_vae", "a", as_sol_vae, "is Sol-H3-VAE"),
        ("video_vae", "a", without("^encoder"), "without an encoder"),
        ("video_vae", "a", without("^decoder"), "without a decoder"),
        ("video_vae", "a", with_second_blocks_but_one, "is a LightVAE"),
        ("model", "a", without("condition_proj"), "variant that H3 Pool does not know"),
        ("model", "a", lambda tensors: tensors | {"blocks.0.memory": torch.ones(1)}, "variant of H3"),
    ],
)
def test_a_whole_file_that_does_not_run_is_named_and_not_called_damaged(
    single_files, tmp_path, role, name, change, message
):
    files = {"model": single_files["model"]}
    files[role] = layouts.save(tmp_path / f"{name}.safetensors", change(load_file(single_files[role])))
    with pytest.raises(H3Error, match=message) as error:
        open_checkpoint(files.pop("model"), {Part(role): path for role, path in files.items()})
    assert not re.search("download|damaged", str(error.value).partition(".safetensors")[2].lower())
