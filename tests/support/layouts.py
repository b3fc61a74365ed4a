"""The reference model written out as the official folder and as ComfyUI's single files."""

import json
import shutil

import torch
from diffusers.loaders.single_file_utils import convert_minimax_h3_transformer_checkpoint_to_diffusers
from safetensors.torch import save_file

from training.official_names import DIT_NAMES, VAE_NAMES, to_native

SINGLE_FILES = {
    "model": "diffusion_models/minimax_h3_fl2va_bf16.safetensors",
    "text_encoder": "text_encoders/qwen3vl_32b_minimax_h3_bf16.safetensors",
    "video_vae": "vae/minimax_h3_video_vae_fp16.safetensors",
    "audio_vae": "vae/minimax_h3_audio_vae_fp32.safetensors",
}


def native_dit(transformer, qkv_layout, state=None):
    config, state = transformer.config, state or transformer.state_dict()
    native = to_native(state, DIT_NAMES, config.num_attention_heads if qkv_layout == "interleaved" else 1)
    native["rope.inv_freq"] = transformer.rope.inv_freq
    # diffusers' own converter says what these row orders mean.
    back = convert_minimax_h3_transformer_checkpoint_to_diffusers(dict(native), config, qkv_layout)
    assert back.keys() == state.keys() and all(back[name].equal(state[name]) for name in state)
    return native


def native_vae(vae):
    native = to_native(vae.state_dict(), VAE_NAMES, vae.config.decoder_num_attention_heads)
    return native | {"decoder.mask_token": torch.ones(1, 1, len(native["decoder.norm_out.bias"]))}


def save(path, tensors, metadata=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    save_file({name: tensor.detach().contiguous().clone() for name, tensor in tensors.items()}, path, metadata)
    return path


def _statistics(vae):
    return {name: list(vae.config[name]) for name in ("latents_mean", "latents_std")}


def write_official(pipeline, diffusers_folder, root):
    folder = root / "FL2VA"
    dit = native_dit(pipeline.transformer, "interleaved")
    homes = {name: f"model-0000{index % 2 + 1}-of-00002.safetensors" for index, name in enumerate(dit)}
    for shard in set(homes.values()):
        save(folder / "transformer" / shard, {name: dit[name] for name in dit if homes[name] == shard})
    (folder / "transformer" / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    save(folder / "video_vae" / "source" / "model.safetensors", native_vae(pipeline.vae))
    (folder / "video_vae" / "config.json").write_text(json.dumps(_statistics(pipeline.vae)))
    save(folder / "audio_vae" / "model.safetensors", pipeline.audio_vae.state_dict())
    (folder / "audio_vae" / "config.json").write_text(json.dumps(_statistics(pipeline.audio_vae)))
    for name in ("text_encoder", "tokenizer", "processor"):
        shutil.copytree(diffusers_folder / name, folder / name)
    return root


def write_single_files(pipeline, models):
    paths = {role: models / name for role, name in SINGLE_FILES.items()}
    save(paths["model"], native_dit(pipeline.transformer, "stacked"))

    def tensors(vae):
        return {name: torch.tensor(values) for name, values in _statistics(vae).items()}

    save(paths["video_vae"], native_vae(pipeline.vae) | tensors(pipeline.vae))
    audio = {name: x for name, x in pipeline.audio_vae.state_dict().items() if not name.endswith(("_g", "_v"))}
    for name, module in pipeline.audio_vae.named_modules():
        if hasattr(module, "weight_g"):
            audio[f"{name}.weight"] = torch._weight_norm(module.weight_v, module.weight_g, 0)
    save(paths["audio_vae"], audio | tensors(pipeline.audio_vae))
    later = ("language_model.layers.50.", "language_model.layers.51.", "language_model.norm.")
    state = pipeline.text_encoder.model.state_dict()
    save(
        paths["text_encoder"],
        {n.replace("language_model.", "model."): x for n, x in state.items() if not n.startswith(later)},
    )
    return paths
