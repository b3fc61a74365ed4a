"""Every published file maps onto the true-size networks. Opening a checkpoint audits every tensor."""

import math
import shutil
from dataclasses import replace
from pathlib import Path

import diffusers
import pytest
import torch
import transformers

from h3_core import H3Error, Lora, cli
from h3_core.architecture import PUBLISHED_DIT, PUBLISHED_TEXT_ENCODER, PUBLISHED_VIDEO_VAE, Part
from h3_core.checkpoint.audit import audit
from h3_core.checkpoint.checkpoint import open_checkpoint
from h3_core.checkpoint.loras import open_loras, recipe_of
from h3_core.cli.plan.models import PUBLISHED_SETS
from h3_core.model.dit import Block, TPShard
from h3_core.weights.comfy_folders import DEFAULT_FILES
from h3_core.weights.component import open_component
from h3_core.weights.key_maps import FusedOrder
from h3_core.weights.loader import OnDisk, Weights
from support import shared
from support.forward import blocks_of, patches, resident
from support.holes import fill_index, published, write_hollow, write_published

SINGLE = {
    Part.DIT: "minimax_h3_fl2va_bf16",
    Part.TEXT_ENCODER: "qwen3vl_32b_minimax_h3_bf16",
    Part.VIDEO_VAE: "minimax_h3_video_vae_fp16",
    Part.AUDIO_VAE: "minimax_h3_audio_vae_fp32",
}


def shapes_of(network):
    return {name: ("F32", x.shape) for name, x in network.state_dict().items()}


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    """The published repository, with hollow weights. diffusers and transformers give the shapes that indexes lack."""
    root = tmp_path_factory.mktemp("release") / "MiniMax-H3"
    shutil.copytree(shared("h3-release"), root, copy_function=shutil.copyfile)
    for folder in (root, *root.rglob("*/")):
        folder.chmod(0o755)
    fill_index(root / "FL2VA" / "transformer", published(SINGLE[Part.DIT])["tensors"])
    write_published("official_video_vae", root / "FL2VA" / "video_vae" / "source" / "model.safetensors")
    write_published("official_audio_vae", root / "FL2VA" / "audio_vae" / "model.safetensors")
    write_published("official_audio_vae", root / "audio_vae" / "diffusion_pytorch_model.safetensors")
    with torch.device("meta"):
        for name, cls in (
            ("transformer", diffusers.MiniMaxH3Transformer3DModel),
            ("vae", diffusers.AutoencoderKLMiniMaxH3),
        ):
            fill_index(root / name, shapes_of(cls.from_config(cls.load_config(root / name))))
        config = transformers.AutoConfig.from_pretrained(root / "text_encoder")
        fill_index(root / "text_encoder", shapes_of(transformers.Qwen3VLForConditionalGeneration(config)))
    shutil.copytree(root / "tokenizer", root / "FL2VA" / "tokenizer")
    (root / "FL2VA" / "text_encoder").symlink_to(root / "text_encoder")
    return root


@pytest.fixture(scope="module")
def singles(tmp_path_factory):
    folder = tmp_path_factory.mktemp("singles")
    paths = {part: write_published(name, folder / f"{name}.safetensors") for part, name in SINGLE.items()}
    return open_checkpoint(paths.pop(Part.DIT), paths)


def sizes(checkpoint):
    """Without the values that a hollow file holds as zeros."""
    blanks = {Part.DIT: {"rope_frequencies": ()}, Part.TEXT_ENCODER: {}}
    return {
        part: replace(own.config, **blanks.get(part, {"mean": (), "std": ()}))
        for part, own in checkpoint.components.items()
    }


def test_all_three_layouts_describe_the_same_networks(release, singles):
    as_diffusers, official = open_checkpoint(release, {}), open_checkpoint(release / "FL2VA", {})
    assert len(sizes(singles)) == 4 and sizes(singles) == sizes(as_diffusers) == sizes(official)
    assert as_diffusers.dit == PUBLISHED_DIT
    assert (sizes(singles)[Part.TEXT_ENCODER], sizes(singles)[Part.VIDEO_VAE]) == (
        PUBLISHED_TEXT_ENCODER,
        PUBLISHED_VIDEO_VAE,
    )
    orders = [checkpoint.components[Part.DIT].qkv for checkpoint in (singles, as_diffusers, official)]
    assert orders == [FusedOrder.STACKED, FusedOrder.SEPARATE, FusedOrder.INTERLEAVED]
    for checkpoint in (as_diffusers, official):
        assert (checkpoint.recipe.video_shift, checkpoint.recipe.audio_shift, checkpoint.variant) == (12, 3, "fl2va")
        assert checkpoint.components[Part.VIDEO_VAE].config.std[0] == pytest.approx(1.2223774)
        assert checkpoint.components[Part.AUDIO_VAE].config.mean[1] == pytest.approx(0.3876466)
        assert checkpoint.tokenizer.name == "tokenizer"


def test_only_known_tensors_are_left_out(singles, release):
    left_out = {
        Part.DIT: {"rope.inv_freq"},  # these three kinds go into the configuration
        Part.VIDEO_VAE: {"latents_mean", "latents_std", "decoder.mask_token"},
        Part.AUDIO_VAE: {"latents_mean", "latents_std", "logs_proj.weight", "logs_proj.bias"},
    }
    for part, names in left_out.items():
        assert published(SINGLE[part])["tensors"].keys() - singles.components[part].tensors.keys() == names
    official = open_component(Part.TEXT_ENCODER, release / "text_encoder")
    assert (
        official.tensors.keys() == singles.components[Part.TEXT_ENCODER].tensors.keys() and len(official.tensors) == 902
    )


def test_the_true_size_transformer_loads_in_place(singles):
    """62 GiB is more than the test machine has, so this fails on any copy and on a copy-on-write map."""
    weights = Weights(OnDisk(singles.components[Part.DIT]), torch.device("cpu"), torch.bfloat16)
    block = blocks_of(resident(singles.dit, weights))[49]
    assert block.mlp.fc2.weight.shape == (5376, 14336) and not block.mlp.fc2.weight[-1].any()


def test_the_official_vae_files_find_their_statistics(release):
    for part, path in ((Part.VIDEO_VAE, "video_vae/source"), (Part.AUDIO_VAE, "audio_vae")):
        component = open_component(part, release / "FL2VA" / path / "model.safetensors")
        audit(component)
        assert math.prod(component.config.std) > 0


@pytest.mark.parametrize(
    ("name", "part", "quantised_layers"),
    [
        ("minimax_h3_fl2va_int8_convrot", Part.DIT, 250),
        ("minimax_h3_fl2va_pruned_bf16", Part.DIT, 0),
        ("minimax_h3_fl2va_pruned_fp8_scaled", Part.DIT, 200),
        ("minimax_h3_fl2va_pruned_int8_convrot", Part.DIT, 200),
        ("minimax_h3_ref2va_pruned_int8_convrot", Part.DIT, 200),
        ("minimax_h3_video_vae_int8_convrot", Part.VIDEO_VAE, 144),
        ("qwen3vl_32b_minimax_h3_int8_convrot", Part.TEXT_ENCODER, 350),
        ("qwen3vl_32b_minimax_h3_nvfp4_awq", Part.TEXT_ENCODER, 351),
    ],
)
def test_a_pruned_or_quantised_file_is_the_same_network(singles, tmp_path, name, part, quantised_layers):
    component = open_component(part, write_published(name, tmp_path / "file.safetensors"))
    audit(component)
    pruned = {"time_features": 0, "time_hidden": 0, "time_dim": 8, "time_table": 1025} if "pruned" in name else {}
    assert component.config == replace(singles.components[part].config, **pruned)
    assert len(component.schemes) == quantised_layers


@pytest.mark.parametrize("name", PUBLISHED_SETS)
def test_a_named_set_is_planned_as_its_files_are(tmp_path, capsys, name):
    for part, default in DEFAULT_FILES.items():
        stem = SINGLE[part] if name == "bf16" else Path(default).stem
        write_published(stem, (tmp_path / default).with_stem(stem))
    outputs = []
    for model in (name, str(tmp_path)):
        assert cli.main(["plan", "--cards", "2x16@90", "--ram", "64", "--model", model]) == 0
        outputs.append(capsys.readouterr().out)
    assert outputs[0] == outputs[1]


@pytest.mark.parametrize(("name", "steps", "shift"), [("8step_v1.0", 8, 12), ("4step_v1.0_768p", 4, 6)])
def test_a_turbo_lora_fits_the_default_transformer_whole(tmp_path, name, steps, shift):
    name, default = f"minimax_h3_fl2v_turbo_{name}_comfyui_bf16", Path(DEFAULT_FILES[Part.DIT])
    lora = Lora(write_published(name, tmp_path / f"{name}.safetensors"))
    checkpoint = open_checkpoint(write_published(default.stem, tmp_path / default.name), {})
    [adapter] = open_loras([lora], checkpoint)
    assert (len(adapter.changes), adapter.left_out, adapter.made_for) == (52 * 4, (), "fl2va")
    assert (len(recipe_of(adapter).base_sigmas), recipe_of(adapter).video_shift) == (steps + 1, shift)
    on_disk, meta = OnDisk(checkpoint.components[Part.DIT]), torch.device("meta")
    weights = Weights(on_disk, meta, torch.bfloat16, patches=patches(checkpoint, lora)).at("blocks.49")
    block = Block(checkpoint.dit, weights, TPShard(range(28, 56), range(7168, 14336), range(28, 56)))
    [(_, update)] = block.mlp.fc2.updates
    assert (update.down.shape, update.up.shape) == ((128, 7168), (5376, 1, 128))
    assert block.attn.qkv(torch.empty(5, 5376, dtype=torch.bfloat16, device=meta))[2].shape == (5, 28, 128)
    with pytest.raises(H3Error, match="is a LoRA"):
        open_component(Part.DIT, lora.path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"blocks.31.mlp.fc2.weight": None}, "1 missing, starting with blocks.31.mlp.fc2.weight"),
        ({"blocks.7.norm1.weight": ["BF16", [5375]]}, r"blocks.7.norm1.weight, which is \[5375\] and not \[5376\]"),
        (
            {"blocks.0.attn.to_memory.weight": ["BF16", [7168, 5376]]},
            "1 unknown, starting with blocks.0.attn.to_memory",
        ),
        ({"condition_proj.weight": None}, "no usable condition_proj.weight"),
    ],
)
def test_the_audit_notices_one_wrong_tensor(tmp_path, change, message):
    tensors = {name: entry for name, entry in (published(SINGLE[Part.DIT])["tensors"] | change).items() if entry}
    with pytest.raises(H3Error, match=message):
        open_checkpoint(write_hollow(tmp_path / "dit.safetensors", tensors), {})
