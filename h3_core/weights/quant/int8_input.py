"""An int8 layer rounds its input anyway, so a rank can round its own tokens first and send half the bytes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ...ops.linear import FusedLinear
from ...runtime.devices import QuantKernels
from ...runtime.memory import chunks
from .linear import QuantisedLinear, rotated
from .schemes import INT8

SCALE_BYTES = 4


@dataclass(frozen=True)
class Int8Activations:
    group: int
    layer: FusedLinear  # which takes input that is already rotated

    @staticmethod
    def of(layer: FusedLinear) -> Int8Activations | None:
        """None unless every part rounds the same input. A LoRA beside the layer needs it whole."""
        pieces = [piece for piece in layer.pieces if isinstance(piece, QuantisedLinear) and _rounds(piece)]
        if len(pieces) < len(layer.pieces) or len({piece.scheme.group for piece in pieces}) > 1:
            return None
        unrotated = [replace(piece, scheme=replace(piece.scheme, group=1)) for piece in pieces]
        return Int8Activations(pieces[0].scheme.group, replace(layer, pieces=unrotated))

    def pack(self, h: Tensor) -> Tensor:
        """[tokens, width] -> int8 [tokens, width + 4]: each token's codes, and then its scale."""
        packet = h.new_empty(len(h), h.shape[1] + SCALE_BYTES, dtype=torch.int8)
        for tokens in chunks(len(h)):
            own = rotated(h[tokens], self.group).float()
            scale = (torch.linalg.vector_norm(own, torch.inf, -1, keepdim=True) / 127).clamp_(min=1e-30)
            packet[tokens, :-SCALE_BYTES], packet[tokens, -SCALE_BYTES:] = (
                (own / scale).round_(),
                scale.view(torch.int8),
            )
        return packet

    def __call__(self, packet: Tensor, dtype: torch.dtype, room: Tensor | None = None) -> Sequence[Tensor]:
        """Rounding what the codes stand for gives the codes again."""
        scale = packet[:, -SCALE_BYTES:].clone(memory_format=torch.contiguous_format).view(torch.float32)
        x = packet.new_empty(len(packet), packet.shape[1] - SCALE_BYTES, dtype=dtype)
        return self.layer(torch.mul(packet[:, :-SCALE_BYTES], scale, out=x), room)


def _rounds(piece: QuantisedLinear) -> bool:
    scheme = piece.scheme
    return (
        scheme.format == INT8
        and QuantKernels.INT8 in piece.quant_kernels
        and not (scheme.full_precision or scheme.smoothed)
    )
