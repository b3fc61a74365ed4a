import pytest

from h3_core import H3Error
from h3_core.architecture import PUBLISHED_DIT
from h3_core.commands.plan import describe
from h3_core.parallel.planner import GIB, Wishes, Workload, plan

STANDARD = 37_966  # tokens of 1344x768, 124 frames


def planned(cards, rows=STANDARD, ring_allowed=True, wishes=None, **links):
    work = Workload(PUBLISHED_DIT, rows, 2, int(4.5 * GIB))
    return plan(work, describe(cards, **links), wishes or Wishes(), ring_allowed)


def degrees(estimate):
    return estimate.layout.tensor, estimate.layout.ulysses, estimate.layout.ring


@pytest.mark.parametrize(
    ("cards", "options", "expected"),
    [
        ("8x80@750", {"link": 350}, (1, 8, 1)),  # a fast link: Ulysses
        ("2x96@400", {"link": 12}, (1, 1, 2)),  # a slow one: Ring hides it behind attention
        ("2x96@400", {"link": 12, "ring_allowed": False}, (1, 2, 1)),
        ("2x32@209", {"link": 25}, (2, 1, 1)),  # no room for a replica
        ("4x32@209", {"link": 300}, (2, 2, 1)),  # no more slicing than memory demands
        ("4x16@90", {"link": 12}, (4, 1, 1)),
        ("16x80@750", {"link": 350, "machines": 2, "network": 10}, (1, 8, 2)),  # Ring crosses the network
        ("8x80@750", {"link": 350, "wishes": Wishes(tensor=2)}, (2, 4, 1)),
    ],
)
def test_the_layout_follows_memory_and_links(cards, options, expected):
    assert degrees(planned(cards, **options)) == expected


def test_a_longer_clip_trades_speed_for_room():
    assert degrees(planned("2x48@165", link=50))[0] == 1
    assert degrees(planned("2x48@165", rows=110_000, link=50))[0] == 2


def test_more_devices_than_heads_bring_in_ring():
    assert degrees(planned("64x80@750", link=1e6))[2] > 1


def test_a_faster_card_gets_a_larger_share():
    assert planned("1x80@200,1x80@100", link=50).layout.shares == (1.0, 0.5)
    assert planned("1x80@200,1x80@100", wishes=Wishes(shares=(1.0, 1.0))).layout.shares == (1.0, 1.0)


def test_a_smaller_card_gets_less_when_memory_binds():
    chosen = planned("1x48@100,1x20@100")
    assert degrees(chosen) == (2, 1, 1) and chosen.load <= 1 and chosen.layout.shares[1] < 0.5


def test_the_estimate_agrees_with_published_sizes_and_work():
    [cost] = planned("1x80@1000").ranks
    assert cost.weights - int(4.5 * GIB) == 50 * 2 * 5376 * (21504 + 7168 + 28672 + 14336)  # the headers' main linears
    assert cost.seconds * 0.8 == pytest.approx(2.04 + 1.45, rel=0.02)  # PFLOP of attention and linears


def test_weights_that_cannot_fit_are_refused_and_a_tight_clip_is_flagged():
    with pytest.raises(H3Error, match=r"22\.4 GiB a device under TP 2.*16\.0 GiB free"):
        planned("2x16@90")
    assert "run out of memory" in planned("1x42@100").warnings[0]


def test_a_link_too_slow_to_help_is_flagged():
    assert "too slow to help" in planned("2x80@750", link=1).warnings[0]
    assert not planned("2x80@750", link=25).warnings
