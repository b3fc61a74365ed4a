"""Turn parsed flags into the arguments of `H3.load` and `H3.generate`."""

import argparse
from typing import Any

from ..attention.sparse.config import SOL, SparseConfig
from ..cache.config import CacheConfig
from ..engine.execution import ExecutionConfig
from ..planner.search import ParallelConfig
from ..runtime.memory import budgets
from . import flags
from .control_flags import controls


def load_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """Return the keyword arguments of `H3.load`."""
    return flags.given(arguments, flags.FILES | flags.EMBEDDINGS | flags.DEVICES | flags.LAYOUT)


def execution_config(arguments: argparse.Namespace) -> ExecutionConfig:
    """Return the settings that `H3.load` makes of these flags, for a command that loads no model."""
    given = flags.given(arguments, flags.LAYOUT)
    parallel = ParallelConfig.checked(**{name: given[name] for name in vars(ParallelConfig()) if name in given})
    return ExecutionConfig(
        parallel, given.get("attention", "auto"), given.get("dtype", "auto"), budgets(given.get("memory"))
    )


def generate_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """Return the keyword arguments of `H3.generate` that describe the clip and how it is sampled."""
    keyframes = arguments.keyframe or []
    references = [make_reference() for make_reference in arguments.references or []]
    continuations = [make_continuation() for make_continuation in vars(arguments).get("continuations") or []]
    return {
        **flags.given(arguments, flags.SIZE | flags.SAMPLING | flags.EDIT | flags.GUIDANCE),
        "conditions": keyframes + continuations + references,
        "controls": controls(arguments) or None,
        "loras": arguments.loras,
        "sparse": sparse_config(arguments),
        "cache": cache_config(arguments),
    }


def sparse_config(arguments: argparse.Namespace) -> SparseConfig | None:
    """Return the settings of sparse attention, or None if no flag for it was given."""
    given = flags.given(arguments, flags.SPARSE)
    if not given:
        return None
    method = given.pop("sparse", SOL)
    return SparseConfig(method, **{name.removeprefix("sparse_"): value for name, value in given.items()})


def cache_config(arguments: argparse.Namespace) -> CacheConfig | None:
    """Return the cache's preset with the user's changes, or None if no cache flag was given."""
    given = flags.given(arguments, flags.CACHE)
    if not given:
        return None
    preset = CacheConfig.preset(given.pop("cache", "balanced"))
    changes = {name.removeprefix("cache_"): value for name, value in given.items()}
    return preset.changed(**changes)
