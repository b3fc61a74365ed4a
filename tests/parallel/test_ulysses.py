"""Ulysses' three exchanges, in waves. Members are threads here, so that their devices can claim int8 kernels."""

import os
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from safetensors.torch import load_file

from h3_core import Lora
from h3_core.attention.backends import sdpa
from h3_core.checkpoint.checkpoint import open_checkpoint
from h3_core.parallel.comm import shm, shm_barrier
from h3_core.parallel.comm.communicator import SingleRank
from h3_core.parallel.layout import INPUT, INT8_INPUT, QKV, Layout
from h3_core.parallel.mesh import Mesh
from h3_core.planner.cost_model import Card, Hardware, Workload, estimate
from h3_core.runtime.devices import Device, QuantKernels
from support import difference, layouts, quantise
from support.formula import relative_error
from support.forward import forward


class Watched(shm.ShmCommunicator):
    def all_to_all_async(self, send, send_sizes, receive_sizes):
        self.events.append("send")
        self.sent += (sum(send_sizes) - send_sizes[self.rank]) * send.itemsize
        arrival = super().all_to_all_async(send, send_sizes, receive_sizes)
        return lambda: self.events.append("wait") or arrival()


@pytest.fixture
def together(tmp_path):
    def member(checkpoint, layout, options, rank):
        meet = partial(
            shm_barrier.ShmBarrier, rank, layout.size, f"h3-test-{os.getpid()}", b"key", scratch=tmp_path, seconds=30
        )
        link = Watched(rank, layout.size, Device("cpu"), meet)
        link.events, link.sent = [], 0

        def attend(*arguments):
            link.events.append("attend")
            return sdpa.plain(*arguments)

        mesh = Mesh(layout, rank, SingleRank(), link, SingleRank())
        return *forward(checkpoint, attend, 131, torch.float32, torch.device("cpu"), mesh=mesh, **options), link

    def run(checkpoint, layout, **options):
        with ThreadPoolExecutor(layout.size) as threads:
            video, audio, links = zip(
                *threads.map(partial(member, checkpoint, layout, options), range(layout.size)), strict=True
            )
        return (torch.cat(video), torch.cat(audio)), links

    return run


@pytest.mark.parametrize(
    ("exchange", "order"),
    [
        (QKV, "send send wait attend send send wait attend send wait attend send wait wait wait"),
        (INPUT, "send wait attend send attend send attend send wait wait wait"),
    ],
)
def test_a_wave_is_under_way_while_another_is_attended_to(together, checkpoint, exchange, order):
    _, links = together(checkpoint, Layout(1, 2, 1, (1.0, 1.0), exchange, 3))
    assert all(link.events == order.split() * checkpoint.dit.blocks for link in links)


@pytest.mark.parametrize("shares", [(1.0, 1.0), (2.0, 1.0, 3.0)], ids=str)
def test_an_int8_layers_input_travels_in_int8_and_the_result_is_one_ranks(together, single_files, tmp_path, shares):
    """Only q, k and v are quantised: rounding in the other layers would magnify the last bits of theirs."""
    tensors = quantise.file(load_file(single_files["model"]), {r"blocks\.\d\.attn\.qkv_proj": "int8"})[0]
    checkpoint = open_checkpoint(layouts.save(tmp_path / "int8.safetensors", tensors), {})
    alone = partial(forward, checkpoint, sdpa.plain, 131, torch.float32, torch.device("cpu"))
    layout = Layout(1, len(shares), 1, shares, INT8_INPUT, 2)
    ours, links = together(checkpoint, layout, has=QuantKernels.INT8)
    rounding = min(map(relative_error, alone(), alone(has=QuantKernels.INT8)))
    assert max(map(relative_error, ours, alone(has=QuantKernels.INT8))) < rounding / 4
    planned = estimate(layout, Workload(checkpoint.dit, 131, 4), Hardware((Card("", None, 1.0),) * 3, 1, 1))
    assert [link.sent for link in links] == [cost.sent for cost in planned.ranks]

    lora = [
        Lora(layouts.save(tmp_path / "lora.safetensors", {"blocks.1.attn.qkv_proj.diff": torch.ones(768, 64) / 50}))
    ]
    patched, more = together(checkpoint, layout, has=QuantKernels.INT8, loras=lora)  # that block's input travels whole
    assert max(map(relative_error, patched, alone(lora, has=QuantKernels.INT8))) < rounding / 4
    assert more[0].sent > links[0].sent and difference(patched, ours) > 0.01
