"""What a graph will need is found before it samples, and `auto` and `demo` need no further choices."""

import json
import os
import shutil
import time
from contextlib import contextmanager

import psutil
import pytest
import torch

from support import ROOT
from support.layouts import SINGLE_FILES
from support.media import read_mp4

AUTO = {"text_encoder": "auto", "video_vae": "auto", "audio_vae": "auto"}
TINY = {"width": 64, "height": 64, "frames": 5}


def relist(folder):
    os.utime(folder, ns=(time.time_ns(),) * 2)  # ComfyUI lists a folder again when its time changes


@contextmanager
def moved(comfy, role, *names):
    """One of the small files is not in its place, but under these names instead."""
    path = comfy.base / "models" / SINGLE_FILES[role]
    away = path.rename(comfy.base / path.name)
    copies = [path.parent / name for name in names]
    for copy in copies:
        copy.parent.mkdir(exist_ok=True)
        shutil.copy(away, copy)
    relist(path.parent)
    try:
        yield copies
    finally:
        for copy in copies:
            copy.unlink()
        away.rename(path)
        relist(path.parent)


@pytest.fixture
def graph(workflow):
    return workflow("text_to_video", Load=AUTO, TextEncode=TINY, Sampler={"steps": 1, "seed": time.time_ns()})


def refusal(comfy, graph):
    job = comfy.queue(graph)
    [error] = job.data("execution_error")
    assert not job.data("progress") and error["exception_type"].endswith("H3Error")
    return error["exception_message"]


def test_auto_takes_the_default_files_in_any_subfolder_or_else_the_only_one_and_says_which(comfy, graph):
    default = "h3/minimax_h3_video_vae_int8_convrot.safetensors"
    with (
        moved(comfy, "video_vae", "minimax_h3_video_vae_fp16.safetensors", default),
        moved(comfy, "audio_vae", "MiniMax-H3-sound.safetensors"),
    ):
        job = comfy.run(graph)
    assert read_mp4(comfy.saved(job))[0].shape == (5, 64, 64, 3)
    assert "video_vae_int8_convrot" in job.texts["1"] and "MiniMax-H3-sound" in job.texts["1"]


def test_one_error_names_every_missing_file_before_any_sampling(comfy, graph):
    several = "minimax_h3_video_vae_a.safetensors", "minimax_h3_video_vae_b.safetensors"
    with moved(comfy, "text_encoder"), moved(comfy, "video_vae", *several), moved(comfy, "audio_vae"):
        encoder, video, audio = refusal(comfy, graph).strip().splitlines()
    assert "Text Encode Qwen3-VL (#2) needs" in encoder and "Set text_encoder on Load H3 (#1)" in encoder
    assert "Decode Video+Audio (#4) needs" in video and ", ".join(several) in video
    assert "download models/vae/minimax_h3_audio_vae_fp32.safetensors" in audio


def test_a_file_is_missed_only_once_a_node_that_will_run_needs_it(comfy, graph, tmp_path):
    """Load H3 and Text Encode come from ComfyUI's cache the second time, so it is the sampler that must look ahead."""
    save_video = graph.pop("5")
    graph["save"] = {"class_type": "TestSaveValue", "inputs": {"value": ["3", 0], "path": str(tmp_path / "latents")}}
    with moved(comfy, "audio_vae", "minimax_h3_audio_vae_fp32.safetensors.part"):
        comfy.run(graph)
        graph["3"]["inputs"]["seed"] += 1
        assert "needs H3's audio VAE" in refusal(comfy, graph | {"5": save_video})


def test_a_still_needs_no_audio_vae(comfy, workflow):
    graph = workflow("still", Load=AUTO, TextEncode={"width": 64, "height": 64}, Sampler={"steps": 1})
    with moved(comfy, "audio_vae"):
        assert comfy.saved(comfy.run(graph)).suffix == ".png"


def test_frames_that_cannot_fit_in_ram_are_refused_before_sampling(comfy, graph):
    graph["2"]["inputs"] |= {"width": 512, "height": 512, "frames": 124, "batch_size": 256}  # 93 GiB of frames
    if psutil.virtual_memory().total + psutil.swap_memory().total > 90 * 2**30:
        pytest.skip("this machine has room for them")
    assert "GiB of RAM" in refusal(comfy, graph)


def test_a_default_file_that_was_cut_short_is_named(comfy, graph):
    with moved(comfy, "audio_vae", "half/minimax_h3_audio_vae_fp32.safetensors") as [copy]:
        os.truncate(copy, copy.stat().st_size // 2)
        assert f"auto cannot take the default file. {copy}" in refusal(comfy, graph)


def test_a_second_loader_that_only_decodes_is_checked_before_sampling(comfy, graph):
    wrong = graph["1"]["inputs"] | {"video_vae": "minimax_h3_audio_vae_fp32.safetensors"}
    graph["9"] = {"class_type": "H3PoolLoad", "inputs": wrong}
    graph["4"]["inputs"]["h3"] = ["9", 0]
    assert "Give it as audio_vae" in refusal(comfy, graph)


@pytest.mark.parametrize("prefix", ["taken/clip", "long" * 100])
def test_an_output_that_cannot_be_written_is_refused_before_sampling(comfy, graph, prefix):
    (comfy.base / "output").mkdir(exist_ok=True)
    (comfy.base / "output" / "taken").write_text("a file where a folder is wanted")
    graph["5"]["inputs"]["filename_prefix"] = prefix
    assert "Save Video (#5) cannot write" in refusal(comfy, graph)


@pytest.mark.parametrize("downloaded", [False, True])
def test_choosing_demo_in_a_template_is_enough(comfy, downloaded):
    graph = json.loads((ROOT / "workflows" / "api" / "turbo_lora.json").read_text())
    graph["1"]["inputs"] |= {"model": "demo", "devices": "cpu,cpu"}
    graph["2"]["inputs"] |= TINY
    graph["3"]["inputs"]["steps"] = 1
    graph["7"]["inputs"]["path"] = name = f"real_lora_{downloaded}.safetensors"
    if downloaded:
        comfy.add_lora(name, {"blocks.0.norm1.diff": torch.ones(5376)})
        job = comfy.run(graph)
    else:
        with moved(comfy, "text_encoder"), moved(comfy, "video_vae"), moved(comfy, "audio_vae"):
            job = comfy.run(graph)
    assert read_mp4(comfy.saved(job))[0].shape == (5, 64, 64, 3)
    assert f"{name} is left out" in job.texts["7"] and "its own text encoder" in job.texts["1"]


def test_choosing_demo_leaves_out_a_stock_lora_behind_use_as_model(graphs):
    model = graphs.H3PoolModel(h3=graphs.H3PoolLoad(model="demo", devices="cpu,cpu"))
    clip = graphs.H3PoolCLIPLoader(clip_name="demo", type="minimax")
    lora = graphs.LoraLoader(model=model, clip=clip, lora_name="absent.safetensors", strength_model=1, strength_clip=1)
    text = graphs.CLIPTextEncode(clip=[lora[0], 1], text="Cats")
    [(video, _)] = graphs.values(graphs.custom(lora, graphs.simple(lora, steps=1), conditioning=text))
    assert video.shape == (1, 24, 7, 4, 6) and "absent.safetensors is left out" in graphs.job.texts[lora[0]]


def test_choosing_demo_on_the_drop_in_loader_is_enough(graphs):
    model = graphs.H3PoolUNETLoader(unet_name="demo", weight_dtype="default", devices="cpu,cpu")
    model = graphs.LoraLoaderModelOnly(model=model, lora_name="absent_turbo.safetensors", strength_model=1)
    clip = graphs.H3PoolCLIPLoader(clip_name="absent_qwen.safetensors", type="minimax")
    text = graphs.CLIPTextEncode(clip=clip, text="Cats")
    latent = graphs.custom(model, graphs.simple(model, steps=1), conditioning=text)
    video_vae, audio_vae = (
        graphs.H3PoolVAELoader(vae_name=f"absent_{kind}_vae.safetensors") for kind in ("video", "audio")
    )
    frames, audio = graphs.values(
        graphs.VAEDecode(samples=latent, vae=video_vae), graphs.VAEDecodeAudio(samples=latent, vae=audio_vae)
    )
    assert frames.shape == (22, 64, 96, 3) and audio["waveform"].shape[:2] == (1, 2)


@pytest.mark.parametrize("loader", ["H3PoolVAELoader", "VAELoader"])
def test_swapped_vaes_are_refused_before_a_stock_sampler_starts(graphs, single_files, loader):
    h3 = graphs.h3(memory="7GiB")  # a setting of its own, so that ComfyUI has not cached the node
    model = graphs.H3PoolModel(h3=h3)
    latent = graphs.custom(model, graphs.simple(model), conditioning=graphs.text(seed=73))
    video_vae, audio_vae = (
        getattr(graphs, loader)(vae_name=single_files[role].name) for role in ("video_vae", "audio_vae")
    )
    decoded = graphs.VAEDecode(samples=latent, vae=audio_vae), graphs.VAEDecodeAudio(samples=latent, vae=video_vae)
    # ComfyUI begins with the nodes nearest to an output, and its own loader cannot load the small VAEs.
    graphs.queue(h3, *(graphs.TestWait(value=value, path=str(ROOT)) for value in decoded))
    [error] = graphs.job.data("execution_error")
    assert all(f"Connect the {kind} VAE" in error["exception_message"] for kind in ("video", "audio")), error
    assert not graphs.job.data("progress")


def test_frames_that_a_stock_decoder_cannot_hold_are_refused_before_a_stock_sampler_starts(graphs, single_files):
    clips = (psutil.virtual_memory().total + psutil.swap_memory().total) // (124 * 512 * 512 * 12) + 1
    if clips > 256:
        pytest.skip("this machine has room for the largest batch")
    h3 = graphs.h3()
    encoded = graphs.H3PoolTextEncode(h3=h3, prompt="Cats", width=512, height=512, frames=124, batch_size=clips)
    model = graphs.H3PoolModel(h3=h3)
    latent = graphs.custom(model, graphs.simple(model), conditioning=encoded, latent=[encoded[0], 1])
    vae = graphs.H3PoolVAELoader(vae_name=single_files["video_vae"].name)
    assert "GiB of RAM" in graphs.error(graphs.VAEDecode(samples=latent, vae=vae))
