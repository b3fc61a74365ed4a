"""Memory and traffic at true size. They are counted on the meta device, so they need no time and no card."""

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from h3_core.architecture import PUBLISHED_DIT
from h3_core.attention.backends import sdpa
from h3_core.checkpoint.audit import needed_tensors
from h3_core.geometry import ClipShape
from h3_core.model.adaln import Modulation
from h3_core.model.dit import DiT, offloaded_blocks
from h3_core.model.packing import Packing
from h3_core.model.sequence_setup import set_up_sequence
from h3_core.parallel.comm.communicator import SingleRank
from h3_core.parallel.layout import INPUT, INT8_INPUT, QKV, Layout
from h3_core.parallel.mesh import Mesh
from h3_core.parallel.tensor_parallel import TPShard
from h3_core.runtime.devices import QuantKernels
from h3_core.runtime.memory import GIB
from h3_core.weights.key_maps import FusedOrder
from h3_core.weights.loader import Inventory, Weights
from h3_core.weights.quant.schemes import INT8, Scheme

from .bench import STANDARD, Bench, conditioning, noise, show
from .peers import Diffusers

META, BF16, DIT = torch.device("meta"), torch.bfloat16, replace(PUBLISHED_DIT, blocks=2, refiner_blocks=1)


class Peak(TorchDispatchMode):
    """The most bytes alive at once, of the meta tensors made while it is on."""

    def __init__(self) -> None:
        super().__init__()
        self.live, self.bytes = weakref.WeakSet[Any](), 0

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operator(*args, **(kwargs or {}))
        before, after = (
            {x.untyped_storage() for x in tree_leaves(own) if torch.is_tensor(x) and x.is_meta}
            for own in ((args, kwargs), result)
        )
        self.live |= after - before
        self.bytes = max(self.bytes, sum(storage.nbytes() for storage in self.live))
        return result


class MetaCommunicator:
    """A link that allocates what a real one would receive, and counts what it would send."""

    def __init__(self, size: int) -> None:
        self.rank, self.size, self.sent = 0, size, list[int]()

    def all_to_all(self, send: Tensor, send_sizes: Sequence[int], receive_sizes: Sequence[int]) -> Tensor:
        return self.all_to_all_async(send, send_sizes, receive_sizes)()

    def all_to_all_async(
        self, send: Tensor, send_sizes: Sequence[int], receive_sizes: Sequence[int]
    ) -> Callable[[], Tensor]:
        self.sent.append(sum(send_sizes[1:]) * send.itemsize)
        sending, received = [send], send.new_empty(sum(receive_sizes))
        return lambda: (sending.pop(), received)[1]

    def all_reduce(self, x: Tensor) -> Tensor:
        return x if self.size == 1 else x.add_(torch.empty_like(x))

    def ring_send_recv(self, send: Tensor, receive_size: int) -> Callable[[], Tensor]:
        both = send, send.new_empty(receive_size)
        return lambda: both[1]


@contextmanager
def _as_on_a_gpu() -> Iterator[None]:
    """For every engine alike. Here the fused kernels would decompose into temporaries that no GPU has."""
    int8 = SimpleNamespace(int8_linear=lambda x, weight, *_, **__: x.new_empty(len(x), len(weight)))
    with (
        mock.patch.object(F, "rms_norm", lambda x, *_, **__: x.new_empty(x.shape)),
        mock.patch.object(F, "scaled_dot_product_attention", lambda query, *_, **__: torch.empty_like(query)),
        mock.patch("h3_core.weights.quant.int8.import_kitchen", lambda: int8),
    ):
        yield


def _ours(shape: ClipShape, layout: Layout, int8: bool = False) -> tuple[int, list[int]]:
    """The first rank's peak of activations in a forward, and the bytes of each collective."""
    scheme = Scheme(INT8, 256, False, (), None, False)
    schemes = {f"blocks.{index}.attn.qkv_proj": scheme for index in range(DIT.blocks * int8)}
    weights = Weights(Inventory(FusedOrder.STACKED, FusedOrder.STACKED, schemes), META, BF16, QuantKernels.INT8)
    (blocks := offloaded_blocks(DIT, weights, TPShard.of(layout, 0, DIT))).fill()
    dit, given, link = DiT(DIT, weights, blocks), conditioning(DIT), MetaCommunicator(layout.size)
    with _as_on_a_gpu(), Peak() as peak:
        mesh = Mesh(layout, 0, SingleRank(), link, SingleRank())
        ctx = set_up_sequence(dit, weights, given.text, Packing(given, shape), mesh, sdpa.plain)
        peak.bytes = 0  # the refiner's weights came and went
        sizes = (DIT.blocks, 2, 4, 3, 3, DIT.hidden), (4, 2, DIT.hidden)
        modulation = Modulation(*(torch.empty(size, dtype=BF16, device=META) for size in sizes))
        dit(
            torch.empty(len(ctx.video_tokens), 96, device=META),
            torch.empty(len(ctx.audio_tokens), 32, device=META),
            modulation,
            ctx,
        )
    return peak.bytes, link.sent


def memory(bench: Bench) -> None:
    theirs = None
    if Diffusers.present():
        shapes = needed_tensors(DIT, FusedOrder.STACKED, FusedOrder.STACKED, {})
        state = {name: torch.empty(shape, device=META) for name, shape in shapes.items()}
        theirs = Diffusers(META).transformer(DIT, state, BF16, conditioning(DIT))
    rows, each = [["Tokens", "H3 Pool, GiB", "KiB a token", "diffusers, GiB", "Ours against theirs"]], []
    for frames in (124, 362, 1263):
        shape = replace(STANDARD, frames=frames)
        tokens, (ours, _) = conditioning(DIT).tokens(shape), _ours(shape, Layout(1, 1, 1, (1.0,)))
        each.append(ours / tokens)
        rows.append([f"{tokens:,}", f"{ours / GIB:.2f}", f"{each[-1] / 1024:.1f}", "", ""])
        if theirs:
            with _as_on_a_gpu(), Peak() as peak:
                theirs(noise(DIT, shape), 0.5)
            rows[-1][3:] = f"{peak.bytes / GIB:.2f}", f"{ours / peak.bytes:.2f}"
            bench.target(f"0.6 of diffusers' activations at {tokens:,} tokens", ours <= 0.6 * peak.bytes)
    show("Peak activations in bfloat16", rows)
    bench.target("activations linear in the tokens", each[-1] <= 1.01 * each[0])


def traffic(bench: Bench) -> None:
    rows = [["Ranks", "Exchange", "Collectives a forward", "GiB a forward", "Against q, k and v"]]
    for ranks in (2, 3, 4):
        shares = {}
        for exchange in (QKV, INPUT, INT8_INPUT):
            _, sent = _ours(STANDARD, Layout(1, ranks, 1, (1.0,) * ranks, exchange), exchange == INT8_INPUT)
            shares[exchange], scale = sum(sent), PUBLISHED_DIT.blocks // DIT.blocks
            figures = str(len(sent) * scale), f"{sum(sent) * scale / GIB:.1f}", f"{sum(sent) / shares[QKV]:.3f}"
            rows.append([str(ranks), exchange, *figures])
        if ranks == 2:
            bench.target("0.65 of the bytes in bfloat16", shares[INPUT] <= 0.65 * shares[QKV])
            bench.target("0.45 of the bytes in int8", shares[INT8_INPUT] <= 0.45 * shares[QKV])
    show(f"What the first rank sends under Ulysses in one wave, for {STANDARD} in bfloat16", rows)
