"""The DiT's output layers, one for video and one for audio.

A model distilled by PDD has many versions of each, its "output heads": one for each interval of a fine grid of sigmas.
A sampling step spans several intervals and uses a weighted mean of their heads.
"""

from dataclasses import replace

import torch
from torch import Tensor

from ..architecture import DiTConfig
from ..ops.linear import DenseLinear, Linear
from ..runtime.devices import QuantKernels
from ..weights.loader import Weights
from ..weights.lora.sharding import Patches


def output_layers(config: DiTConfig, weights: Weights, name: str, width: int, mix: Tensor | None) -> list[Linear]:
    """Load the output layer `name` once for each sampling step, or just once if `mix` is None.

    `mix` is [steps, output heads]: the weight of each stored head in each step.
    """
    weights = weights.in_float32()
    layer = f"final_layer.{name}"
    if mix is None:
        return [weights.linear(layer, config.hidden, config.output_heads * width, bias=True)]
    unpatched = replace(weights, device=torch.device("cpu"), quant_kernels=QuantKernels.NONE, patches=Patches())

    def mixed(tensor: str, *shape: int) -> Tensor:
        """Mix the heads of a weight or bias on the host, with those that a LoRA brings: [steps, width, *shape]."""
        heads = unpatched.tensor(tensor, config.output_heads * width, *shape).view(config.output_heads, -1)
        by_step = mix @ heads if config.output_heads > 1 else heads.expand(len(mix), -1)
        by_step = weights.patches.with_heads(tensor, by_step.unflatten(1, (width, -1)), mix)
        return by_step.view(len(mix), width, *shape)

    matrices = weights.place(mixed(f"{layer}.weight", config.hidden))
    biases = weights.place(weights.patches.applied(f"{layer}.bias", mixed(f"{layer}.bias")))
    return [
        weights.around(layer, DenseLinear(matrix, bias), range(width))
        for matrix, bias in zip(matrices, biases, strict=True)
    ]
