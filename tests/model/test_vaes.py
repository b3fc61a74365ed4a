"""The VAEs through the pool against diffusers', where the pipeline's own tests do not reach."""

import subprocess
import sys

import pytest
import torch
from diffusers.modular_pipelines.minimax_h3.encoders import encode_vae_condition
from safetensors.torch import load_file

from h3_core import Latents
from h3_core.architecture import Part
from h3_core.engine import vae_calls
from h3_core.engine.execution import ExecutionConfig
from h3_core.engine.stages import Stages
from h3_core.model.vae_tiling import TileGrid
from support import comfyui_path, difference, layouts, runs
from support.workers import pids


def random(*size):
    return torch.randn(size, generator=torch.Generator().manual_seed(0))


def frames(*size):
    return torch.randint(256, (*size, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))


def encode(pool, checkpoint, pixels):
    with pool.use() as workers:
        return vae_calls.encode_video(workers.group, checkpoint.components[Part.VIDEO_VAE], torch.float32, pixels)


@pytest.mark.parametrize("size", [(1, 288, 480), (22, 32, 64), (5, 32, 288)], ids=str)
def test_encoding_matches_diffusers_on_one_rank_and_on_three(pools, pipeline, checkpoint, size):
    pixels = frames(*size)
    with torch.no_grad():
        expected = encode_vae_condition(
            pipeline.vae, pixels.permute(3, 0, 1, 2)[None], pipeline.pixel_mean, pipeline.pixel_std
        )
    for ranks in (1, 3):
        gap = (encode(pools(ranks), checkpoint, pixels) - expected).abs()
        # Both round to float16, so a value on a boundary may land one step away: 2^-8 at most, over a std of 0.5.
        assert gap.max() < 2**-7 and (gap > 1e-6).float().mean() < 0.01


@pytest.mark.parametrize(("ranks", "transport"), [(3, "gloo"), (5, "gloo"), (4, "host")])
def test_decoding_on_many_ranks_matches_one(pools, checkpoint, ranks, transport):
    latents = Latents(random(1, 24, 12, 4, 30), random(1, 32, 2, 65))  # two windows of three tiles
    ours, alone = (runs.on(pool, checkpoint).decode(latents) for pool in (pools(ranks, transport), pools(1)))
    assert difference(ours, alone) < 1e-5


def test_tiles_are_dealt_evenly(pools, checkpoint, spy):
    workers = pids(pools(2))
    for pid in workers:
        spy.take(pid)
    runs.on(pools(2), checkpoint).decode(Latents(random(1, 24, 12, 2, 30), random(1, 32, 2, 65)))
    tile = 3 * 22 * 32 * 256 * 4  # of six, each rank collects three and had decoded two of those itself
    assert [[size for _, size in spy.take(pid)] for pid in workers] == [[0, tile], [tile, 0]]


def test_five_frames_are_the_start_of_a_padded_chunk(pools, checkpoint):
    """diffusers cannot decode two latent frames; ComfyUI repeats the last, and so do we."""
    h3, video = runs.on(pools(1), checkpoint), random(1, 24, 2, 2, 4)
    short = h3.decode(Latents(video, random(1, 32, 2, 8)))[0]
    padded = h3.decode(Latents(video[:, :, [0, 1, 1, 1, 1, 1, 1]], random(1, 32, 2, 37)))[0]
    assert difference(short, padded[:5]) == 0


@pytest.mark.parametrize("pixels", range(32, 2100, 32))
def test_tiles_sit_where_the_official_tiling_puts_them(pipeline, checkpoint, pixels):
    grid = TileGrid(checkpoint.components[Part.VIDEO_VAE].config, 2, pixels // 16)
    columns = torch.arange(pixels).expand(32, -1)
    assert [int(grid.cut(columns, index, 16)[0, 0]) for index in range(len(grid))] == pipeline.vae._split_tiles(
        pixels, 256, 64
    )[0]


def test_sound_encodes_as_in_diffusers(pools, pipeline, checkpoint):
    waveform, vae = 0.3 * random(2, 5000), pipeline.audio_vae
    with torch.no_grad():
        mean = vae.encode(waveform[:, None]).latent_dist.mode()
    expected = (mean - torch.tensor(vae.config.latents_mean)[:, None]) / torch.tensor(vae.config.latents_std)[:, None]
    with pools(1).use() as workers:
        ours = vae_calls.encode_audio(workers.group, checkpoint.components[Part.AUDIO_VAE].address, waveform)
    assert difference(ours, expected.transpose(0, 1)[None]) < 1e-4


def denormalised(vae, latents):
    mean, std = (torch.tensor(values).view(-1, 1, 1, 1) for values in (vae.config.latents_mean, vae.config.latents_std))
    return latents * std + mean


def as_frames(pipeline, decoded):
    """Turn what diffusers' decoder gives, [1, 3, T, H, W], into [T, H, W, 3] in 0..1."""
    frames = decoded[0].permute(1, 2, 3, 0)
    return (frames * torch.tensor(pipeline.pixel_std) + torch.tensor(pipeline.pixel_mean)).clamp(0, 1)


def test_the_mean_of_float_frames_matches_diffusers(pools, pipeline, checkpoint):
    pixels = torch.rand(22, 48, 32, 3, generator=torch.Generator().manual_seed(0))
    x = ((pixels - torch.tensor(pipeline.pixel_mean)) / torch.tensor(pipeline.pixel_std)).permute(3, 0, 1, 2)
    with torch.no_grad():
        expected = pipeline.vae.encode(x[None]).latent_dist.mode()
    assert (
        difference(denormalised(pipeline.vae, runs.on(pools(2), checkpoint).encode_video(pixels, mean=True)), expected)
        < 1e-4
    )


@pytest.mark.parametrize(
    ("metadata", "copies", "frame"),
    [({}, 5, 3), ({"h3_t1_direct": "true"}, 1, 3), ({"h3_t1_direct": "true", "h3_t1_output_slice": "1"}, 1, 1)],
)
def test_a_still_is_one_frame_of_its_decoded_copies(pools, pipeline, single_files, tmp_path, metadata, copies, frame):
    tensors = load_file(single_files["video_vae"])
    file = layouts.save(tmp_path / "vae.safetensors", tensors, metadata or None)
    latent = random(1, 24, 1, 3, 19)  # two tiles, and odd sides
    with torch.no_grad():
        expected = pipeline.vae._decode_clip(denormalised(pipeline.vae, latent).repeat(1, 1, copies, 1, 1))
    still = Stages.of_files(pools(2), {Part.VIDEO_VAE: file}, ExecutionConfig()).decode_video(latent)
    assert difference(still, as_frames(pipeline, expected)[frame : frame + 1]) < 1e-4


@pytest.mark.parametrize(("latent_frames", "frames"), [(8, 26), (10, 34), (11, 35)])
def test_any_number_of_latent_frames_decodes_as_in_diffusers(pools, pipeline, checkpoint, latent_frames, frames):
    latents, batches = random(1, 24, latent_frames, 2, 3), []
    with torch.no_grad():
        expected = as_frames(pipeline, pipeline.vae.decode(denormalised(pipeline.vae, latents)).sample)
    h3 = runs.on(pools(1), checkpoint)
    video = h3.decode_video(latents)
    h3.stream_video(latents, lambda batch, done: batches.append(batch))
    assert len(video) == frames and difference(video, expected) < 1e-4
    assert torch.cat(batches).equal(video)


def test_sound_decoded_in_pieces_is_the_sound_decoded_whole(pools, checkpoint, monkeypatch):
    h3, latents = runs.on(pools(1), checkpoint), random(1, 32, 2, 150)
    whole = h3.decode_audio(latents)
    monkeypatch.setattr(vae_calls, "AUDIO_PIECE", 47)
    assert difference(h3.decode_audio(latents), whole) < 1e-5
    monkeypatch.setattr(vae_calls, "decoder_reach", lambda config: 1)
    assert difference(h3.decode_audio(latents), whole) > 1e-3


def test_the_tests_native_decoder_file_is_what_comfyui_reads(pipeline, tmp_path):
    """Otherwise the loader and the tests could share one wrong idea of its row orders."""
    state = {name[8:]: x for name, x in layouts.native_vae(pipeline.vae).items() if name.startswith("decoder.")}
    latents = random(1, 24, 2, 2, 3)
    torch.save((state, latents), tmp_path / "io")
    script = """if True:
        import sys, torch, comfy.options, comfy.cli_args
        comfy.cli_args.args.cpu = True
        from comfy.ldm.minimax.vae import ViT3DDecoder
        state, latents = torch.load(sys.argv[1])
        decoder = ViT3DDecoder(num_layers=2, heads=2)
        decoder.load_state_dict(state)
        with torch.no_grad():
            torch.save(decoder(latents), sys.argv[1])
    """
    subprocess.run([sys.executable, "-c", script, tmp_path / "io"], cwd=comfyui_path(), check=True)
    with torch.no_grad():
        assert difference(torch.load(tmp_path / "io"), pipeline.vae.decoder(latents)) < 1e-4
