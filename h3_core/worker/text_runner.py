"""A worker's side of encoding a prompt."""

from pathlib import Path

from torch import Tensor

from ..model.text_encoder.language_model import offloaded_layers
from ..model.text_encoder.qwen3_vl import TextEncoder, resident_vision_tower
from ..model.text_encoder.tokenizer import Tokenizer
from ..planner import footprints
from ..rpc import requests
from ..runtime.memory import STREAM_SLOTS
from .model_cache import ModelCache


class TextRunner:
    def __init__(self, models: ModelCache) -> None:
        self._models = models

    def encode(self, request: requests.EncodeText) -> tuple[Tensor, Tensor]:
        models = self._models
        entry = models[request.model]
        config, weights = entry.read(request.dtype)
        layers = entry.keep("layers", request.dtype, lambda: offloaded_layers(config, weights))
        tower = entry.keep("vision tower", request.dtype, lambda: resident_vision_tower(config, weights))
        encoder = entry.keep(
            "encoder",
            (request.tokenizer, request.dtype),
            lambda: TextEncoder(config, weights, Tokenizer(Path(request.tokenizer)), layers, tower),
        )
        pixels = sum(shown[..., 0].numel() for shown in request.shown if shown is not None)
        characters = sum(len(piece) for piece in request.prompt)  # an embedding's vectors count as one each
        working = footprints.text_activations(config, request.dtype.itemsize, characters, pixels)

        # The layers run once for a prompt, and the DiT's blocks at every step. So other networks give up only the
        # room to stream the layers through, and layers stay resident only in memory that is spare.
        slots = STREAM_SLOTS * layers.measure() // len(layers)
        spare = models.evict_for(working + slots, in_use=[layers, tower] if pixels else [layers])
        if not weights.in_place:  # where they are used in place, keeping them saves no upload
            models.retry_on_oom(lambda: layers.fill(spare + slots))
        return models.retry_on_oom(lambda: encoder(request.prompt, request.shown), layers)
