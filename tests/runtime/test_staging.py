"""The pinned uploader, with a CPU standing in for the card. tests/simulated checks its streams for races."""

from unittest import mock

import pytest
import torch

from h3_core.runtime import staging


@pytest.fixture
def events(monkeypatch):
    empty = torch.empty
    monkeypatch.setattr(torch, "empty", lambda *size, pin_memory=False, **options: empty(*size, **options))
    monkeypatch.setattr(staging, "SLOT_BYTES", 256)
    monkeypatch.setattr(staging, "MIN_STAGED_BYTES", 64)
    return []


@pytest.mark.parametrize(
    ("source", "pieces"),
    [
        (torch.randn(33, 10), 6),  # 1320 bytes
        (torch.randn(33, 40).bfloat16()[:, 5:25], 6),  # a tensor-parallel shard: six rows of 40 bytes fill a slot
        (torch.randn(1, 1).expand(100, 1), 2),
        (torch.randn(3), 0),
        (torch.randn(2, 200)[:, :100], 0),  # one row is larger than a slot
    ],
)
def test_a_tensor_arrives_whole_and_a_slot_is_refilled_only_after_its_last_copy(events, source, pieces):
    def record_event():
        assert all(event.synchronize.called for event in events[:-1])  # only the other slot's copy may be under way
        events.append(mock.Mock())
        return events[-1]

    target = torch.zeros(source.shape, dtype=source.dtype)
    staging.PinnedUploader(record_event)(target, source)
    assert target.equal(source) and len(events) == pieces
