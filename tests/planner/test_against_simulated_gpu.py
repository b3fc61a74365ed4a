"""The planner's memory and time against real workers on simulated cards, with the default int8 transformer's blocks.

The simulator's times are estimates too, from a replay of every kernel and copy. They share no formula with the planner.
"""

import re
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

from h3_core import H3, Lora, SparseConfig
from h3_core.engine.execution import ExecutionConfig
from h3_core.engine.params import SamplingParams
from h3_core.engine.workload import ModelSummary, sparse_shares
from h3_core.geometry import resolve_shape
from h3_core.inputs.control import EncodedControl
from h3_core.model.conditioning import Conditioning
from h3_core.planner import search
from h3_core.planner.cost_model import estimate
from h3_core.planner.search import SLACK, ParallelConfig
from support import controlnets
from support.holes import published, write_hollow
from support.simulated_gpu import Machine, estimated_seconds, jobs, simulate

BLOCKS = 4
PROMPT = Conditioning(torch.zeros(256, 5120), torch.ones(256, dtype=torch.long))
SHAPE = resolve_shape(**jobs.CLIP)


def write_first_blocks(file, folder):
    header = published(Path(file).stem)

    def is_kept(name):
        block = re.search(r"blocks\.(\d+)\.", name)
        return not block or int(block[1]) < BLOCKS

    tensors = {name: tensor for name, tensor in header["tensors"].items() if is_kept(name)}
    return write_hollow(folder / file, tensors, header["metadata"])


class Comparison(NamedTuple):
    planned: object  # the first rank's RankCost
    peak_bytes: int
    seconds: float


@contextmanager
def comparisons_on(machine, folder):
    """Gives a function that plans a step with some settings, and then runs it."""
    transformer = write_first_blocks(jobs.TRANSFORMER, folder)
    turbo = Lora(write_first_blocks(jobs.TURBO_LORA, folder))
    with simulate(machine) as simulation, H3.load(transformer, devices=machine.devices) as loaded:

        def compare(attention="auto", lora=False, layout=None, controlnet=None, **sampling):
            execution = ExecutionConfig(ParallelConfig.checked(**layout or {}), attention)
            h3 = H3(loaded.checkpoint, loaded.pool, execution, progress=False)
            if controlnet:
                file = write_hollow(folder / controlnet, controlnets.true_size(3, int8=controlnet == "int8"))
                sampling["controls"] = [EncodedControl(file, torch.zeros(1, 49, *SHAPE.latent_size))] * 2
            params = h3.sampling(SamplingParams(steps=2, loras=[turbo] if lora else None, **sampling))
            records = []
            h3.sample(PROMPT, SHAPE, params, on_step=lambda step: records.append(simulation.latest()))

            run = params.summary(PROMPT.segments(SHAPE))
            with h3.pool.use() as workers:
                kernels, work, hardware = execution.assess(workers, ModelSummary.of(h3.checkpoint), run)
            # The simulated clock ignores the link, so the pool's own measurement of it means nothing.
            hardware = replace(hardware, link=machine.link_rate)
            layout = search.plan(work, hardware, execution.parallel, kernels.supports_ring).layout
            second_step = work.at_sparse_share(sparse_shares(work.pattern, params.schedule.sigmas, BLOCKS)[1])
            planned = estimate(layout, second_step, hardware).ranks[0]
            return Comparison(planned, records[1].on_card(0).peak_bytes, estimated_seconds(records[1], machine))

        yield compare


@pytest.fixture(scope="module")
def one_card(tmp_path_factory):
    with comparisons_on(Machine("RTX 4090"), tmp_path_factory.mktemp("models")) as compare:
        yield compare


@pytest.fixture(scope="module")
def two_cards(tmp_path_factory):
    machine = Machine("RTX 5060 Ti", cards=2, windows=True, link_rate=4.8e9)
    with comparisons_on(machine, tmp_path_factory.mktemp("models")) as compare:
        yield compare


def assert_memory_is_covered_without_much_to_spare(comparison):
    planned = comparison.planned
    assert comparison.peak_bytes <= planned.memory
    assert planned.activations < SLACK * (comparison.peak_bytes - planned.weights)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"lora": True},
        {"attention": "int8"},
        {"attention": "fast"},
        {"sparse": SparseConfig()},
        {"attention": "fast", "controlnet": "int8"},
    ],
    ids=["exact", "lora", "int8", "fast", "sol beside exact", "two controls"],
)
def test_one_cards_step_is_planned_as_it_is_simulated(one_card, settings):
    comparison = one_card(**settings)
    assert_memory_is_covered_without_much_to_spare(comparison)
    assert comparison.planned.seconds == pytest.approx(comparison.seconds, rel=0.05)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"attention": "fast", "lora": True},
        {"attention": "int8", "layout": {"exchange": "input"}},
        {"attention": "int8", "layout": {"head_chunks": 1}},
        {"layout": {"ring": 2}},
        {"layout": {"tensor": 2}},
        {"controlnet": "bf16"},
    ],
    ids=["int8 input", "fast with a lora", "input", "one chunk", "ring", "tensor", "two bf16 controls"],
)
def test_two_cards_step_is_planned_as_it_is_simulated(two_cards, settings):
    comparison = two_cards(**settings)
    assert_memory_is_covered_without_much_to_spare(comparison)
    assert comparison.planned.seconds == pytest.approx(comparison.seconds, rel=0.1)


def test_the_qkv_exchange_stays_within_its_plan_and_one_more_chunk(two_cards):
    """When the transport frees a chunk depends on the scheduling of real threads, so the peak varies."""
    comparison = two_cards(attention="int8", layout={"exchange": "qkv"})
    chunk_bytes = 2 * 3 * jobs.TOKENS * 7 * 128 * 2  # q, k and v of seven heads, as sent and as received
    assert comparison.peak_bytes <= comparison.planned.memory + chunk_bytes
    assert comparison.planned.seconds == pytest.approx(comparison.seconds, rel=0.1)
