"""Resident and streamed blocks in this process, where every read of the files can be watched."""

import threading
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import pairwise
from types import SimpleNamespace

import pytest
import torch

from h3_core import CacheConfig, Lora
from h3_core.architecture import Part
from h3_core.cache.block_cache import StepCache
from h3_core.model.dit import offloaded_blocks
from h3_core.ops.lora import LoraLinear
from h3_core.parallel.tensor_parallel import TPShard
from h3_core.weights.key_maps import FusedOrder
from h3_core.weights.loader import Inventory, OnDisk, Weights
from h3_core.weights.offload import OffloadedBlocks, size_of
from support import layouts
from support.forward import Watched, patches

CPU, META = torch.device("cpu"), torch.device("meta")
BLOCK = 4 * 10 * 10  # bytes


class Numbered(Inventory):
    """Each block is one matrix. Those read by another thread are logged as streamed."""

    def __init__(self):
        super().__init__(FusedOrder.STACKED, FusedOrder.STACKED, {})
        self.loaded, self.streamed, self.arrived = [], [], threading.Condition()

    def read(self, name, shape):
        with self.arrived:
            (self.loaded if threading.current_thread() is threading.main_thread() else self.streamed).append(
                int(name.partition(".")[0])
            )
            self.arrived.notify_all()
        return torch.full(shape, float(name.partition(".")[0]))


def stack(blocks, **options):
    source = Numbered()
    made = OffloadedBlocks(Weights(source, CPU, torch.float32, **options), 20, lambda own: own.linear("a", 10, 10))
    made.measure()
    source.loaded.clear()
    made.fill(blocks * BLOCK)
    return made, source


@pytest.mark.parametrize(("room", "resident"), [(0, 0), (2, 0), (3, 1), (12, 10), (19, 17), (20, 20)])
def test_as_many_stay_as_leave_room_for_two_in_passing(room, resident):
    (blocks, source), seen = stack(room), []
    seen += [(index, int(blocks[index].weight[0, 0])) for index in blocks.prefetched()]
    assert seen == [(index, index) for index in range(20)] and blocks.held == resident * BLOCK
    assert len(source.loaded) == resident and sorted(source.loaded + source.streamed) == list(range(20))


def test_streamed_blocks_lie_between_resident_ones():
    blocks, source = stack(17)
    list(blocks.prefetched())
    assert len(source.streamed) == 5 and min(b - a for a, b in pairwise([-1, *source.streamed])) > 1


def test_the_next_block_arrives_during_this_one_and_no_later_one_does():
    blocks, source = stack(0)

    for index in blocks.prefetched():
        with source.arrived:
            assert source.arrived.wait_for(lambda index=index: len(source.streamed) >= min(index + 2, 20), 30)
            assert source.streamed == list(range(min(index + 2, 20)))


def test_a_copy_waits_for_all_work_on_the_block_whose_memory_it_may_be_given():
    events, waited_for = [], []

    def side_stream():
        queued = list(events)

        @contextmanager
        def context():
            waited_for.append(queued)
            yield

        return context

    for index in stack(0, side_stream=side_stream)[0].prefetched():
        events.append(index)
    assert waited_for == [list(range(index - 1)) for index in range(20)]


def test_a_reused_step_transfers_nothing_that_it_skips():
    (blocks, source), cache = stack(0), StepCache(CacheConfig(fn=2, bn=1, mask="10"), (0, 1, 1), None)
    for step, expected in enumerate((list(range(20)), [0, 1, 19])):
        source.streamed.clear()
        for run in cache.schedule(step, 20, torch.zeros(2, 1)):
            list(blocks.prefetched(run))
        assert source.streamed == expected


def test_the_blocks_that_a_cache_always_runs_are_the_first_to_stay():
    assert stack(5)[1].loaded == [0, 1, 19]


def test_another_budget_reads_only_the_blocks_that_it_adds():
    blocks, source = stack(12)
    blocks.shrink(7 * BLOCK)
    assert blocks.held == 7 * BLOCK
    blocks.fill(14 * BLOCK)
    assert len(source.loaded) == 10 + 5 and len(set(source.loaded)) == 12


def test_a_failed_transfer_is_raised_where_the_block_was_wanted():
    blocks, source = stack(0)
    source.read = lambda name, shape: 1 / 0
    with pytest.raises(ZeroDivisionError):
        list(blocks.prefetched())


def test_changing_loras_moves_no_base_weight(checkpoint, lora):
    weights = Weights(Watched(checkpoint.components[Part.DIT]), META, torch.float32)
    blocks, seen = offloaded_blocks(checkpoint.dit, weights, TPShard.whole(checkpoint.dit)), []
    for loras in ([], [lora], [replace(lora, strength=0.5)], [replace(lora, strength=0.5)], []):
        blocks.patch(patches(checkpoint, *loras))
        blocks.fill()
        seen.append(blocks[1])
    assert [isinstance(block.mlp.fc2, LoraLinear) for block in seen] == [False, True, True, True, False]
    assert seen[0].mlp.fc2 is seen[1].mlp.fc2.base is seen[2].mlp.fc2.base is seen[4].mlp.fc2 and seen[2] is seen[3]


def test_a_part_of_a_diagonal_lora_holds_only_its_own_ranks(checkpoint, tmp_path):
    halves = {"lora_A": torch.ones(12, 64), "lora_B": torch.block_diag(*torch.ones(3, 256, 4))}
    path = layouts.save(
        tmp_path / "a.safetensors", {f"blocks.0.attn.qkv_proj.{n}.weight": x for n, x in halves.items()}
    )
    weights = Weights(
        OnDisk(checkpoint.components[Part.DIT]), CPU, torch.float32, patches=patches(checkpoint, Lora(path))
    )
    assert weights.qkv("blocks.0.attn.qkv_proj", 64, 8, 32).layer.joint_low_rank().ranks == [4] * 3


def test_a_narrower_file_is_not_widened_on_the_device():
    """A card without bfloat16 computes in float32, and would otherwise hold twice the file."""
    source = Numbered()
    source.read = lambda name, shape: torch.ones(shape, dtype=torch.bfloat16)
    layer = Weights(source, META, torch.float32).linear("a", 10, 10)
    assert layer.weight.dtype is torch.bfloat16 and layer(torch.ones(3, 10, device=META)).dtype is torch.float32


def test_a_blocks_size_counts_every_tensor_that_it_holds_once():
    x, y, z = torch.zeros(3), torch.zeros(5), torch.zeros(7)
    assert size_of(SimpleNamespace(a=[x, x], b={"y": y}, c=partial(torch.add, other=z))) == 4 * 15
