"""The settings of one run of the DiT, as the workers get them."""

from dataclasses import dataclass

import torch

from ..attention.config import AttentionConfig
from ..attention.pattern import sigma_within
from ..cache.config import CacheConfig
from ..parallel.layout import Layout
from ..weights.component import Address
from ..weights.lora.adapter import LoraAddress


@dataclass(frozen=True)
class ControlConfig:
    """One ControlNet of a run. Its hint depends on the clip's shape, and so comes with each sequence."""

    model: Address
    places: tuple[int, ...]  # the DiT's block that each of its blocks follows
    strength: float
    sigma_start: float  # it acts from this sigma of the video
    sigma_end: float  # down to this one

    def is_active_at(self, sigma: float) -> bool:
        return sigma_within(sigma, self.sigma_start, self.sigma_end)


@dataclass(frozen=True)
class RunConfig:
    """Everything on which all ranks must agree. They compare a digest of its `repr`, so a new field is checked too."""

    model: Address
    loras: tuple[LoraAddress, ...]
    dtype: torch.dtype
    layout: Layout
    attention: AttentionConfig
    cache: CacheConfig | None
    controls: tuple[ControlConfig, ...] = ()
