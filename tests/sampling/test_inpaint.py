"""Masks and partial denoising, against diffusers' transformer under the formulas."""

import pytest
import torch
import torch.nn.functional as F

from h3_core import Latents
from h3_core.model.conditioning import Conditioning
from h3_core.sampling.inpaint import Source
from support import difference, reference, runs

SIZES = (1, 24, 7, 4, 6), (1, 32, 2, 37)


@pytest.mark.parametrize(("ranks", "layout"), [(1, {}), (3, {"ulysses": 3}), (4, {"tensor": 2, "ring": 2})])
@pytest.mark.parametrize("soft", [False, True])
def test_a_masked_row_is_seen_at_its_own_time_and_blended_back(pools, checkpoint, pipeline, ranks, layout, soft):
    generator = torch.Generator().manual_seed(0)
    clean, noise = (Latents(*(torch.randn(size, generator=generator) for size in SIZES)) for _ in range(2))
    masks = [torch.rand(1, 1, *size[2:], generator=generator) ** 4 for size in SIZES]
    masks = masks if soft else [mask.round() for mask in masks]
    rows = (F.max_pool2d(masks[0][0], 2) * 256).ceil() / 256, (masks[1] * 256).ceil() / 256
    strengths = rows[0].repeat_interleave(2, -1).repeat_interleave(2, -2), rows[1]
    sigmas, pinned = (0.8, 0.5), (0.999 * clean.video + 0.001 * noise.video, clean.audio)  # shifts 12 and 3 at 0.25
    x = [
        m * (s * n + (1 - s) * c) + (1 - m) * p
        for m, s, n, c, p in zip(strengths, sigmas, noise, clean, pinned, strict=True)
    ]
    text, velocity = reference.at_row_times(pipeline, x, sigmas, [own.flatten() for own in rows])
    denoised = [own + s * m * v for own, s, m, v in zip(x, sigmas, strengths, velocity, strict=True)]

    h3 = runs.on(pools(ranks), checkpoint, **layout)
    source = Source(clean, Latents(*(mask.expand(size) for mask, size in zip(masks, SIZES, strict=True))))
    conditioning, sampling = (
        Conditioning(text, torch.ones(len(text), dtype=torch.long)),
        runs.settled(h3, sigmas=[0.8, 0]),
    )
    ours, _ = h3.sample(conditioning, runs.SHAPE, sampling, noise, source=source)
    assert difference(ours, tuple(map(torch.lerp, clean, denoised, masks))) < 1e-4


def test_more_sequences_than_slots_each_get_their_own_prediction(pools, checkpoint):
    h3, x = runs.on(pools(2), checkpoint), Latents(*map(torch.ones, SIZES))
    sampling, given = runs.settled(h3), [runs.conditioning(checkpoint, tokens) for tokens in range(131, 141)]
    with h3.session(sampling) as session:
        together = [session.predict(own, x, 0.37) for own in given + given[::-1]]
    for index in (0, 1, 9):
        with h3.session(sampling) as session:
            alone = session.predict(given[index], x, 0.37)
        assert difference((together[index], together[-1 - index]), (alone, alone)) < 1e-5
    assert difference(together[0], together[1]) > 0.01
