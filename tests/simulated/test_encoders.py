"""The text encoder and the video encoder at true size, on one simulated 24 GB card under Windows."""

from types import SimpleNamespace

import pytest
import torch

from h3_core.architecture import Part
from h3_core.engine import vae_calls
from h3_core.planner import footprints
from h3_core.rpc import requests
from support.simulated_gpu import Machine, jobs, races
from support.workers import Cancelled

MACHINE = Machine("RTX 4090", windows=True)
GB = 1e9
LAYER_BYTES = 50 * 5120 * (2 * 8192 + 2 * 1024 + 3 * 25600) * 4.5 / 8  # of the 50 NVFP4 layers
PICTURE = torch.zeros(2048, 3584, 3, dtype=torch.uint8)  # the official size of a reference: 7,168 tokens
SMALL_CLIP = {"width": 448, "height": 256, "frames": 22, "steps": 1}


@pytest.fixture(scope="module")
def run():
    with jobs.rig(MACHINE) as rig:
        h3 = rig.h3
        text_encoder, vae = (h3.checkpoint.components[part] for part in (Part.TEXT_ENCODER, Part.VIDEO_VAE))

        def recorded(work):
            with h3.pool.use() as workers:
                h3.execution.allot(workers)
                rig.simulation.latest()
                work(workers.group)
            return SimpleNamespace(record=rig.simulation.latest(), held=h3.pool.held[0])

        def prompt(text, *shown):
            request = requests.EncodeText(
                text_encoder.address, str(h3.checkpoint.tokenizer), torch.bfloat16, text, shown
            )
            return recorded(lambda group: group.call(request))

        def video():
            frames = torch.zeros(22, 256, 256, 3, dtype=torch.uint8)  # two chunks of one tile
            return recorded(lambda group: vae_calls.encode_video(group, vae, torch.float16, frames))

        def first_step():
            def stop(index, latents):
                raise Cancelled

            with pytest.raises(Cancelled):
                h3.generate("A cat", **SMALL_CLIP, on_step=stop)
            return rig.simulation.latest()

        run = SimpleNamespace(text_config=text_encoder.config, vae_config=vae.config)
        run.first_video = video()
        run.second_video = video()
        run.picture = prompt("A cat", PICTURE)
        run.second_prompt = prompt("A dog", PICTURE[:256, :256])
        first_step()
        run.beside_dit = prompt("A bird")
        run.next_step = first_step()
        run.whole = rig.simulation.whole()
        return run


def test_no_encoder_reaches_a_fallback_or_races(run):
    assert not run.whole.fallbacks
    assert races(run.whole, MACHINE) == []


def test_a_picture_of_the_official_size_fits_its_footprint(run):
    """Attention that stored its scores would need 27 GiB."""
    beside_layers = run.picture.record.peak_bytes - run.second_video.held - LAYER_BYTES
    planned = footprints.text_activations(run.text_config, 2, len("A cat"), PICTURE[..., 0].numel())
    assert planned / 2 < beside_layers < planned < 4 * GB


def test_a_second_prompt_uploads_no_weights_where_they_fit(run):
    assert run.picture.record.bytes("upload") > LAYER_BYTES
    assert run.second_prompt.record.bytes("upload") < 0.01 * GB


def test_the_dit_stays_and_the_text_encoder_streams_where_both_do_not_fit(run):
    assert run.beside_dit.record.bytes("upload") > 0.8 * LAYER_BYTES
    refiner = 2 * 2 * jobs.BLOCK_WEIGHTS  # two 16-bit blocks, which every run streams
    assert run.next_step.bytes("upload") < refiner + jobs.BLOCK_WEIGHTS  # so not one block of the DiT


def test_the_video_encoder_runs_fused_in_float16_and_is_uploaded_once(run):
    record = run.second_video.record
    assert {work.bits for work in record.work if work.kind == "convolution"} == {16}
    assert "group_norm_silu_pad3d" in {work.name for work in record.work}
    assert record.bytes("pass") / 2 < 8 * GB  # for each tile
    assert run.first_video.record.bytes("upload") < 1.1 * run.first_video.held
    assert record.bytes("upload") == 2 * 3 * 17 * 256 * 256  # the pixels
    assert record.peak_bytes < footprints.video_encoder(run.vae_config, 2, 17)
