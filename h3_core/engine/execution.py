"""How a model runs on a pool: its precision, attention kernel and layout."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import torch

from ..architecture import DiTConfig
from ..attention import registry
from ..attention.config import AttentionConfig
from ..errors import H3Error, one_of
from ..planner import search
from ..planner.cost_model import Estimate
from ..planner.hardware import Hardware
from ..planner.workload import Workload
from ..pool.pool import Workers
from ..rpc import requests
from ..runtime.devices import vendor_of
from ..weights.component import Component
from .workload import ModelSummary, RunSummary

DTYPES = {"auto": None, "bfloat16": torch.bfloat16, "float32": torch.float32}
SPARSE = "vsa"  # a spelling of FastH3's pattern with the kernel `auto`. A model trained with it needs no asking.
FAST = registry.FAST  # the fastest dense kernel, exact or not, with training-free sparse attention
ATTENTIONS = ("auto", "sdpa", "fa", "laser", "sage", SPARSE, "int8", FAST)
KERNEL_SECONDS = 600.0  # some kernels are compiled at their first call


@dataclass(frozen=True)
class AttentionKernels:
    """What the ranks chose, each for its own device."""

    dense_by_rank: tuple[str, ...]
    sparse: tuple[str, ...]  # the pattern's kernels; empty where attention stays dense
    supports_ring: bool
    notices: tuple[str, ...]  # where the kernels depart from the settings
    could_be_faster: bool  # attention=fast would find a faster dense kernel
    by_rank: tuple[requests.KernelChoice, ...]

    @property
    def label(self) -> str:
        """What the log and the report call them."""
        dense = ", ".join(dict.fromkeys(self.dense_by_rank))
        return f"{', '.join(self.sparse)} and {dense}" if self.sparse else dense

    def on(self, hardware: Hardware) -> Hardware:
        """Return the hardware with the rates of these kernels."""
        cards = (
            replace(
                card,
                attention_tflops=choice.dense_tflops,
                dense_backend=choice.dense_backend,
                sparse_in_int8=choice.sparse_in_int8,
            )
            for card, choice in zip(hardware.cards, self.by_rank, strict=True)
        )
        return replace(hardware, cards=tuple(cards))


@dataclass(frozen=True)
class ExecutionConfig:
    """The user's settings for a loaded model. What they leave open is decided once the workers are up."""

    parallel: search.ParallelConfig = field(default_factory=search.ParallelConfig)
    attention: str = "auto"
    dtype: str = "auto"
    memory: tuple[int, ...] = ()  # bytes: for all ranks, for each, or for none

    def check_memory(self, devices: int) -> None:
        if len(self.memory) not in (0, 1, devices):
            raise H3Error(f"memory has {len(self.memory)} sizes for {devices} device(s). Give one, or one per device.")

    def check(self, devices: Sequence[str], dit: DiTConfig) -> None:
        """Raise for everything that can be refused without starting a worker."""
        if self.dtype == "float16":
            raise H3Error("dtype=float16 overflows in H3's transformer and gives black clips. Use bfloat16 or float32.")
        self.check_memory(len(devices))
        dtype = DTYPES[one_of("dtype", self.dtype, DTYPES)]
        one_of("attention", self.attention, ATTENTIONS)
        if self.attention == FAST:
            self.check_sparse(len(devices), dit, f"attention={FAST}")
        registry.candidates(self.dense_backend, vendor_of(devices[0]), dtype, self._needs_ring(len(devices), dit))

    @property
    def dense_backend(self) -> str:
        """The backend for dense attention, which a sparse pattern also uses for its dense parts."""
        return "auto" if self.attention == SPARSE else self.attention

    def check_sparse(self, devices: int, dit: DiTConfig, asker: str) -> None:
        """Raise if the layout rules out sparse attention, which `asker` needs."""
        if self._needs_ring(devices, dit):
            raise H3Error(
                f"{asker} needs sparse attention, which does not run under Ring: it chooses among all the keys, and "
                "Ring shows a rank only some at a time. Leave the degrees at their defaults (0 on the node), or give "
                "the devices to ulysses and tensor."
            )

    def _needs_ring(self, devices: int, dit: DiTConfig) -> bool:
        return all(layout.ring > 1 for layout in search.layouts(devices, dit.heads, self.parallel))

    def precision(self, workers: Workers, stored: torch.dtype) -> torch.dtype:
        """Return the precision of the DiT or the text encoder, whose file has the precision `stored`."""
        asked = DTYPES[self.dtype]
        lacking = [facts for facts in workers.facts if not facts.bfloat16]
        if lacking and asked is torch.bfloat16:
            raise H3Error(f"{lacking[0].device} ({lacking[0].model}) has no bfloat16. Use dtype=auto or float32.")
        # A CPU computes on the mapped file itself, as long as the precision is the file's.
        wide = lacking or (workers.on_cpu and stored is not torch.bfloat16)
        return asked or (torch.float32 if wide else torch.bfloat16)

    def decoder_precision(self, workers: Workers) -> torch.dtype:
        """Return the precision of the video VAE. The audio VAE is always float32."""
        return torch.float32 if workers.on_cpu or self.dtype == "float32" else torch.float16

    def decodes_with_int8_attention(self, vae: Component) -> bool:
        """Tell whether the video decoder may use int8 attention. As in ComfyUI, only a quantised one does."""
        return self.attention in ("int8", FAST) and bool(vae.schemes)

    def choose_kernels(self, workers: Workers, model: ModelSummary, attention: AttentionConfig) -> AttentionKernels:
        """Have each rank choose its attention kernels. It keeps its choice after a restart, to round as before."""
        dtype, head_dim = self.precision(workers, model.stored), model.dit.head_dim
        need_lse = self._needs_ring(len(workers.facts), model.dit)
        # Ring is no part of the key: a run that the planner gave Ring needs it from then on, with the same kernel.
        key = attention.kernel, dtype, head_dim
        previous = workers.kernels.get(key, [None] * len(workers.facts))
        choices = workers.group.call(
            [requests.ChooseAttention(attention, dtype, head_dim, need_lse, label) for label in previous],
            KERNEL_SECONDS,
        )
        dense = tuple(choice.dense for choice in choices)
        workers.kernels[key] = dense
        return AttentionKernels(
            dense_by_rank=dense,
            sparse=tuple(dict.fromkeys(choice.pattern for choice in choices if choice.pattern)),
            supports_ring=attention.pattern.supports_ring and all(choice.lse for choice in choices),
            notices=tuple(dict.fromkeys(notice for choice in choices for notice in choice.notices)),
            could_be_faster=any(choice.could_be_faster for choice in choices),
            by_rank=tuple(choices),
        )

    def allot(self, workers: Workers) -> Hardware:
        """Tell each rank how much memory it may use for the stage that follows."""
        hardware = workers.hardware().within(self.memory)
        workers.group.call(
            [requests.SetBudget(None if card.memory is None else card.room, card.free) for card in hardware.cards]
        )
        return hardware

    def plan(self, workers: Workers, model: ModelSummary, run: RunSummary) -> tuple[AttentionKernels, Estimate]:
        """Choose the kernels and the layout of a run."""
        kernels, work, hardware = self.assess(workers, model, run)
        return kernels, search.plan(work, hardware, self.parallel, kernels.supports_ring)

    def assess(
        self, workers: Workers, model: ModelSummary, run: RunSummary
    ) -> tuple[AttentionKernels, Workload, Hardware]:
        """Choose a run's kernels, and describe to the planner its work and the devices as they are now."""
        if reason := run.attention.pattern.dense_reason(run.segments):
            kernels = self.choose_kernels(workers, model, AttentionConfig(run.attention.kernel))
            notices = *kernels.notices, f"This run's attention stays dense, because {reason}."
            kernels = replace(kernels, supports_ring=False, notices=notices)  # a later sequence may still be sparse
        else:
            kernels = self.choose_kernels(workers, model, run.attention)
        if not kernels.sparse:
            run = replace(run, attention=AttentionConfig(run.attention.kernel))
        work = model.workload(self.precision(workers, model.stored).itemsize, run)
        return kernels, work, kernels.on(self.allot(workers))
