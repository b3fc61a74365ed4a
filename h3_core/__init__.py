"""MiniMax-H3 on a pool of GPUs or NPUs. This package knows nothing of ComfyUI."""

from .attention.sparse.config import SparseConfig
from .cache.config import CacheConfig
from .checkpoint.loras import Lora
from .clip import Clip
from .errors import H3Error
from .geometry import Latents
from .inputs.conditions import Keyframe
from .inputs.references import Reference
from .pipeline import H3

__all__ = ["H3", "CacheConfig", "Clip", "H3Error", "Keyframe", "Latents", "Lora", "Reference", "SparseConfig"]
