"""ComfyUI's ten H3 templates, converted, on two workers. Only their files and sizes are changed, to small ones."""

import numpy as np
import pytest
from PIL import Image

from support import controlnets, official
from support.media import read_mp4, write_media

WIDTH, HEIGHT = 64, 32
STILL = 80, 48  # an odd number of latents each way, as the template's own 1296 pixels are
SHORT_CLIP = 0.2  # seconds
GUIDES_REACH = 124  # frames, in the template that has guides


@pytest.fixture(scope="module")
def small_files(comfy, single_files, pipeline, lora):
    """By the node and the input that name each. The FastH3 files already have their published names."""
    tensors = controlnets.in_comfyui_names(controlnets.invent(pipeline.transformer, 2))
    controlnet = comfy.add_model("model_patches", "template.safetensors", tensors, {"control_blocks_places": "[0, 2]"})
    frames = np.random.default_rng(0).integers(0, 256, (5, HEIGHT, WIDTH, 3), np.uint8)
    write_media(comfy.base / "input" / "pose.mov", frames)
    return {role: path.name for role, path in single_files.items()} | {"lora": lora.path.name, "controlnet": controlnet}


def made_small(graph, files):
    has_guides = any(node["class_type"] == "MiniMaxH3AddGuide" for node in graph.values())
    for node in graph.values():
        inputs = node["inputs"]
        match node["class_type"]:
            case "H3PoolUNETLoader":
                inputs["devices"] = "cpu,cpu"
                inputs["unet_name"] = inputs["unet_name"] if "fasth3" in inputs["unet_name"] else files["model"]
            case "H3PoolCLIPLoader":
                inputs["clip_name"] = files["text_encoder"]
            case "H3PoolVAELoader":
                inputs["vae_name"] = files["audio_vae" if "audio" in inputs["vae_name"] else "video_vae"]
            case "LoraLoaderModelOnly":
                inputs["lora_name"] = files["lora"]
            case "LoadImage":
                inputs["image"] = "example.png"
            case "LoadVideo":
                inputs["file"] = "pose.mov"
            case "MiniMaxH3ImageToVideo" | "MiniMaxH3ReferenceToVideo":
                inputs |= {"width": WIDTH, "height": HEIGHT}
            case "PrimitiveFloat" if not has_guides:
                inputs["value"] = SHORT_CLIP
            case "BlockSparseAttention":
                inputs["min_tokens"] = 0
            # The rest is for what the tests' ComfyUI cannot do, or has no weights for.
            case "EmptyLatentImage":
                node["class_type"] = "TestEmptyStill"
                inputs |= dict(zip(("width", "height"), STILL, strict=True))
            case "ModelPatchLoader":
                node["class_type"], inputs["name"] = "TestFunControlLoader", files["controlnet"]
            case "CreateVideo":
                inputs["bit_depth"] = 8
    if "700:692" in graph:  # the video's frames take the place of the poses that two other models find in them
        graph["704"]["inputs"]["images"] = ["700:692", 0]
    return graph


@pytest.mark.parametrize("name", official.NAMES)
def test_a_template_runs_to_its_output_on_two_workers(comfy, small_files, name):
    graph = made_small(official.pooled(name), small_files)
    job = comfy.run(graph)
    [saver] = [node_id for node_id, node in graph.items() if node["class_type"] in ("SaveVideo", "SaveImage")]
    [entry] = job.outputs[saver]["images"]
    path = comfy.base / "output" / entry["subfolder"] / entry["filename"]
    if name.startswith("image"):
        assert Image.open(path).size == STILL and np.asarray(Image.open(path)).std() > 10
    else:
        frames, sound, _ = read_mp4(path)
        assert frames.shape == (GUIDES_REACH if "multiframe" in name else 5, HEIGHT, WIDTH, 3)
        assert frames.std() > 0.03 and sound.std() > 0
    status = comfy.call("/h3_pool/status")
    assert len(status["workers"]) == 2 and ("VSA" in status["attention"]) == ("fasth3" in name)
