"""The job that most users run, from the command line and at true size, on two simulated cards of 16 GB."""

import contextlib
import io
import json
from types import SimpleNamespace

import av
import pytest

from h3_core import cli
from support.simulated_gpu import Machine, jobs, races, simulate

STEPS = 2  # a dense step and a sparse one; the Turbo LoRA's other two would repeat the second


@pytest.fixture(scope="module", params=["Linux", "Windows"])
def job(request, tmp_path_factory):
    machine = Machine("RTX 5060 Ti", cards=2, windows=request.param == "Windows")
    models = jobs.write_models(tmp_path_factory.mktemp("models"))
    output = models / "clip.mp4"
    options = {"model": models, "lora": models / jobs.TURBO_LORA, "prompt": jobs.PROMPT, "output": output} | jobs.CLIP
    arguments = [f"--{name}={value}" for name, value in options.items()]
    with simulate(machine) as simulation, contextlib.redirect_stdout(io.StringIO()) as printed:
        assert not cli.main(["generate", "--fast", f"--steps={STEPS}", *arguments])
        record = simulation.whole()
    report = json.loads(printed.getvalue().splitlines()[0])
    return SimpleNamespace(machine=machine, record=record, report=report, output=output)


def test_it_writes_the_clip_on_both_cards(job):
    assert (job.report["tokens"], job.report["forwards"]) == (jobs.TOKENS, STEPS)
    assert (job.report["layout"]["ulysses"], job.report["transport"]) == (2, "host")
    with av.open(job.output) as clip:
        video = clip.streams.video[0]
        assert (video.width, video.height, video.frames, len(clip.streams.audio)) == (1344, 768, 124, 1)


def test_memory_never_runs_out(job):
    """A worker survives a shortage by offloading more, so a finished clip does not show this."""
    assert job.record.shortages == 0
    assert job.report["restarts"] == 0


def test_no_call_reaches_a_fallback(job):
    assert not job.record.fallbacks
    assert job.record.int8_operations() >= 2 * jobs.TOKENS * jobs.BLOCK_WEIGHTS * jobs.BLOCKS * STEPS


def test_the_transformer_attends_with_int8_and_sol(job):
    """Trials and the other networks make up the rest."""
    attention = [work for work in job.record.work if work.kind == "attention"]
    dense_step = 4 * jobs.TOKENS**2 * 7168 * jobs.BLOCKS
    for backend, steps in (("kitchen int8", 1), ("kitchen sol", STEPS - 1)):
        assert sum(work.operations for work in attention if work.backend == backend) >= steps * dense_step


def test_the_int8_decoder_attends_with_int8_too(job):
    attention = [work for work in job.record.work if work.kind == "attention" and "decoder.py" in work.source]
    assert {work.backend for work in attention} == {"kitchen int8"}


def test_block_offload_and_the_host_transport_do_not_race(job):
    assert min(job.report["streamed_blocks"]) > 0
    assert races(job.record, job.machine) == []
