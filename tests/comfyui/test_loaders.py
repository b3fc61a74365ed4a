"""The three drop-in loaders on two workers against ComfyUI's own, with the same files under the same stock nodes."""

from types import SimpleNamespace

import av
import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from support import difference
from support.media import tone
from support.workers import alive

# The largest differences that docs/mixing.md states.
STATES, LATENTS, FRAMES, SOUND = 2e-4, 1e-4, 1e-5, 1e-5


@pytest.fixture
def loaders(graphs, single_files):
    """ComfyUI's own, and then ours."""
    names = {role: path.name for role, path in single_files.items()}

    def load(unet, clip, vae, **pool):
        return SimpleNamespace(
            model=unet(unet_name=names["model"], weight_dtype="default", **pool),
            clip=clip(clip_name=names["text_encoder"], type="minimax"),
            vae=vae(vae_name=names["video_vae"]),
            audio_vae=vae(vae_name=names["audio_vae"]),
        )

    stock = load(graphs.UNETLoader, graphs.TestSmallCLIPLoader, graphs.TestSmallVAELoader)
    return stock, load(graphs.H3PoolUNETLoader, graphs.H3PoolCLIPLoader, graphs.H3PoolVAELoader, devices="cpu,cpu")


@pytest.fixture
def ours(loaders):
    return loaders[1]


def picture(graphs, frames=1, height=256, width=288):
    pixels = torch.randint(0, 256, (frames, height, width, 3), generator=torch.Generator().manual_seed(frames)) / 255
    return graphs.TestLoadAnything(path=graphs.file(pixels))


def sampled(graphs, own, conditioning, latent, steps=2, denoise=1.0):
    return graphs.custom(own.model, graphs.simple(own.model, steps, denoise), conditioning=conditioning, latent=latent)


def decoded(graphs, own, latent):
    return graphs.VAEDecode(samples=latent, vae=own.vae), graphs.VAEDecodeAudio(samples=latent, vae=own.audio_vae)


def compare(graphs, loaders, outputs, limits):
    """Run `outputs(loaders)` with the stock loaders and with ours, and return what ours gave."""
    values = graphs.values(*(output for own in loaders for output in outputs(own)))
    stock, ours = values[: len(limits)], values[len(limits) :]
    gaps = [difference(tensors_in(mine), tensors_in(theirs)) for mine, theirs in zip(ours, stock, strict=True)]
    print(*(f"{gap:.1e}" for gap in gaps))
    assert all(gap < limit for gap, limit in zip(gaps, limits, strict=True)), gaps
    return ours


def tensors_in(value):
    """All the tensors and numbers in a CONDITIONING, an AUDIO or the like, in a fixed order."""
    if isinstance(value, dict):
        value = [value[key] for key in sorted(value)]
    if isinstance(value, list | tuple):
        return tuple(tensor for item in value for tensor in tensors_in(item))
    return () if value is None or isinstance(value, str) else (torch.as_tensor(value),)


def test_keyframes_give_the_stock_conditioning_latents_frames_and_sound(graphs, loaders):
    first, last = picture(graphs), graphs.LoadImage(image="example.png")

    def outputs(own):
        size = {"width": 288, "height": 256, "length": 5, "first_frame": first, "last_frame": last}
        text = graphs.MiniMaxH3ImageToVideo(clip=own.clip, vae=own.vae, prompt="A brass band of cats", **size)
        latent = sampled(graphs, own, text, [text[0], 1])
        return text, latent, *decoded(graphs, own, latent)

    *_, frames, sound = compare(graphs, loaders, outputs, (STATES, LATENTS, FRAMES, SOUND))
    assert frames.shape == (5, 256, 288, 3) and frames.std() > 0.05 and sound["sample_rate"] == 32_000


def test_references_give_the_stock_conditioning(graphs, loaders):
    mono = graphs.TestLoadAnything(path=graphs.file({"waveform": tone(44_100, 0.3)[None, None], "sample_rate": 44_100}))
    references = {
        "ref_images.ref_image_0": picture(graphs),
        "ref_videos.ref_video_0": picture(graphs, 22, 64, 96),
        "ref_video_audios.ref_video_audio_0": mono,
        "ref_audios.ref_audio_0": mono,
    }

    def outputs(own):
        networks = {"clip": own.clip, "vae": own.vae, "audio_vae": own.audio_vae}
        settings = {"prompt": "<Picture 1> sings", "width": 96, "height": 64, "length": 22, "ref_image_size": "max"}
        return [graphs.MiniMaxH3ReferenceToVideo(**networks, **settings, **references)]

    [[[_, options]]] = compare(graphs, loaders, outputs, [STATES])
    assert [reference["kind"] for reference in options["minimax_refs"]] == ["image", "video_audio", "audio"]


def write_phone_video(path):
    """H.264 and AAC, of a size, length, frame rate and sample rate that are none of H3's."""
    with av.open(str(path), "w") as file:
        video, audio = file.add_stream("libx264", rate=30), file.add_stream("aac", rate=44_100, layout="mono")
        video.width, video.height = 88, 56
        for frame in np.random.default_rng(0).integers(0, 256, (27, 56, 88, 3), np.uint8):
            file.mux(video.encode(av.VideoFrame.from_ndarray(frame, format="rgb24")))
        sound = av.AudioFrame.from_ndarray(tone(44_100, 1.1)[None].numpy(), format="fltp", layout="mono")
        sound.sample_rate = 44_100
        file.mux([*audio.encode(sound), *audio.encode(None), *video.encode(None)])


def test_video_to_video_from_a_foreign_mp4(comfy, graphs, loaders):
    write_phone_video(comfy.base / "input" / "phone.mp4")
    frames = graphs.GetVideoComponents(video=graphs.LoadVideo(file="phone.mp4"))

    def outputs(own):
        source = graphs.LTXVConcatAVLatent(
            video_latent=graphs.VAEEncode(pixels=frames, vae=own.vae),
            audio_latent=graphs.VAEEncodeAudio(audio=[frames[0], 1], vae=own.audio_vae),
        )
        latent = sampled(graphs, own, graphs.CLIPTextEncode(clip=own.clip, text="At night"), source, denoise=0.5)
        return source, latent, *decoded(graphs, own, latent)

    (video, audio), *_ = compare(graphs, loaders, outputs, (LATENTS, LATENTS, FRAMES, SOUND))
    assert video.shape == (1, 24, 7, 3, 5) and audio.shape[3] > 37  # odd sides, and more sound than 22 frames have


def test_1280x720_whose_latent_has_an_odd_side(graphs, loaders):
    def outputs(own):
        text = graphs.MiniMaxH3ImageToVideo(clip=own.clip, vae=own.vae, prompt="", width=1280, height=720, length=5)
        latent = sampled(graphs, own, text, [text[0], 1], steps=1)
        return text, latent, graphs.VAEDecode(samples=latent, vae=own.vae)

    assert compare(graphs, loaders, outputs, (STATES, LATENTS, FRAMES))[2].shape == (5, 720, 1280, 3)


def test_a_still(graphs, loaders, ours):
    def outputs(own):
        empty = graphs.TestEmptyStill(width=304, height=80, batch_size=1)
        latent = sampled(graphs, own, graphs.CLIPTextEncode(clip=own.clip, text="A cat"), empty)
        decode = graphs.VAEDecode if own is ours else graphs.TestDecodeStill
        return latent, decode(samples=latent, vae=own.vae)

    assert compare(graphs, loaders, outputs, (LATENTS, FRAMES))[1].shape == (1, 80, 304, 3)


def test_the_tiled_nodes_and_batches_decode_as_the_plain_ones_do_alone(graphs, ours):
    generator = torch.Generator().manual_seed(0)
    both = [torch.randn(size, generator=generator) for size in ((2, 24, 2, 2, 3), (2, 32, 2, 8))]
    batch, last = (graphs.TestLoadLatent(path=graphs.file({"samples": x})) for x in (both, [x[1:] for x in both]))
    video = graphs.LTXVSeparateAVLatent(av_latent=batch)
    tiles = {"tile_size": 64, "overlap": 32, "temporal_size": 8, "temporal_overlap": 4}
    tiled = graphs.VAEDecodeTiled(samples=video, vae=ours.vae, **tiles)
    tiled_sound = graphs.VAEDecodeAudioTiled(samples=batch, vae=ours.audio_vae, tile_size=32, overlap=8)
    frames, sound, last_frames, last_sound = graphs.values(tiled, tiled_sound, *decoded(graphs, ours, last))
    assert len(frames) == 10 and difference(frames[5:], last_frames) == 0
    assert difference(sound["waveform"][1:], last_sound["waveform"]) < 1e-6


def test_the_text_encoder_and_vaes_use_the_diffusion_loaders_devices_before_that_has_run(comfy, graphs, single_files):
    """No output needs the loader, so it never runs."""
    clip = graphs.H3PoolCLIPLoader(clip_name="demo", type="minimax")
    devices = graphs.PrimitiveString(value="cpu")
    graphs.H3PoolUNETLoader(unet_name="demo", weight_dtype="default", devices=devices)
    graphs.values(graphs.CLIPTextEncode(clip=clip, text="One worker"))
    [alone] = comfy.workers()

    # ComfyUI now serves the CLIP from its cache, and that follows the new devices all the same.
    graphs.change(devices, value="cpu,cpu")
    graphs.values(graphs.CLIPTextEncode(clip=clip, text="Two workers"))
    assert clip[0] in graphs.job.data("execution_cached")[0]["nodes"]
    assert len(comfy.workers()) == 2 and not alive(alone)


def test_the_demo_runs_through_all_three_on_one_pool_and_shows_what_the_cache_did(comfy, graphs):
    demo = SimpleNamespace(
        model=graphs.H3PoolUNETLoader(unet_name="demo", weight_dtype="fp8_e5m2", devices="cpu,cpu", cache="static"),
        vae=graphs.H3PoolVAELoader(vae_name="demo_video"),
        audio_vae=graphs.H3PoolVAELoader(vae_name="demo_audio"),
    )
    text = graphs.CLIPTextEncode(clip=graphs.H3PoolCLIPLoader(clip_name="demo", type="wan"), text="Cats")
    graphs.values(text)
    workers = comfy.workers()
    frames, sound = graphs.values(*decoded(graphs, demo, sampled(graphs, demo, text, graphs.empty(), steps=12)))
    assert frames.shape == (22, 64, 96, 3) and sound["waveform"].shape == (1, 2, 29_600)
    assert comfy.workers() == workers and "□" in graphs.job.texts[demo.model[0]]
    assert "weight_dtype=fp8_e5m2 has no effect" in graphs.job.warnings


def test_a_text_encoder_on_the_cpu_gives_the_same_states_and_leaves_no_worker(comfy, graphs, ours, single_files):
    on_cpu = graphs.H3PoolCLIPLoader(clip_name=single_files["text_encoder"].name, type="minimax", device="cpu")
    [pooled] = graphs.values(graphs.CLIPTextEncode(clip=ours.clip, text="Cats (in hats)"))
    children, starts = comfy.children(), comfy.log().count("H3 Pool is up")
    [apart] = graphs.values(graphs.CLIPTextEncode(clip=on_cpu, text=r"Cats \(in hats\)"))
    assert difference(tensors_in(apart), tensors_in(pooled)) < 1e-5
    assert comfy.log().count("H3 Pool is up") == starts + 1 and comfy.children() == children


def test_an_embedding_in_a_stock_prompt_is_found_in_comfyuis_folder(comfy, graphs, ours, pipeline):
    """It holds the vector of the word " cat", so it stands for that word."""
    [token] = pipeline.tokenizer(" cat").input_ids
    vector = pipeline.text_encoder.get_input_embeddings().weight[token]
    comfy.add_model("embeddings", "pet.safetensors", {"qwen3vl_32b": vector})
    prompts = "embedding:pet", " cat"
    named, written = graphs.values(*(graphs.CLIPTextEncode(clip=ours.clip, text=prompt) for prompt in prompts))
    assert difference(tensors_in(named), tensors_in(written)) < 1e-5


def test_load_lora_passes_the_clip_on_unless_the_lora_changes_the_text_encoder(comfy, graphs, ours, lora):
    def encoded(name, strength):
        loaded = graphs.LoraLoader(
            model=ours.model, clip=ours.clip, lora_name=name, strength_model=1, strength_clip=strength
        )
        return graphs.CLIPTextEncode(clip=[loaded[0], 1], text="Cats")

    layer = "text_encoders.qwen3vl_32b.transformer.model.layers.0.mlp.up_proj"
    halves = {f"{layer}.lora_up.weight": torch.ones(80, 2), f"{layer}.lora_down.weight": torch.ones(2, 48)}
    for_text = comfy.add_lora("for the text encoder.safetensors", halves)
    assert difference(*map(tensors_in, graphs.values(encoded(lora.path.name, 1), encoded(for_text, 0)))) == 0
    assert "Set strength_clip to 0" in graphs.error(encoded(for_text, 1))


def test_a_wrong_file_or_link_is_reported_with_its_remedy(comfy, graphs, ours):
    other = comfy.add_model("vae", "another model.safetensors", {"decoder.conv_in.weight": torch.ones(1)})
    last_layer = graphs.CLIPSetLastLayer(clip=ours.clip, stop_at_clip_layer=-2)
    silent = graphs.EmptyLatentImage(width=64, height=64, batch_size=1)
    errors = {
        "is not MiniMax-H3's video VAE": graphs.H3PoolVAELoader(vae_name=other),
        "Connect the video VAE": graphs.VAEDecode(samples=graphs.empty(), vae=ours.audio_vae),
        "Connect the audio VAE": graphs.VAEDecodeAudio(samples=graphs.empty(), vae=ours.vae),
        "Remove CLIP Set Last Layer": graphs.CLIPTextEncode(clip=last_layer, text="Cats"),
        "Use Empty MiniMax H3 AV Latent": sampled(graphs, ours, graphs.text(), silent),
    }
    for remedy, output in errors.items():
        assert remedy in graphs.error(output)


def test_the_tiled_decoder_takes_a_samplers_latent(graphs, ours):
    latent, tiles = graphs.empty(), {"tile_size": 64, "overlap": 0, "temporal_size": 8, "temporal_overlap": 4}
    decoders = graphs.VAEDecodeTiled(samples=latent, vae=ours.vae, **tiles), decoded(graphs, ours, latent)[0]
    assert difference(*graphs.values(*decoders)) == 0


def test_a_damaged_vae_is_found_before_sampling(comfy, graphs, ours, single_files):
    tensors = load_file(single_files["audio_vae"])
    del tensors["dec_in_proj.bias"]
    ours.audio_vae = graphs.H3PoolVAELoader(vae_name=comfy.add_model("vae", "damaged.safetensors", tensors))
    sound = decoded(graphs, ours, sampled(graphs, ours, graphs.text(5), graphs.empty()))[1]
    assert "dec_in_proj.bias" in graphs.error(sound)
    assert not any(step["value"] for step in graphs.job.data("progress"))
