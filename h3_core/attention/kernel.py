"""The signature that every attention kernel has, and what each declares about itself."""

from collections.abc import Callable, Collection
from dataclasses import dataclass

import torch
from torch import Tensor

from ..runtime.devices import Device, Vendor

# (q [Sq, H, D], k [Sk, H, D], v [Sk, H, D], want_lse) -> (out [Sq, H, D], log-sum-exp [Sq, H] in float32 if wanted).
# Every query sees every key, scaled by 1/sqrt(D). Inputs may be strided views whose last axis is dense.
Attend = Callable[[Tensor, Tensor, Tensor, bool], tuple[Tensor, Tensor | None]]

GPUS = (Vendor.NVIDIA, Vendor.AMD)
BFLOAT16_ONLY = (torch.bfloat16,)
ANY_PRECISION = (torch.bfloat16, torch.float32)


@dataclass(frozen=True)
class Kernel:
    """A dense attention kernel: how to load it, and where and how well it runs."""

    backend: str  # the name users choose it by
    label: str
    load: Callable[[], Attend]  # imports what the kernel needs
    vendors: Collection[Vendor]
    dtypes: Collection[torch.dtype] = BFLOAT16_ONLY
    package: str = "torch"
    generations: Collection[int] = range(8, 100)  # NVIDIA's major compute capability
    lse: bool = True  # Ring merges partial results by their log-sum-exp
    exact: bool = True  # it rounds no more than its dtype does, so auto may choose it
    tolerance: float = 0.02  # relative error allowed in the trial run
    trial_offset: float = 0.0  # added to one channel of the trial's queries, and taken from its keys
    import_first: bool = False  # must be imported before the device runs anything

    def runs_on(self, device: Device) -> bool:
        return device.vendor in self.vendors and (
            device.vendor is not Vendor.NVIDIA or device.generation in self.generations
        )


def heads_first(x: Tensor) -> Tensor:
    """[S, H, D] -> [1, H, S, D], as a view."""
    return x.transpose(0, 1)[None]


def tokens_first(x: Tensor) -> Tensor:
    """[1, H, S, ...] -> [S, H, ...], as a view."""
    return x[0].transpose(0, 1)


def merge(so_far: tuple[Tensor, Tensor] | None, out: Tensor, lse: Tensor | None) -> tuple[Tensor, Tensor]:
    """Combine attention over two sets of keys into attention over both, in float32."""
    assert lse is not None
    if so_far is None:
        return out.float(), lse
    total, total_lse = so_far
    weight = torch.sigmoid(lse - total_lse)[..., None]
    return total.mul_(1 - weight).addcmul_(out, weight), torch.logaddexp(total_lse, lse)
