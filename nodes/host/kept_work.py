"""The latest results of Text Encode and of the samplers, kept so that mending a failure does not compute them again.

ComfyUI runs every node after Load H3 again when any of its widgets changes, even one that matters only to decoding.
A kept result is used again in two cases, provided that the node's inputs and its own networks are the same:

- Only other networks' files have changed, such as a VAE.
- The last prompt that used it failed or was cancelled. Then the pool's settings may differ too: a change of them may be
  the remedy. After a prompt that finished, such a change asks for a new run, as when someone compares two layouts.
"""

import os
from collections.abc import Iterable
from dataclasses import dataclass, is_dataclass
from pathlib import Path
from typing import Any

from ...h3_core.architecture import Part
from ...h3_core.checkpoint import demo
from ...h3_core.engine.fingerprints import data_fingerprint
from ...h3_core.engine.forward_log import ForwardLog
from ...h3_core.engine.params import ResolvedParams
from ...h3_core.weights.component import Component
from ...h3_core.weights.safetensors_file import file_stamp
from .graph import running_node
from .handle import Handle
from .prompts import outcome_of_last_with

MAX_KEPT = 8
MAX_LOG_BYTES = 4 * 2**30  # on disk, in all the logs of ComfyUI's samplers except the latest
STEPS_ARE_KEPT = "The finished steps are kept, for a run with the same seed and the same sampler."


@dataclass(frozen=True)
class _Kept:
    result: Any
    files: object  # of all the networks
    pool_settings: object
    nodes: dict[str, Any]  # the node that last used it and all those before it, in the API's form

    @property
    def outcome(self) -> str | None:
        """How the last prompt that used it ended, also if that had it from ComfyUI's cache. None if that is unknown."""
        return outcome_of_last_with(self.nodes)

    @property
    def log_bytes(self) -> int:
        return self.result.nbytes if isinstance(self.result, ForwardLog) else 0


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
        outcome = kept.outcome  # unknown if the user has cleared ComfyUI's history
        is_same_pool = kept.pool_settings == self._pool_settings
        is_wanted = outcome in ("failed", "cancelled") or (is_same_pool and (kept.files != self._files or not outcome))
        return kept.result if is_wanted else None

    def keep(self, result: object) -> None:
        node = running_node()
        _kept.pop(self._key, None)
        others = _least_needed_first()
        _kept[self._key] = _Kept(result, self._files, self._pool_settings, node.with_sources() if node else {})
        while len(_kept) > MAX_KEPT:
            del _kept[others.pop(0)]
        logs = [key for key in others if _kept[key].log_bytes]
        while sum(_kept[key].log_bytes for key in logs) > MAX_LOG_BYTES:
            del _kept[logs.pop(0)]


def drop_finished_logs() -> None:
    """Make room on the disk, by forgetting the logs of ComfyUI's samplers whose clips have been delivered."""
    for key in [key for key, kept in _kept.items() if kept.log_bytes and kept.outcome == "finished"]:
        del _kept[key]


def _least_needed_first() -> list[str]:
    """List the keys, oldest first. Those of finished prompts come before all others, so a failure outlasts a queue."""
    return sorted(_kept, key=lambda key: _kept[key].outcome != "finished")


def sampling_work(h3: Handle, sampling: ResolvedParams, *inputs: object) -> Work:
    """Describe a sampler's run. `inputs` must hold all its settings that are not the loader's."""
    parts = [Part.DIT, Part.VIDEO_VAE] if h3.controls else [Part.DIT]  # a ControlNet's hint is encoded during the run
    networks = [network for part, network in sampling.checkpoint.components.items() if part in parts]
    return Work(h3, networks, h3.execution.attention, sampling.checkpoint.variant, h3.head_layout, *inputs)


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
