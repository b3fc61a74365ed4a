import random

import pytest

from h3_core.parallel.layout import Layout, divide
from h3_core.planner.search import ParallelConfig, layouts


@pytest.mark.parametrize(
    ("total", "shares", "sizes"),
    [
        (56, [1] * 3, [19, 19, 18]),
        (56, [1] * 5, [12, 11, 11, 11, 11]),
        (10, [3, 2], [6, 4]),
        (3, [99, 1, 1], [1, 1, 1]),
    ],
)
def test_shares_are_proportional_and_never_empty(total, shares, sizes):
    assert [len(run) for run in divide(total, shares)] == sizes


def test_the_axes_are_orthogonal():
    layout = Layout(2, 2, 2, (1.0,) * 8)
    assert layout.groups("tensor") == ((0, 1), (2, 3), (4, 5), (6, 7))
    assert layout.groups("ulysses") == ((0, 2), (1, 3), (4, 6), (5, 7))
    assert layout.groups("ring") == ((0, 4), (1, 5), (2, 6), (3, 7))


@pytest.mark.parametrize("devices", [1, 2, 3, 5, 6, 8, 12, 16])
def test_every_row_head_and_channel_has_exactly_one_owner(devices):
    chance = random.Random(devices)
    for _ in range(10):
        rows, shares = chance.randrange(16, 50_000), tuple(chance.uniform(0.01, 5) for _ in range(devices))
        for layout in layouts(devices, 56, ParallelConfig(shares=shares)):
            assert [row for group in layout.groups("tensor") for row in layout.tokens(group[0], rows)] == list(
                range(rows)
            )
            for group in layout.groups("tensor"):
                assert [head for rank in group for head in layout.heads(rank, 56)] == list(range(56))
                assert [channel for rank in group for channel in layout.ffn(rank, 14336)] == list(range(14336))
                assert len({layout.tokens(rank, rows) for rank in group}) == 1
            for group in layout.groups("ring"):  # a ring passes keys of the same heads
                assert len({tuple(layout.ulysses_heads(rank, 56)) for rank in group}) == 1
            assert all(min(layout.ulysses_heads(rank, 56)) > 0 for rank in range(devices))
