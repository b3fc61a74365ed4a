"""A small call of each operation, by which a kernel is compared with the reference before it is trusted.

The calls have the model's widths and strided views like those of a run, so they also compile what the run needs.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..architecture import PUBLISHED_DIT, DiTConfig
from .adaln_index import AdaLNIndex, AdaLNRun
from .rope import RoPE

TOKENS = 5
INT8_TOKENS, INT8_GROUP = 67, 256  # a few tokens would reach other matmul kernels than a run's

Kernel = Callable[..., Any]


class TrialInputs:
    """Random tensors that are the same on every device: they are rounded to `rounding` and then held as `dtype`."""

    def __init__(self, config: DiTConfig, rounding: torch.dtype, device: torch.device, dtype: torch.dtype) -> None:
        self.config, self.device, self.dtype = config, device, dtype
        self._rounding = rounding
        self.generator = torch.Generator().manual_seed(0)

    def random(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.generator).to(self._rounding).to(self.device, self.dtype)

    def quantised(self, rows: int) -> tuple[Tensor, Tensor]:
        """Return int8 codes and a scale for each of their rows."""
        codes = torch.randint(-127, 128, (rows, PUBLISHED_DIT.hidden), generator=self.generator, dtype=torch.int8)
        scales = (1 + torch.rand(rows, 1, generator=self.generator)) / 1000
        return codes.to(self.device), scales.to(self.device)

    def adaln(self) -> tuple[Tensor, AdaLNIndex]:
        runs = [AdaLNRun(slice(0, 2), 1, 2), AdaLNRun(slice(2, TOKENS), torch.tensor([2, 0, 1]), 0)]
        return self.random(3, 3, 2, 3, self.config.hidden)[:, :, 1], AdaLNIndex.of(runs, self.device)


def _rms_modulate(kernel: Kernel, inputs: TrialInputs) -> Tensor:
    hidden = inputs.config.hidden
    return kernel(inputs.random(TOKENS, hidden), inputs.random(hidden), 0.1, *inputs.adaln())


def _gated_add(kernel: Kernel, inputs: TrialInputs) -> Tensor:
    hidden = inputs.config.hidden
    return kernel(inputs.random(TOKENS, hidden), inputs.random(TOKENS, hidden), *inputs.adaln())


def _rms_rope(kernel: Kernel, inputs: TrialInputs) -> Tensor:
    config = inputs.config
    qkv = inputs.random(TOKENS, min(config.heads, 9), 3, config.head_dim)
    positions = torch.randn(TOKENS, 3, generator=inputs.generator)
    rope = RoPE.of(positions, torch.tensor(config.rope_frequencies) + 1, inputs.device, inputs.dtype)
    kernel(qkv[:, :, 0], qkv[:, :, 1], inputs.random(config.head_dim), inputs.random(config.head_dim), 0.1, rope)
    return qkv


def _swiglu(kernel: Kernel, inputs: TrialInputs) -> Tensor:
    return kernel(inputs.random(TOKENS, 2 * inputs.config.ffn))


def _quantise_int8(kernel: Kernel, inputs: TrialInputs) -> Tensor:
    codes, scales = kernel(inputs.random(INT8_TOKENS, PUBLISHED_DIT.hidden), INT8_GROUP)
    return codes * scales


def _int8_matmul(kernel: Kernel, inputs: TrialInputs) -> Tensor:
    return kernel(*inputs.quantised(INT8_TOKENS), *inputs.quantised(3 * PUBLISHED_DIT.head_dim), inputs.dtype)


TRIALS: dict[str, Callable[[Kernel, TrialInputs], Tensor]] = {
    "rms_modulate": _rms_modulate,
    "gated_add_": _gated_add,
    "rms_rope_": _rms_rope,
    "swiglu": _swiglu,
    "quantise_int8": _quantise_int8,
    "int8_matmul": _int8_matmul,
}
