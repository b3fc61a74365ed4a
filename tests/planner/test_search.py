from dataclasses import replace

import pytest

from h3_core import H3Error
from h3_core.architecture import PUBLISHED_DIT
from h3_core.cli.plan.described import describe
from h3_core.planner.hardware import Hardware
from h3_core.planner.search import ParallelConfig, plan
from h3_core.planner.workload import Workload
from h3_core.runtime.memory import GIB

STANDARD = 37_966  # tokens of 1344x768, 124 frames


def planned(cards, tokens=STANDARD, ring_allowed=True, parallel=None, budgets=(), **links):
    return plan(
        Workload(PUBLISHED_DIT, tokens, 2),
        describe(cards, **links).within(budgets),
        parallel or ParallelConfig(),
        ring_allowed,
    )


def degrees(estimate):
    return estimate.layout.tensor, estimate.layout.ulysses, estimate.layout.ring


@pytest.mark.parametrize(
    ("cards", "options", "expected"),
    [
        ("8x80@750", {"link": 350}, (1, 8, 1)),  # a fast link: Ulysses
        ("2x96@400", {"link": 12}, (1, 2, 1)),  # chunks hide most of a slow one
        ("5x48@165", {"link": 20}, (1, 1, 5)),  # five ranks have only one head chunk each, and Ring hides more
        ("5x48@165", {"link": 20, "ring_allowed": False}, (1, 5, 1)),
        ("2x24@209", {"link": 25, "ring_allowed": False}, (1, 2, 1)),  # no room for a replica, but time to stream
        ("2x24@209", {"link": 25, "tokens": 4000}, (2, 1, 1)),  # a step too short for that
        ("8x24@750", {"link": 300}, (2, 4, 1)),  # no more slicing than it takes
        ("2x24@209", {"link": 25, "ram": 8, "tokens": 16_000}, (2, 1, 1)),  # the blocks would come from the disk
        ("16x80@750", {"link": 350, "machines": 2, "network": 10}, (1, 8, 2)),  # Ring crosses the network
        ("8x80@750", {"link": 350, "parallel": ParallelConfig(tensor=2)}, (2, 4, 1)),
    ],
)
def test_the_layout_follows_memory_and_links(cards, options, expected):
    assert degrees(planned(cards, **options)) == expected


def test_a_longer_clip_or_a_budget_streams_more_blocks():
    streamed = [
        planned("2x40@165", link=50, **options).ranks[0].streamed_blocks
        for options in ({}, {"tokens": 220_000}, {"budgets": [12 * GIB]}, {"budgets": [3 * GIB]})
    ]
    assert 0 == streamed[0] < streamed[1] < streamed[2] < streamed[3] == 50


def test_more_devices_than_heads_bring_in_ring():
    assert degrees(planned("64x80@750", link=1e6))[2] > 1


def test_a_faster_card_gets_a_larger_share():
    assert planned("1x80@200,1x80@100", link=50).layout.shares == (1.0, 0.5)
    assert planned("1x80@200,1x80@100", parallel=ParallelConfig(shares=(1.0, 1.0))).layout.shares == (1.0, 1.0)


def test_a_smaller_card_gets_less_when_memory_binds():
    chosen = planned("1x48@100,1x12@100", tokens=300_000, parallel=ParallelConfig(ulysses=2))
    assert chosen.load <= 1 and chosen.layout.shares[1] < 0.5


def test_the_estimate_agrees_with_published_sizes():
    [cost] = planned("1x80@1000").ranks
    assert cost.weights == 50 * 2 * 5376 * (21504 + 7168 + 28672 + 14336)  # the headers' main linears


def test_a_clip_that_cannot_fit_is_refused_and_a_tight_one_is_flagged():
    with pytest.raises(H3Error, match=r"Even with its blocks streamed.*8\.0 GiB free. Make the clip smaller"):
        planned("1x8@90", tokens=200_000)
    assert "may run out" in planned("1x4@100").warnings[0] and not planned("1x6@100").warnings


def test_a_budget_that_cannot_be_kept_is_flagged_and_the_run_goes_on():
    chosen = planned("1x80@100", budgets=[GIB])
    assert "memory is set to 1.0 GiB" in chosen.warnings[0] and chosen.ranks[0].streamed_blocks == 50


def test_streaming_from_the_disk_is_flagged():
    assert "come from the disk" in planned("1x16@100", ram=16).warnings[0] and not planned("1x16@100", ram=32).warnings


def test_int8_matmuls_and_attention_take_their_own_rates():
    [card] = describe("1x80@1000", int8_ratio=4, attention_ratio=0.5).cards
    hardware = Hardware((replace(card, memory_rate=None),), 1, 1)
    [cost] = plan(Workload(PUBLISHED_DIT, STANDARD, 2, int8=True), hardware, ParallelConfig(), True).ranks
    assert (cost.time.attention, cost.time.linear) == pytest.approx((2.04 / 0.5, 1.45 / 4), rel=0.02)  # in PFLOP


def test_the_exchange_and_its_chunks_can_be_set_and_are_never_ignored():
    chosen = planned("2x80@400", parallel=ParallelConfig.checked(exchange="qkv", head_chunks=7))
    assert (chosen.layout.exchange, chosen.layout.head_chunks, chosen.warnings) == ("qkv", 7, ())
    assert "no effect" in planned("1x80@400", parallel=ParallelConfig.checked(exchange="input")).warnings[0]
    assert "only 7 head(s)" in planned("8x80@400", link=300, parallel=ParallelConfig.checked(head_chunks=8)).warnings[0]
    with pytest.raises(H3Error, match="the transformer is not an int8 file"):
        planned("2x80@400", parallel=ParallelConfig.checked(exchange="int8 input"))
    with pytest.raises(H3Error, match="exchange is 'heads'"):
        ParallelConfig.checked(exchange="heads")


def test_a_link_too_slow_to_help_is_flagged():
    assert "too slow to help" in planned("2x80@750", link=1).warnings[0]
    assert not planned("2x80@750", link=25).warnings


@pytest.mark.parametrize(
    ("count", "int8", "exchange", "head_chunks", "share"),
    [
        (2, False, "input", 4, (5376 + 3584) / (4 * 3584)),
        (2, True, "int8 input", 4, (5380 / 2 + 3584) / (4 * 3584)),
        (4, False, "qkv", 2, 1),
        (4, True, "int8 input", 2, (5380 / 2 + 1792) / (4 * 1792)),
        (8, True, "qkv", 1, 1),
    ],
)
def test_ulysses_takes_the_exchange_with_the_fewest_bytes(count, int8, exchange, head_chunks, share):
    work, cards = Workload(PUBLISHED_DIT, 37_968, 2, int8=int8), describe(f"{count}x80@400")
    chosen, packed = (plan(work, cards, ParallelConfig(ulysses=count, exchange=way), False) for way in (None, "qkv"))
    assert (chosen.layout.exchange, chosen.layout.head_chunks) == (exchange, head_chunks)
    assert chosen.ranks[0].sent / packed.ranks[0].sent == pytest.approx(share)
