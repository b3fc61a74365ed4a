"""A worker's networks: opened on first use, at most one of each kind kept, and taking turns within its budget."""

import logging
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch

from ..architecture import DiTConfig, Part
from ..checkpoint.audit import patchable_tensors
from ..checkpoint.controlnet import open_controlnet
from ..errors import H3Error
from ..planner.controlnet_room import controlnet_room
from ..rpc.worker_args import CONTROLNETS, LORAS
from ..runtime.devices import Device, is_out_of_memory
from ..weights.component import Address, Component, open_component
from ..weights.loader import OnDisk, Weights
from ..weights.lora.adapter import Adapter, LoraAddress, file_name, open_adapter
from ..weights.offload import OffloadedBlocks
from ..weights.quant.format_trials import with_tried_kernels
from ..weights.resident import Resident

log = logging.getLogger("h3_pool")

T = TypeVar("T")
Evictable = OffloadedBlocks[Any] | Resident[Any]


@dataclass
class Entry:
    """One part's files, and what has been built from them."""

    address: Address
    component: Component
    device: Device
    built: dict[str, tuple[Hashable, Any]] = field(default_factory=dict)

    def read(self, dtype: torch.dtype = torch.float32, lane: str = "weights") -> tuple[Any, Weights]:
        """Return the configuration and the weights. The files stay mapped only while the result is in use.

        Streamed blocks are copied on the device's stream called `lane`.
        """
        device = self.device
        side_stream = partial(device.side_stream, lane)
        weights = Weights(OnDisk(self.component), device.torch, dtype, device.quant_kernels, side_stream, device.upload)
        return self.component.config, weights

    def keep(self, name: str, key: Hashable, build: Callable[[], T]) -> T:
        """Return what was built for `key`. Its predecessor is freed first, so that they never share the device."""
        if name not in self.built or self.built[name][0] != key:
            self.built.pop(name, None)
            self.device.release()
            self.built[name] = key, build()
        return self.built[name][1]


class ModelCache:
    def __init__(self, device: Device, library: dict[str, list[str]]) -> None:
        self._device = device
        self._library = library
        self._entries: dict[str, Entry] = {}
        self._controlnets: dict[str, Entry] = {}  # those of the latest run, by digest
        self.room = math.inf  # bytes for weights and activations

    def __getitem__(self, address: Address) -> Entry:
        """Open a part. Another file, or one that was replaced on disk, displaces everything built from the last."""
        entry = self._entries.get(address.part)
        if entry is None or entry.address != address or entry.component.changed_on_disk():
            component = with_tried_kernels(self._component(address), self._device)
            self._entries[address.part] = Entry(address, component, self._device)
        return self._entries[address.part]

    def controlnets(self, addresses: Sequence[Address], dit: DiTConfig) -> dict[str, Entry]:
        """Open a run's ControlNets, by digest, and drop all others."""
        wanted = {address.digest: address for address in addresses}
        kept = {
            digest: entry
            for digest, entry in self._controlnets.items()
            if entry.address == wanted.get(digest) and not entry.component.changed_on_disk()
        }
        self._controlnets = {
            digest: kept.get(digest) or Entry(address, self._controlnet(address, dit), self._device)
            for digest, address in wanted.items()
        }
        return self._controlnets

    def _evictable(self) -> list[Evictable]:
        """List what is on the device, from the last to give way to the first: sampling, decoding, then encoding."""
        parts = sorted(Part, key=lambda part: part is Part.TEXT_ENCODER)
        entries = [self._entries[part.value] for part in parts if part.value in self._entries]
        built = [value for entry in (*self._controlnets.values(), *entries) for _, value in entry.built.values()]
        blocks = [value for value in built if isinstance(value, OffloadedBlocks)]
        return [*blocks, *(value for value in built if isinstance(value, Resident))]

    @property
    def held(self) -> int:
        return sum(network.held for network in self._evictable())

    def clear(self) -> None:
        self._entries.clear()
        self._controlnets = {}
        self._device.release()

    def evict_for(self, needed: float, in_use: Sequence[Evictable] = ()) -> float:
        """Shrink the networks that are not in use until `needed` bytes of the budget are left. Returns the surplus."""
        spare = self.room - needed
        held_before = self.held
        for network in self._evictable():
            if network not in in_use:
                network.shrink(spare)
                spare -= network.held
        if self.held < held_before:
            self._device.release()
        return spare

    def make_room(
        self, working: int, blocks: OffloadedBlocks[Any], controlnets: Sequence[OffloadedBlocks[Any]] = ()
    ) -> None:
        """Leave `working` bytes free, and load as many of `blocks` and of its ControlNets' blocks as fit.

        Other networks keep what is left.
        """
        in_use = [blocks, *controlnets]
        self.evict_for(working + sum(network.measure() for network in in_use), in_use)
        sizes = [[network.measure() // len(network)] * len(network) for network in controlnets]
        division = controlnet_room(self.room - working, blocks.measure() / len(blocks), sizes)
        for network, network_sizes, resident in zip(controlnets, sizes, division.resident, strict=True):
            network.shrink(sum(network_sizes[:resident]))  # whatever must go is freed before anything is loaded
        blocks.fill(self.room - working - division.taken)
        for network, budget in zip(controlnets, division.budgets, strict=True):
            network.fill(budget)

    def retry_on_oom(self, work: Callable[[], T], blocks: OffloadedBlocks[Any] | None = None) -> T:
        """Run work that may be repeated. If memory runs out, the other networks go first, and then its `blocks`."""
        others = [network for network in self._evictable() if network is not blocks]
        for evicted in (others, [blocks] if blocks else []):
            try:
                return work()
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(repr(error)):
                    raise
            # Out here the exception is gone, and with it the tensors of the failed attempt.
            log.warning("%s ran out of memory. Unloading weights and trying again.", self._device.name)
            for network in evicted:
                network.shrink(0)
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

        return _first_copy("LoRA", self._namesakes(LORAS, address.path), address.digest, opened)

    def _controlnet(self, address: Address, dit: DiTConfig) -> Component:
        def opened(path: Path) -> tuple[Component, str]:
            component = open_controlnet(path, dit)
            return component, component.digest

        component = _first_copy("ControlNet", self._namesakes(CONTROLNETS, address.path), address.digest, opened)
        return with_tried_kernels(component, self._device)

    def _namesakes(self, kind: str, path: str) -> list[Path]:
        """List the files in this machine's folders for that kind that are named like `path`, and then `path` itself."""
        folders = map(Path, self._library.get(kind, ()))
        name = file_name(path)
        return [*(file for folder in folders for file in folder.rglob("*") if file.name == name), Path(path)]


def _first_copy(what: str, paths: list[Path], digest: str, opened: Callable[[Path], tuple[T, str]]) -> T:
    """Open the first of `paths` that has this digest. The last is the path that the caller gave."""
    problems = []
    for path in paths:
        try:
            copy, its_digest = opened(path)
        except H3Error as error:
            problems.append(str(error))
            continue
        if its_digest == digest:
            return copy
        problems.append(f"{path} is not the same.")
    raise H3Error(
        f"A worker cannot find the {what} that was loaded from {paths[-1]}. If the file changed, load the model again; "
        f"on another machine, point h3-pool worker at its copy. {' '.join(problems)}"
    )
