"""Sending a layer's input in int8. An int8 layer rounds its input anyway, so the sender can do it and halve the bytes.

A LoRA beside the layer needs the unrounded input, but only for its small `down` matrices. So the sender applies those
too, and their low-rank activations travel beside the codes.
"""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from ...ops.linear import Linear
from ...ops.lora import JointLowRank, LoraLinear
from ...ops.reference import Ops
from ...parallel.layout import int8_packet_sections
from .int8 import Int8Linear


@dataclass(frozen=True)
class Int8Input:
    """Splits a linear layer in two: `pack` runs where the tokens are, and `project` where the weights are."""

    layer: Int8Linear
    lora: JointLowRank | None

    @staticmethod
    def of(layer: Linear) -> Int8Input | None:
        """Return None for a layer that does not round its input, or whose LoRA needs all of it."""
        lora = None
        if isinstance(layer, LoraLinear):
            lora = layer.joint_low_rank()
            if lora is None:
                return None
            layer = layer.base
        if isinstance(layer, Int8Linear) and layer.takes_input_as_is and layer.bias is None:
            return Int8Input(layer, lora)
        return None

    @property
    def _rank(self) -> int:
        return sum(self.lora.ranks) if self.lora else 0

    def _sections(self, tokens: int, dtype: torch.dtype) -> tuple[int, int, int]:
        return int8_packet_sections(tokens, self.layer.inputs, self._rank, dtype.itemsize)

    def packet_length(self, tokens: int, dtype: torch.dtype) -> int:
        return sum(self._sections(tokens, dtype))

    def _views(self, packet: Tensor, tokens: int, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
        """Return the packet's codes, its scales and its low-rank activations, without their padding."""
        codes, scales, low_rank = packet.split(self._sections(tokens, dtype))
        width = self.layer.inputs
        return (
            codes[: tokens * width].view(tokens, width),
            scales.view(torch.float32)[:tokens, None],
            low_rank.view(dtype)[: tokens * self._rank].view(tokens, self._rank),
        )

    def pack(self, h: Tensor, ops: Ops) -> Tensor:
        """Turn [tokens, inputs] into a flat int8 packet."""
        packet = h.new_empty(self.packet_length(len(h), h.dtype), dtype=torch.int8)
        codes, scales, low_rank = self._views(packet, len(h), h.dtype)
        quantised_codes, quantised_scales = ops.quantise_int8(h, self.layer.scheme.group)
        codes.copy_(quantised_codes)
        scales.copy_(quantised_scales)
        if self.lora is not None:
            low_rank.copy_(self.lora.project_down(h))
        return packet

    def project(self, packet: Tensor, out: Tensor, ops: Ops) -> None:
        """Write the layer's result for a packet's tokens to `out` [tokens, outputs]."""
        codes, scales, low_rank = self._views(packet, len(out), out.dtype)
        if ops.int8_matmul is not None:
            out.copy_(ops.int8_matmul(codes, scales, self.layer.int8_weight(), self.layer.scale, out.dtype))
        else:  # The layer quantises the dequantised input again, which is lossless. It must not rotate it again.
            self.layer.unrotated()(torch.mul(codes, scales, out=out.new_empty(codes.shape)), out)
        if self.lora is not None:
            self.lora.add_up_(out, low_rank)
