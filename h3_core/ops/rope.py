"""Rotary position embeddings (RoPE) over time, height and width."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class RoPE:
    """The rotations of some tokens. Channel i pairs with channel i + n, and channels from 2n on do not rotate."""

    freqs_cis: Tensor  # [tokens, 1, n, 2, 2]: each pair's rotation matrix, as comfy-kitchen takes it

    @staticmethod
    def of(positions: Tensor, frequencies: Tensor, device: torch.device, dtype: torch.dtype) -> "RoPE":
        """Compute them from `positions` [tokens, 3] and `frequencies` [n / 3], which are on the host."""
        angles = (positions.float()[:, :, None] * frequencies).flatten(1)[:, None]
        cos, sin = angles.cos().to(dtype), angles.sin().to(dtype)
        return RoPE(torch.stack((cos, -sin, sin, cos), dim=-1).unflatten(-1, (2, 2)).to(device))

    def __len__(self) -> int:
        return len(self.freqs_cis)

    def __getitem__(self, tokens: slice) -> "RoPE":
        return RoPE(self.freqs_cis[tokens])

    @property
    def cos_sin(self) -> tuple[Tensor, Tensor]:
        return self.freqs_cis[..., 0, 0].contiguous(), self.freqs_cis[..., 1, 0].contiguous()

    def rotate_(self, x: Tensor) -> Tensor:
        """Rotate [..., tokens, heads, D] in place."""
        cos, sin = self.cos_sin
        n = self.freqs_cis.shape[2]
        first, second = x[..., :n], x[..., n : 2 * n]
        first_sin = first * sin
        first.mul_(cos).addcmul_(second, sin, value=-1)
        second.mul_(cos).add_(first_sin)
        return x
