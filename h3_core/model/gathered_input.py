"""The QKV projection where Ulysses exchanges a block's input: pack it, gather every rank's, and project each piece."""

from collections.abc import Iterator

from torch import Tensor

from ..ops.linear import FusedLinear
from ..weights.quant.int8_input import Int8Input
from .forward_context import ForwardContext


class GatheredInput:
    def __init__(self, qkv: FusedLinear, in_int8: bool) -> None:
        self._layer = qkv.layer
        self._int8 = Int8Input.of(qkv.layer) if in_int8 else None

    def project(self, h: Tensor, out: Tensor, ctx: ForwardContext) -> Iterator[slice]:
        """Fill `out` [the group's tokens, outputs] from every rank's `h`. Yields each span once it is done."""
        ulysses, int8, hidden = ctx.attention.ulysses, self._int8, h.shape[1]
        if int8 is None:
            for tokens, packet in ulysses.gather_input(lambda span: h[span], lambda count: count * hidden):
                self._layer(packet.view(-1, hidden), out[tokens])
                yield tokens
            return
        packets = ulysses.gather_input(
            lambda span: int8.pack(h[span], ctx.ops), lambda count: int8.packet_length(count, h.dtype)
        )
        for tokens, packet in packets:
            int8.project(packet, out[tokens], ctx.ops)
            yield tokens
