"""One clip on each card, or all cards on each clip: for the default files on described cards, and on a real pool."""

import pytest

from h3_core.cli.plan.described import describe
from h3_core.cli.plan.models import PUBLISHED_SETS
from h3_core.engine.batch_plan import plan_batch
from h3_core.engine.workload import RunSummary
from h3_core.geometry import resolve_shape
from h3_core.inputs.conditions import prepare_inputs
from h3_core.planner import batch, search
from h3_core.planner.job_time import Job
from support import runs

DEFAULT = PUBLISHED_SETS["default"]


def planned(cards, clips, seconds=5, **hardware):
    shape = resolve_shape(seconds=seconds)
    work = DEFAULT.transformer.workload(2, RunSummary([256, shape.audio_tokens, shape.grid]))
    job = Job(shape, DEFAULT.networks, DEFAULT.file_bytes, 256, [], [], sparse_shares=[0.0] * 4, cache=None)
    hardware = describe(cards, **hardware)
    return batch.compare(job, search.plan(work, hardware, search.ParallelConfig(), True), work, hardware, clips)


def test_over_a_slow_link_each_card_makes_clips_of_its_own():
    plan = planned("2x24@165", clips=8, link=3)
    assert plan.per_device and plan.seconds_apart < plan.seconds_together


def test_cards_work_together_if_one_would_idle_through_the_last_clip():
    three, four = (planned("2x24@165", clips) for clips in (3, 4))
    assert not three.per_device and three.seconds_apart == four.seconds_apart


def test_a_faster_card_takes_more_of_the_clips():
    fast, slow = (planned(f"2x32@{tflops}", clips=2).seconds_apart for tflops in (200, 80))
    assert 2 * fast < slow < 3 * fast
    assert planned("1x32@200,1x32@80", clips=4).seconds_apart == pytest.approx(3 * fast)


def test_cards_work_together_if_one_cannot_hold_a_clip():
    plan = planned("2x8@100", clips=8, seconds=15, link=3)
    assert not plan.per_device and plan.seconds_apart is None and "cannot hold a clip" in plan.reason


def test_cards_work_together_if_each_alone_would_stream_from_the_disk():
    assert planned("2x16@100", clips=8, link=3, ram=64).per_device
    assert "from the disk" in planned("2x16@100", clips=8, link=3, ram=4).reason


def test_a_pool_is_measured_unless_the_answer_is_plain(pools, checkpoint):
    inputs = prepare_inputs(None, width=96, height=64, frames=22)

    def plan(h3, clips=4):
        return plan_batch(h3.pool, h3.execution, runs.settled(h3), inputs, clips)

    h3 = runs.on(pools(2), checkpoint)
    assert plan(h3).seconds_apart > 0 and plan(h3).seconds_together > 0
    assert "cannot hold a clip" in plan(runs.on(pools(2), checkpoint, memory="64KiB")).reason
    for plain in (plan(h3, clips=1), plan(runs.on(pools(1), checkpoint)), plan(runs.on(pools(2), checkpoint, ring=2))):
        assert not plain.per_device and plain.seconds_together is None
