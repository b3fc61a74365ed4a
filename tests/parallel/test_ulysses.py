"""Ulysses' three exchanges, in waves. Members are threads here, so that their devices can claim int8 kernels."""

import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import pytest
import torch
from safetensors.torch import load_file

from h3_core import Lora
from h3_core.attention.backends import sdpa
from h3_core.checkpoint.checkpoint import open_checkpoint
from h3_core.ops import reference
from h3_core.ops.reference import REFERENCE_OPS, Ops
from h3_core.parallel.comm import shm, shm_barrier
from h3_core.parallel.comm.communicator import SingleRank
from h3_core.parallel.layout import INPUT, INT8_INPUT, QKV, Layout
from h3_core.parallel.mesh import Mesh
from h3_core.planner.cost_model import estimate
from h3_core.planner.hardware import Card, Hardware
from h3_core.planner.workload import Workload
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

        def logged(event, operation):
            return lambda *arguments: link.events.append(event) or operation(*arguments)

        ops = options.get("ops", REFERENCE_OPS)
        options = options | {
            "ops": replace(ops, swiglu=logged("feed", ops.swiglu), rms_rope_=logged("rotate", ops.rms_rope_))
        }
        mesh = Mesh(layout, rank, SingleRank(), link, SingleRank())
        return *forward(checkpoint, attend, 131, torch.float32, torch.device("cpu"), mesh=mesh, **options), link

    def run(checkpoint, layout, **options):
        with ThreadPoolExecutor(layout.size) as threads:
            video, audio, links = zip(
                *threads.map(partial(member, checkpoint, layout, options), range(layout.size)), strict=True
            )
        return (torch.cat(video), torch.cat(audio)), links

    return run


def outstanding_during(events, work):
    """How many transfers had been started and not waited for, at each event of this kind."""
    return [
        events[:index].count("send") - events[:index].count("wait")
        for index, event in enumerate(events)
        if event == work
    ]


@pytest.mark.parametrize("exchange", [QKV, INPUT])
def test_a_transfer_is_under_way_during_attention_and_during_the_feed_forward(together, checkpoint, exchange):
    _, links = together(checkpoint, Layout(1, 2, 1, (1.0, 1.0), exchange, 3))
    for link in links:
        attending, feeding = (outstanding_during(link.events, work)[-3:] for work in ("attend", "feed"))
        assert all(attending[1:]) and (attending[0] or exchange == INPUT)  # a gathered input has arrived by then
        assert feeding == [2, 1, 0]


def test_a_gathered_input_is_projected_while_the_rest_of_it_travels(together, checkpoint):
    _, links = together(checkpoint, Layout(1, 2, 1, (1.0, 1.0), INPUT, 3))
    assert all(outstanding_during(link.events, "rotate")[-6:] == [3, 3, 3, 2, 1, 0] for link in links)


@pytest.fixture(scope="module")
def int8_qkv(single_files, tmp_path_factory):
    """Only q, k and v are quantised: rounding in the other layers would magnify the last bits of theirs."""
    tensors = quantise.file(load_file(single_files["model"]), {r"blocks\.\d\.attn\.qkv_proj": "int8"})[0]
    return open_checkpoint(layouts.save(tmp_path_factory.mktemp("int8") / "int8.safetensors", tensors), {})


def qkv_lora(path, kind):
    generator = torch.Generator().manual_seed(0)
    shapes = {"low rank": {"lora_A.weight": (4, 64), "lora_B.weight": (768, 4)}, "full": {"diff": (768, 64)}}[kind]
    tensors = {
        f"blocks.{block}.attn.qkv_proj.{name}": torch.randn(shape, generator=generator) / 8
        for block in range(3)
        for name, shape in shapes.items()
    }
    return [Lora(layouts.save(path / "lora.safetensors", tensors))]


@pytest.mark.parametrize("shares", [(1.0, 1.0), (2.0, 1.0, 3.0)], ids=str)
@pytest.mark.parametrize("ops", [REFERENCE_OPS, Ops(int8_matmul=reference.int8_matmul)], ids=["again", "once"])
@pytest.mark.parametrize(("lora", "rank"), [(None, 0), ("low rank", 3 * 4), ("full", None)])
def test_an_int8_layers_input_travels_in_int8_and_the_result_is_one_ranks(
    together, int8_qkv, tmp_path, shares, ops, lora, rank
):
    """A LoRA's low-rank activations travel with it. One that adds a full matrix needs the input whole."""
    loras = qkv_lora(tmp_path, lora) if lora else []
    alone = partial(forward, int8_qkv, sdpa.plain, 131, torch.float32, torch.device("cpu"))
    layout = Layout(1, len(shares), 1, shares, INT8_INPUT, 2)
    ours, links = together(int8_qkv, layout, has=QuantKernels.INT8, loras=loras, ops=ops)
    expected = alone(loras, has=QuantKernels.INT8)
    rounding = min(map(relative_error, alone(loras), expected))
    assert max(map(relative_error, ours, expected)) < rounding / 4
    assert not lora or difference(expected, alone(has=QuantKernels.INT8)) > 0.01

    layout = layout if rank is not None else replace(layout, exchange=INPUT)
    work = Workload(int8_qkv.dit, 131, 4, qkv_lora_rank=rank or 0)
    for link, cost in zip(links, estimate(layout, work, Hardware((Card("", None, 1.0),) * 3, 1, 1)).ranks, strict=True):
        padding = 0 if rank is None else 16 * int8_qkv.dit.blocks * (len(shares) - 1)  # the second chunk's scales
        assert 0 <= link.sent - cost.sent <= padding
