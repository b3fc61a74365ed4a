"""Sharing devices with ComfyUI. It manages only models that it knows, so an empty one stands in for the workers."""

import comfy.model_management
import comfy.model_patcher
import torch

from ...h3_core.pool.pool import Pool
from ...h3_core.runtime.devices import REMOTE


class H3PoolWorkers(torch.nn.Module):
    """ComfyUI logs this name."""


class _WorkerMemory(comfy.model_patcher.ModelPatcher):
    """For the workers on one device. Free Memory, and any model that needs the room, unloads it and so them."""

    def __init__(self, pool: Pool, device: torch.device, ranks: list[int]) -> None:
        super().__init__(H3PoolWorkers(), device, torch.device("cpu"))
        self.pool, self._ranks = pool, ranks

    def loaded_size(self) -> int:
        return sum(self.pool.held[rank] for rank in self._ranks)

    model_size = loaded_size

    def partially_load(self, *arguments: object, **options: object) -> int:
        return 0  # workers load for themselves

    def partially_unload(self, *arguments: object, **options: object) -> int:
        return 0  # which makes ComfyUI unload all of it

    def detach(self, unpatch_all: bool = True) -> object:
        if unpatch_all:  # otherwise ComfyUI is only reordering its list
            self.pool.unload()
        return super().detach(unpatch_all)


class ComfyMemoryProxy:
    """A pool's place among ComfyUI's models. ComfyUI holds those weakly, so they last as long as this does."""

    def __init__(self, pool: Pool) -> None:
        host, local = comfy.model_management.get_torch_device(), [name for name in pool.devices if name != REMOTE]
        self._shares_devices = host.type != "cpu" and local[0].startswith(host.type)
        ranks: dict[torch.device, list[int]] = {}
        for rank, name in enumerate(local):
            # Free Memory reaches only ComfyUI's own kind of device.
            ranks.setdefault(torch.device(name) if self._shares_devices else host, []).append(rank)
        self._stand_ins = [_WorkerMemory(pool, device, own) for device, own in ranks.items()]

    def move_in(self) -> None:
        """Unload ComfyUI's own models from the pool's devices, and list the workers' in their place."""
        manager = comfy.model_management
        ours = [loaded for loaded in manager.current_loaded_models if loaded.model in self._stand_ins]
        if self._shares_devices:
            for stand_in in self._stand_ins:
                manager.free_memory(1e30, stand_in.load_device, keep_loaded=ours)
            manager.soft_empty_cache()
        # One that is listed is left alone: asking for it again could make ComfyUI unload it to make room for itself.
        listed = [loaded.model for loaded in ours]
        if missing := [stand_in for stand_in in self._stand_ins if stand_in not in listed]:
            manager.load_models_gpu(missing)
