"""What the stand-ins for ComfyUI's networks share: they list their weights' names and shapes, but hold no values."""

from collections.abc import Mapping

import comfy.model_patcher
import torch
from torch import Tensor

# ComfyUI does its own arithmetic here. On a worker's device, it would unload the workers to make room.
CPU = torch.device("cpu")


class WeightlessModule(torch.nn.Module):
    """A module whose state dict has only meta tensors, for ComfyUI's LoRA loaders to match their keys against."""

    def __init__(self, shapes: Mapping[str, tuple[int, ...]]) -> None:
        torch.nn.Module.__init__(self)  # a subclass may have a second parent, whose constructor would build layers
        self._shapes = shapes

    def _save_to_state_dict(self, destination: dict[str, Tensor], prefix: str, keep_vars: bool) -> None:
        destination.update({prefix + name: torch.empty(shape, device="meta") for name, shape in self._shapes.items()})


class WeightlessPatcher(comfy.model_patcher.ModelPatcher):
    """A ModelPatcher of size 0, since `ComfyMemoryProxy` already reports the workers' memory to ComfyUI."""

    def model_size(self) -> int:
        return 0
