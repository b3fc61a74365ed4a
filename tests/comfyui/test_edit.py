"""Python's `source`, `denoise`, `mask`, `cfg` and `Continuation` against ComfyUI's own KSampler and Add Guide."""

import pytest
import torch

from h3_core import Continuation, Latents
from support import difference, runs

SIZES = (1, 24, 12, 4, 6), (1, 32, 2, 65)  # 96x64, 39 frames
EQUAL = {"video_shift": 5.0, "audio_shift": 5.0}  # at which every host steps audio exactly
PUBLISHED = {"video_shift": 12.0, "audio_shift": 3.0}


def drawn(seed):
    generator = torch.Generator().manual_seed(seed)
    return Latents(*(torch.randn(size, generator=generator) for size in SIZES))


@pytest.fixture
def h3(pools, checkpoint):
    return runs.on(pools(2), checkpoint)


def ours(h3, **settings):
    return h3.run(h3.check("Cats", seed=7, steps=4, **settings))[0]


def text(graphs, h3, prompt):
    return graphs.TestLoadConditioning(path=graphs.file([[h3.encode(prompt, {}).text[None].float(), {}]]))


def ksampler(graphs, h3, model, shifts, latent, **changes):
    """Four steps, or the last four of ten, have sigmas that ComfyUI's table holds exactly."""
    model = graphs.MiniMaxH3SigmaShift(
        model=model, shift_video=shifts["video_shift"], shift_audio=shifts["audio_shift"]
    )
    inputs = {"seed": 7, "steps": 4, "cfg": 1.0, "sampler_name": "euler", "scheduler": "simple", "denoise": 1.0}
    inputs |= {"positive": text(graphs, h3, "Cats"), "negative": text(graphs, h3, "A blurred still")}
    latent = graphs.TestLoadLatent(path=graphs.file({name: list(pair) for name, pair in latent.items()}))
    return graphs.values(graphs.KSampler(model=model, latent_image=latent, **inputs | changes))[0]


def restyle_difference(graphs, h3, shifts):
    guided = {"denoise": 0.4, "cfg": 3.0}
    native = ksampler(
        graphs, h3, graphs.models()[0], shifts, {"samples": drawn(0)}, sampler_name="res_multistep", **guided
    )
    settings = {"source": drawn(0), "sampler": "res_multistep", "negative_prompt": "A blurred still", **shifts}
    assert difference(ours(h3, **settings, denoise=0.4), native) > 0.01
    return difference(ours(h3, **settings, **guided), native)


def test_denoise_and_cfg_give_comfyuis_own_latents(graphs, h3):
    assert restyle_difference(graphs, h3, EQUAL) < 1e-4


def test_so_they_do_with_two_shifts(graphs, h3, newer_host):
    assert restyle_difference(graphs, h3, PUBLISHED) < 1e-4


def test_a_mask_and_a_kept_sound_give_what_ksampler_makes_of_them(graphs, h3):
    """The host's own transformer takes no masks before 0.34, so its sampler drives ours."""
    source, mask = drawn(0), torch.zeros(64, 96)
    mask[:32, 32:] = 1
    masks = [mask[::16, ::16].expand(1, 1, 12, 4, 6), torch.zeros(1, 1, 2, 65)]
    model = graphs.TestMasksIntoModel(model=graphs.models()[1], path=graphs.file([[*source], [*drawn(7)], masks]))
    latent = {"samples": source, "noise_mask": (mask[None, None, None], masks[1])}
    theirs = ksampler(graphs, h3, model, EQUAL, latent, denoise=0.4, cfg=3.0)
    guided = {"negative_prompt": "A blurred still", "cfg": 3.0}
    latents = ours(h3, source=source, mask=mask, soundtrack="source", denoise=0.4, **guided, **EQUAL)
    assert difference(latents, theirs) < 1e-4 and difference(latents.video, source.video) > 0.1


@pytest.mark.parametrize(("overlap", "first_video", "first_audio"), [(5, 10, 57), (22, 5, 28)])
def test_a_continuation_is_add_guide_at_frame_0(graphs, h3, newer_host, overlap, first_video, first_audio):
    earlier, empty = drawn(0), {"samples": [torch.zeros(size) for size in SIZES]}
    tail = [earlier.video[:, :, first_video:], earlier.audio[..., first_audio:]]
    node, _ = graphs.TestFixedEncodings(path=graphs.file(tail), frames=overlap)
    media = {name: [node, index] for index, name in enumerate(("vae", "audio_vae", "image", "audio"))}
    latent = graphs.TestLoadLatent(path=graphs.file(empty))
    guided = graphs.MiniMaxH3AddGuide(positive=text(graphs, h3, "Cats"), latent=latent, frame_idx=0, **media)
    native = ksampler(graphs, h3, graphs.models()[0], PUBLISHED, empty, positive=guided)
    assert difference(ours(h3, frames=39, conditions=[Continuation(earlier, overlap)]), native) < 1e-4
