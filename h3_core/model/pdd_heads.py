"""The two output layers. A PDD model has one for each interval of a fine grid, and a step uses a weighted mean."""

from dataclasses import replace

import torch
from torch import Tensor

from ..architecture import DiTConfig
from ..ops.linear import DenseLinear, Linear
from ..runtime.devices import QuantKernels
from ..weights.loader import Weights
from ..weights.lora.sharding import Patches


def output_layers(config: DiTConfig, weights: Weights, name: str, width: int, mix: Tensor | None) -> list[Linear]:
    """One for each row of `mix`, [steps, heads], which weighs the heads as they are stored. Without it, just one."""
    weights, layer = weights.in_float32(), f"final_layer.{name}"
    if mix is None:
        return [weights.linear(layer, config.hidden, config.output_heads * width, bias=True)]
    plain = replace(weights, device=torch.device("cpu"), quant_kernels=QuantKernels.NONE, patches=Patches())

    def fused(tensor: str, *shape: int) -> Tensor:
        """[steps, width, ...], mixed on the host."""
        stored = plain.tensor(tensor, config.output_heads * width, *shape).view(config.output_heads, -1)
        own = mix @ stored if config.output_heads > 1 else stored.expand(len(mix), -1)
        return weights.patches.with_heads(tensor, own.unflatten(1, (width, -1)), mix).view(len(mix), width, *shape)

    matrices = weights.place(fused(f"{layer}.weight", config.hidden))
    biases = weights.place(weights.patches.applied(f"{layer}.bias", fused(f"{layer}.bias")))
    return [weights.around(layer, DenseLinear(*pair), range(width)) for pair in zip(matrices, biases, strict=True)]
