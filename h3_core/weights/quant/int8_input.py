"""Sending a layer's input in int8. An int8 layer rounds its input anyway, so the sender can do it and halve the bytes.

A LoRA beside the layer needs the unrounded input, but only for its small `down` matrices. So the sender applies those
too, and their low-rank activations travel beside the codes.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ...ops.linear import Linear, LoraLinear
from ...ops.reference import Ops
from ...parallel.layout import int8_packet_sections
from .int8 import Int8Linear


@dataclass(frozen=True)
class Int8Input:
    """Splits a linear layer in two: `pack` runs where the tokens are, and `project` where the weights are."""

    layer: Int8Linear
    lora: LoraLinear | None
    ranks: Sequence[int]  # of each of the LoRA's updates

    @staticmethod
    def of(layer: Linear) -> Int8Input | None:
        """Return None for a layer that does not round its input, or whose LoRA needs all of it."""
        lora = layer if isinstance(layer, LoraLinear) else None
        base = lora.base if lora else layer
        downs = lora.downs if lora else []
        if not isinstance(base, Int8Linear) or not base.takes_input_as_is or base.bias is not None or downs is None:
            return None
        return Int8Input(base, lora, [len(down) for down in downs])

    def _sections(self, tokens: int, dtype: torch.dtype) -> tuple[int, int, int]:
        return int8_packet_sections(tokens, self.layer.codes.shape[1], sum(self.ranks), dtype.itemsize)

    def packet_length(self, tokens: int, dtype: torch.dtype) -> int:
        return sum(self._sections(tokens, dtype))

    def _views(self, packet: Tensor, tokens: int, dtype: torch.dtype) -> tuple[Tensor, Tensor, Sequence[Tensor]]:
        """Return the packet's codes, its scales, and each update's low-rank activations."""
        codes, scales, low_ranks = packet.split(self._sections(tokens, dtype))
        width, rank = self.layer.codes.shape[1], sum(self.ranks)
        return (
            codes[: tokens * width].view(tokens, width),
            scales.view(torch.float32)[:tokens, None],
            low_ranks.view(dtype)[: tokens * rank].view(tokens, rank).split(list(self.ranks), dim=1) if rank else (),
        )

    def pack(self, h: Tensor, ops: Ops) -> Tensor:
        """Turn [tokens, inputs] into a flat int8 packet."""
        packet = h.new_empty(self.packet_length(len(h), h.dtype), dtype=torch.int8)
        codes, scales, low_ranks = self._views(packet, len(h), h.dtype)
        contents = *ops.quantise_int8(h, self.layer.scheme.group), *(self.lora.project_down(h) if self.lora else ())
        for section, content in zip((codes, scales, *low_ranks), contents, strict=True):
            section.copy_(content)
        return packet

    def project(self, packet: Tensor, out: Tensor, ops: Ops) -> None:
        """Write the layer's result for a packet's tokens to `out` [tokens, outputs]."""
        codes, scales, low_ranks = self._views(packet, len(out), out.dtype)
        if ops.int8_matmul is not None:
            out.copy_(ops.int8_matmul(codes, scales, self.layer.codes, self.layer.scale, out.dtype))
        else:  # The layer quantises the dequantised input again, which is lossless. It must not rotate it again.
            unrotated = replace(self.layer, scheme=replace(self.layer.scheme, group=1))
            unrotated(torch.mul(codes, scales, out=out.new_empty(codes.shape)), out)
        if self.lora is not None:
            self.lora.add_up_(out, low_ranks)
