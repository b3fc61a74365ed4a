"""Mending a setting or a failure does not repeat a finished step."""

import re
import time

import psutil
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from h3_core import Latents
from support import difference
from support.layouts import SINGLE_FILES

TINY = {"width": 64, "height": 64, "frames": 5}


@pytest.fixture
def graph(workflow, tmp_path):
    graph = workflow("text_to_video", TextEncode=TINY, Sampler={"steps": 4, "seed": time.time_ns()})
    return graph | {"save": {"class_type": "TestSaveValue", "inputs": {"value": ["4", 1], "path": str(tmp_path / "x")}}}


def scaled_vae(comfy, name, factor):
    """A copy of the video VAE whose decoder's weights are multiplied by `factor`."""
    original = comfy.base / "models" / SINGLE_FILES["video_vae"]
    with safe_open(original, "pt") as file:
        metadata = file.metadata()
    tensors = {key: x * factor if key.startswith("decoder.") else x for key, x in load_file(original).items()}
    save_file(tensors, original.with_name(name), metadata)
    return name


def steps_of(job, sampler="3"):
    return [data["value"] for data in job.data("progress") if data["node"] == sampler]


def test_another_vae_decodes_the_same_latents_but_any_other_change_samples_again(comfy, graph, tmp_path):
    assert steps_of(comfy.run(graph)) == [1, 2, 3, 4]
    first = torch.load(tmp_path / "x")
    graph["1"]["inputs"]["video_vae"] = scaled_vae(comfy, "softer.safetensors", 0.9)
    assert steps_of(comfy.run(graph)) == [] and difference(torch.load(tmp_path / "x"), first) > 0.01

    graph["1"]["inputs"]["video_vae"] = scaled_vae(comfy, "harder.safetensors", 1.1)
    graph["2"]["inputs"]["prompt"] += "!"
    assert steps_of(comfy.run(graph)) == [1, 2, 3, 4]
    graph["1"]["inputs"] |= {"video_vae": "softer.safetensors", "ring": 2}
    assert steps_of(comfy.run(graph)) == [1, 2, 3, 4]


def test_a_failed_decode_saves_its_latents_and_mending_the_pool_too_does_not_sample_again(comfy, graph, tmp_path):
    good = dict(graph["1"]["inputs"])
    graph["1"]["inputs"]["video_vae"] = scaled_vae(comfy, "broken.safetensors", torch.nan)
    job = comfy.queue(graph)
    [error] = job.data("execution_error")
    assert error["node_type"] == "H3PoolDecode" and steps_of(job) == [1, 2, 3, 4]
    [rescued] = re.findall(r"latents/undecoded_\w+\.safetensors", error["exception_message"])

    graph["1"]["inputs"] = good | {"memory": "1GiB", "ring": 2}
    graph["save"]["inputs"]["value"] = ["3", 0]
    assert steps_of(comfy.run(graph)) == []
    assert difference(torch.load(tmp_path / "x"), Latents.load(comfy.base / "output" / rescued)) == 0


def test_an_upscale_between_two_samplers_does_not_cost_the_second_its_kept_steps(comfy, workflow):
    draft = TINY | {"short_edge": 0}
    graph = workflow("draft_then_refine", TextEncode=draft, Sampler={"steps": 2, "seed": time.time_ns()})
    broken = graph["1"]["inputs"] | {"video_vae": scaled_vae(comfy, "broken_too.safetensors", torch.nan)}
    graph["decoder"] = {"class_type": "H3PoolLoad", "inputs": broken}
    graph["4"]["inputs"]["h3"] = ["decoder", 0]
    failed = comfy.queue(graph)
    assert failed.data("execution_error")[0]["node_type"] == "H3PoolDecode" and steps_of(failed, "8") == [1, 2]

    graph["4"]["inputs"]["h3"] = ["1", 0]
    graph["1"]["inputs"]["memory"] = "1GiB"
    mended = comfy.run(graph)
    assert steps_of(mended, "3") == [] and steps_of(mended, "8") == []

    graph["1"]["inputs"]["memory"] = "2GiB"  # nothing has failed since
    assert steps_of(comfy.run(graph), "8") == [1, 2]


def test_a_run_that_lost_its_workers_for_good_goes_on_from_its_last_step(comfy, graph, tmp_path):
    graph["3"]["inputs"]["steps"] = 30
    graph["1"]["inputs"]["ulysses"] = 2
    transformer = comfy.base / "models" / SINGLE_FILES["model"]
    away = tmp_path / "away"

    def break_the_run(event):
        if event["type"] == "progress" and event["data"]["node"] == "3" and not away.exists():
            transformer.rename(away)  # so that new workers cannot load it
            psutil.Process(comfy.call("/h3_pool/status")["workers"][0]["pid"]).kill()

    try:
        failed = comfy.queue(graph, break_the_run)
    finally:
        away.rename(transformer)
    assert "The finished steps are kept" in failed.data("execution_error")[0]["exception_message"]
    resumed = comfy.run(graph)
    assert steps_of(resumed)[0] > steps_of(failed)[-1] and steps_of(resumed)[-1] == 30
    frames = torch.load(tmp_path / "x")

    graph["1"]["inputs"]["ring"] = 1  # another handle, so that it runs again from the start
    assert steps_of(comfy.run(graph))[0] == 1 and difference(torch.load(tmp_path / "x"), frames) == 0


def forwards_of(comfy):
    """How many forward passes the workers computed for the last prompt."""
    return comfy.call("/h3_pool/status").get("last_run", {}).get("forwards", 0)


def test_behind_use_as_model_another_vae_does_not_sample_again_but_another_lora_does(comfy, graphs, lora):
    h3 = graphs.h3()
    model = graphs.LoraLoaderModelOnly(model=graphs.H3PoolModel(h3=h3), lora_name=lora.path.name, strength_model=1)
    latent = graphs.custom(model, graphs.simple(model), "euler_ancestral", graphs.text(seed=71))
    frames = [graphs.H3PoolDecode(h3=h3, latent=latent)[0], 1]
    first = graphs.values(latent, frames)
    assert forwards_of(comfy) == 4
    graphs.change(h3, video_vae=scaled_vae(comfy, "softer.safetensors", 0.9))
    second = graphs.values(latent, frames)
    assert forwards_of(comfy) == 0 and "4 forward passes were kept" in graphs.job.warnings
    assert difference(second[0], first[0]) == 0 and difference(second[1], first[1]) > 0.01

    graphs.change(h3, video_vae=scaled_vae(comfy, "harder.safetensors", 1.1))
    graphs.change(model, strength_model=0.5)
    assert difference(graphs.values(latent)[0], first[0]) > 0.01 and forwards_of(comfy) == 4


def test_a_stock_sampler_goes_on_after_another_nodes_error_and_after_a_failed_decode(
    comfy, graphs, single_files, tmp_path
):
    failing = tmp_path / "failing"
    failing.touch()
    loader = graphs.H3PoolUNETLoader(unet_name=single_files["model"].name, weight_dtype="default", devices="cpu,cpu")
    model = graphs.TestPatchModel(model=loader, how="fail", path=str(failing))
    latent = graphs.custom(model, graphs.simple(model), "res_multistep", graphs.text(seed=72))
    vae = graphs.H3PoolVAELoader(vae_name=scaled_vae(comfy, "broken.safetensors", torch.nan))
    frames = graphs.VAEDecode(samples=latent, vae=vae)
    assert "Another pack's node" in graphs.error(frames) and forwards_of(comfy) == 3
    failing.unlink()
    assert "NaN" in graphs.error(frames) and forwards_of(comfy) == 1

    graphs.change(vae, vae_name=single_files["video_vae"].name)
    graphs.change(loader, memory="1GiB")
    resumed, _ = graphs.values(latent, frames)
    assert forwards_of(comfy) == 0
    graphs.change(loader, memory="2GiB")  # nothing has failed since
    assert difference(graphs.values(latent)[0], resumed) == 0 and forwards_of(comfy) == 4


def test_a_failed_runs_work_outlasts_other_prompts_and_a_cancel_and_no_other_run_is_reused(comfy, graphs, tmp_path):
    failing, waiting = tmp_path / "failing", tmp_path / "waiting"
    failing.touch()
    h3, other_h3 = graphs.h3(), graphs.h3(memory="3GiB")
    model = graphs.TestPatchModel(model=graphs.H3PoolModel(h3=h3), how="fail", path=str(failing))
    latent = graphs.custom(model, graphs.simple(model), conditioning=graphs.text(seed=74))
    other_model = graphs.H3PoolModel(h3=other_h3)

    def other_clip(seed):
        sampled = graphs.custom(other_model, graphs.simple(other_model, steps=1), conditioning=graphs.text(seed))
        return [graphs.H3PoolDecode(h3=other_h3, latent=sampled)[0], 1]

    delivered = other_clip(100)
    graphs.values(delivered)
    assert "Another pack's node" in graphs.error(latent) and forwards_of(comfy) == 3
    graphs.change(other_h3, memory="4GiB")
    graphs.values(delivered)
    assert forwards_of(comfy) == 1
    for seed in range(101, 110):  # more than are kept
        graphs.values(other_clip(seed))

    failing.unlink()
    graph = graphs.prompt(graphs.TestWait(value=latent, path=str(waiting)))

    def cancel_after_sampling(event):
        if event["type"] == "executing" and str(event["data"]["node"]).startswith("TestWait"):
            comfy.call("/interrupt", {})
            waiting.touch()

    assert comfy.queue(graph, cancel_after_sampling).ending == "execution_interrupted" and forwards_of(comfy) == 1
    graphs.change(h3, memory="5GiB")
    graphs.values(latent)
    assert "4 forward passes were kept" in graphs.job.warnings


def test_two_samplers_that_begin_alike_both_outlast_the_failure_of_a_node_that_is_not_ours(comfy, graphs, tmp_path):
    h3 = graphs.h3()
    model, text, negative = graphs.H3PoolModel(h3=h3), graphs.text(seed=75), graphs.text(seed=76)
    settings = {"seed": 1, "steps": 2, "sampler_name": "euler", "scheduler": "simple", "denoise": 1}
    latents = [
        graphs.KSampler(model=model, positive=text, negative=negative, latent_image=graphs.empty(), cfg=cfg, **settings)
        for cfg in (2, 3)
    ]
    both = graphs.LatentAdd(samples1=latents[0], samples2=latents[1])
    failed = comfy.queue(graphs.prompt(both, folder=tmp_path / "absent"))
    assert failed.ending == "execution_error"
    graphs.change(h3, memory="6GiB")
    graphs.values(*latents)
    assert graphs.job.warnings.count("4 forward passes were kept") == 2 and forwards_of(comfy) == 0
