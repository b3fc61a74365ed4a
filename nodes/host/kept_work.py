"""The latest results of Text Encode and of the samplers, kept so that mending a failure does not compute them again.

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

from ...h3_core.architecture import Part
from ...h3_core.checkpoint import demo
from ...h3_core.engine.fingerprints import data_fingerprint
from ...h3_core.engine.params import ResolvedParams
from ...h3_core.weights.component import Component
from ...h3_core.weights.safetensors_file import file_stamp
from .handle import Handle
from .prompts import running_prompt_id

MAX_KEPT = 8
STEPS_ARE_KEPT = "The finished steps are kept: queue it again with the same seed to go on."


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
        self._key = digest_of(weights, inputs)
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


def sampling_work(h3: Handle, sampling: ResolvedParams, *inputs: object) -> Work:
    """Describe a sampler's run. `inputs` must hold all its settings that are not the loader's."""
    parts = [Part.DIT, Part.VIDEO_VAE] if h3.controls else [Part.DIT]  # a ControlNet's hint is encoded during the run
    networks = [network for part, network in sampling.checkpoint.components.items() if part in parts]
    return Work(h3, networks, h3.execution.attention, sampling.checkpoint.variant, h3.head_layout, *inputs)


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


def digest_of(*values: object) -> str:
    """Return a digest of some settings, which also changes when a file that they name does."""
    return data_fingerprint(_as_lists(values))


def _as_lists(value: object) -> object:
    """Take a value apart into nested lists of tensors, texts and numbers. A file's path is joined by its stamp."""
    if is_dataclass(value):
        return _as_lists(vars(value))
    if isinstance(value, dict):
        return _as_lists(list(value.items()))
    if isinstance(value, (list, tuple)):
        return [_as_lists(item) for item in value]
    if isinstance(value, (str, Path)) and os.path.isfile(value):
        return [value, file_stamp(Path(value))]
    return value
