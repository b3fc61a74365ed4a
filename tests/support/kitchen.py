"""comfy-kitchen's attention on a CPU: its reference form of `sol_attn`, and stand-ins for its compiled kernels."""

import math

import comfy_kitchen
import torch
from comfy_kitchen.backends.eager.sol_attn import sol_attn as cpu_sol_attn  # which takes heads of any size

from .formula import attention
from .sparse import tiles_of

TILE = 64


def reference(config, segments, q, k, v, gate=None):
    """What ComfyUI's Model Sparse Attention computes for a SparseConfig. Tensors are [tokens, heads, D]."""
    if config.method == "vsa":
        return _in_cubes(config.keep, segments, q, k, v, gate)
    video_start = len(q) - math.prod(segments[-1])
    sinks = [0, 0] if config.sinks == "off" else [0, math.ceil(video_start / TILE)]
    dense = [(video_start - segments[-2]) // TILE, sinks[1]] if config.sinks == "exact_kv_and_rows" else [0, 0]
    share = config.keep if config.method == "sla" else 0.0
    return cpu_sol_attn(q[None], k[None], v[None], tau=config.tau, topk_ratio=share, sink_blocks=sinks, sink_q=dense)[0]


def _in_cubes(keep, segments, q, k, v, gate):
    tiles, [(video_tiles, _)] = tiles_of(segments, TILE, 0)
    slot_of_token = torch.empty(len(q), dtype=torch.long)
    for number, tokens in enumerate(tiles):
        slot_of_token[tokens] = number * TILE + torch.arange(len(tokens))

    def padded(x):
        return x.new_zeros(len(tiles) * TILE, *x.shape[1:]).index_copy_(0, slot_of_token, x)[None]

    out = cpu_sol_attn(
        *map(padded, (q, k, v)),
        topk_ratio=keep,
        tail=False,
        sink_blocks=[0, video_tiles.start],
        sink_q=[0, video_tiles.start],
        block_len=torch.tensor([len(tokens) for tokens in tiles], dtype=torch.int32),
        coarse_gate=None if gate is None else padded(gate),
    )
    return out[0, slot_of_token]


def _check_views(multiple, *tensors):
    for x in tensors:
        assert x.ndim == 4 and x.stride(-1) == 1 and x.storage_offset() % multiple == 0
        assert all(stride % multiple == 0 for stride, size in zip(x.stride()[:3], x.shape, strict=False) if size > 1)


def pose_as_compiled(monkeypatch):
    """Let comfy-kitchen claim its GPU kernels, under their rules for views. Returns the options of each sparse call."""
    calls = []
    real_sol_attn = comfy_kitchen.sol_attn

    def int8_attention(q, k, v, *, scale=None, attn_mask=None):
        _check_views(4, q, k, v)
        out, _ = attention(*(x[0].transpose(0, 1) for x in (q, k, v)), scale)
        return out.transpose(0, 1)[None].to(q.dtype).contiguous()

    def sol_attn(q, k, v, token_aug=0, **options):
        _check_views(8, q, k, v)
        assert q.dtype == k.dtype == v.dtype == torch.bfloat16
        calls.append(options | {"token_aug": token_aug, "heads": q.shape[2]})
        return real_sol_attn(q, k, v, token_aug=token_aug, **options)

    monkeypatch.setattr(comfy_kitchen, "int8_attention", int8_attention)
    monkeypatch.setattr(comfy_kitchen, "sol_attn", sol_attn)
    for probe in ("int8_attention_is_available", "sol_attn_is_available"):
        monkeypatch.setattr(comfy_kitchen, probe, lambda device=None: True)
    return calls
