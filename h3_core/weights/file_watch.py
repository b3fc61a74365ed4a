"""Noticing that a weights file was overwritten while a run reads it."""

from collections.abc import Iterable
from pathlib import Path

from .component import Component
from .lora.adapter import Adapter
from .safetensors_file import file_stamp


def files_of(networks: Iterable[Component], loras: Iterable[Adapter]) -> set[Path]:
    """Return the files that these networks and LoRAs are read from."""
    stored = [tensor for lora in loras for change in lora.changes_in("") for tensor in change.tensors]
    return {tensor.path for tensor in stored} | {file for network in networks for file in network.stamps}


class FileWatch:
    """Remembers the size and modification time of some files.

    Weights are mapped and not copied, so a program that writes to such a file changes a run that is under way.
    """

    def __init__(self, paths: Iterable[Path]) -> None:
        self._stamps = {path: file_stamp(path) for path in paths}

    def newly_changed(self) -> tuple[str, ...]:
        """Return the files that have changed, each only once. A deleted file stays mapped, so it does not count."""
        changed = [path for path, stamp in self._stamps.items() if file_stamp(path) not in (stamp, None)]
        for path in changed:
            del self._stamps[path]
        return tuple(map(str, changed))
