"""Made-up adapters of every kind, as LyCORIS saves them for ComfyUI."""

import re

import torch

LAYERS = {  # by ComfyUI's names
    "qkv": r"blocks\.\d+\.attn\.qkv_proj",
    "out": r"blocks\.\d+\.attn\.out_proj",
    "fc1": r"blocks\.\d+\.mlp\.fc1",
    "fc2": r"blocks\.\d+\.mlp\.fc2",
    "adaln": r".*adaln_proj\.linear",
    "refiner": r"token_refiner\..*",
    "time": r"time_embedder\..*",
    "inputs": r"(video_patch|audio_patch|condition)_proj",
    "outputs": r"final_layer\.\w+_out",
}


def _lora(weight, random):
    return {"lora_up.weight": random(len(weight), 3), "lora_down.weight": random(3, weight.shape[1]) / 4}


def _lokr(weight, random):
    """Its blocks straddle q, k and v. Its alpha must be ignored."""
    return {"lokr_w1": random(4, 8), "lokr_w2": random(len(weight) // 4, weight.shape[1] // 8) / 2}


def _factored_lokr(weight, random):
    w1 = {"lokr_w1_a": 3 * random(8, 2), "lokr_w1_b": random(2, 4)}
    return w1 | {"lokr_w2_a": random(len(weight) // 8, 3), "lokr_w2_b": random(3, weight.shape[1] // 4)}


def _loha(weight, random, rank=3):
    shapes = {"a": (len(weight), rank), "b": (rank, weight.shape[1])}
    return {f"hada_w{pair}_{half}": random(*shape) for pair in "12" for half, shape in shapes.items()}


def _dora(inner, axis):
    def make(weight, random):
        norms = weight.norm(dim=axis, keepdim=True)
        return inner(weight, random) | {"dora_scale": norms * (1 + random(*norms.shape))}

    return make


KINDS = {
    "LoKr": _lokr,
    "factored LoKr": _factored_lokr,
    "LoHa": _loha,
    "LoHa of high rank": lambda weight, random: _loha(weight, random, 12),
    "DoRA": _dora(_lora, 1),
    "DoRA by columns": _dora(_lora, 0),
    "DoKr by columns": _dora(_lokr, 0),
    "DoHa": _dora(_loha, 1),
    "LoRA": _lora,
}


def invent(weights, kind, seed=0):
    """An adapter for every matrix of a transformer."""
    generator = torch.Generator().manual_seed(seed)

    def random(*size):
        return 0.25 * torch.randn(size, generator=generator)

    tensors = {}
    for name, weight in sorted(weights.items()):
        if weight.ndim == 2 and name.endswith(".weight"):
            own = KINDS[kind](weight, random) | {"alpha": torch.tensor(2.0)}
            tensors |= {f"diffusion_model.{name.removesuffix('weight')}{role}": x for role, x in own.items()}
    return tensors


def only(tensors, layers):
    """Those of a transformer's or an adapter's tensors that belong to the layers that match."""
    return {name: x for name, x in tensors.items() if re.match(rf"(diffusion_model\.)?({layers})\.", name)}
