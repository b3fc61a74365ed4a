"""MiniMax-H3 on a pool of GPUs or NPUs. This package knows nothing of ComfyUI."""

from .clip import Clip
from .conditions import Keyframe
from .errors import H3Error
from .geometry import Latents
from .loras import Lora
from .pipeline import H3
from .references import Reference
from .sampling.cache_config import CacheConfig

__all__ = ["H3", "CacheConfig", "Clip", "H3Error", "Keyframe", "Latents", "Lora", "Reference"]
