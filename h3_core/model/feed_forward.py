"""The SwiGLU feed-forward layer, which the DiT and the video decoder share."""

from dataclasses import dataclass

from torch import Tensor

from ..ops.linear import Linear
from ..ops.reference import Ops
from ..weights.quant.int8 import Int8Linear


@dataclass(frozen=True)
class FeedForward:
    fc1: Linear  # to the gate and the value, side by side
    fc2: Linear

    def __call__(self, h: Tensor, ops: Ops) -> Tensor:
        return self.project_down(self.fc1(h), ops)

    def project_down(self, gate_and_value: Tensor, ops: Ops) -> Tensor:
        if isinstance(self.fc2, Int8Linear) and self.fc2.takes_input_as_is:
            # The int8 kernel applies SwiGLU as it quantises, so the activation is never written to memory.
            return self.fc2.int8_linear(gate_and_value, input_act="swiglu")
        return self.fc2(ops.swiglu(gate_and_value))
