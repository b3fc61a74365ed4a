"""The settings of one run of the DiT, as the workers get them."""

from dataclasses import dataclass

import torch

from ..attention.config import AttentionConfig
from ..cache.config import CacheConfig
from ..parallel.layout import Layout
from ..weights.component import Address
from ..weights.lora.adapter import LoraAddress


@dataclass(frozen=True)
class RunConfig:
    """Everything on which all ranks must agree. They compare a digest of its `repr`, so a new field is checked too."""

    model: Address
    loras: tuple[LoraAddress, ...]
    dtype: torch.dtype
    layout: Layout
    attention: AttentionConfig
    cache: CacheConfig | None
