"""Everything that the caller can ask of a worker, with the type of each reply. All tensors are on the host.

To add a request, define it here and route it in `worker/handlers.py`. Its fields may be plain values, tensors, tuples
and frozen dataclasses of these.
"""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Generic, TypeVar

import torch
from torch import Tensor

from ..attention.config import AttentionConfig
from ..cache.decision import Decision
from ..geometry import ClipShape
from ..model.conditioning import Conditioning
from ..model.text_encoder.tokenizer import Prompt
from ..parallel.mesh import Groups, Membership
from ..runtime.devices import DeviceFacts
from ..weights.component import Address
from .run_config import RunConfig

if TYPE_CHECKING:
    from typing_extensions import Self

Reply = TypeVar("Reply")
Route = tuple[type["Request[Any]"], Callable[[Any], Any]]


class Request(Generic[Reply]):
    """The base of all requests. Its class attributes say how one is sent and awaited."""

    collective: ClassVar[bool] = False  # the ranks wait for each other while they serve it
    zero_copy: ClassVar[bool] = False  # nobody keeps its tensors, so they can be used in the shared memory they cross
    state: ClassVar[str] = "busy"  # what the status route calls a worker that is serving it

    @classmethod
    def served_by(cls, handler: Callable[[Self], Reply | Future[Reply]]) -> Route:
        """Pair this request with its handler. mypy checks that the handler takes it and returns its reply.

        A handler that returns a future lets the worker start the next request while the reply is finished.
        """
        return cls, handler


# Starting up


@dataclass(frozen=True)
class Describe(Request[DeviceFacts]):
    """Open the device and measure it."""


@dataclass(frozen=True)
class OpenStore(Request[tuple[str, int]]):
    """Open the store through which several machines find each other. The reply is its host and port."""


@dataclass(frozen=True)
class JoinGroup(Request[None]):
    collective = True
    member: Membership
    store: tuple[str, int] | None


@dataclass(frozen=True)
class ProbeLinks(Request[float | None]):
    """Check the transport within each group. The reply is the bytes a second that the rank can send."""

    collective = True
    groups: Groups


@dataclass(frozen=True)
class KernelChoice:
    dense: str  # the label of the dense attention kernel
    lse: bool  # it returns the log-sum-exp that Ring needs
    pattern: str | None  # the label of a sparse pattern and its kernel
    notices: tuple[str, ...] = ()  # where these kernels depart from the settings
    could_be_faster: bool = False  # the dense kernel is exact, and the device has a faster one that is not
    dense_tflops: float | None = None  # the dense kernel's measured rate
    dense_backend: str = "sdpa"  # and the name by which users choose it
    sparse_in_int8: bool = False  # the pattern's kernel multiplies in int8


@dataclass(frozen=True)
class ChooseAttention(Request[KernelChoice]):
    """Try the attention kernels, and take the best for the worker's own device."""

    attention: AttentionConfig
    dtype: torch.dtype
    head_dim: int
    need_lse: bool
    previous: str | None  # the dense kernel that this rank took before, which it keeps if it can


# Memory


@dataclass(frozen=True)
class MemoryState:
    device: tuple[int, int] | None  # the bytes that are free, and those that the worker holds. None on a CPU.
    host_available: int


@dataclass(frozen=True)
class MeasureMemory(Request[MemoryState]):
    pass


@dataclass(frozen=True)
class SetBudget(Request[None]):
    budget_bytes: float | None  # for weights and activations; None for no limit
    free_bytes: int | None  # the rank's share of what is free on its device, with what it holds already


@dataclass(frozen=True)
class Unload(Request[None]):
    """Free all weights."""


# A run of the DiT: LoadDiT, then BeginSequence for each sequence, Predict for each step, and EndRun


@dataclass(frozen=True)
class LoadedDiT:
    streamed_blocks: int  # the DiT's and its ControlNets'
    op_providers: dict[str, str]  # whose kernel serves each of a block's operations


@dataclass(frozen=True)
class LoadDiT(Request[LoadedDiT]):
    """The slow part of starting a run. It is not collective, so ranks may take very different times."""

    state = "loading"
    config: RunConfig
    dense_kernel: str  # as this rank chose it
    times: tuple[float, ...]  # that the planned steps will ask for
    pdd_mix: tuple[Tensor, Tensor] | None  # the weights of a PDD model's video and audio heads at each step
    activation_bytes: int  # to leave free


@dataclass(frozen=True)
class ReserveMemory(Request[LoadedDiT]):
    """Offload more blocks, for a run that turns out to need more memory than it was loaded with."""

    state = "loading"
    activation_bytes: int


@dataclass(frozen=True)
class Shard:
    """Which of the clip's tokens a rank computes, each as a start and a stop."""

    video: tuple[int, int]
    audio: tuple[int, int]


@dataclass(frozen=True)
class BeginSequence(Request[Shard]):
    """Set up one packed sequence, such as a prompt or its negative, in a slot of the run."""

    collective = True
    state = "loading"
    slot: int
    conditioning: Conditioning
    shape: ClipShape
    hints: tuple[Tensor, ...] = ()  # for each ControlNet, [the clip's video tokens, 196]


@dataclass(frozen=True)
class Prediction:
    video: Tensor
    audio: Tensor
    decision: Decision  # of the step cache
    seconds: float  # that the DiT took
    changed_files: tuple[str, ...] = ()  # the worker's copies of weights that were overwritten since the last step


@dataclass(frozen=True)
class Predict(Request[Prediction]):
    """One forward of the DiT, on the rank's shard of the noisy tokens."""

    collective = True
    zero_copy = True
    state = "sampling"
    slot: int
    video: Tensor
    audio: Tensor
    step: int
    sigma: float
    times: tuple[float, ...]  # the timesteps that the tokens' AdaLN indices point to


@dataclass(frozen=True)
class EndRun(Request[None]):
    """Free the run's sequences. Its blocks stay loaded."""


# The other networks


@dataclass(frozen=True)
class EncodeText(Request[tuple[Tensor, Tensor]]):
    """The reply is the text encoder's states, and each token's modality."""

    state = "encoding"
    model: Address
    tokenizer: str
    dtype: torch.dtype
    prompt: Prompt
    shown: tuple[Tensor | None, ...]  # the images and videos that precede the prompt, and None for a sound


@dataclass(frozen=True)
class EncodeVideo(Request[Tensor | None]):
    """Encode one chunk of frames. All ranks share its tiles, and one replies with the posterior's moments."""

    collective = True
    state = "encoding"
    model: Address
    dtype: torch.dtype
    pixels: Tensor  # [3, T, H, W], uint8 or floating-point in 0..1
    turn: int  # the chunk's place in the clip


@dataclass(frozen=True)
class DecodeVideo(Request[Tensor | None]):
    """Decode one window of latents. All ranks share its tiles, and one replies with its frames, [22, H, W, 3]."""

    collective = True
    state = "decoding"
    model: Address
    dtype: torch.dtype
    int8_attention: bool  # where the device has it
    latents: Tensor  # [24, 7, h, w], or [24, 1, h, w] for a still
    turn: int  # the window's place in the clip


@dataclass(frozen=True)
class EncodeAudio(Request[Tensor]):
    state = "encoding"
    model: Address
    waveform: Tensor


@dataclass(frozen=True)
class DecodeAudio(Request[Tensor]):
    state = "decoding"
    model: Address
    latents: Tensor
