"""The latest results of Text Encode and Parallel Sampler, kept so that mending a failure does not compute them again.

ComfyUI runs every node after Load H3 again when any of its widgets changes, even one that matters only to decoding.
A kept result is used again in two cases, provided that the node's inputs and its own networks are the same:

- Only other networks' files have changed, such as a VAE.
- Sampling or decoding has failed since. Then the pool's settings may differ too: a change of them may be the remedy.
"""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, is_dataclass
from pathlib import Path
from typing import Any

from ...h3_core.checkpoint import demo
from ...h3_core.engine.fingerprints import data_fingerprint
from ...h3_core.weights.component import Component
from ...h3_core.weights.safetensors_file import file_stamp
from .handle import Handle
from .prompts import running_prompt_id

MAX_KEPT = 8


@dataclass
class _Kept:
    result: Any
    files: object  # of all the networks
    pool_settings: object
    failure_followed: bool = False
    mended_in: str | None = None  # the ID of the first prompt that has decoded something since that failure


_kept: dict[str, _Kept] = {}  # the latest comes last


class Work:
    """One computation: the networks that it uses, and its inputs."""

    def __init__(self, h3: Handle, networks: Iterable[Component], *inputs: object) -> None:
        # The demo's files are written anew for each pool, and are always the same.
        weights = [(network.digest, None if h3.model == demo.NAME else network.stamps) for network in networks]
        self._key = data_fingerprint(_as_lists([weights, inputs]))
        self._files = h3.parts, h3.stamps
        self._pool_settings = h3.devices, h3.transport, h3.execution

    def recall(self) -> Any:
        """Return the result that was kept for this work, or None if it has to be done."""
        kept = _kept.get(self._key)
        if kept is None:
            return None
        only_files_changed = kept.files != self._files and kept.pool_settings == self._pool_settings
        is_being_mended = kept.failure_followed and kept.mended_in in (None, running_prompt_id())
        return kept.result if is_being_mended or only_files_changed else None

    def keep(self, result: object) -> None:
        _kept.pop(self._key, None)
        _kept[self._key] = _Kept(result, self._files, self._pool_settings)
        if len(_kept) > MAX_KEPT:
            del _kept[next(iter(_kept))]


def record_failure() -> None:
    """Let the next run use the kept results, whatever it changes about the pool."""
    for kept in _kept.values():
        kept.failure_followed, kept.mended_in = True, None


@contextmanager
def decoding() -> Iterator[None]:
    """Record a failure if the block raises or is cancelled.

    If it ends well, earlier failures count as mended once this prompt is over. A later sampler may still need its work.
    """
    try:
        yield
    except BaseException:
        record_failure()
        raise
    for kept in _kept.values():
        kept.mended_in = kept.mended_in or running_prompt_id()


def _as_lists(value: object) -> object:
    """Take a value apart into nested lists of tensors, texts and numbers. A file's path is joined by its stamp."""
    if is_dataclass(value):
        return _as_lists(vars(value))
    if isinstance(value, dict):
        return _as_lists(list(value.items()))
    if isinstance(value, (list, tuple)):
        return [_as_lists(item) for item in value]
    if isinstance(value, str) and os.path.isfile(value):
        return [value, file_stamp(Path(value))]
    return value
