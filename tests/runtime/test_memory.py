import pytest

from h3_core import H3Error
from h3_core.runtime.memory import CHUNK_TOKENS, budgets, chunks


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (None, ()),
        (" Auto ", ()),
        (14, (14 * 2**30,)),
        (2**-20, (1024,)),
        (5_000_000, (5_000_000,)),
        ("1.5 GiB", (3 * 2**29,)),
        ("500MB, 22g", (500_000_000, 22 * 2**30)),
        ([8, "300B"], (8 * 2**30, 300)),
    ],
)
def test_a_budget_may_be_written_as_people_write_sizes(given, expected):
    assert budgets(given) == expected


@pytest.mark.parametrize("given", [0, -4, True, float("nan"), float("inf"), "lots", "12 apples", "8,", "50%", [], {}])
def test_anything_else_is_refused(given):
    with pytest.raises(H3Error, match="Give a size like"):
        budgets(given)


@pytest.mark.parametrize("rows", [0, 1, CHUNK_TOKENS, CHUNK_TOKENS + 1, 37_966])
def test_chunks_cover_every_row_once_and_are_even(rows):
    runs = [range(rows)[chunk] for chunk in chunks(rows)]
    assert [row for run in runs for row in run] == list(range(rows))
    assert max(map(len, runs)) <= min(CHUNK_TOKENS, min(map(len, runs)) + 1)
