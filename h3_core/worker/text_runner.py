"""A worker's side of encoding a prompt."""

from pathlib import Path

from torch import Tensor

from ..model.text_encoder.qwen3_vl import TextEncoder
from ..model.text_encoder.tokenizer import Tokenizer
from ..planner import footprints
from ..rpc import requests
from .model_cache import ModelCache


class TextRunner:
    def __init__(self, models: ModelCache) -> None:
        self._models = models

    def encode(self, request: requests.EncodeText) -> tuple[Tensor, Tensor]:
        entry = self._models[request.model]
        config, weights = entry.read(request.dtype)
        encoder = entry.keep(
            "encoder",
            (request.tokenizer, request.dtype),
            lambda: TextEncoder(config, weights, Tokenizer(Path(request.tokenizer))),
        )
        pixels = sum(shown[..., 0].numel() for shown in request.shown if shown is not None)
        self._models.make_room(footprints.text_encoder(config, request.dtype.itemsize, len(request.prompt), pixels))
        return self._models.retry_on_oom(lambda: encoder(request.prompt, request.shown))
