import json
import shutil

import numpy as np
import pytest
from PIL import Image

from support import ROOT, fasth3, host
from support.graphs import Graphs

V2_FILE = "fastvideo_fasth3_8step_v2_pruned_int8_convrot.safetensors"
OMNIREF_FILE = "fasth3_omniref_8step_pruned_int8_convrot.safetensors"


@pytest.fixture(scope="package")
def comfy(tmp_path_factory, single_files, diffusers_folder, pipeline, lora):
    base = tmp_path_factory.mktemp("comfyui")
    shutil.copytree(single_files["model"].parents[1], base / "models")
    shutil.copytree(diffusers_folder, base / "models" / "diffusers" / "MiniMax-H3")
    (base / "models" / "loras").mkdir()
    shutil.copy(lora.path, base / "models" / "loras")
    gates, heads = fasth3.invent(pipeline.transformer)
    for name, extra in ((V2_FILE, gates), (OMNIREF_FILE, gates | fasth3.stored(heads, offsets=True))):
        fasth3.single_file(base / "models" / "diffusion_models" / name, pipeline.transformer, extra)
    with host.running(base) as running:
        Image.fromarray(np.random.default_rng(0).integers(0, 256, (90, 120, 3), np.uint8)).save(
            base / "input" / "example.png"
        )
        yield running


@pytest.fixture
def workflow(single_files):
    def load(name, **changes):
        """An API workflow with the small files on two CPU workers.

        `changes` updates the inputs of H3 Pool's nodes, like Sampler={...}.
        """
        graph = json.loads((ROOT / "workflows" / "api" / f"{name}.json").read_text())
        graph["1"]["inputs"]["devices"] = "cpu,cpu"
        if (model := graph["1"]["inputs"]["model"]) != "demo":
            graph["1"]["inputs"] |= {role: path.name for role, path in single_files.items()}
            graph["1"]["inputs"] |= {"model": model} if model in (V2_FILE, OMNIREF_FILE) else {}
        for node in graph.values():
            node["inputs"] |= changes.get(node["class_type"].removeprefix("H3Pool"), {})
        return graph

    return load


@pytest.fixture
def newer_host(comfy):
    version = comfy.call("/system_stats")["system"]["comfyui_version"]
    if tuple(map(int, version.split(".")[:2])) < (0, 33):
        pytest.skip(f"ComfyUI {version} only approximates audio's own schedule and has no middle keyframes; needs 0.33")


@pytest.fixture
def graphs(comfy, workflow, tmp_path):
    return Graphs(comfy, workflow("text_to_video")["1"]["inputs"], tmp_path)
