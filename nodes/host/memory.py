"""Sharing devices with ComfyUI.

ComfyUI manages only the memory of models that it knows, so an empty model stands in for the workers on each device.
"""

import comfy.model_management
import comfy.model_patcher
import torch

from ...h3_core.pool.pool import Pool
from ...h3_core.runtime.devices import REMOTE

ALL_MEMORY = 1e30  # bytes


class H3PoolWorkers(torch.nn.Module):
    """The empty model. ComfyUI's log shows this class's name when it loads or unloads it."""


class _WorkerMemory(comfy.model_patcher.ModelPatcher):
    """Stands in for the workers on one device.

    When ComfyUI unloads it, for Free Memory or to make room for another model, the workers free their weights.
    """

    def __init__(self, pool: Pool, device: torch.device, ranks: list[int]) -> None:
        super().__init__(H3PoolWorkers(), device, torch.device("cpu"))
        self.pool = pool
        self._ranks = ranks

    def loaded_size(self) -> int:
        return sum(self.pool.held[rank] for rank in self._ranks)

    model_size = loaded_size

    def partially_load(self, *arguments: object, **options: object) -> int:
        return 0  # the workers load their weights themselves

    def partially_unload(self, *arguments: object, **options: object) -> int:
        return 0  # freeing nothing makes ComfyUI unload all of it instead

    def detach(self, unpatch_all: bool = True) -> object:
        if unpatch_all:  # otherwise ComfyUI is only reordering its list
            self.pool.unload()
        return super().detach(unpatch_all)


class _ListEntry(comfy.model_management.LoadedModel):
    """A stand-in's entry in ComfyUI's list of loaded models. It declines to be unloaded while the workers are at work.

    ComfyUI makes room for whatever it loads, and in the middle of a run that may be a preview model.
    """

    def model_unload(self, *arguments: object, **options: object) -> bool:
        is_at_work = self.model.pool.activity.progress is not None
        return False if is_at_work else bool(super().model_unload(*arguments, **options))


class ComfyMemoryProxy:
    """Lists a pool among ComfyUI's loaded models. ComfyUI holds only weak references, so this owns the stand-ins."""

    def __init__(self, pool: Pool) -> None:
        comfy_device = comfy.model_management.get_torch_device()
        local_devices = [name for name in pool.devices if name != REMOTE]
        self._shares_devices = comfy_device.type != "cpu" and local_devices[0].startswith(comfy_device.type)
        ranks_by_device: dict[torch.device, list[int]] = {}
        for rank, name in enumerate(local_devices):
            # Free Memory reaches only ComfyUI's kind of device, so workers on another kind are listed under ComfyUI's.
            device = torch.device(name) if self._shares_devices else comfy_device
            ranks_by_device.setdefault(device, []).append(rank)
        self._stand_ins = [_WorkerMemory(pool, device, ranks) for device, ranks in ranks_by_device.items()]

    def claim_devices(self) -> None:
        """Unload ComfyUI's models from the pool's devices, and list the stand-ins as loaded there."""
        manager = comfy.model_management
        our_entries = [entry for entry in manager.current_loaded_models if entry.model in self._stand_ins]
        if self._shares_devices:
            for stand_in in self._stand_ins:
                manager.free_memory(ALL_MEMORY, stand_in.load_device, keep_loaded=our_entries)
            manager.soft_empty_cache()
        listed = [entry.model for entry in our_entries]
        for stand_in in self._stand_ins:
            if stand_in not in listed:
                entry = _ListEntry(stand_in)
                entry.model_load()
                manager.current_loaded_models.insert(0, entry)
