"""Parallel Sampler in the middle of ComfyUI's own samplers."""

import pytest
import torch

from support import difference

EQUAL = {"video_shift": 5.0, "audio_shift": 5.0}  # at which every host steps audio exactly


def ours(graphs, latent=None, **inputs):
    return graphs.H3PoolSampler(
        h3=graphs.h3(), conditioning=graphs.text(), latent=latent or graphs.empty(), seed=7, **inputs
    )


def native_model(graphs, video_shift, audio_shift):
    return graphs.MiniMaxH3SigmaShift(model=graphs.models()[0], shift_video=video_shift, shift_audio=audio_shift)


def halves(graphs, model):
    first = graphs.SplitSigmas(sigmas=(whole := graphs.simple(model, 5)), step=2)
    return whole, first, [first[0], 1]


def test_two_of_ours_in_a_row_equal_one(graphs):
    whole, first, second = halves(graphs, graphs.models()[0])
    both = ours(graphs, ours(graphs, sigmas=first), sigmas=second, add_noise=False)
    assert difference(*graphs.values(both, ours(graphs, sigmas=whole))) < 1e-4


def either_continues_the_other(graphs, shifts):
    model = native_model(graphs, **shifts)
    whole, first, second = halves(graphs, model)
    expected, *mixed = graphs.values(
        graphs.custom(model, whole),
        ours(graphs, graphs.custom(model, first), sigmas=second, add_noise=False, **shifts),
        graphs.custom(model, second, latent=ours(graphs, sigmas=first, **shifts), noise=False),
    )
    return difference(tuple(mixed), (expected, expected))


def test_ours_continues_a_stock_sampler_and_the_other_way_round(graphs):
    assert either_continues_the_other(graphs, EQUAL) < 1e-4


def test_so_they_do_with_two_shifts(graphs, newer_host):
    assert either_continues_the_other(graphs, {"video_shift": 12.0, "audio_shift": 3.0}) < 1e-4


@pytest.mark.parametrize("sampler", ["euler", "res_multistep"])
def test_denoise_means_what_it_does_in_comfyui(graphs, sampler):
    """Four steps at 0.4 are the last of ten, whose sigmas ComfyUI's table holds exactly."""
    model, clip = native_model(graphs, **EQUAL), ours(graphs, steps=2)
    native = graphs.custom(model, graphs.simple(model, 4, 0.4), sampler, latent=clip)
    partly = ours(graphs, clip, steps=4, denoise=0.4, sampler=sampler, **EQUAL)
    native, partly, untouched, clip = graphs.values(native, partly, ours(graphs, clip, denoise=0), clip)
    assert difference(native, partly) < 1e-4 and difference(untouched, clip) == 0


def test_a_stock_mask_keeps_its_part_of_the_picture_and_frees_the_sound(graphs):
    clip = ours(graphs, steps=2)
    mask = graphs.MaskComposite(
        destination=graphs.SolidMask(value=0, width=96, height=64),
        source=graphs.SolidMask(value=1, width=48, height=64),
        x=0,
        y=0,
        operation="add",
    )
    before, after = graphs.values(clip, ours(graphs, graphs.SetLatentNoiseMask(samples=clip, mask=mask), steps=3))
    assert difference(before[0][..., 3:], after[0][..., 3:]) < 1e-5
    assert min(difference(before[0][..., :3], after[0][..., :3]), difference(before[1], after[1])) > 0.1


def test_settings_that_contradict_each_other_are_refused(graphs):
    assert "Connect sigmas" in graphs.error(ours(graphs, add_noise=False))
    assert "beside sigmas" in graphs.error(ours(graphs, sigmas=graphs.ManualSigmas(sigmas="1, 0"), denoise=0.5))
    nan = graphs.file({"samples": [torch.full((1, 24, 7, 4, 6), torch.nan), torch.zeros(1, 32, 2, 37)]})
    assert "holds NaN" in graphs.error(ours(graphs, graphs.TestLoadLatent(path=nan)))
