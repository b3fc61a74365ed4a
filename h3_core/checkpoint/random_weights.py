"""Seeded random weights for any of H3's networks. With them, every parameter affects the result."""

import math
from collections.abc import Mapping

import numpy as np

from ..architecture import Config
from ..weights.key_maps import FusedOrder
from .audit import needed_tensors


def random_weights(config: Config, qkv: FusedOrder) -> dict[str, np.ndarray]:
    """Return seeded random values for every tensor of a network."""
    return random_tensors(needed_tensors(config, qkv, FusedOrder.STACKED, {}))


def random_tensors(shapes: Mapping[str, tuple[int, ...]], seed: int = 0) -> dict[str, np.ndarray]:
    """Return seeded random values for tensors with these names and shapes."""
    # Its uniform numbers are the same on every machine, which remote workers rely on.
    random = np.random.default_rng(seed)
    tensors = {}
    for name, shape in shapes.items():
        spread, centre = _uniform_range(name, shape)
        tensors[name] = ((2 * random.random(shape) - 1) * spread + centre).astype(np.float32)
    return tensors


def _uniform_range(name: str, shape: tuple[int, ...]) -> tuple[float, float]:
    """Return the half-width and the centre of the range that a tensor's values are drawn from.

    They are chosen so that activations neither vanish nor explode, and so that every layer affects the result.
    """
    if name.endswith("filter"):
        return 0.0, 1 / shape[-1]
    if name.endswith(("q_norm.weight", "k_norm.weight")):
        return 0.2, 1.6  # this makes attention sharp, so that a misplaced token changes the result
    if name.endswith("bias"):
        spread = 0.5 if "adaln" in name else 0.02
        return spread, 0.0
    if len(shape) == 1 or name.endswith("alpha"):
        return 0.2, 1.0
    # The audio decoder's convolutions get lower gains, which keep its waveform from clipping.
    if name.endswith("conv_post.weight"):
        gain = 0.1
    elif ".convs" in name:
        gain = 0.4
    else:
        gain = 1.0
    return gain * math.sqrt(3 / math.prod(shape[1:])), 0.0
