"""How a model runs on a pool: its precision, attention kernel and layout."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch

from ..architecture import DiTConfig, Part
from ..attention import registry
from ..attention.sparse.vsa_tiles import Tiling
from ..cache.config import CacheConfig
from ..checkpoint.checkpoint import Checkpoint
from ..errors import H3Error, one_of
from ..planner import search
from ..planner.cost_model import Estimate, Hardware, Workload
from ..pool.pool import Workers
from ..runtime.devices import vendor_of
from ..weights.lora.adapter import Adapter
from ..weights.quant.schemes import INT8

DTYPES = {"auto": None, "bfloat16": torch.bfloat16, "float32": torch.float32}
SPARSE = "vsa"  # what a model that was trained with it takes under auto, too
ATTENTIONS = (*registry.BACKENDS, SPARSE)
KERNEL_SECONDS = 600.0  # some kernels are compiled at their first call
QKV_LAYERS = r"blocks\.\d+\.attn\.qkv_proj"
BLOCK_LAYERS = r"blocks\.\d+\.(attn|mlp)\."


@dataclass(frozen=True)
class Model:
    """As much of a transformer as planning needs."""

    dit: DiTConfig
    stored: torch.dtype
    weight_bytes: float  # per weight of its blocks, in the file
    int8: bool = False  # its q, k and v round their input, on a device with the kernel

    @staticmethod
    def of(checkpoint: Checkpoint) -> "Model":
        dit, transformer = checkpoint.dit, checkpoint.components[Part.DIT]
        weights = dit.blocks * dit.block_weights(dit.heads, dit.ffn)
        schemes = [own for name, own in transformer.schemes.items() if re.match(QKV_LAYERS, name)]
        int8 = bool(schemes) and all(own.format == INT8 and not (own.full_precision or own.smoothed) for own in schemes)
        return Model(dit, transformer.dtype, transformer.bytes_in(BLOCK_LAYERS) / weights, int8)

    def workload(self, value_bytes: int, job: "Job") -> Workload:
        narrower = self.weight_bytes if self.weight_bytes < value_bytes else None
        lora_bytes = sum(lora.bytes_in(BLOCK_LAYERS) for lora in job.loras)
        kept = job.cache.kept_states * job.sequences if job.cache else 0
        int8 = self.int8 and not any(lora.bytes_in(QKV_LAYERS) for lora in job.loras)
        return Workload(self.dit, job.tokens, value_bytes, narrower, lora_bytes, kept, job.tiling, int8)


@dataclass(frozen=True)
class Job:
    """As much of a run as planning needs."""

    tokens: int
    loras: Sequence[Adapter] = ()
    cache: CacheConfig | None = None
    tiling: Tiling | None = None
    sequences: int = 1  # each has a cache of its own


@dataclass(frozen=True)
class Kernels:
    label: str
    lse: bool


@dataclass(frozen=True)
class ExecutionConfig:
    parallel: search.ParallelConfig = field(default_factory=search.ParallelConfig)
    attention: str = "auto"
    dtype: str = "auto"
    memory: tuple[int, ...] = ()  # bytes: for all ranks, for each, or unset

    def check_memory(self, devices: int) -> None:
        if len(self.memory) not in (0, 1, devices):
            raise H3Error(f"memory has {len(self.memory)} sizes for {devices} device(s). Give one, or one per device.")

    def check(self, devices: Sequence[str], dit: DiTConfig) -> None:
        """Everything that can be refused without starting a worker."""
        if self.dtype == "float16":
            raise H3Error("dtype=float16 overflows in H3's transformer and gives black clips. Use bfloat16 or float32.")
        self.check_memory(len(devices))
        dtype = DTYPES[one_of("dtype", self.dtype, DTYPES)]
        one_of("attention", self.attention, ATTENTIONS)
        registry.candidates(self.dense_backend, vendor_of(devices[0]), dtype, self._needs_ring(len(devices), dit))

    @property
    def dense_backend(self) -> str:
        """Sparse attention has dense tokens too."""
        return "auto" if self.attention == SPARSE else self.attention

    def check_sparse(self, devices: int, dit: DiTConfig, asker: str) -> None:
        if self.dense_backend != "auto":
            raise H3Error(f"attention is {self.attention}, but {asker} needs sparse attention. Use auto or {SPARSE}.")
        if self._needs_ring(devices, dit):
            raise H3Error(
                f"{asker} needs sparse attention, which does not run under Ring. Leave the degrees unset, or give the "
                "devices to ulysses and tensor."
            )

    def _needs_ring(self, devices: int, dit: DiTConfig) -> bool:
        return all(layout.ring > 1 for layout in search.layouts(devices, dit.heads, self.parallel))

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
        order = {
            "backend": self.dense_backend,
            "dtype": self.precision(workers, model.stored),
            "head_dim": model.dit.head_dim,
        }
        # Ring is no part of the key: a run that the planner gave Ring needs it from then on, with the same kernel.
        key = tuple(order.values())
        order["need_lse"] = self._needs_ring(len(workers.facts), model.dit)
        earlier = workers.kernels.get(key, [None] * len(workers.facts))
        request = workers.group.ask(
            "choose_kernel", {rank: order | {"earlier": own} for rank, own in enumerate(earlier)}
        )
        labels, lse = zip(*workers.group.wait(request, KERNEL_SECONDS), strict=True)
        workers.kernels[key] = labels
        return Kernels(", ".join(dict.fromkeys(labels)), all(lse))

    def allot(self, workers: Workers) -> Hardware:
        """Tell each rank how much memory it may use for the stage that follows."""
        hardware = workers.hardware().within(self.memory)
        rooms = {rank: {"room": None if card.memory is None else card.room} for rank, card in enumerate(hardware.cards)}
        workers.group.wait(workers.group.ask("allow", rooms))
        return hardware

    def plan(self, workers: Workers, model: Model, job: Job) -> tuple[Kernels, Estimate]:
        kernels, dtype = self.choose_kernels(workers, model), self.precision(workers, model.stored)
        if job.tiling:
            tile, head_dim = job.tiling.slots.shape[1], model.dit.head_dim
            request = workers.group.ask_all("choose_sparse_kernel", dtype=dtype, head_dim=head_dim, tile=tile)
            labels = ", ".join(dict.fromkeys(workers.group.wait(request, KERNEL_SECONDS)))
            kernels = Kernels(f"VSA ({labels}) and {kernels.label}", lse=False)
        return kernels, search.plan(
            model.workload(dtype.itemsize, job), self.allot(workers), self.parallel, kernels.lse
        )
