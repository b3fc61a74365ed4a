"""The RMS norm that the transformer, the text encoder and the video decoder share."""

import torch.nn.functional as F
from torch import Tensor

from ..weights.loader import Weights


class RMSNorm:
    def __init__(self, weights: Weights, width: int, eps: float) -> None:
        self.weight = weights.tensor("weight", width)
        self.eps = eps

    def __call__(self, x: Tensor) -> Tensor:
        return F.rms_norm(x, self.weight.shape, self.weight, self.eps)
