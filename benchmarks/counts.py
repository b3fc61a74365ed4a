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

from . import model
from .bench import STANDARD, Bench, conditioning, noise, show
from .peers import Diffusers

META = torch.device("meta")
BF16 = torch.bfloat16
DIT = replace(PUBLISHED_DIT, blocks=2, refiner_blocks=1)


class Peak(TorchDispatchMode):
    """Counts the most bytes that are alive at once, among the meta tensors that are made while it is on."""

    def __init__(self) -> None:
        super().__init__()
        self.live = weakref.WeakSet[Any]()
        self.bytes = 0

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operator(*args, **(kwargs or {}))
        self.live |= _meta_storages(result) - _meta_storages((args, kwargs))
        self.bytes = max(self.bytes, sum(storage.nbytes() for storage in self.live))
        return result


def _meta_storages(values: object) -> set[torch.UntypedStorage]:
    return {x.untyped_storage() for x in tree_leaves(values) if torch.is_tensor(x) and x.is_meta}


class MetaCommunicator:
    """A link that allocates what a real one would receive, and counts what it would send."""

    def __init__(self, size: int) -> None:
        self.rank = 0
        self.size = size
        self.sent: list[int] = []  # the bytes of each all-to-all

    def all_to_all(self, send: Tensor, send_sizes: Sequence[int], receive_sizes: Sequence[int]) -> Tensor:
        return self.all_to_all_async(send, send_sizes, receive_sizes)()

    def all_to_all_async(
        self, send: Tensor, send_sizes: Sequence[int], receive_sizes: Sequence[int]
    ) -> Callable[[], Tensor]:
        self.sent.append(sum(send_sizes[1:]) * send.itemsize)
        in_flight = [send]  # a real link keeps it alive until the transfer ends
        received = send.new_empty(sum(receive_sizes))

        def wait() -> Tensor:
            in_flight.clear()
            return received

        return wait

    def all_reduce(self, x: Tensor) -> Tensor:
        return x if self.size == 1 else x.add_(torch.empty_like(x))

    def ring_send_recv(self, send: Tensor, receive_size: int) -> Callable[[], Tensor]:
        both = send, send.new_empty(receive_size)  # the closure keeps both alive
        return lambda: both[1]


@contextmanager
def _as_on_a_gpu() -> Iterator[None]:
    """Stand in for the fused kernels, which on the meta device would decompose into temporaries that no GPU has."""
    int8 = SimpleNamespace(int8_linear=lambda x, weight, *_, **__: x.new_empty(len(x), len(weight)))
    with (
        mock.patch.object(F, "rms_norm", lambda x, *_, **__: x.new_empty(x.shape)),
        mock.patch.object(F, "scaled_dot_product_attention", lambda query, *_, **__: torch.empty_like(query)),
        mock.patch("h3_core.weights.quant.int8.import_kitchen", lambda: int8),
    ):
        yield


def _ours(shape: ClipShape, layout: Layout, int8: bool = False) -> tuple[int, list[int]]:
    """Return the first rank's peak of activations in a forward, and the bytes of each collective."""
    scheme = Scheme(INT8, 256, False, (), None, False)
    schemes = {f"blocks.{index}.attn.qkv_proj": scheme for index in range(DIT.blocks)} if int8 else {}
    weights = Weights(Inventory(FusedOrder.STACKED, FusedOrder.STACKED, schemes), META, BF16, QuantKernels.INT8)
    blocks = offloaded_blocks(DIT, weights, TPShard.of(layout, 0, DIT))
    blocks.fill()
    dit = DiT(DIT, weights, blocks)
    prompt = conditioning(DIT)
    link = MetaCommunicator(layout.size)
    with _as_on_a_gpu(), Peak() as peak:
        mesh = Mesh(layout, 0, SingleRank(), link, SingleRank())
        ctx = set_up_sequence(dit, weights, prompt.text, Packing(prompt, shape), mesh, sdpa.plain)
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
    """Count the peak of the activations at three lengths, beside diffusers'."""
    theirs = None
    if missing := Diffusers.missing():
        bench.skip("The comparison of memory with diffusers", f"{missing} is not installed")
    else:
        state = {name: torch.empty(shape, device=META) for name, shape in model.shapes_of(DIT).items()}
        theirs = Diffusers(META).transformer(DIT, state, BF16, conditioning(DIT))
    rows = [["Tokens", "H3 Pool, GiB", "KiB a token", "diffusers, GiB", "Ours against theirs"]]
    bytes_a_token = []
    for frames in (124, 362, 1263):
        shape = replace(STANDARD, frames=frames)
        tokens = conditioning(DIT).tokens(shape)
        ours, _ = _ours(shape, Layout(1, 1, 1, (1.0,)))
        bytes_a_token.append(ours / tokens)
        comparison = ["", ""]
        if theirs:
            with _as_on_a_gpu(), Peak() as peak:
                theirs(noise(DIT, shape), 0.5)
            comparison = [f"{peak.bytes / GIB:.2f}", f"{ours / peak.bytes:.2f}"]
            bench.figures.at_most(f"Our activations over diffusers' at {tokens:,} tokens", ours / peak.bytes, 0.6)
        rows.append([f"{tokens:,}", f"{ours / GIB:.2f}", f"{ours / tokens / 1024:.1f}", *comparison])
    show("Peak activations in bfloat16", rows)
    growth = bytes_a_token[-1] / bytes_a_token[0]
    bench.figures.at_most("Activations for each token, in the longest clip over the shortest", growth, 1.01)


def traffic(bench: Bench) -> None:
    """Count the bytes that each of Ulysses' exchanges sends."""
    rows = [["Ranks", "Exchange", "Collectives a forward", "GiB a forward", "Against q, k and v"]]
    scale = PUBLISHED_DIT.blocks // DIT.blocks
    for ranks in (2, 3, 4):
        totals = {}
        for exchange in (QKV, INPUT, INT8_INPUT):
            _, sent = _ours(STANDARD, Layout(1, ranks, 1, (1.0,) * ranks, exchange), int8=exchange == INT8_INPUT)
            totals[exchange] = sum(sent) * scale
            share = totals[exchange] / totals[QKV]
            rows.append([str(ranks), exchange, str(len(sent) * scale), f"{totals[exchange] / GIB:.1f}", f"{share:.3f}"])
        if ranks == 2:
            for exchange, limit in ((INPUT, 0.65), (INT8_INPUT, 0.45)):
                bench.figures.at_most(
                    f"Bytes of the exchange {exchange} over qkv's", totals[exchange] / totals[QKV], limit
                )
    show(f"What the first rank sends under Ulysses, with all heads at once, for {STANDARD} in bfloat16", rows)
