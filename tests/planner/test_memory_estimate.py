"""The planner's memory against the tensors that a true-size forward really holds, on the meta device.

This device has no int8 kernels. test_against_simulated_gpu.py covers those, and the `int8 input` exchange.
"""

import math
from concurrent.futures import Future
from dataclasses import dataclass, fields, replace
from functools import partial

import pytest
import torch

from benchmarks.counts import MetaCommunicator, Peak
from h3_core import CacheConfig
from h3_core.architecture import PUBLISHED_DIT
from h3_core.attention.backends import sdpa
from h3_core.attention.config import AttentionConfig
from h3_core.attention.pattern import DENSE, Pattern, token_count
from h3_core.attention.sparse.vsa import VSA
from h3_core.cache.block_cache import StepCache
from h3_core.engine.workload import ModelSummary, RunSummary
from h3_core.model.adaln import Modulation
from h3_core.model.forward_context import ForwardContext
from h3_core.ops.adaln_index import AdaLNIndex, AdaLNRun
from h3_core.ops.rope import RoPE
from h3_core.parallel.attention import ShardedAttention
from h3_core.parallel.layout import Layout
from h3_core.parallel.mesh import Mesh
from h3_core.parallel.tensor_parallel import TPShard
from h3_core.planner.cost_model import estimate
from h3_core.planner.hardware import Card, Hardware
from h3_core.planner.search import SLACK
from h3_core.runtime.devices import Device
from h3_core.runtime.memory import GIB, chunks
from h3_core.weights.key_maps import FusedOrder
from h3_core.weights.loader import Inventory, Weights
from h3_core.weights.quant.schemes import INT8, Scheme
from support.forward import resident

DIT = replace(PUBLISHED_DIT, blocks=8)
META = torch.device("meta")
BF16 = torch.bfloat16


class OnHost(Inventory):
    """Host tensors whose pages are never touched."""

    def read(self, name, shape):
        quantised = name.removesuffix(".weight") in self.schemes
        return torch.empty(shape, dtype=torch.int8 if quantised else BF16)


def at_once(executor, work):
    """`Peak` sees only its own thread. A transfer that finishes at once is the worst case for memory."""
    done = Future()
    done.set_result(work())
    return done


def int8_schemes():
    outputs = {"attn.qkv_proj": 21504, "attn.out_proj": 5376, "mlp.fc1": 28672, "mlp.fc2": 5376}
    return {
        f"blocks.{index}.{name}": Scheme(INT8, 256, False, (rows, 1), None, "")
        for index in range(DIT.blocks)
        for name, rows in outputs.items()
    }


@dataclass(frozen=True)
class Case:
    degrees: tuple  # tensor, ulysses and ring, and perhaps the exchange and the head chunks
    frames: int = 37  # of latents, at 1344x768
    budget: int | None = None
    int8: bool = False
    cache: CacheConfig | None = None
    pattern: Pattern = DENSE
    gated: bool = False

    def __str__(self):
        changed = [field.name for field in fields(self)[1:] if getattr(self, field.name) != field.default]
        return " ".join([*map(str, self.degrees), *changed])

    @property
    def layout(self):
        return Layout(*self.degrees[:3], (1.0,) * math.prod(self.degrees[:3]), *self.degrees[3:])

    @property
    def segments(self):
        return [256, 414, (self.frames, 24, 42)]

    @property
    def dit(self):
        return replace(
            DIT, has_vsa_gates=self.gated, blocks=DIT.blocks if self.pattern is DENSE else 2
        )  # tiles are slow


CASES = [
    *(Case(degrees) for degrees in ((1, 1, 1), (1, 2, 1), (1, 8, 1), (1, 1, 2), (1, 1, 4))),
    *(Case(degrees) for degrees in ((2, 1, 1), (8, 1, 1), (2, 2, 2))),
    *(
        Case((1, ranks, 1, *exchange))
        for ranks in (2, 3)
        for exchange in (("input", 1), ("input", 4), ("qkv", 2), ("qkv", 4))
    ),
    Case((1, 2, 1, "input", 4), budget=4 * GIB, int8=True),
    Case((1, 1, 1), frames=372),
    Case((1, 1, 1), budget=7 * GIB),
    Case((1, 2, 1), budget=6 * GIB),
    Case((1, 1, 2), budget=5 * GIB, int8=True),
    Case((1, 2, 1), budget=4 * GIB, int8=True),
    Case((1, 2, 1), cache=CacheConfig(warmup=9, taylor_order=2)),
    Case((1, 2, 1, "input", 4), pattern=VSA(64, 0.9), gated=True),
]


def forward_context(case):
    layout = case.layout
    tokens = token_count(case.segments)
    device = Device("cpu")  # which takes the portable sparse kernel
    device.torch = META
    dense = sdpa.FLASH.load()
    mesh = Mesh(layout, 0, *map(MetaCommunicator, case.degrees[:3]))
    pattern = case.pattern.build(case.segments, dense, device, BF16, DIT.head_dim)
    attention = ShardedAttention(mesh, dense, tokens, DIT.heads, pattern)

    rope = RoPE.of(torch.zeros(len(layout.projected_tokens(0, tokens)), 3), torch.zeros(16), META, BF16)
    clip_spans = chunks(len(layout.tokens(0, tokens)) - 1)
    clip_runs = [AdaLNRun(slice(1 + span.start, 1 + span.stop), 0, 0) for span in clip_spans]
    adaln_index = AdaLNIndex.of([AdaLNRun(slice(0, 1), 0, 1), *clip_runs], META)
    text = torch.empty(1, DIT.hidden, dtype=BF16, device=META)
    return ForwardContext(text, range(0), range(0), adaln_index, rope, attention, mesh.tensor.all_reduce)


def run_first_rank(case, room_for_weights):
    """Run its forward, with one token of text and eight of audio. Returns the DiT."""
    order = FusedOrder.STACKED if case.int8 else FusedOrder.INTERLEAVED
    source = OnHost(order, FusedOrder.STACKED, int8_schemes() if case.int8 else {})
    dit = resident(case.dit, Weights(source, META, BF16), TPShard.of(case.layout, 0, case.dit), room_for_weights)
    video_tokens = len(case.layout.tokens(0, token_count(case.segments))) - 9
    video = torch.empty(video_tokens, 96, device=META)
    audio = torch.empty(8, 32, device=META)
    ctx = forward_context(case)
    sizes = (case.dit.blocks, 2, 4, 3, 3, DIT.hidden), (4, 2, DIT.hidden)
    modulation = Modulation(*(torch.empty(size, dtype=BF16, device=META) for size in sizes))
    states = StepCache(case.cache, (1, 8, video_tokens), None) if case.cache else None
    for step in range(6 if case.cache else 1):  # until the cache has all its derivatives
        dit(video, audio, modulation, ctx, states and partial(states.schedule, step, DIT.blocks))
    return dit


@pytest.mark.parametrize("case", CASES, ids=str)
def test_the_estimate_covers_the_peak_without_much_to_spare(monkeypatch, case):
    # GPUs have a fused norm and fused attention; here they would decompose into float32 temporaries.
    monkeypatch.setattr(torch.nn.functional, "rms_norm", lambda x, *_: x.new_empty(x.shape))
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", lambda q, *_, **__: q.new_empty(q.shape))
    monkeypatch.setattr("h3_core.weights.offload.ThreadPoolExecutor.submit", at_once)
    card = Card("", case.budget, 1.0)
    run = RunSummary(case.segments, AttentionConfig(pattern=case.pattern), cache=case.cache)
    work = ModelSummary(case.dit, BF16, 1.0006 if case.int8 else 2).workload(2, run)
    planned = estimate(case.layout, work, Hardware((card,) * case.layout.size, 1, 1)).ranks[0]

    with Peak() as peak:
        dit = run_first_rank(case, card.room - planned.activations)

    assert peak.bytes <= planned.memory <= card.room
    assert planned.activations < SLACK * (peak.bytes - planned.weights)
    assert dit.blocks.streamed == planned.streamed_blocks
    assert bool(case.budget) == (0 < dit.blocks.streamed < DIT.blocks)
