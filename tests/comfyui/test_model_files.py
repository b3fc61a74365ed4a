"""Files that ComfyUI's own lists leave out of the loaders."""

from safetensors.torch import load_file

from support import gguf_files

SMALL = {"width": 64, "height": 64, "frames": 5}
PREFIXES = {"model": "model.diffusion_model.", "video_vae": "vae."}


def offered(comfy, name):
    inputs = comfy.call("/object_info/H3PoolLoad")["H3PoolLoad"]["input"]
    return (inputs["required"] | inputs["optional"])[name][1]["options"]


def test_gguf_files_and_all_in_one_checkpoints_are_offered_and_run(comfy, workflow, single_files, request):
    models = comfy.base / "models"
    tensors = {role: load_file(path) for role, path in single_files.items()}
    gguf = {
        "diffusion_models/h3-Q4_0.gguf": tensors["model"],
        "text_encoders/qwen-Q4_0.gguf": tensors["text_encoder"],
        "text_encoders/mmproj-F16.gguf": {},
    }
    for name, own in gguf.items():
        gguf_files.write(models / name, own, {r".*(out|o)_proj\.weight": "Q4_0"})
    bundle = {prefix + name: x for role, prefix in PREFIXES.items() for name, x in tensors[role].items()}
    comfy.add_model("checkpoints", "h3.safetensors", bundle)
    comfy.add_model("checkpoints", "other.safetensors", {"a": tensors["model"]["rope.inv_freq"]})
    for name in (*gguf, "checkpoints/h3.safetensors", "checkpoints/other.safetensors"):
        request.addfinalizer((models / name).unlink)

    def unusual(name):
        return [choice for choice in offered(comfy, name) if choice.endswith(".gguf") or "checkpoints" in choice]

    assert unusual("model") == ["h3-Q4_0.gguf", "checkpoints/h3.safetensors"]
    assert (unusual("text_encoder"), unusual("audio_vae")) == (["qwen-Q4_0.gguf"], [])
    files = {"model": "h3-Q4_0.gguf", "text_encoder": "qwen-Q4_0.gguf", "video_vae": "checkpoints/h3.safetensors"}
    job = comfy.run(workflow("text_to_video", Load=files, TextEncode=SMALL, Sampler={"steps": 1}))
    assert comfy.saved(job).stat().st_size and not job.warnings
