"""Parallel Sampler against ComfyUI's own H3, on one file, one seed and one CONDITIONING."""

import numpy as np
import pytest
import torch

from support import difference, layouts, quantise
from support.formula import relative_error
from support.media import tone, write_media

SMALL = {"width": 96, "height": 64, "frames": 22}


def both_samplers(comfy, workflow, folder, sampler, shifts, last_frame=-1, conditioning=None, lora=None, **load):
    graph = workflow(
        "keyframes",
        Load=load,
        TextEncode=SMALL,
        Sampler={"seed": 7, "steps": 5, "sampler": sampler, "video_shift": shifts[0], "audio_shift": shifts[1]},
    )
    if last_frame is not None:
        graph["9"]["inputs"]["frame"] = last_frame
    del graph["4"], graph["5"]
    sigmas = ", ".join(f"{shifts[0] * u / (1 + (shifts[0] - 1) * u):.9f}" for u in (1, 0.8, 0.6, 0.4, 0.2, 0))
    positive = ["2", 0] if conditioning is None else ["given", 0]
    nodes = {
        "model": ("UNETLoader", {"unet_name": graph["1"]["inputs"]["model"], "weight_dtype": "default"}),
        "shifted": ("MiniMaxH3SigmaShift", {"model": ["model", 0], "shift_video": shifts[0], "shift_audio": shifts[1]}),
        "guider": ("BasicGuider", {"model": ["shifted", 0], "conditioning": positive}),
        "noise": ("RandomNoise", {"noise_seed": 7}),
        "sampler": ("KSamplerSelect", {"sampler_name": sampler}),
        "sigmas": ("ManualSigmas", {"sigmas": sigmas}),
        "native": (
            "SamplerCustomAdvanced",
            {name: [name, 0] for name in ("noise", "guider", "sampler", "sigmas")} | {"latent_image": ["2", 1]},
        ),
        "save native": ("TestSaveValue", {"value": ["native", 0], "path": str(folder / "native")}),
        "save ours": ("TestSaveValue", {"value": ["3", 0], "path": str(folder / "ours")}),
    }
    if lora is not None:
        nodes["stock"] = "LoraLoaderModelOnly", {"model": ["model", 0], "lora_name": lora, "strength_model": 0.7}
        nodes["lora"] = "H3PoolLora", {"h3": ["1", 0], "path": lora, "strength": 0.7}
        nodes["shifted"][1]["model"], graph["3"]["inputs"]["h3"] = ["stock", 0], ["lora", 0]
    if conditioning is not None:
        torch.save(conditioning, folder / "conditioning")
        nodes["given"] = "TestLoadConditioning", {"path": str(folder / "conditioning")}
        graph["3"]["inputs"]["conditioning"] = positive
    job = comfy.queue(graph | {name: {"class_type": kind, "inputs": inputs} for name, (kind, inputs) in nodes.items()})
    if errors := job.data("execution_error"):
        raise RuntimeError(errors[0]["exception_message"])
    return torch.load(folder / "ours"), torch.load(folder / "native")


@pytest.mark.parametrize("sampler", ["euler", "res_multistep"])
def test_a_seed_gives_comfyuis_own_latents(comfy, workflow, tmp_path, sampler):
    """With equal shifts, every host steps audio exactly."""
    assert difference(*both_samplers(comfy, workflow, tmp_path, sampler, (5.0, 5.0))) < 1e-4


@pytest.mark.parametrize("sampler", ["euler", "res_multistep"])
def test_so_it_does_with_two_shifts_and_a_middle_keyframe(comfy, newer_host, workflow, tmp_path, sampler):
    assert difference(*both_samplers(comfy, workflow, tmp_path, sampler, (12.0, 3.0), last_frame=9)) < 1e-4


def test_the_lora_node_gives_what_comfyuis_own_loader_gives(comfy, workflow, lora, tmp_path):
    ours, native = both_samplers(comfy, workflow, tmp_path, "euler", (5.0, 5.0), lora=lora.path.name)
    assert difference(ours, native) < 1e-4
    assert difference(ours, both_samplers(comfy, workflow, tmp_path, "euler", (5.0, 5.0))[1]) > 0.1


def made_elsewhere(**options):
    return [[torch.randn(1, 7, 48, generator=torch.Generator().manual_seed(0)), options]]


def test_a_guide_clip_with_sound_is_taken_as_comfyui_takes_it(comfy, newer_host, workflow, tmp_path):
    guide = {"resolved_frame_index": 4, "latent": torch.randn(1, 24, 2, 4, 6), "audio_latent": torch.randn(1, 32, 2, 9)}
    noise = {"minimax_visual_cond_noise_aug": 0.6, "minimax_audio_cond_noise_aug": 0.7}
    given = made_elsewhere(minimax_keyframes=[guide], **noise)
    assert difference(*both_samplers(comfy, workflow, tmp_path, "euler", (12.0, 3.0), conditioning=given)) < 1e-4


def test_our_references_feed_comfyuis_own_sampler_and_ours_alike(comfy, workflow, tmp_path):
    frames = np.random.default_rng(0).integers(0, 256, (22, 32, 96, 3), np.uint8)
    write_media(comfy.base / "input" / "wide.mov", frames, sound=tone(48_000, 0.5).expand(2, -1))

    def with_references(*_, **changes):
        graph = workflow("references", **changes)
        graph["file"] = {"class_type": "LoadVideo", "inputs": {"file": "wide.mov"}}
        graph["sound"] = {"class_type": "LoadAudio", "inputs": {"audio": "wide.mov"}}
        graph["9"]["class_type"], graph["9"]["inputs"] = "H3PoolReference", {"video": ["file", 0]}
        graph["8"]["inputs"]["conditions"] = ["9", 0]
        graph["10"]["inputs"] = {"audio": ["sound", 0], "conditions": ["8", 0]}
        return graph

    assert difference(*both_samplers(comfy, with_references, tmp_path, "euler", (5.0, 5.0), last_frame=None)) < 1e-4


def test_conditioning_without_tags_is_all_text(comfy, workflow, tmp_path):
    assert (
        difference(*both_samplers(comfy, workflow, tmp_path, "euler", (5.0, 5.0), conditioning=made_elsewhere())) < 1e-4
    )


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (made_elsewhere(minimax_refs=[{"kind": "image", "latent": torch.zeros(1, 16, 1, 4, 4)}]), "Reference 1 is"),
        (made_elsewhere(start_percent=0.5), "timestep range"),
        (made_elsewhere() * 2, "one prompt"),
        ([[torch.zeros(1, 77, 768), {}]], "H3's own text encoder"),
        (
            made_elsewhere(minimax_keyframes=[{"resolved_frame_index": 0, "latent": torch.zeros(1, 16, 1, 4, 6)}]),
            "keyframe at frame 0 is not shaped like H3's latents",
        ),
    ],
)
def test_conditioning_that_cannot_be_honoured_is_refused(comfy, workflow, tmp_path, given, message):
    torch.save(given, tmp_path / "given")
    graph = workflow("text_to_video", TextEncode=SMALL, Sampler={"conditioning": ["given", 0]})
    graph["given"] = {"class_type": "TestLoadConditioning", "inputs": {"path": str(tmp_path / "given")}}
    [error] = comfy.queue(graph).data("execution_error")
    assert message in error["exception_message"]


@pytest.mark.parametrize("kind", ["pruned", "int8", "pruned int8", "pruned fp8", "nvfp4"])
@pytest.mark.parametrize("devices", ["cpu", "cpu,cpu"])
def test_a_pruned_or_quantised_file_gives_comfyuis_own_latents(comfy, workflow, single_files, tmp_path, kind, devices):
    """For int8, ComfyUI also rounds activations on a CPU, where we dequantise instead.

    That rounding shows as how far ComfyUI moves from itself when the shift changes by two parts in a million.
    """
    name = f"{kind}.safetensors"
    layouts.save(comfy.base / "models" / "diffusion_models" / name, quantise.transformer(single_files["model"], kind))

    def at(shift):
        return both_samplers(comfy, workflow, tmp_path, "euler", (shift, shift), model=name, devices=devices)

    ours, native = at(5.0)
    limit = 1.5 * max(map(relative_error, at(5.00001)[1], native)) if "int8" in kind else 1e-5
    assert max(map(relative_error, ours, native)) < limit < 0.02
