"""comfy-kitchen's `sol_attn`, which routes and attends in one call, in int8."""

import inspect
import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from ...errors import UnavailableError
from ...runtime.memory import SPARSE_HEADS, chunks
from ..backends.kitchen import kitchen_with
from ..kernel import Attend
from .routing import Routing, SolRouting
from .tiled import SparseAttend, Tiler
from .vsa_tiles import Tiling

MAX_VALUES = 300_000_000  # of q in one call, which bounds the workspace. It is all 56 heads of a 5-second clip.
WORKSPACE_PER_VALUE = 5.1  # bytes, by the kernel's own plan at 109,000 tokens with 256 extra tokens

SolAttn = Callable[..., Tensor]


def load() -> SolAttn:
    """Refuse a device without the compiled kernel, where comfy-kitchen would silently compute every score."""
    kitchen = kitchen_with("sol_attn", since="0.2.32")
    if hasattr(kitchen, "sol_attn_is_available"):
        is_compiled = kitchen.sol_attn_is_available()
    else:
        backends = [status for name, status in kitchen.list_backends().items() if name != "eager"]
        is_compiled = any(status["available"] and "sol_attn" in status["capabilities"] for status in backends)
    if not is_compiled:
        raise UnavailableError("comfy-kitchen has no sparse attention for this device")
    sol_attn: SolAttn = kitchen.sol_attn
    return sol_attn


def has_extra_tokens(sol_attn: SolAttn) -> bool:
    return "token_aug" in inspect.signature(sol_attn).parameters


def workspace_bytes(tiling: Tiling, heads: int, head_dim: int, value_bytes: int) -> int:
    """Return the memory of a call in sequence order. Cubes go a few heads at a time, and need less."""
    tokens = len(tiling.slot_of_token)
    at_once = min(heads, _heads_per_call(tokens, head_dim))
    per_value = WORKSPACE_PER_VALUE
    if at_once < heads or value_bytes != 2:  # the result is copied into place
        per_value += 2
    if value_bytes != 2:  # and q, k and v are copied into bfloat16
        per_value += 3 * 2
    return math.ceil(per_value * tokens * at_once * head_dim)


def _heads_per_call(tokens: int, head_dim: int) -> int:
    return max(1, MAX_VALUES // (tokens * head_dim))


def build(sol_attn: SolAttn, routing: Routing, dense: Attend, device: torch.device) -> SparseAttend:
    """Bind a routing to the kernel. It serves the dense queries itself, so `dense` is not needed."""
    routing = routing if isinstance(routing, SolRouting) else routing.with_neighbours()
    call = partial(
        sol_attn,
        tau=routing.tau,
        topk_ratio=routing.keep,
        sink_blocks=[0, routing.sinks],
        sink_q=[routing.dense_queries.start, routing.dense_queries.stop],
        tail=routing.tail,
    )
    if routing.extra_tokens and has_extra_tokens(sol_attn):
        call = partial(call, token_aug=routing.extra_tokens)
    if routing.tiling.regions:
        return _InCubes(call, routing, device)
    return partial(_in_sequence_order, call)


def _attend(call: SolAttn, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Most cards' kernel takes no float32. It rounds to int8 anyway."""
    return call(q.bfloat16()[None], k.bfloat16()[None], v.bfloat16()[None])[0].to(q.dtype)


def _in_sequence_order(call: SolAttn, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, None]:
    """Tiles of consecutive tokens need no copy of q, k and v."""
    tokens, heads, head_dim = q.shape
    groups = chunks(heads, _heads_per_call(tokens, head_dim))
    if len(groups) == 1:
        return _attend(call, q, k, v), None
    out = q.new_empty(q.shape)
    for group in groups:
        out[:, group] = _attend(call, q[:, group], k[:, group], v[:, group])
    return out, None


class _InCubes:
    """The kernel knows only tiles of consecutive tokens, so the video's cubes are copied into that order."""

    def __init__(self, call: SolAttn, routing: SolRouting, device: torch.device) -> None:
        self._tiler = Tiler(routing.tiling, device)
        self._call = partial(call, block_len=self._tiler.counts)
        self._slot_of_token = routing.tiling.slot_of_token.to(device)
        self._wants_coarse = routing.coarse

    def __call__(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor | None]:
        out = q.new_empty(q.shape)
        coarse = q.new_empty(len(self._tiler.counts), *q.shape[1:]) if self._wants_coarse else None
        for heads in chunks(q.shape[1], SPARSE_HEADS):
            tiled = [self._tiler.tiled(x[:, heads]) for x in (q, k, v)]
            slots_first = [x.flatten(1, 2).transpose(0, 1) for x in tiled]
            out[:, heads] = _attend(self._call, *slots_first)[self._slot_of_token]
            if coarse is not None:  # the kernel could add it, but the gate is computed on the ranks that own the tokens
                coarse[:, heads] = self._tiler.means(*tiled).coarse_attention().transpose(0, 1)
            del tiled, slots_first
        return out, coarse
