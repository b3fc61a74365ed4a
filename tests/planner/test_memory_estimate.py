"""The planner's memory against the tensors that a true-size forward really holds, on the meta device."""

import math
from concurrent.futures import Future
from dataclasses import replace
from functools import partial

import pytest
import torch

from benchmarks.counts import MetaCommunicator, Peak
from h3_core import CacheConfig
from h3_core.architecture import PUBLISHED_DIT
from h3_core.attention.backends import sdpa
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
from h3_core.runtime.memory import GIB, chunks
from h3_core.weights.key_maps import FusedOrder
from h3_core.weights.loader import Inventory, Weights
from h3_core.weights.quant.schemes import INT8, Scheme
from support.forward import resident

DIT, META, BF16 = replace(PUBLISHED_DIT, blocks=8), torch.device("meta"), torch.bfloat16
STANDARD = 37_966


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


@pytest.mark.parametrize(
    ("degrees", "tokens", "budget", "kind"),
    [
        *((degrees, STANDARD, None, "") for degrees in ((1, 1, 1), (1, 2, 1), (1, 8, 1), (1, 1, 2), (1, 1, 4))),
        *((degrees, STANDARD, None, "") for degrees in ((2, 1, 1), (8, 1, 1), (2, 2, 2))),
        *(
            ((1, ranks, 1, *how), STANDARD, None, "")
            for ranks in (2, 3)
            for how in (("input", 1), ("input", 4), ("qkv", 2), ("qkv", 4))
        ),
        ((1, 2, 1, "input", 4), STANDARD, 4 * GIB, "int8"),
        ((1, 1, 1), 10 * STANDARD, None, ""),
        ((1, 1, 1), STANDARD, 7 * GIB, ""),
        ((1, 2, 1), STANDARD, 6 * GIB, ""),
        ((1, 1, 2), STANDARD, 5 * GIB, "int8"),
        ((1, 2, 1), STANDARD, 4 * GIB, "int8"),
        ((1, 2, 1), STANDARD, None, "cache"),
    ],
    ids=str,
)
def test_the_estimate_covers_the_peak_without_much_to_spare(monkeypatch, degrees, tokens, budget, kind):
    # GPUs have a fused norm; here it would decompose into float32 temporaries.
    monkeypatch.setattr(torch.nn.functional, "rms_norm", lambda x, *_: x.new_empty(x.shape))
    monkeypatch.setattr("h3_core.weights.offload.ThreadPoolExecutor.submit", at_once)
    layout = Layout(*degrees[:3], (1.0,) * math.prod(degrees[:3]), *degrees[3:])
    int8, cache = kind == "int8", CacheConfig(warmup=9, taylor_order=2) if kind == "cache" else None
    card, work = (
        Card("", budget, 1.0),
        ModelSummary(DIT, BF16, 1.0006 if int8 else 2).workload(2, RunSummary([tokens], cache=cache)),
    )
    planned, rows = (
        estimate(layout, work, Hardware((card,) * layout.size, 1, 1)).ranks[0],
        len(layout.tokens(0, tokens)),
    )
    source = OnHost(
        FusedOrder.STACKED if int8 else FusedOrder.INTERLEAVED, FusedOrder.STACKED, int8_schemes() if int8 else {}
    )
    mesh = Mesh(layout, 0, *map(MetaCommunicator, degrees[:3]))
    attention = ShardedAttention(mesh, sdpa.FLASH.load(), tokens, DIT.heads)
    with Peak() as peak:
        held = TPShard.of(layout, 0, DIT)
        dit = resident(DIT, Weights(source, META, BF16), held, card.room - planned.activations)
        video, audio, text = (torch.empty(size, device=META) for size in ((rows - 9, 96), (8, 32), (1, DIT.hidden)))
        rope = RoPE.of(torch.zeros(len(layout.projected_tokens(0, tokens)), 3), torch.zeros(16), META, BF16)
        adaln_index = AdaLNIndex.of(
            [
                AdaLNRun(slice(0, 1), 0, 1),
                *(AdaLNRun(slice(1 + own.start, 1 + own.stop), 0, 0) for own in chunks(rows - 1)),
            ],
            META,
        )
        ctx = ForwardContext(text.to(BF16), range(0), range(0), adaln_index, rope, attention, mesh.tensor.all_reduce)
        sizes = (DIT.blocks, 2, 4, 3, 3, DIT.hidden), (4, 2, DIT.hidden)
        modulation = Modulation(*(torch.empty(size, dtype=BF16, device=META) for size in sizes))
        states = StepCache(cache, (1, 8, rows - 9), None) if cache else None
        for step in range(6 if cache else 1):  # until it has all its derivatives
            dit(video, audio, modulation, ctx, states and partial(states.schedule, step, DIT.blocks))
    assert peak.bytes <= planned.memory <= card.room and planned.activations < SLACK * (peak.bytes - planned.weights)
    assert dit.blocks.streamed == planned.streamed_blocks and bool(budget) == (0 < dit.blocks.streamed < DIT.blocks)
