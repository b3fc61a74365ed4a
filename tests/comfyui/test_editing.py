"""The templates that edit, continue and refine a clip give what the Python API gives."""

import html
import json

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file

from h3_core import Continuation, Control, Keyframe, Latents, Shot
from h3_core.checkpoint import demo_controlnet
from h3_core.engine.execution import ExecutionConfig
from h3_core.engine.stages import Stages
from support import ROOT, difference, runs
from support.media import read_mp4, tone, write_media

SMALL = {"width": 96, "height": 64, "frames": 22}
STEPS = {"steps": 2}
SAMPLING = STEPS | {"seed": 1, "sampler": "res_multistep"}
TEMPLATES = ("restyle", "inpaint", "lip_sync", "draft_then_refine", "still", "controlnet", "extend", "film")


@pytest.fixture(scope="module")
def media(comfy):
    """A video at 30 frames a second whose size H3 cannot make, its mask, and a mono voice."""
    folder = comfy.base / "input"
    frames = np.random.default_rng(0).integers(0, 256, (27, 66, 100, 3), np.uint8)
    write_media(folder / "source.mov", frames, fps=30, sound=tone(48_000, 0.9).expand(2, -1))
    write_media(folder / "silent.mov", frames, fps=30)
    write_media(folder / "speech.wav", sound=tone(44_100, 0.9, 220)[None], rate=44_100)
    mask = np.zeros((66, 100, 3), np.uint8)
    mask[:, 60:] = 255
    Image.fromarray(mask).save(folder / "right.png")
    return folder


@pytest.fixture
def template(workflow, media):
    def load(name, **changes):
        files = {"LoadVideo": {"file": "source.mov"}, "LoadAudio": {"audio": "speech.wav"}}
        return workflow(name, **files | {"LoadImageMask": {"image": "right.png"}, "Sampler": STEPS} | changes)

    return load


@pytest.fixture
def h3(pools, checkpoint):
    return runs.on(pools(1), checkpoint)


@pytest.fixture
def run(comfy, tmp_path):
    def outputs(graph, *links):
        """The job, followed by the values on these links."""
        for number, link in enumerate(links):
            inputs = {"value": link, "path": str(tmp_path / str(number))}
            graph = graph | {f"value {number}": {"class_type": "TestSaveValue", "inputs": inputs}}
        return comfy.run(graph), *(torch.load(tmp_path / str(number)) for number in range(len(links)))

    return outputs


def prompt_of(graph):
    return graph["2"]["inputs"]["prompt"]


def nearest_frames(saved, frames):
    """For each frame that went through a codec, the number of the original that is most like it."""
    return torch.cdist(saved.flatten(1), frames.flatten(1)).argmin(1).tolist()


def warnings_of(job, node):
    return " ".join(data["text"] for data in job.data("h3_pool.warning") if data["node"] == node)


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_template_has_at_most_ten_nodes(name):
    assert len(json.loads((ROOT / "workflows" / "api" / f"{name}.json").read_text())) < 10  # the tenth is its note


def test_restyle_fits_a_foreign_video_says_so_and_keeps_its_samples(comfy, template, run, h3, media):
    graph = template("restyle")
    job, latents, audio = run(graph, ["3", 0], ["4", 2])
    clip = h3.generate(prompt_of(graph), source=media / "source.mov", denoise=0.6, soundtrack="source", **SAMPLING)
    assert difference(latents, clip.latents) < 1e-4
    assert audio["sample_rate"] == 48_000 and torch.equal(audio["waveform"][0], tone(48_000, 0.9).expand(2, -1))
    frames, _, facts = read_mp4(comfy.saved(job))
    assert frames.shape == (22, 64, 96, 3) and (facts["fps"], facts["rate"]) == (24, 48_000)
    assert "100x66" in warnings_of(job, "8") and "30 frames a second" in warnings_of(job, "8")


def test_inpaint_changes_only_what_the_mask_marks(template, run, h3, media):
    graph = template("inpaint", LoadVideo={"file": "silent.mov"})
    _, latents, (source, _) = run(graph, ["3", 0], ["8", 0])
    clip = h3.generate(prompt_of(graph), source=media / "silent.mov", mask=media / "right.png", **SAMPLING)
    assert difference(latents, clip.latents) < 1e-4
    assert difference(latents[0][..., :3], source[..., :3]) < 1e-5
    assert difference(latents[0][..., 4:], source[..., 4:]) > 0.1


def test_keeping_the_picture_makes_new_sound(template, run):
    graph = template("restyle", Encode={"keep": "picture"}, Sampler=STEPS | {"denoise": 1})
    _, (video, audio), source, sound = run(graph, ["3", 0], ["8", 0], ["4", 2])
    assert difference(video, source[0]) < 1e-5 and difference(audio, source[1]) > 0.1
    assert sound["sample_rate"] == 32_000


def test_lip_sync_takes_its_length_from_the_voice_and_its_shape_from_the_picture(comfy, template, run, h3, media):
    graph = template("lip_sync", TextEncode={"short_edge": 96})
    job, latents, audio = run(graph, ["3", 0], ["4", 2])
    options = {"conditions": [Keyframe(media / "example.png")], "soundtrack": media / "speech.wav", "short_edge": 96}
    assert difference(latents, h3.generate(prompt_of(graph), **options, **SAMPLING).latents) < 1e-4
    assert audio["sample_rate"] == 44_100 and torch.equal(audio["waveform"][0, 0], tone(44_100, 0.9, 220))
    assert read_mp4(comfy.saved(job))[0].shape == (22, 96, 128, 3)


def test_a_kept_sound_is_not_output_once_a_sampler_has_replaced_it(template, run):
    graph = template("restyle")
    graph["all"] = {"class_type": "SolidMask", "inputs": {"value": 1, "width": 96, "height": 64}}
    graph["unpin"] = {"class_type": "SetLatentNoiseMask", "inputs": {"samples": ["2", 1], "mask": ["all", 0]}}
    graph["3"]["inputs"]["latent"] = ["unpin", 0]
    assert run(graph, ["4", 2])[1]["sample_rate"] == 32_000


def test_a_kept_sound_also_passes_through_comfyuis_own_sampler(graphs, media, newer_host):
    h3 = graphs.h3()
    model, latent = graphs.H3PoolModel(h3=h3), graphs.H3PoolEncode(h3=h3, video=graphs.LoadVideo(file="source.mov"))
    sampled = graphs.custom(model, graphs.simple(model, steps=2, denoise=0.6), latent=latent)
    [audio] = graphs.values([graphs.H3PoolDecode(h3=h3, latent=sampled)[0], 2])
    assert audio["sample_rate"] == 48_000


def test_draft_then_refine_doubles_the_size(comfy, template, run, h3):
    graph = template("draft_then_refine", TextEncode={"width": 64, "height": 32, "frames": 5, "short_edge": 0})
    job, draft, latents = run(graph, ["3", 0], ["8", 0])
    refined = h3.generate(prompt_of(graph), source=Latents(*draft), width=128, height=64, denoise=0.5, **SAMPLING)
    assert difference(latents, refined.latents) < 1e-4
    assert read_mp4(comfy.saved(job))[0].shape == (5, 64, 128, 3)


def test_keyframes_follow_a_latent_that_was_interpolated_to_a_new_size(graphs, media):
    h3 = graphs.h3()
    keyframe = graphs.H3PoolKeyframe(image=graphs.LoadImage(image="example.png"), frame=0)
    text = graphs.H3PoolTextEncode(h3=h3, prompt="Cats", width=64, height=32, frames=5, conditions=keyframe)
    draft = graphs.H3PoolSampler(h3=h3, conditioning=text, latent=[text[0], 1], seed=1, steps=1)
    large = graphs.H3PoolUpscale(latent=draft, height=64)
    refined = graphs.H3PoolSampler(h3=h3, conditioning=text, latent=large, seed=1, steps=1, denoise=0.5)
    (video, audio), (large_video, large_audio), (result, _) = graphs.values(draft, large, refined)
    expected = torch.nn.functional.interpolate(video[0], scale_factor=2, mode="bicubic")[None]
    assert difference(large_video, expected) < 1e-6 and torch.equal(large_audio, audio)
    assert result.shape == (1, 24, 2, 4, 8)


def test_a_still_may_have_odd_latent_sides(comfy, template, run, h3):
    graph = template("still", TextEncode={"width": 80, "height": 48})
    job, images = run(graph, ["4", 1])
    assert difference(images, h3.image(prompt_of(graph), width=80, height=48, **SAMPLING).video) < 1e-4
    assert Image.open(comfy.saved(job)).size == (80, 48)


def test_an_empty_image_latent_becomes_a_still(template, run):
    graph = template("still", TextEncode={"width": 80, "height": 48})
    _, expected = run(graph, ["3", 0])
    graph["empty"] = {"class_type": "EmptyLatentImage", "inputs": {"width": 80, "height": 48, "batch_size": 1}}
    graph["3"]["inputs"]["latent"] = ["empty", 0]
    assert difference(run(graph, ["3", 0])[1], expected) == 0


def test_a_clip_continues_from_latents_that_were_saved_and_loaded(comfy, template, run, h3):
    graph = template("text_to_video", TextEncode=SMALL)
    graph["keep"] = {"class_type": "H3PoolSaveLatents", "inputs": {"latent": ["3", 0]}}
    job, sampled = run(graph, ["3", 0])
    [saved] = job.outputs["keep"]["latents"]
    earlier = Latents.load(comfy.base / "output" / saved["subfolder"] / saved["filename"])
    assert difference(earlier, sampled) == 0

    graph = template("text_to_video", TextEncode={"frames": 22, "conditions": ["continue", 0]})
    graph["load"] = {"class_type": "H3PoolLoadLatents", "inputs": {"file": f"latents/{saved['filename']} [output]"}}
    graph["continue"] = {"class_type": "H3PoolContinue", "inputs": {"latent": ["load", 0], "frames": 5}}
    clip = h3.generate(prompt_of(graph), frames=22, conditions=[Continuation(earlier, 5)], **SAMPLING)
    assert difference(run(graph, ["3", 0])[1], clip.latents) < 1e-4


def test_extend_gives_the_video_and_then_its_continuation_without_the_overlap(comfy, template, run, h3, media):
    graph = template("extend", Continue={"frames": 5}, TextEncode={"frames": 22})
    job, latents = run(graph, ["3", 0])
    clip = h3.generate(prompt_of(graph), frames=22, conditions=[Continuation(media / "source.mov", 5)], **SAMPLING)
    assert difference(latents, clip.latents) < 1e-4
    frames, sound, facts = read_mp4(comfy.saved(job))
    assert len(frames) == 22 + 17 and facts["seconds"] == pytest.approx((39 / 24, 39 / 24), abs=0.001)
    assert nearest_frames(frames[22:], clip.video) == list(range(5, 22))
    assert (sound[0, 2000:20_000] - tone(32_000)[2000:20_000]).abs().max() < 0.05  # the source's, through AAC


def test_a_film_is_pythons_and_a_changed_last_shot_is_the_only_one_sampled_again(comfy, template, run, h3):
    settings = SMALL | STEPS | {"overlap": "5"}
    job, last = run(template("film", Film=settings | {"shots": 'Cats\n\n{"prompt": "Dogs", "frames": 39}'}), ["2", 1])
    film = h3.film([Shot("Cats"), Shot("Dogs", frames=39)], overlap=5, **SMALL, **SAMPLING)
    assert difference(last, film.shots[-1]) < 1e-4 and len(job.previews) == 4
    frames, _, facts = read_mp4(comfy.saved(job))
    assert nearest_frames(frames, film.video) == list(range(56))
    assert facts["seconds"] == pytest.approx((56 / 24, 56 / 24), abs=0.001)

    job = comfy.run(template("film", Film=settings | {"shots": "Cats\nBirds"}))
    assert len(job.previews) == 2 and "Kept from earlier: 1" in html.unescape(job.texts["2"])

    graph = template("film", Film=settings | {"shots": "Cats\nBirds", "h3": ["cache", 0]})
    graph["cache"] = {"class_type": "H3PoolCacheDiT", "inputs": {"h3": ["1", 0], "preset": "balanced"}}
    assert "Shot 2: Computed 2 of 2 steps" in html.unescape(comfy.run(graph).texts["cache"])


def test_controlnet_follows_a_video_or_its_frames_at_another_rate(comfy, template, run, h3, media, checkpoint):
    file = comfy.base / "models" / "model_patches" / "small_union.safetensors"
    file.parent.mkdir(exist_ok=True)
    demo_controlnet.write(file, checkpoint.dit)
    # The aspect ratio and the length come from the hint.
    graph = template("controlnet", TextEncode={"short_edge": 64}, Control={"file": file.name, "strength": 0.8})
    control = Control(file, video=media / "source.mov", strength=0.8)
    expected = h3.generate(prompt_of(graph), **SMALL, **SAMPLING, controls=[control]).latents
    assert difference(expected, h3.generate(prompt_of(graph), **SMALL, **SAMPLING).latents) > 0.01
    assert difference(run(graph, ["3", 0])[1], expected) < 1e-4

    graph["parts"] = {"class_type": "GetVideoComponents", "inputs": {"video": ["7", 0]}}
    graph["rebuilt"] = {"class_type": "CreateVideo", "inputs": {"images": ["parts", 0], "fps": 30}}
    graph["8"]["inputs"]["video"] = ["rebuilt", 0]
    assert difference(run(graph, ["3", 0])[1], expected) < 1e-4


def test_an_embedding_comes_from_comfyuis_folder(comfy, template, run, pools, checkpoint):
    folder = comfy.base / "models" / "embeddings"
    folder.mkdir(exist_ok=True)
    save_file({"qwen3vl_32b": torch.randn(3, checkpoint.dit.text_dim)}, folder / "slow_orbit.safetensors")
    graph = template("text_to_video", TextEncode=SMALL | {"prompt": "embedding:slow_orbit Cats"})
    _, [[states, _]] = run({key: graph[key] for key in "12"}, ["2", 0])
    stages = Stages(checkpoint, pools(1), ExecutionConfig(), [folder])
    assert difference(states[0], stages.encode_prompt("embedding:slow_orbit Cats")[0]) < 1e-4
    assert states.shape[1] == 3 + len(stages.encode_prompt("Cats")[0])


def test_saved_latents_keep_a_soundtracks_samples(template, run):
    graph = template("restyle")
    graph["keep"] = {"class_type": "H3PoolSaveLatents", "inputs": {"latent": ["3", 0]}}
    job, audio = run(graph, ["4", 2])
    name = f"latents/{job.outputs['keep']['latents'][0]['filename']} [output]"
    later = {"1": graph["1"], "3": {"class_type": "H3PoolLoadLatents", "inputs": {"file": name}}, "4": graph["4"]}
    _, loaded = run(later, ["4", 2])
    assert loaded["sample_rate"] == 48_000 and torch.equal(loaded["waveform"], audio["waveform"])


def test_a_negative_prompt_acts_through_cfg_and_says_when_it_does_not(template, run, h3):
    graph = template("text_to_video", TextEncode=SMALL, Sampler=STEPS | {"negative": ["avoid", 0], "cfg": 2.5})
    graph["avoid"] = {"class_type": "H3PoolTextEncode", "inputs": {"h3": ["1", 0], "prompt": "Dogs", **SMALL}}
    clip = h3.generate(prompt_of(graph), **SMALL, negative_prompt="Dogs", cfg=2.5, **SAMPLING)
    assert difference(run(graph, ["3", 0])[1], clip.latents) < 1e-4
    graph["3"]["inputs"]["cfg"] = 1
    assert "no effect at a cfg of 1" in warnings_of(run(graph)[0], "3")


def test_a_batch_has_comfyuis_noise_and_each_clip_gets_its_own_video(comfy, template, run, h3):
    graph = template("text_to_video", TextEncode=SMALL | {"batch_size": 2})
    del graph["5"]
    graph["parts"] = {"class_type": "GetVideoComponents", "inputs": {"video": ["4", 0]}}
    job, latents, images, audio, last_video = run(graph, ["3", 0], ["4", 1], ["4", 2], ["parts", 0])
    generator = torch.Generator().manual_seed(1)
    noise = [torch.randn(stream.shape, generator=generator) for stream in latents]
    clips = [h3.generate(prompt_of(graph), **SMALL, **SAMPLING, noise=(noise[0][[n]], noise[1][[n]])) for n in (0, 1)]
    assert difference(images, torch.cat([clip.video for clip in clips])) < 1e-4
    assert difference(audio["waveform"], torch.stack([clip.audio for clip in clips])) < 1e-4
    assert torch.equal(last_video, images[22:])  # a list's items are saved in turn, to one path
    assert [(data["value"], data["max"]) for data in job.data("progress") if data["node"] == "3"][-1] == (4, 4)


@pytest.mark.parametrize(
    ("name", "changes", "node", "message"),
    [
        ("inpaint", {"LoadImageMask": {"image": "example.png"}}, "Encode", "The mask is 120x90"),
        ("inpaint", {"Encode": {"keep": "picture"}}, "Encode", "the mask would change nothing"),
        ("restyle", {"LoadVideo": {"file": "silent.mov"}, "Encode": {"keep": "sound"}}, "Encode", "video has none"),
        ("restyle", {"TextEncode": {"seconds": 2}}, "TextEncode", "already 96x64, 22 frames"),
        ("extend", {"TextEncode": {"frames": 5}}, "TextEncode", "longer than the new clip"),
        ("film", {"Film": {"shots": '{"prompt": "Cats", "source": "source.mov"}'}}, "Film", "file"),
        ("still", {"TextEncode": {"prompt": "embedding:absent"}}, "TextEncode", "embedding:absent, which is not in"),
        ("still", {"TextEncode": {"seconds": 2}}, "TextEncode", "A still has no length"),
        ("still", {"TextEncode": {"width": 64, "height": 64}, "Sampler": {"cfg": 2}}, "Sampler", "no negative prompt"),
    ],
)
def test_a_mistake_is_reported_on_its_node_before_sampling(comfy, template, name, changes, node, message):
    job = comfy.queue(template(name, **changes))
    [error] = job.data("execution_error")
    assert error["node_type"] == f"H3Pool{node}" and message in error["exception_message"]
    assert not job.data("progress")
