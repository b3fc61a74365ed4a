"""Triton kernels for GPUs. Each reads its operands once, computes in float32 and rounds once.

Offsets are 64-bit: a long clip has more than 2³¹ values in one tensor.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .adaln_index import AdaLNIndex
from .rope import RoPE

SPAN = 2048  # values of a token for one program, where tokens need not be seen whole
HEADS = 8  # for one program


@triton.jit
def _rms_modulate(
    x: tl.tensor,
    out: tl.tensor,
    weight: tl.tensor,
    table: tl.tensor,
    index: tl.tensor,
    per_timestep: tl.tensor,
    per_modality: tl.tensor,
    per_kind: tl.tensor,
    width: tl.tensor,
    eps: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    token, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    inside = columns < width
    values = tl.load(x + token * width + columns, inside, 0.0).to(tl.float32)
    values *= tl.rsqrt(tl.sum(values * values) / width + eps)
    shift = (
        table + tl.load(index + 2 * token).to(tl.int64) * per_timestep + tl.load(index + 2 * token + 1) * per_modality
    )
    values *= tl.load(weight + columns, inside).to(tl.float32)
    values *= tl.load(shift + per_kind + columns, inside).to(tl.float32)
    tl.store(out + token * width + columns, values + tl.load(shift + columns, inside).to(tl.float32), inside)


@triton.jit
def _gated_add(
    x: tl.tensor,
    h: tl.tensor,
    gates: tl.tensor,
    index: tl.tensor,
    per_timestep: tl.tensor,
    per_modality: tl.tensor,
    width: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside, here = columns < width, token * width + columns
    gate = (
        gates + tl.load(index + 2 * token).to(tl.int64) * per_timestep + tl.load(index + 2 * token + 1) * per_modality
    )
    change = tl.load(h + here, inside).to(tl.float32) * tl.load(gate + columns, inside).to(tl.float32)
    tl.store(x + here, tl.load(x + here, inside).to(tl.float32) + change, inside)


@triton.jit
def _rms_rope(
    x: tl.tensor,
    weight: tl.tensor,
    freqs_cis: tl.tensor,
    per_token: tl.tensor,
    per_head: tl.tensor,
    heads: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    PAIRS: tl.constexpr,
    HALF: tl.constexpr,
    REST: tl.constexpr,
    GROUP: tl.constexpr,
) -> None:
    """A head is read in three pieces, each padded to a power of two: both halves of the pairs, and the rest."""
    token, head = tl.program_id(0).to(tl.int64), tl.program_id(1) * GROUP + tl.arange(0, GROUP)[:, None]
    pair, rest = tl.arange(0, HALF)[None, :], 2 * PAIRS + tl.arange(0, REST)[None, :]
    start, turning, still = x + token * per_token + head * per_head, pair < PAIRS, rest < WIDTH
    first = tl.load(start + pair, turning & (head < heads), 0.0).to(tl.float32)
    second = tl.load(start + PAIRS + pair, turning & (head < heads), 0.0).to(tl.float32)
    others = tl.load(start + rest, still & (head < heads), 0.0).to(tl.float32)
    squares = tl.sum(first * first + second * second, 1) + tl.sum(others * others, 1)
    scale = tl.rsqrt(squares / WIDTH + eps)[:, None]
    first *= scale * tl.load(weight + pair, turning).to(tl.float32)
    second *= scale * tl.load(weight + PAIRS + pair, turning).to(tl.float32)
    cos = tl.load(freqs_cis + (token * PAIRS + pair) * 4, turning).to(tl.float32)
    sin = tl.load(freqs_cis + (token * PAIRS + pair) * 4 + 2, turning).to(tl.float32)
    tl.store(start + pair, first * cos - second * sin, turning & (head < heads))
    tl.store(start + PAIRS + pair, first * sin + second * cos, turning & (head < heads))
    tl.store(start + rest, others * scale * tl.load(weight + rest, still).to(tl.float32), still & (head < heads))


@triton.jit
def _swiglu(gate_and_value: tl.tensor, out: tl.tensor, width: tl.tensor, BLOCK: tl.constexpr) -> None:
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside, here = columns < width, gate_and_value + 2 * token * width + columns
    gate = tl.load(here, inside).to(tl.float32)
    value = tl.load(here + width, inside).to(tl.float32)
    tl.store(out + token * width + columns, gate * tl.sigmoid(gate) * value, inside)


def rms_modulate(x: Tensor, weight: Tensor, eps: float, modulation: Tensor, adaln_index: AdaLNIndex) -> Tensor:
    x, (tokens, width) = x.contiguous(), x.shape
    out, block = torch.empty_like(x), triton.next_power_of_2(width)
    _rms_modulate[(tokens,)](
        x, out, weight, modulation, adaln_index.index, *modulation.stride()[:3], width, eps, BLOCK=block, num_warps=8
    )
    return out


def gated_add_(x: Tensor, h: Tensor, modulation: Tensor, adaln_index: AdaLNIndex) -> Tensor:
    assert x.is_contiguous()
    grid, gates = (len(x), triton.cdiv(x.shape[1], SPAN)), modulation[:, :, 2]
    _gated_add[grid](x, h.contiguous(), gates, adaln_index.index, *gates.stride()[:2], x.shape[1], BLOCK=SPAN)
    return x


def rms_rope_(q: Tensor, k: Tensor, q_weight: Tensor, k_weight: Tensor, eps: float, rope: RoPE) -> None:
    (tokens, heads, width), pairs = q.shape, rope.freqs_cis.shape[2]
    half, rest = triton.next_power_of_2(pairs), triton.next_power_of_2(max(1, width - 2 * pairs))
    for x, weight in ((q, q_weight), (k, k_weight)):
        _rms_rope[tokens, triton.cdiv(heads, HEADS)](
            x, weight, rope.freqs_cis, *x.stride()[:2], heads, eps, width, pairs, half, rest, HEADS
        )


def swiglu(gate_and_value: Tensor) -> Tensor:
    tokens, width = len(gate_and_value), gate_and_value.shape[1] // 2
    out = gate_and_value.new_empty(tokens, width)
    _swiglu[tokens, triton.cdiv(width, SPAN)](gate_and_value.contiguous(), out, width, BLOCK=SPAN)
    return out
