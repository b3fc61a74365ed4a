"""One made-up LoRA as each trainer would save it, and merged by hand into the diffusers transformer's weights."""

import json
import re

import torch

from . import layouts

RANK, ALPHA = 4, 6.0
LAYERS = {  # by diffusers' names
    "qkv": r"transformer_blocks\.\d+\.attn\.to_[qkv]",
    "out": r"transformer_blocks\.\d+\.attn\.to_out\.0",
    "fc1": r"transformer_blocks\.\d+\.ff\.net\.0\.proj",
    "fc2": r"transformer_blocks\.\d+\.ff\.net\.2",
    "adaln": r"transformer_blocks\.\d+\.adaln_proj\.linear",
    "final adaln": r"norm_out\.linear",
    "refiner": r"token_refiner\.refiner_blocks\.\d+\.(attn\.to_.*|ff\..*)",
    "time": r"time_embedder\.linear_\d",
    "inputs": r"proj_in|audio_proj_in|context_embedder",
    "outputs": r"proj_out|audio_proj_out",
}
MAIN = "|".join(LAYERS[name] for name in ("qkv", "out", "fc1", "fc2"))
EVERY = "|".join(LAYERS.values())


def invent(transformer, pattern, seed=0):
    """(down, up) by module. q, k and v share their `down`, as they do when trained fused."""
    generator, factors = torch.Generator().manual_seed(seed), {}
    for name, module in transformer.named_modules():
        if isinstance(module, torch.nn.Linear) and re.fullmatch(pattern, name):
            down = torch.randn(RANK, module.in_features, generator=generator) / module.in_features**0.5
            down = factors.get(re.sub("to_[kv]$", "to_q", name), [down])[0]
            factors[name] = down, 0.2 * torch.randn(module.out_features, RANK, generator=generator)
    assert factors
    return factors


def differences(factors, strength=1.0, alpha=ALPHA):
    return {f"{name}.weight": strength * alpha / RANK * up @ down for name, (down, up) in factors.items()}


def merged(transformer, path, *changes):
    """A single file of the transformer with these differences added."""
    state = dict(transformer.state_dict())
    for name, difference in (item for change in changes for item in change.items()):
        state[name] = state[name] + difference
    return layouts.save(path, layouts.native_dit(transformer, "stacked", state))


def native(factors, heads=1):
    """With q, k and v fused, per head if `heads` is above 1, and the gate first."""
    ups = layouts.to_native({f"{name}.": up for name, (_, up) in factors.items()}, layouts.DIT_NAMES, heads)
    downs = [down for name, (down, _) in factors.items() if not name.endswith(("to_k", "to_v"))]
    return {name[:-1]: (down, up) for (name, up), down in zip(ups.items(), downs, strict=True)}


def spelled(factors, down, up, alpha=None, rename=lambda name: name):
    tensors = {}
    for name, pair in factors.items():
        tensors |= {key.format(rename(name)): x for key, x in zip((down, up), pair, strict=True)}
        tensors |= {alpha.format(rename(name)): torch.tensor(ALPHA)} if alpha else {}
    return tensors


def comfyui(factors):
    keys = (f"diffusion_model.{{}}.{suffix}" for suffix in ("lora_A.weight", "lora_B.weight", "alpha"))
    return spelled(native(factors), *keys), None


def kohya(factors):
    keys = (f"lora_unet_{{}}.{suffix}" for suffix in ("lora_down.weight", "lora_up.weight", "alpha"))
    return spelled(native(factors), *keys, rename=lambda name: name.replace(".", "_")), None


def peft(factors):
    settings = json.dumps({"transformer.r": RANK, "transformer.lora_alpha": ALPHA, "transformer.alpha_pattern": {}})
    tensors = spelled(factors, "transformer.{}.lora_A.weight", "transformer.{}.lora_B.weight")
    return tensors, {"lora_adapter_metadata": settings}


def lightx2v(factors):
    return spelled(factors, "{}.lora_A.default.weight", "{}.lora_B.default.weight"), {"alpha": str(ALPHA)}


def diffsynth(factors, heads=8):
    """It records no alpha, so that is folded in."""
    folded = {name: (down, up * ALPHA / RANK) for name, (down, up) in native(factors, heads).items()}
    return spelled(folded, "{}.lora_A.default.weight", "{}.lora_B.default.weight"), None


DIALECTS = [comfyui, kohya, peft, lightx2v, diffsynth]
