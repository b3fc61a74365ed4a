"""A worker's networks: opened on first use, at most one of each kind kept, and taking turns within its budget."""

import logging
import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch

from ..architecture import DiTConfig, Part
from ..checkpoint.audit import patchable_tensors
from ..errors import H3Error
from ..rpc.worker_args import LORAS
from ..runtime.devices import Device, is_out_of_memory
from ..weights.component import Address, Component, open_component
from ..weights.loader import OnDisk, Weights
from ..weights.lora.adapter import Adapter, LoraAddress, file_name, open_adapter
from ..weights.offload import OffloadedBlocks

log = logging.getLogger("h3_pool")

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
        device, side_stream = self.device, partial(self.device.side_stream, "weights")
        return self.component.config, Weights(
            OnDisk(self.component), device.torch, dtype, device.quant_kernels, side_stream, device.upload
        )

    def keep(self, name: str, key: Hashable, build: Callable[[], T]) -> T:
        """What was built for `key`. Its predecessor is freed first, so that the two never share the device."""
        if name not in self.built or self.built[name][0] != key:
            self.built.pop(name, None)
            self.device.release()
            self.built[name] = key, build()
        return self.built[name][1]


class ModelCache:
    def __init__(self, device: Device, library: dict[str, list[str]]) -> None:
        self._device, self._library = device, library
        self._entries: dict[str, Entry] = {}
        self.room = math.inf  # bytes for weights and activations

    def __getitem__(self, address: Address) -> Entry:
        """Another file, or one that was replaced on disk, displaces everything built from the last."""
        entry = self._entries.get(address.part)
        if entry is None or entry.address != address or entry.component.changed_on_disk():
            self._entries[address.part] = Entry(address, self._component(address), self._device)
        return self._entries[address.part]

    def _offloaded(self) -> list[OffloadedBlocks[Any]]:
        """The transformer's first: it is the last to give way."""
        entries = (self._entries[part.value] for part in Part if part.value in self._entries)
        return [built for entry in entries for _, built in entry.built.values() if isinstance(built, OffloadedBlocks)]

    @property
    def held(self) -> int:
        return sum(stack.held for stack in self._offloaded())

    def clear(self) -> None:
        self._entries.clear()
        self._device.release()

    def make_room(self, working: int, own: OffloadedBlocks[Any] | None = None) -> None:
        """For a job that needs `working` bytes and as many of its `own` blocks as fit. Others keep what is left."""
        spare, before = self.room - working - (own.measure() if own else 0), self.held
        for stack in self._offloaded():
            if stack is not own:
                stack.shrink(spare)
                spare -= stack.held
        if self.held < before:
            self._device.release()
        if own:
            own.fill(self.room - working)

    def retry_on_oom(self, work: Callable[[], T], own: OffloadedBlocks[Any] | None = None) -> T:
        """Work that may be repeated. If memory runs out, first the other networks go, and then its own blocks."""
        for evicted in ([stack for stack in self._offloaded() if stack is not own], [own] if own else []):
            try:
                return work()
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(repr(error)):
                    raise
            # Out here the exception is gone, and with it the tensors of the failed attempt.
            log.warning("%s ran out of memory. Unloading weights and trying again.", self._device.name)
            for stack in evicted:
                stack.shrink(0)
            self._device.release()
        return work()

    def _component(self, address: Address) -> Component:
        def opened(path: Path) -> tuple[Component, str]:
            component = open_component(Part(address.part), path, address.qkv_layout)
            return component, component.digest

        copies = map(Path, self._library.get(address.part, ()))
        return _first_copy(Part(address.part).title, [*copies, Path(address.path)], address.digest, opened)

    def adapter(self, address: LoraAddress, dit: DiTConfig) -> Adapter:
        def opened(path: Path) -> tuple[Adapter, str]:
            adapter = open_adapter(path, address, dit, patchable_tensors(dit))
            return adapter, adapter.address.digest

        places, name = map(Path, self._library.get(LORAS, ())), file_name(address.path)
        copies = [file for place in places for file in place.rglob("*") if file.name == name]
        return _first_copy("LoRA", [*copies, Path(address.path)], address.digest, opened)


def _first_copy(what: str, paths: list[Path], digest: str, opened: Callable[[Path], tuple[T, str]]) -> T:
    """The last path is the caller's own."""
    problems = []
    for path in paths:
        try:
            found, its_digest = opened(path)
        except H3Error as error:
            problems.append(str(error))
            continue
        if its_digest == digest:
            return found
        problems.append(f"{path} is not the same.")
    raise H3Error(
        f"A worker cannot find the {what} that was loaded from {paths[-1]}. If the file changed, load the model again; "
        f"on another machine, point h3-pool worker at its copy. {' '.join(problems)}"
    )
