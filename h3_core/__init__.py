"""MiniMax-H3 on a pool of GPUs or NPUs. This package knows nothing of ComfyUI.

Its names are imported on first use. Importing torch takes seconds, and the command line must be ready for Ctrl-C first.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .attention.sparse.config import SparseConfig
    from .cache.config import CacheConfig
    from .checkpoint.loras import Lora
    from .clip import Clip
    from .errors import H3Error
    from .film.film import Film
    from .film.join import join_clips
    from .film.shots import Shot
    from .inputs.conditions import Keyframe
    from .inputs.continuation import Continuation
    from .inputs.control import Control
    from .inputs.references import Reference
    from .latents import Latents
    from .pipeline import H3

_MODULES = {
    "CacheConfig": "cache.config",
    "Clip": "clip",
    "Continuation": "inputs.continuation",
    "Control": "inputs.control",
    "Film": "film.film",
    "H3": "pipeline",
    "H3Error": "errors",
    "Keyframe": "inputs.conditions",
    "Latents": "latents",
    "Lora": "checkpoint.loras",
    "Reference": "inputs.references",
    "Shot": "film.shots",
    "SparseConfig": "attention.sparse.config",
    "join_clips": "film.join",
}

__all__ = [
    "H3",
    "CacheConfig",
    "Clip",
    "Continuation",
    "Control",
    "Film",
    "H3Error",
    "Keyframe",
    "Latents",
    "Lora",
    "Reference",
    "Shot",
    "SparseConfig",
    "join_clips",
]


def __getattr__(name: str) -> object:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f".{_MODULES[name]}", __name__), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
