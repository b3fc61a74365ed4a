"""Pieces that the transformer and the video decoder share."""

import torch.nn.functional as F
from torch import Tensor

from ..weights.loader import Weights


class RMSNorm:
    def __init__(self, weights: Weights, width: int, eps: float) -> None:
        self.weight, self.eps = weights.tensor("weight", width), eps

    def __call__(self, x: Tensor) -> Tensor:
        return F.rms_norm(x, self.weight.shape, self.weight, self.eps)
