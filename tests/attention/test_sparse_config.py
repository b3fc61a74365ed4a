"""SparseConfig checks its own values."""

import math

import pytest

from h3_core import H3Error, SparseConfig


@pytest.mark.parametrize(
    ("given", "blocks"),
    [("0, 1, 47-49", (0, 1, 47, 48, 49)), ("5 - 3 3", (3, 4, 5)), (" ", ()), ([2, 0, 2], (0, 2)), (range(2), (0, 1))],
)
def test_dense_blocks_are_numbers_or_text(given, blocks):
    assert SparseConfig(dense_blocks=given) == SparseConfig(dense_blocks=blocks)
    assert SparseConfig(dense_blocks=given).dense_blocks == blocks


@pytest.mark.parametrize(
    "settings",
    [
        {"method": "sol-attn"},
        {"tau": -1},
        {"tau": math.nan},
        {"keep": 0},
        {"keep": 10},
        {"start": -0.1},
        {"start": 0.6, "end": 0.5},
        {"end": 1.5},
        {"dense_blocks": "first"},
        {"dense_blocks": "-1"},
        {"dense_blocks": [1.5]},
        {"dense_blocks": 3},
        {"min_tokens": -1},
        {"extra_tokens": 100},
        {"extra_tokens": 320},
        {"sinks": True},
    ],
    ids=str,
)
def test_a_bad_value_is_refused_by_name(settings):
    with pytest.raises(H3Error, match=next(iter(settings))):
        SparseConfig(**settings)
