"""A worker's networks: opened on first use, and at most one of each kind kept."""

from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any, TypeVar

import torch

from ..architecture import Part
from ..devices import Device
from ..errors import H3Error
from ..weights.component import Address, Component, open_component
from ..weights.reader import OnDisk, Weights

T = TypeVar("T")


class Shelf:
    def __init__(self, device: Device, library: dict[str, list[str]]) -> None:
        self._device, self._library = device, library
        self._held: dict[str, tuple[Hashable, Any]] = {}

    def keep(self, kind: str, key: Hashable, build: Callable[[], T]) -> T:
        """What was built for `key`. Its predecessor is freed first, so that the two never share the device."""
        if kind not in self._held or self._held[kind][0] != key:
            self._held.pop(kind, None)
            self._device.release()
            self._held[kind] = key, build()
        return self._held[kind][1]

    def open(self, address: Address, dtype: torch.dtype = torch.float32) -> tuple[Any, Weights]:
        """A component's configuration and weights. The file stays mapped only while the result is in use."""
        component = self.keep(f"{address.part} file", address, lambda: self._find(address))
        return component.config, Weights(OnDisk(component), self._device.torch, dtype)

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
