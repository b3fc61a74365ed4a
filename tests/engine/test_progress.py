"""Whatever fails after the first step, the work is kept, and going on gives the same bits without repeating a step."""

import json
import shutil
from dataclasses import replace
from types import SimpleNamespace

import psutil
import pytest
import torch

from h3_core import H3, CacheConfig, H3Error, Latents, Lora
from h3_core.architecture import Part
from h3_core.checkpoint.checkpoint import open_checkpoint
from h3_core.engine import preflight
from h3_core.engine.stages import Stages
from h3_core.errors import WorkersLostError
from h3_core.latents import LatentsFile
from h3_core.media.writer import ClipWriter
from h3_core.planner import search
from h3_core.pool.pool import Pool
from support import difference, layouts, runs
from support.workers import Cancelled, pids

SMALL = {"width": 64, "height": 32, "frames": 5, "steps": 4, "sampler": "res_multistep"}


@pytest.fixture(scope="module")
def h3(pools, checkpoint):
    return runs.on(pools(2), checkpoint)


@pytest.fixture(scope="module")
def undisturbed(h3):
    steps = []
    return h3.generate("Cats", **SMALL, on_step=lambda index, latents: steps.append(latents)), steps


def stopping_after(last):
    def on_step(step):
        if step.index == last:
            raise Cancelled

    return on_step


def failing(error):
    def fail(*arguments, **options):
        raise error

    return fail


def exhaust_memory(*arguments, **options):
    torch.empty(2**60, dtype=torch.uint8)


# (after which step it strikes, what it replaces, by what, and the error that the user sees)
FAILURES = {
    "the last restart": (1, (Pool, "run_with_restarts"), failing(WorkersLostError("No more.")), WorkersLostError),
    "memory while sampling": (2, (Pool, "run_with_restarts"), failing(MemoryError()), H3Error),
    "Ctrl-C": (0, (Pool, "run_with_restarts"), failing(KeyboardInterrupt()), KeyboardInterrupt),
    "saving the latents": (3, (Latents, "save"), failing(H3Error("The disk is full.")), H3Error),
    "decoding the sound": (3, (Stages, "decode_audio"), failing(H3Error("NaN.")), H3Error),
    "memory while decoding": (3, (Stages, "stream_video"), exhaust_memory, H3Error),
    "a bug in the writer": (3, (ClipWriter, "add_frames"), failing(ZeroDivisionError()), ZeroDivisionError),
}


@pytest.mark.parametrize("failure", FAILURES)
def test_a_failure_at_any_stage_keeps_the_work(h3, undisturbed, monkeypatch, tmp_path, failure):
    (expected, by_step), (last, target, replacement, raised), seen = undisturbed, FAILURES[failure], []
    settings = SMALL | {"output": tmp_path / "cats.mp4", "save_latents": tmp_path / "cats.safetensors"}

    def on_step(index, latents):
        seen.append(index)
        if index == last:
            monkeypatch.setattr(*target, replacement)

    with pytest.raises(raised) as caught:
        h3.generate("Cats", **settings, on_step=on_step)
    monkeypatch.undo()
    assert difference(caught.value.latents, by_step[last]) == 0 and not (tmp_path / "cats.mp4").exists()

    clip = h3.generate("Cats", **settings, resume=caught.value.progress, on_step=lambda index, _: seen.append(index))
    assert seen == [0, 1, 2, 3] and (clip.report["forwards"], clip.report["resumed_steps"]) == (3 - last, last + 1)
    assert difference((clip.latents, clip.audio), (expected.latents, expected.audio)) == 0
    assert sorted(path.name for path in tmp_path.iterdir()) == ["cats.mp4", "cats.safetensors"]


def test_a_vae_that_is_removed_during_sampling_costs_no_step(pools, checkpoint, single_files, undisturbed, tmp_path):
    vae = tmp_path / "vae.safetensors"
    shutil.copy(single_files["video_vae"], vae)
    other = open_checkpoint(single_files["model"], {Part.VIDEO_VAE: vae}).components[Part.VIDEO_VAE]
    h3 = runs.on(pools(2), replace(checkpoint, components=checkpoint.components | {Part.VIDEO_VAE: other}))
    with pytest.raises(H3Error, match=r"vae\.safetensors") as caught:
        h3.generate("Cats", **SMALL, on_step=lambda *step: vae.unlink(missing_ok=True))
    assert difference(caught.value.latents, undisturbed[0].latents) == 0


def test_a_run_that_fails_again_before_its_next_step_still_has_its_progress(h3, monkeypatch):
    job = h3.check("Cats", **SMALL)
    with pytest.raises(Cancelled) as first:
        h3.run(job, stopping_after(1))
    monkeypatch.setattr(Pool, "run_with_restarts", failing(WorkersLostError("No more.")))
    with pytest.raises(H3Error) as second:
        h3.run(job, resume=first.value.progress)
    assert second.value.progress is first.value.progress
    with pytest.raises(H3Error, match="another job") as other:
        h3.run(h3.check("Dogs", **SMALL), resume=first.value.progress)
    assert other.value.latents is None


SOURCE = Latents(
    *(torch.randn(size, generator=torch.Generator().manual_seed(0)) for size in ((1, 24, 2, 2, 4), (1, 32, 2, 8)))
)
TAYLOR = CacheConfig(warmup=2, threshold=1, max_consecutive=1, taylor_order=2)
# (the settings, the step after which the run stops, and how many forwards restore the cache)
RUNS = {
    "a masked edit with guidance": (
        {"source": SOURCE, "denoise": 0.7, "mask": torch.linspace(0, 1, 64).expand(32, -1), "cfg": 2},
        1,
        0,
    ),
    "Cache-DiT, which judges each step": ({"steps": 10, "cache": CacheConfig(warmup=2, threshold=0.3)}, 2, 1),
    "Cache-DiT with derivatives and guidance": ({"steps": 10, "cache": TAYLOR, "cfg": 2}, 7, 2 * 3),
    "Spectrum": ({"steps": 10, "cache": CacheConfig(method="spectrum", mask="1110100101")}, 5, 4),
}


@pytest.mark.parametrize("name", RUNS)
def test_a_run_goes_on_from_its_file_to_the_same_bits(h3, tmp_path, name):
    settings, last, replayed = RUNS[name]
    job, file, seen = h3.check("Cats", **SMALL | settings), tmp_path / "run.safetensors", []
    expected, whole = h3.run(job)
    assert "cache" not in settings or last + 1 in whole["cached_steps"], "an empty cache would not show"
    with pytest.raises(Cancelled) as caught:
        h3.run(job, stopping_after(last), resume=file)
    assert difference(Latents.load(file), caught.value.latents) == 0

    latents, report = h3.run(job, lambda step: seen.append(step.index), resume=file)
    assert difference(latents, expected) == 0 and seen == list(range(last + 1, whole["steps"]))
    assert report["cached_steps"] == whole["cached_steps"]
    assert report["forwards"] == replayed + len(seen) * whole["forwards"] // whole["steps"]


def test_a_resumed_run_keeps_its_layout_though_the_planner_would_now_choose_another(h3, tmp_path, monkeypatch):
    job, file = h3.check("Cats", **SMALL), tmp_path / "run.safetensors"
    expected, whole = h3.run(job)
    with pytest.raises(Cancelled):
        h3.run(job, stopping_after(1), resume=file)
    plan = search.plan

    def prefer_ring(work, hardware, fixed, *others):
        return plan(work, hardware, fixed if fixed.ring else replace(fixed, ring=2), *others)

    monkeypatch.setattr(search, "plan", prefer_ring)
    assert h3.run(job)[1]["layout"] != whole["layout"]
    latents, report = h3.run(job, resume=file)
    assert report["layout"] == whole["layout"] and difference(latents, expected) == 0


def test_another_jobs_file_is_not_continued_and_the_file_goes_once_the_clip_is_made(h3, undisturbed, tmp_path, caplog):
    file = tmp_path / "run.safetensors"
    with pytest.raises(Cancelled):
        h3.run(h3.check("Cats", **SMALL, seed=1), stopping_after(1), resume=file)
    clip = h3.generate("Cats", **SMALL, resume=file)
    assert difference(clip.latents, undisturbed[0].latents) == 0 and "starts from the beginning" in caplog.text
    assert not list(tmp_path.iterdir())


def test_another_jobs_finished_latents_are_set_aside_instead(h3, undisturbed, tmp_path, caplog):
    h3.run(h3.check("Cats", **SMALL), resume=tmp_path / "run.safetensors")
    h3.run(h3.check("Dogs", **SMALL), resume=tmp_path / "run.safetensors")
    [aside] = tmp_path.glob("run-*")
    assert difference(Latents.load(aside), undisturbed[0].latents) == 0 and str(aside) in caplog.text


def test_a_decode_that_fails_inside_on_step_leaves_the_runs_own_progress(h3, undisturbed):
    def preview(index, latents):
        h3.decode(Latents(latents.video * torch.nan, latents.audio))

    with pytest.raises(H3Error, match="NaN") as caught:
        h3.generate("Cats", **SMALL, on_step=preview)
    assert not caught.value.progress.finished and difference(caught.value.latents, undisturbed[1][0]) == 0


def test_a_file_that_is_no_resume_file_of_this_release_is_refused_and_left_alone(h3, tmp_path):
    SOURCE.save(tmp_path / "plain.safetensors")
    LatentsFile(SOURCE, {"progress": json.dumps({"version": 2})}, {}).write(tmp_path / "newer.safetensors")
    (tmp_path / "cut.safetensors").write_bytes((tmp_path / "plain.safetensors").read_bytes()[:-9])
    for name, message in {"plain": "no run to resume", "newer": "format 2", "cut": "delete it"}.items():
        before = (path := tmp_path / f"{name}.safetensors").read_bytes()
        with pytest.raises(H3Error, match=message):
            h3.generate("Cats", **SMALL, resume=path)
        assert path.read_bytes() == before


def test_a_disk_that_refuses_the_resume_file_does_not_stop_the_run(h3, undisturbed, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(LatentsFile, "write", failing(H3Error("The disk is full.")))
    clip = h3.generate("Cats", **SMALL, resume=tmp_path / "run.safetensors")
    assert difference(clip.latents, undisturbed[0].latents) == 0 and caplog.text.count("The disk is full") == 1


def test_the_report_counts_a_restart_after_the_last_step(pools, checkpoint):
    h3 = runs.on(pools(1), checkpoint)
    worker = psutil.Process(pids(h3.pool)[0])
    assert h3.generate("Cats", **SMALL | {"steps": 1}, on_step=lambda *step: worker.kill()).report["restarts"] == 1


@pytest.mark.parametrize("part", ["text_encoder", "audio_vae", "lora"])
def test_a_file_that_has_gone_since_the_job_was_checked_is_named_before_a_worker_starts(
    diffusers_folder, single_files, lora, tmp_path, no_workers, part
):
    files = {name: tmp_path / f"{name}.safetensors" for name in ("text_encoder", "audio_vae", "lora")}
    for name, path in files.items():
        shutil.copy(lora.path if name == "lora" else single_files[name], path)
    loras = [Lora(files["lora"])]
    with H3.load(
        diffusers_folder, devices="cpu", text_encoder=files["text_encoder"], audio_vae=files["audio_vae"]
    ) as h3:
        job = h3.check("Cats", **SMALL, loras=loras)
        files[part].unlink()
        with pytest.raises(H3Error, match=f"{part}.safetensors is gone"):
            h3.run(job)


def test_a_vae_that_was_replaced_is_refused_but_a_fresh_copy_of_it_is_not(diffusers_folder, single_files, tmp_path):
    from safetensors.torch import load_file

    vae = shutil.copy(single_files["audio_vae"], tmp_path / "vae.safetensors")
    with H3.load(diffusers_folder, devices="cpu", audio_vae=vae) as h3:
        shutil.copy(single_files["audio_vae"], vae)
        h3.check("Cats", **SMALL)
        layouts.save(vae, {name: 2 * x for name, x in load_file(single_files["audio_vae"]).items()})
        with pytest.raises(H3Error, match="has been replaced"):
            h3.check("Cats", **SMALL)


@pytest.mark.parametrize("limit", ["the machine", "a container"])
def test_frames_that_cannot_fit_in_memory_are_refused_unless_they_go_to_a_file(h3, monkeypatch, tmp_path, limit):
    """362 frames of 1344x768 in float32 are 4.18 GiB."""
    (tmp_path / "memory.max").write_text("max\n" if limit == "the machine" else f"{4 * 2**30}\n")
    monkeypatch.setattr(preflight, "CGROUP_LIMITS", [tmp_path / "absent", tmp_path / "memory.max"])
    available = (4 if limit == "the machine" else 64) * 2**30
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=available))
    monkeypatch.setattr(psutil, "swap_memory", lambda: SimpleNamespace(free=0))
    with pytest.raises(H3Error, match=r"needs 4\.18 GiB of RAM, and only 4\.00 GiB are free.*give output"):
        h3.check("Cats", frames=362)
    assert h3.check("Cats", frames=362, output=tmp_path / "cats.mp4").shape.frames == 362


def test_so_are_frames_beyond_a_limit_on_the_address_space(h3):
    resource = pytest.importorskip("resource")
    before = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 2**28, before[1]))
    try:
        with pytest.raises(H3Error, match="refuses this process"):
            h3.check("Cats", frames=39)
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)


def test_the_demo_outlives_a_cleaner_of_temporary_files():
    with H3.load("demo", devices="cpu") as h3:
        weights = h3.check("Cats", **SMALL).recipe["weights"]
        shutil.rmtree(h3.pool.scratch)
        assert h3.check("Cats", **SMALL).recipe["weights"] == weights
