"""Short runs of the transformer alone, on made-up conditioning, for tests that need no text encoder."""

import torch

from h3_core import H3
from h3_core.engine.execution import ExecutionConfig
from h3_core.engine.params import SamplingParams
from h3_core.geometry import ClipShape
from h3_core.model.conditioning import Conditioning, KeyframeLatent
from h3_core.planner.search import ParallelConfig
from h3_core.runtime.memory import budgets

SHAPE = ClipShape(96, 64, 22)


def on(pool, checkpoint, attention="auto", dtype="float32", memory=None, **layout):
    return H3(
        checkpoint, pool, ExecutionConfig(ParallelConfig(**layout), attention, dtype, budgets(memory)), progress=False
    )


def conditioning(checkpoint, tokens):
    """Text, a keyframe and anchored sound, `tokens` rows long together with the clip."""
    generator = torch.Generator().manual_seed(tokens)
    video, audio = (torch.randn(size, generator=generator) for size in ((1, 24, 1, 4, 6), (1, 32, 2, 2)))
    length = tokens - 6 - 4 - 74 - 42
    tags = torch.ones(length, dtype=torch.long)
    tags[1:3] = 0
    return Conditioning(
        torch.randn(length, checkpoint.dit.text_dim, generator=generator), tags, (KeyframeLatent(9, video, audio),)
    )


def settled(h3, **options):
    return h3.sampling(SamplingParams(**options))


def sample(h3, tokens=131, steps=2, noise=None, on_step=lambda step: None, **options):
    sampling = settled(h3, seed=1, steps=steps, **options)
    latents, report = h3.sample(conditioning(h3.checkpoint, tokens), SHAPE, sampling, noise, on_step)
    assert report["tokens"] == tokens
    return latents, report
