"""A worker's networks: opened on first use, and at most one of each kind kept."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import torch

from ..architecture import Part
from ..devices import Device
from ..errors import H3Error
from ..weights.component import Address, Component, open_component
from ..weights.reader import OnDisk, Weights

T = TypeVar("T")


@dataclass
class Entry:
    """One part's files, and what has been built from them."""

    address: Address
    component: Component
    device: Device
    built: dict[str, tuple[Hashable, Any]] = field(default_factory=dict)

    def read(self, dtype: torch.dtype = torch.float32) -> tuple[Any, Weights]:
        """The configuration and the weights. The files stay mapped only while the result is in use."""
        return self.component.config, Weights(OnDisk(self.component), self.device.torch, dtype, self.device.low_bits)

    def keep(self, name: str, key: Hashable, build: Callable[[], T]) -> T:
        """What was built for `key`. Its predecessor is freed first, so that the two never share the device."""
        if name not in self.built or self.built[name][0] != key:
            self.built.pop(name, None)
            self.device.release()
            self.built[name] = key, build()
        return self.built[name][1]


class Shelf:
    def __init__(self, device: Device, library: dict[str, list[str]]) -> None:
        self._device, self._library = device, library
        self._entries: dict[str, Entry] = {}

    def __getitem__(self, address: Address) -> Entry:
        """Another file, or one that was replaced on disk, displaces everything built from the last."""
        entry = self._entries.get(address.part)
        if entry is None or entry.address != address or entry.component.changed_on_disk():
            self._entries[address.part] = Entry(address, self._find(address), self._device)
        return self._entries[address.part]

    def drop(self, part: Part) -> None:
        self._entries.pop(part.value, None)

    def _find(self, address: Address) -> Component:
        part, problems = Part(address.part), []
        for path in [*self._library.get(address.part, ()), address.path]:
            try:
                component = open_component(part, Path(path), address.qkv_layout)
            except H3Error as error:
                problems.append(str(error))
                continue
            if component.digest == address.digest:
                return component
            problems.append(f"{path} is not the same.")
        raise H3Error(
            f"A worker cannot find the {part.title} that was loaded from {address.path}. If the file changed, load the "
            f"model again; on another machine, point h3-pool worker at its copy. {' '.join(problems)}"
        )
