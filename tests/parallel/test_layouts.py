"""Real workers in every layout against one rank, in float32."""

import math
from collections import Counter
from dataclasses import replace

import pytest
import torch

from h3_core import CacheConfig, H3Error
from h3_core.architecture import Part
from h3_core.attention.config import AttentionConfig
from h3_core.checkpoint.checkpoint import open_checkpoint
from h3_core.geometry import ClipShape
from h3_core.model.packing import Packing
from h3_core.parallel.layout import INPUT, QKV, Layout
from h3_core.planner.cost_model import estimate
from h3_core.planner.hardware import Card, Hardware
from h3_core.planner.workload import Workload
from h3_core.rpc import requests
from h3_core.rpc.run_config import RunConfig
from support import difference, runs
from support.workers import pids

BLOCKS = 3
LAYOUTS = [  # tensor, ulysses, ring, shares; the model has 8 heads
    (1, 2, 1, None),
    (1, 3, 1, None),
    (1, 4, 1, None),
    (1, 5, 1, None),
    (1, 1, 2, None),
    (1, 1, 3, None),
    (1, 2, 2, None),
    (2, 1, 1, None),
    (3, 1, 1, None),
    (2, 2, 1, None),
    (2, 1, 2, None),
    (2, 4, 1, None),
    (2, 2, 2, None),
    (1, 2, 1, (3.0, 1.0)),
    (1, 1, 3, (1.0, 5.0, 2.0)),
    (2, 2, 1, (3.0, 1.0, 1.0, 2.0)),
    (1, 2, 2, (1000.0, 1.0, 1.0, 1.0)),
]


def run_in(pools, checkpoint, layout, transport="gloo", tokens=131):
    tensor, ulysses, ring, shares = layout
    h3 = runs.on(
        pools(tensor * ulysses * ring, transport), checkpoint, tensor=tensor, ulysses=ulysses, ring=ring, shares=shares
    )
    latents, report = runs.sample(h3, tokens)
    assert [report["layout"][axis] for axis in ("tensor", "ulysses", "ring")] == [tensor, ulysses, ring]
    assert report["transport"] == transport
    return latents


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_a_layout_matches_one_rank_on_a_prime_length(pools, checkpoint, one_rank, layout):
    assert difference(run_in(pools, checkpoint, layout), one_rank()) < 1e-4


@pytest.mark.parametrize(
    "layout", [layout for layout in LAYOUTS if layout[0] * layout[1] * layout[2] in (2, 4)], ids=str
)
def test_so_it_does_on_the_host_staged_transport(pools, checkpoint, one_rank, layout):
    assert difference(run_in(pools, checkpoint, layout, "host"), one_rank()) < 1e-4


@pytest.mark.parametrize(("exchange", "head_chunks"), [(QKV, 1), (QKV, 3), (INPUT, 3)])
@pytest.mark.parametrize(
    ("layout", "transport"),
    [
        ((1, 2, 1, (3.0, 2.0)), "host"),
        ((1, 3, 1, None), "gloo"),
        ((1, 2, 2, None), "host"),
        ((2, 2, 1, (3.0, 1.0, 1.0, 2.0)), "gloo"),
    ],
    ids=str,
)
def test_so_does_each_exchange_in_waves_with_a_lora(pools, checkpoint, lora, layout, transport, exchange, head_chunks):
    parallel = dict(zip(("tensor", "ulysses", "ring", "shares"), layout, strict=True))
    h3 = runs.on(
        pools(math.prod(layout[:3]), transport), checkpoint, **parallel, exchange=exchange, head_chunks=head_chunks
    )
    for options in ({"loras": [lora]}, {"vsa_sparsity": 0.5})[: 1 + (layout[2] == 1)]:
        ours, report = runs.sample(h3, 173, **options)
        assert difference(ours, runs.sample(runs.on(pools(1), checkpoint), 173, **options)[0]) < 1e-4
        assert (report["layout"]["exchange"], report["layout"]["waves"]) == (exchange, head_chunks)


@pytest.mark.parametrize("ranks", [2, 4])
def test_a_warm_pool_follows_changing_lengths(pools, checkpoint, one_rank, ranks):
    workers = pids(pools(ranks))
    for tokens in (132, 134, 132, 131, 133, 131):
        assert difference(run_in(pools, checkpoint, (1, ranks, 1, None), tokens=tokens), one_rank(tokens)) < 1e-4
    assert pids(pools(ranks)) == workers


@pytest.mark.parametrize("degrees", [(1, 4, 1), (1, 1, 4)])
def test_a_rank_may_hold_no_text_no_audio_or_no_video(pools, checkpoint, one_rank, degrees):
    packing, layout = Packing(runs.conditioning(checkpoint, 173), runs.SHAPE), Layout(*degrees, (1.0,) * 4)
    kinds = {"text": packing.text, "audio": packing.audio, "video": packing.video}
    held = [{name for name, rows in kinds.items() if set(rows) & set(layout.tokens(rank, 173))} for rank in range(4)]
    assert held == [{"text"}, {"text", "audio"}, {"audio"}, {"audio", "video"}]
    assert difference(run_in(pools, checkpoint, (*degrees, None), tokens=173), one_rank(173)) < 1e-4


@pytest.mark.parametrize("source", ["official_folder", "single_files"])
def test_tensor_parallel_slices_every_row_order(pools, one_rank, request, source):
    files = request.getfixturevalue(source)
    checkpoint = open_checkpoint(files["model"] if source == "single_files" else files, {})
    assert difference(run_in(pools, checkpoint, (3, 1, 1, None)), one_rank()) < 1e-4


def calls_of_one_forward(pools, checkpoint, spy, layout, exchange=None):
    """By rank: what torch.distributed was asked between the end of one step and the end of the next."""
    tensor, ulysses, ring, shares = layout
    pool, seen = pools(tensor * ulysses * ring), []
    workers = pids(pool)
    h3 = runs.on(pool, checkpoint, tensor=tensor, ulysses=ulysses, ring=ring, shares=shares, exchange=exchange)
    runs.sample(h3, on_step=lambda step: seen.append([spy.take(pid) for pid in workers]))
    return seen[1]


@pytest.mark.parametrize(
    ("layout", "per_block"),
    [
        ((1, 1, 1, None), {}),
        ((1, 2, 1, None), {"all_to_all_single": 2}),
        ((1, 3, 1, None), {"all_to_all_single": 2}),
        ((1, 4, 1, None), {"all_to_all_single": 2}),
        ((1, 1, 3, None), {"batch_isend_irecv": 2}),
        ((2, 2, 1, None), {"all_to_all_single": 2, "all_reduce": 2}),
    ],
    ids=str,
)
def test_a_forward_makes_only_its_blocks_collectives(pools, checkpoint, spy, layout, per_block):
    for calls in calls_of_one_forward(pools, checkpoint, spy, layout):
        assert Counter(name for name, _ in calls) == {name: count * BLOCKS for name, count in per_block.items()}


@pytest.mark.parametrize(
    "layout", [(1, 3, 1, (1.0,) * 3), (1, 1, 3, (1.0, 5.0, 2.0)), (1, 2, 2, (2.0, 1.0, 1.0, 3.0))], ids=str
)
@pytest.mark.parametrize("exchange", [QKV, INPUT])
def test_the_planner_counts_the_bytes_that_workers_send(pools, checkpoint, spy, layout, exchange):
    hardware = Hardware((Card("CPU", None, 1.0),) * len(layout[3]), 1e9, 1e9)
    predicted = estimate(Layout(*layout, exchange), Workload(checkpoint.dit, 131, 4), hardware)
    measured = [
        sum(size for _, size in calls) for calls in calls_of_one_forward(pools, checkpoint, spy, layout, exchange)
    ]
    assert [cost.sent for cost in predicted.ranks] == measured


@pytest.mark.parametrize("change", ["layout", "shares", "cache", "text", "shape"])
def test_ranks_that_disagree_all_raise_and_the_pool_lives_on(pools, checkpoint, one_rank, change):
    pool, layout = pools(4), Layout(1, 4, 1, (1.0,) * 4)
    h3, workers = runs.on(pool, checkpoint), pids(pool)
    config = RunConfig(checkpoint.components[Part.DIT].address, (), torch.float32, layout, AttentionConfig(), None)
    agreed = requests.BeginSequence(0, runs.conditioning(checkpoint, 131), runs.SHAPE)
    odd_config, odd_sequence = {
        "layout": (replace(config, layout=Layout(1, 2, 2, (1.0,) * 4)), agreed),
        "shares": (replace(config, layout=Layout(1, 4, 1, (1.0, 1.0, 1.0, 2.0))), agreed),
        "cache": (replace(config, cache=CacheConfig()), agreed),
        "text": (config, replace(agreed, conditioning=runs.conditioning(checkpoint, 133))),
        "shape": (config, replace(agreed, shape=ClipShape(96, 64, 39))),
    }[change]
    with pool.use() as up:
        up.group.call([requests.LoadDiT(each, "", (), None, 0) for each in (config, config, odd_config, config)])
        begin = up.group.submit([agreed, agreed, odd_sequence, agreed])
        with pytest.raises(H3Error, match=r"Ranks \[2\] planned a different run"):
            up.group.wait(begin, seconds=60)
    assert sorted(begin.refusals) == [0, 1, 2, 3]
    assert difference(runs.sample(h3)[0], one_rank()) < 1e-4 and pids(pool) == workers


def test_one_worker_serves_one_model_after_another(pools, checkpoint, demo_checkpoint, one_rank):
    assert checkpoint.components[Part.DIT].digest != demo_checkpoint.components[Part.DIT].digest
    assert difference(runs.sample(runs.on(pools(2), demo_checkpoint))[0], one_rank()) > 1
    assert difference(runs.sample(runs.on(pools(2), checkpoint))[0], one_rank()) < 1e-4
