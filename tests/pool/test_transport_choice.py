from dataclasses import replace

import pytest

from h3_core import H3Error
from h3_core.pool.joining import transport_for
from h3_core.runtime.devices import DeviceFacts


def cards(*names, **changes):
    return [replace(DeviceFacts(name, "card", 100.0, True, True, names), **changes) for name in names]


@pytest.mark.parametrize(
    ("facts", "machines", "expected"),
    [
        (cards("cuda:0", "cuda:1"), (0, 0), "nccl"),
        (cards("npu:0", "npu:1"), (0, 0), "hccl"),
        (cards("cpu", "cpu", peers=()), (0, 0), "gloo"),
        (cards("cuda:0", "cuda:1", has_library=False), (0, 0), "host"),  # Windows
        (cards("cuda:0", "cuda:1", peers=()), (0, 0), "host"),  # most consumer cards
        (cards("cuda:0", "cuda:0"), (0, 0), "host"),
        (cards("cuda:0", "cuda:0", peers=()), (0, 1), "nccl"),  # one card on each machine
    ],
)
def test_auto_takes_the_library_only_where_it_works_well(facts, machines, expected):
    assert transport_for("auto", facts, machines) == expected


def test_nccl_by_name_needs_no_peer_access_but_cannot_share_a_card():
    assert transport_for("nccl", cards("cuda:0", "cuda:1", peers=()), (0, 0)) == "nccl"
    with pytest.raises(H3Error, match=r"two ranks on one device\. Use transport=host"):
        transport_for("nccl", cards("cuda:0", "cuda:0"), (0, 0))
