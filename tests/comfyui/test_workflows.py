"""The shipped workflows and the nodes, through a real ComfyUI's HTTP queue."""

import html
import io
import json
import os
import time
import uuid

import numpy as np
import psutil
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

from h3_core import CacheConfig, Keyframe, Reference, SparseConfig
from h3_core.cli.doctor.demo_scene import watch
from support import ROOT, difference, runs
from support.host import PACK_FOLDER
from support.layouts import SINGLE_FILES
from support.media import read_mp4, tone, write_media
from support.workers import eventually, mapped

NAMES = sorted(path.stem for path in (ROOT / "workflows").glob("*.json"))
# These have tests of their own, in test_editing.py.
EDITS = ("restyle", "inpaint", "lip_sync", "draft_then_refine", "still", "controlnet", "extend", "film")
DEMO = {"model": "demo", "text_encoder": "auto", "video_vae": "auto", "audio_vae": "auto"}
TURBO = ("turbo_lora", "fast_text_to_video", "fast_image_to_video")
WIDGET_TYPES = ("INT", "FLOAT", "STRING", "BOOLEAN", "COMBO", "COMFY_DYNAMICCOMBO_V3")
SMALL = {"width": 96, "height": 64, "frames": 22}


def worker_pids(comfy):
    return sorted(
        child.pid for child in psutil.Process(comfy.process.pid).children() if "boot.py" in child.cmdline()[-1]
    )


def decoded(comfy, graph):
    """Decode's frames. Save Video's are no measure: with AVX-512, x264 encodes small ones differently each time."""
    path = comfy.base / f"frames {uuid.uuid4()}"
    comfy.run(graph | {"frames": {"class_type": "TestSaveValue", "inputs": {"value": ["4", 1], "path": str(path)}}})
    return torch.load(path)


@pytest.mark.parametrize("name", NAMES)
def test_a_template_says_the_same_as_its_api_twin(comfy, name):
    template = json.loads((ROOT / "workflows" / f"{name}.json").read_text())
    links = {link[0]: [str(link[1]), link[2]] for link in template["links"]}
    converted = {}
    for node in template["nodes"]:
        if node["type"] == "MarkdownNote":
            continue
        schema = comfy.call(f"/object_info/{node['type']}")[node["type"]]["input"]
        sockets = {socket["name"]: links.get(socket["link"]) for socket in node["inputs"] if socket["link"]}
        values, inputs = iter(node.get("widgets_values", ())), {}
        for key, (kind, *options) in (schema["required"] | schema.get("optional", {})).items():
            is_widget = isinstance(kind, list) or kind in WIDGET_TYPES
            value = next(values, None) if is_widget else None  # a template may predate an input
            inputs[key] = sockets.get(key, value)
            if options and options[0].get("control_after_generate"):
                next(values)
        converted[str(node["id"])] = node["type"], {key: value for key, value in inputs.items() if value is not None}
    twin = json.loads((ROOT / "workflows" / "api" / f"{name}.json").read_text())
    assert converted == {key: (node["class_type"], node["inputs"]) for key, node in twin.items()}


def test_the_template_browser_lists_them(comfy):
    assert sorted(comfy.call("/workflow_templates")[PACK_FOLDER]) == NAMES and len(NAMES) >= 12


@pytest.mark.parametrize("name", [name for name in NAMES if name not in EDITS])
def test_every_workflow_makes_a_clip_with_progress_and_previews(comfy, workflow, name):
    smaller = {} if name == "demo" else {"Load": DEMO, "TextEncode": {"short_edge": 96, "seconds": 1}}
    if "fasth3" in name:
        del smaller["Load"]
    if name == "ascend_8_npus":  # its layout on eight workers is in parallel/test_layouts.py
        smaller["Load"] = DEMO | {"tensor": 2, "ulysses": 1, "attention": "auto"}
    if name in TURBO:
        comfy.add_lora(workflow(name)["7"]["inputs"]["path"], {"blocks.0.norm1.diff": torch.ones(128)})
    job = comfy.run(workflow(name, **smaller))
    steps = {"demo": 8, "fasth3": 8, "fasth3_omniref": 8, "cache_dit": 50, "ascend_8_npus": 50}
    steps = 4 if name in TURBO else steps.get(name, 20)
    size = {"demo": (192, 320), "keyframes": (96, 128), "fast_image_to_video": (96, 128)}.get(name, (96, 160))
    progress = [(data["value"], data["max"]) for data in job.data("progress") if data["node"] == "3"]
    assert progress == [(step + 1, steps) for step in range(steps)]
    assert len(job.previews) == steps and len(set(job.previews)) > 1
    preview = Image.open(io.BytesIO(job.previews[-1]))
    assert preview.width / preview.height == pytest.approx(size[1] / size[0], rel=0.01)
    frames, sound, facts = read_mp4(comfy.saved(job))
    assert frames.shape == (39, *size, 3) and frames.std() > 0.05
    assert (facts["fps"], facts["rate"], facts["layout"]) == (24, 32000, "stereo")
    assert facts["seconds"] == pytest.approx((39 / 24, 39 / 24), abs=0.04) and sound.std() > 0.01
    if name == "demo":  # its note promises a red ball that bounces with a tone
        video, audio = (torch.as_tensor(x).float() for x in (frames, sound))
        assert not watch(video, audio[:, :52_000]).faults("red")
        red, green, blue = np.array(preview).mean((0, 1))
        assert red > 3 * max(green, blue)


@pytest.mark.parametrize("files", [{}, DEMO | {"model": "MiniMax-H3/"}], ids=["single files", "folder"])
def test_the_nodes_give_what_the_python_api_gives(comfy, workflow, pools, checkpoint, tmp_path, files):
    prompt = "It says <d>hello</d>"
    graph = workflow(
        "keyframes", Load=files, TextEncode=SMALL | {"prompt": prompt}, Sampler={"steps": 3, "audio_shift": 5}
    )
    for output, name in ((1, "frames"), (2, "sound")):
        graph[name] = {"class_type": "TestSaveValue", "inputs": {"value": ["4", output], "path": str(tmp_path / name)}}
    comfy.run(graph)
    keyframes = [Keyframe(comfy.base / "input" / "example.png", frame) for frame in (0, -1)]
    options = {"steps": 3, "seed": 1, "sampler": "res_multistep", "audio_shift": 5, "conditions": keyframes}
    clip = runs.on(pools(1), checkpoint).generate(prompt, **SMALL, **options)
    assert difference(torch.load(tmp_path / "frames"), clip.video) < 1e-4
    assert difference(torch.load(tmp_path / "sound")["waveform"], clip.audio[None]) < 1e-4


@pytest.mark.parametrize(("name", "consumer"), [("text_to_video", "H3PoolSampler"), ("stock_sampler", "H3PoolModel")])
def test_the_sparse_node_reaches_both_samplers(comfy, workflow, pools, checkpoint, tmp_path, name, consumer):
    size = {"width": 288, "height": 160, "frames": 22}
    settings = {"method": "sla", "keep": 0.2, "start": 0, "dense_blocks": "0", "min_tokens": 0, "sinks": "off"}
    graph = workflow(name, TextEncode=size | {"prompt": "Cats"})
    for node in graph.values():
        if "steps" in node["inputs"]:
            node["inputs"]["steps"] = 1
        if node["class_type"] == consumer:
            node["inputs"]["h3"] = ["sparse", 0]
    graph["sparse"] = {"class_type": "H3PoolSparse", "inputs": settings | {"h3": ["1", 0]}}
    graph["save"] = {"class_type": "TestSaveValue", "inputs": {"value": ["3", 0], "path": str(tmp_path / "latents")}}
    comfy.run(graph)
    h3 = runs.on(pools(1), checkpoint)
    sparse, dense = (
        h3.generate("Cats", **size, steps=1, seed=1, sparse=config).latents.video
        for config in (SparseConfig(**settings), None)
    )
    video, _ = torch.load(tmp_path / "latents")  # ComfyUI 0.30 steps the sound only approximately
    assert difference(video, sparse) < 1e-4 and difference(sparse, dense) > 0.01


def test_references_from_comfyuis_loaders_give_what_the_python_api_gives(comfy, workflow, pools, checkpoint, tmp_path):
    frames, inputs = np.random.default_rng(0).integers(0, 256, (30, 64, 96, 3), np.uint8), comfy.base / "input"
    write_media(inputs / "clip.mov", frames, fps=30, sound=tone(48_000).expand(2, -1))
    write_media(inputs / "voice.wav", sound=tone(16_000, 0.5)[None], rate=16_000)
    graph = workflow("references", Load=DEMO | {"model": "MiniMax-H3/"}, TextEncode=SMALL, Sampler={"steps": 2})
    nodes = {
        "file": ("LoadVideo", {"file": "clip.mov"}),
        "voice": ("LoadAudio", {"audio": "voice.wav"}),
        "parts": ("GetVideoComponents", {"video": ["file", 0]}),
        "rebuilt": ("CreateVideo", {"images": ["parts", 0], "audio": ["parts", 1], "fps": 30}),
        "a": ("H3PoolReference", {"video": ["file", 0], "conditions": ["8", 0]}),
        "b": ("H3PoolReference", {"audio": ["voice", 0], "conditions": ["a", 0]}),
        "c": ("H3PoolReference", {"image": ["parts", 0], "fps": 15, "short_edge": 32, "conditions": ["b", 0]}),
        "d": ("H3PoolReference", {"video": ["rebuilt", 0], "conditions": ["c", 0]}),
        "save": ("TestSaveValue", {"value": ["3", 0], "path": str(tmp_path / "latents")}),
    }
    graph["2"]["inputs"]["conditions"] = ["d", 0]
    job = comfy.run(graph | {name: {"class_type": kind, "inputs": own} for name, (kind, own) in nodes.items()})
    labels = "<Picture 1> <Audio 1> <Video 1> <Audio 2> <Video 2> <Audio 3> <Video 3>"
    assert html.unescape(job.texts["2"]).splitlines() == ["96x64, 22 frames (0.92 s)", labels]
    conditions = [Reference.image(inputs / "example.png"), Reference.video(inputs / "clip.mov")]
    conditions += [Reference.audio(inputs / "voice.wav"), Reference.video(frames, 15, short_edge=32), conditions[1]]
    options = {"steps": 2, "seed": 1, "sampler": graph["3"]["inputs"]["sampler"], "conditions": conditions}
    clip = runs.on(pools(1), checkpoint).generate(graph["2"]["inputs"]["prompt"], **SMALL, **options)
    assert difference(torch.load(tmp_path / "latents"), clip.latents) < 1e-4


@pytest.mark.parametrize(
    ("changes", "node", "message"),
    [
        ({"Sampler": {"steps": 20}}, "H3PoolSampler", "Use 8, or leave steps at its default"),
        ({"Sampler": {"sampler": "res_multistep"}}, "H3PoolSampler", "only under Euler"),
        ({"Load": {"ring": 2}}, "H3PoolLoad", "does not run under Ring"),
        ({"Reference": {"fps": 30}}, "H3PoolReference", "fps does not apply"),
    ],
)
def test_a_setting_that_omniref_cannot_take_is_reported_on_its_node(comfy, workflow, changes, node, message):
    [error] = comfy.queue(workflow("fasth3_omniref", TextEncode=SMALL, **changes)).data("execution_error")
    assert error["node_type"] == node and message in error["exception_message"]


def test_cancel_stops_the_run_and_keeps_the_workers(comfy, workflow):
    def frames(**changes):
        return decoded(comfy, workflow("demo", TextEncode=SMALL, **changes))

    before, workers = frames(), worker_pids(comfy)

    def interrupt(event):
        if event["type"] == "progress" and event["data"]["value"] == 2:
            comfy.call("/interrupt", {})

    job = comfy.queue(workflow("demo", Sampler={"steps": 1000}), interrupt)
    assert job.ending == "execution_interrupted" and len(job.data("progress")) < 500
    assert difference(frames(Load={"ulysses": 2}), before) == 0  # another handle, so nothing comes from the cache
    assert worker_pids(comfy) == workers and len(workers) == 2


def test_cancel_does_not_wait_for_a_reference_video_to_be_read(comfy, workflow):
    write_media(comfy.base / "input" / "long.mov", np.zeros((360, 64, 96, 3), np.uint8))
    graph = workflow("references", Load=DEMO | {"model": "MiniMax-H3/"}, TextEncode=SMALL | {"frames": 362})
    graph["file"] = {"class_type": "LoadVideo", "inputs": {"file": "long.mov"}}
    graph["video"] = {"class_type": "H3PoolReference", "inputs": {"video": ["file", 0], "short_edge": 768}}
    graph["2"]["inputs"]["conditions"] = ["video", 0]

    def interrupt(event):
        if event["type"] == "executing" and event["data"]["node"] == "2":
            comfy.call("/interrupt", {})

    job = comfy.queue(graph, interrupt)
    assert job.data("execution_interrupted")[0]["node_id"] == "2"
    assert "2" not in job.texts  # which the node shows once the references are read


def test_a_stock_sampler_resumes_after_a_worker_is_killed_while_another_program_has_a_pool(
    comfy, workflow, pools, checkpoint, one_rank, tmp_path
):
    def latents(on_event, **load):
        graph = workflow("stock_sampler", Load=load, TextEncode=SMALL)
        graph["save"] = {"class_type": "TestSaveValue", "inputs": {"value": ["3", 0], "path": str(tmp_path / "x")}}
        job = comfy.queue(graph, on_event)
        assert job.ending == "execution_success"
        return torch.load(tmp_path / "x")

    def disturb(event):
        if event["type"] == "progress" and event["data"]["node"] == "3" and event["data"]["value"] == 2:
            psutil.Process(before[0]).kill()
            assert difference(runs.sample(runs.on(pools(2), checkpoint))[0], one_rank()) < 1e-4

    clean, before = latents(lambda event: None, ulysses=2), worker_pids(comfy)
    assert difference(latents(disturb, ulysses=2, ring=1), clean) == 0  # another handle, so that it runs again
    assert "Rank 0 (cpu) is gone" in comfy.log() and not set(before) & set(worker_pids(comfy))


def test_other_files_and_another_layout_restart_nothing(comfy, workflow):
    comfy.run(workflow("demo", TextEncode=SMALL, Sampler={"steps": 1}))
    workers = worker_pids(comfy)
    comfy.run(workflow("text_to_video", Load={"ring": 2}, TextEncode=SMALL, Sampler={"steps": 1}))
    assert worker_pids(comfy) == workers


def with_lora(graph, name, **inputs):
    graph["lora"] = {"class_type": "H3PoolLora", "inputs": {"h3": ["1", 0], "path": name, **inputs}}
    graph["3"]["inputs"]["h3"] = ["lora", 0]
    return graph


def test_a_turbo_lora_sets_the_steps_restarts_nothing_and_says_what_it_left_out(comfy, workflow, lora):
    stray = "<a href=//example.com>[[x|http://example.com]] www.example.com"
    name = "minimax_h3_fl2v_turbo_4step_v1.0_768p_bf16.safetensors"
    comfy.add_lora(name, load_file(lora.path) | {stray: torch.ones(1)})
    comfy.run(workflow("text_to_video", TextEncode=SMALL, Sampler={"steps": 1}))
    workers, job = worker_pids(comfy), comfy.run(with_lora(workflow("text_to_video", TextEncode=SMALL), name))
    assert [data["max"] for data in job.data("progress") if data["node"] == "3"] == [4] * 4
    assert "4 steps at shifts 6 and 3" in job.texts["lora"] and stray in html.unescape(job.texts["lora"])
    assert not any(mark in job.texts["lora"] for mark in ("<", "[[", "://", "www.")) and worker_pids(comfy) == workers


def test_a_lora_that_matches_nothing_is_reported_on_its_node(comfy, workflow):
    name = comfy.add_lora("flux.safetensors", {"double_blocks.0.img_mlp.0.diff": torch.ones(1)})
    [error] = comfy.queue(with_lora(workflow("text_to_video", TextEncode=SMALL), name)).data("execution_error")
    assert error["node_type"] == "H3PoolLora" and "changes no layer" in error["exception_message"]


def test_the_cache_node_shows_its_steps_and_leaves_nothing_when_bypassed(comfy, workflow, pools, checkpoint, tmp_path):
    settings = {"preset": "aggressive", "fn": 1, "threshold": 0.3, "audio_check": False}
    graph = workflow("cache_dit", TextEncode=SMALL | {"prompt": "Cats"}, Sampler={"steps": 12}, CacheDiT=settings)
    graph["save"] = {"class_type": "TestSaveValue", "inputs": {"value": ["3", 0], "path": str(tmp_path / "latents")}}
    options = SMALL | {"steps": 12, "seed": 1, "sampler": graph["3"]["inputs"]["sampler"]}
    h3, job = runs.on(pools(1), checkpoint), comfy.run(graph)
    clip = h3.generate("Cats", **options, cache=CacheConfig(1, 1, 4, 0.3, 4, 2, audio_check=False))
    cached = clip.report["cached_steps"]
    assert cached and difference(torch.load(tmp_path / "latents"), clip.latents) < 1e-4
    assert [step for step, mark in enumerate(job.texts["7"].splitlines()[1]) if mark == "□"] == cached
    assert f"saved {len(cached) / 36:.0%} of the blocks" in job.texts["7"] == job.outputs["3"]["text"][0]

    graph["3"]["inputs"]["h3"] = ["1", 0]
    assert "7" not in comfy.run(graph).texts
    assert difference(torch.load(tmp_path / "latents"), h3.generate("Cats", **options).latents) < 1e-4

    graph["again"], graph["3"]["inputs"]["h3"] = (
        {"class_type": "H3PoolCacheDiT", "inputs": {"h3": ["7", 0]}},
        ["again", 0],
    )
    [error] = comfy.queue(graph).data("execution_error")
    assert error["node_id"] == "again" and "cannot be stacked" in error["exception_message"]


def test_comfyui_sees_the_workers_memory_and_takes_it_back_when_it_needs_room(comfy, workflow, tmp_path):
    def loaded(seed, room, **load):
        graph = workflow("text_to_video", Load=load, TextEncode=SMALL, Sampler={"steps": 1, "seed": seed})
        inputs = {"after": ["4", 1], "room": room, "path": str(tmp_path / "loaded")}
        comfy.run(graph | {"look": {"class_type": "TestHostMemory", "inputs": inputs}})
        return torch.load(tmp_path / "loaded").get("H3PoolWorkers")

    whole = loaded(1, 0)
    transformer = (
        2 * 3 * 4 * 64 * (3 * 128 + 256 + 3 * 192)
    )  # three blocks on two ranks, each projecting half the heads
    assert loaded(2, 1e29) is None and loaded(3, 0) == whole
    assert whole - loaded(4, 0, memory="1MiB") == pytest.approx(transformer, rel=0.01)  # the decoder's two blocks stay


def test_free_memory_unloads_the_workers_and_the_next_run_loads_again(comfy, workflow):
    graph = workflow("text_to_video", TextEncode=SMALL, Sampler={"steps": 1, "seed": 5})
    before, workers = decoded(comfy, graph), worker_pids(comfy)

    def open_files():
        return [path for pid in workers for path in mapped(pid) if path.endswith(".safetensors")]

    assert open_files()
    comfy.call("/interrupt", {})  # left pending, as when Cancel comes too late
    comfy.call("/free", {"unload_models": True, "free_memory": True})
    assert eventually(lambda: not open_files())
    assert difference(decoded(comfy, graph), before) == 0 and worker_pids(comfy) == workers


def test_a_file_replaced_on_disk_is_read_again(comfy, workflow):
    path = comfy.base / "models" / "diffusion_models" / "mine.safetensors"
    data = bytearray((comfy.base / "models" / SINGLE_FILES["model"]).read_bytes())
    clips = []
    for _ in range(2):
        path.with_suffix(".new").write_bytes(data)
        path.with_suffix(".new").replace(path)
        os.utime(path.parent, (time.time() + len(clips) + 1,) * 2)  # ComfyUI lists a folder again when its time changes
        graph = workflow("text_to_video", Load={"model": path.name}, TextEncode=SMALL, Sampler={"steps": 1})
        clips.append(decoded(comfy, graph))
        data[-4000:] = bytes(4000)  # part of one tensor, and no header
    assert difference(*clips) > 0.05


@pytest.mark.parametrize(
    ("changes", "node", "message"),
    [
        ({"Load": {"video_vae": "minimax_h3_audio_vae_fp32.safetensors"}}, "H3PoolLoad", "Give it as audio_vae"),
        ({"Load": {"devices": "cuda:99"}}, "H3PoolLoad", "--cuda-device all"),
        ({"TextEncode": {"width": 64}}, "H3PoolTextEncode", "Only one of width and height"),
    ],
)
def test_a_mistake_is_reported_on_its_node(comfy, workflow, changes, node, message):
    [error] = comfy.queue(workflow("text_to_video", **changes)).data("execution_error")
    assert error["node_type"] == node and message in error["exception_message"]
    assert error["exception_type"].endswith("H3Error")


def test_a_name_cannot_leave_the_model_folders(comfy, workflow, single_files):
    outside = os.path.relpath(single_files["model"], comfy.base / "models" / "diffusion_models")
    with pytest.raises(ValueError, match="value_not_in_list"):
        comfy.queue(workflow("text_to_video", Load={"model": outside}))
