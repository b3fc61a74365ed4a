"""How a model runs on a pool: its precision, attention kernel and layout."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch

from .architecture import DiTConfig, Part
from .attention import choice
from .checkpoint import Checkpoint
from .devices import vendor_of
from .errors import H3Error, one_of
from .parallel import planner
from .pool.supervisor import Workers
from .weights.component import Component

DTYPES = {"auto": None, "bfloat16": torch.bfloat16, "float32": torch.float32}
KERNEL_SECONDS = 600.0  # some kernels are compiled at their first call


@dataclass(frozen=True)
class Model:
    """As much of a checkpoint as planning needs."""

    dit: DiTConfig
    stored: torch.dtype
    decoder_values: int  # that are not quantised
    decoder_bytes: int = 0  # that are
    weight_bytes: float | None = None  # per weight of a quantised transformer's blocks

    @staticmethod
    def of(checkpoint: Checkpoint) -> "Model":
        dit, transformer = checkpoint.dit, checkpoint.components[Part.DIT]
        values, packed = _sizes(transformer, r"blocks\.\d+\.(attn|mlp)\.")
        weights = dit.blocks * dit.block_weights(dit.heads, dit.ffn)
        vae = checkpoint.components.get(Part.VIDEO_VAE)
        decoder = _sizes(vae, r"decoder\.") if vae else (0, 0)
        return Model(dit, transformer.dtype, *decoder, (packed + 2 * values) / weights if packed else None)

    def workload(self, rows: int, value_bytes: int, decoder_value_bytes: int) -> planner.Workload:
        decoder = self.decoder_values * decoder_value_bytes + self.decoder_bytes
        return planner.Workload(self.dit, rows, value_bytes, decoder, self.weight_bytes)


def _sizes(component: Component, pattern: str) -> tuple[int, int]:
    """Of the tensors whose names match: the values in plain layers, and the bytes in quantised ones."""
    values = packed = 0
    for name, stored in component.tensors.items():
        if not re.match(pattern, name):
            continue
        if name.rpartition(".")[0] in component.schemes:
            packed += stored.nbytes
        else:
            values += math.prod(stored.shape)
    return values, packed


@dataclass(frozen=True)
class Kernels:
    label: str
    lse: bool


@dataclass(frozen=True)
class Strategy:
    wishes: planner.Wishes = field(default_factory=planner.Wishes)
    attention: str = "auto"
    dtype: str = "auto"

    def check(self, devices: Sequence[str], dit: DiTConfig) -> None:
        """Everything that can be refused without starting a worker."""
        if self.dtype == "float16":
            raise H3Error("dtype=float16 overflows in H3's transformer and gives black clips. Use bfloat16 or float32.")
        dtype = DTYPES[one_of("dtype", self.dtype, DTYPES)]
        choice.candidates(self.attention, vendor_of(devices[0]), dtype, self._needs_ring(len(devices), dit))

    def _needs_ring(self, devices: int, dit: DiTConfig) -> bool:
        return all(layout.ring > 1 for layout in planner.layouts(devices, dit.heads, self.wishes))

    def precision(self, workers: Workers, stored: torch.dtype) -> torch.dtype:
        """Of the transformer or the text encoder, whose file has the precision `stored`."""
        asked, lacking = DTYPES[self.dtype], [own for own in workers.facts if not own.bfloat16]
        if lacking and asked is torch.bfloat16:
            raise H3Error(f"{lacking[0].device} ({lacking[0].model}) has no bfloat16. Use dtype=auto or float32.")
        # A CPU computes on the mapped file itself, as long as the precision is the file's.
        wide = lacking or (workers.on_cpu and stored is not torch.bfloat16)
        return asked or (torch.float32 if wide else torch.bfloat16)

    def decoder_precision(self, workers: Workers) -> torch.dtype:
        """Of the video decoder. The video encoder and the audio VAE are always float32."""
        return torch.float32 if workers.on_cpu or self.dtype == "float32" else torch.float16

    def choose_kernels(self, workers: Workers, model: Model) -> Kernels:
        """Each rank takes the best for its own device."""
        request = workers.crew.ask_all(
            "choose_kernel",
            backend=self.attention,
            dtype=self.precision(workers, model.stored),
            head_dim=model.dit.head_dim,
            need_lse=self._needs_ring(len(workers.facts), model.dit),
        )
        labels, lse = zip(*workers.crew.wait(request, KERNEL_SECONDS), strict=True)
        return Kernels(", ".join(dict.fromkeys(labels)), all(lse))

    def workload(self, workers: Workers, model: Model, rows: int) -> planner.Workload:
        return model.workload(
            rows, self.precision(workers, model.stored).itemsize, self.decoder_precision(workers).itemsize
        )

    def plan(self, workers: Workers, model: Model, rows: int) -> tuple[Kernels, planner.Estimate]:
        kernels = self.choose_kernels(workers, model)
        return kernels, planner.plan(self.workload(workers, model, rows), workers.hardware(), self.wishes, kernels.lse)
