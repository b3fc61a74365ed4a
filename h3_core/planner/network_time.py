"""Estimates of the time that the text encoder and the video VAE compute, from their operations and memory passes.

The audio VAE is left out.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from ..architecture import TextEncoderConfig, VideoVAEConfig
from ..attention.backends import kitchen
from ..geometry import CHUNK_FRAMES, CHUNK_LATENTS, PIXELS_PER_LATENT, TAIL_LATENTS, ClipShape
from ..model.vae_tiling import WINDOW, WINDOW_FRAMES, TileGrid
from .hardware import Card

DEQUANTISE_BYTES = 5  # for each weight: its code is read, and a 16-bit value is written and read again
ENCODER_PASSES = 5  # over a convolution's input and output, for its norm, its activation, padding and the residual
DECODER_PASSES = 21  # over a decoder block's hidden states; the feed-forward's wider ones count in proportion


@dataclass(frozen=True)
class Networks:
    """The text encoder and the video VAE. Either is None if its file was not given."""

    text_encoder: TextEncoderConfig | None
    text_layer_bytes: int  # of its language layers, as they are stored
    video_vae: VideoVAEConfig | None
    decoder_bytes: int  # of the video decoder's blocks
    decoder_int8: bool


def text_seconds(networks: Networks, card: Card, tokens: int, shown_tokens: Sequence[int]) -> float:
    """Estimate one prompt. The vision tower attends within each picture, which has one entry in `shown_tokens`."""
    config = networks.text_encoder
    assert config is not None
    layer = config.hidden * (2 * (config.heads + config.kv_heads) * config.head_dim + 3 * config.ffn)
    causal_attention = 2 * tokens**2 * config.heads * config.head_dim
    operations = config.layers * (2 * tokens * layer + causal_attention)

    vision_block = config.vision_hidden * (4 * config.vision_hidden + 2 * config.vision_ffn)
    for picture_tokens in shown_tokens:
        patches = picture_tokens * config.vision_merge**2
        operations += config.vision_blocks * (2 * patches * vision_block + 4 * patches**2 * config.vision_hidden)

    weights = config.layers * layer
    is_quantised = networks.text_layer_bytes < 2 * weights
    return card.matmul_seconds(operations) + card.pass_seconds(weights * DEQUANTISE_BYTES if is_quantised else 0)


def encode_seconds(config: VideoVAEConfig, cards: Sequence[Card], shape: ClipShape) -> float:
    """Estimate encoding a picture or a video of this size."""
    chunks = math.ceil(shape.frames / CHUNK_FRAMES)
    grid = _tile_grid(config, shape)
    frames = 1 if shape.frames == 1 else CHUNK_FRAMES
    operations, values = _encoder_work(config, frames, math.prod(grid.tile_size(PIXELS_PER_LATENT)))
    tile_seconds = max(card.matmul_seconds(operations) + card.pass_seconds(2 * values) for card in cards)
    return chunks * math.ceil(len(grid) / len(cards)) * tile_seconds


def _encoder_work(config: VideoVAEConfig, frames: int, pixels: int) -> tuple[int, int]:
    """Count one tile's operations, and the values that it reads and writes outside its convolutions."""
    taps = 9 if frames == 1 else 27  # a still picture needs only one of a kernel's three frames
    operations = values = 0
    channels = config.widths[0]
    for width, space_stride, time_stride in zip(config.widths, config.space_strides, config.time_strides, strict=False):
        input_channels = channels + (2 * config.blocks_per_level - 1) * width  # summed over the level's convolutions
        operations += 2 * taps * frames * pixels * input_channels * width
        values += ENCODER_PASSES * frames * pixels * input_channels
        frames = math.ceil(frames / time_stride)
        pixels //= space_stride**2
        if space_stride * time_stride > 1:  # a strided convolution leads to the next level
            operations += 2 * taps * frames * pixels * width**2
        channels = width
    return operations, values


def decode_seconds(networks: Networks, cards: Sequence[Card], shape: ClipShape, value_bytes: int) -> float:
    """Estimate decoding a clip, and copying its frames to the host."""
    config = networks.video_vae
    assert config is not None
    grid = _tile_grid(config, shape)
    windows = max(1, math.ceil((shape.latent_size[0] - TAIL_LATENTS) / CHUNK_LATENTS))
    tokens = WINDOW * math.prod(grid.tile_size(1)) + config.registers
    matmuls = 2 * tokens * config.block_weights
    attention = 4 * tokens**2 * config.decoder_width
    passes = DECODER_PASSES * tokens * config.decoder_width * value_bytes

    def attention_seconds(card: Card) -> float:
        """Where the run attends in int8, so does an int8 decoder. It is taken to do so at the same rate."""
        in_int8 = networks.decoder_int8 and card.dense_backend == kitchen.INT8.backend
        return card.attention_seconds(attention) if in_int8 else card.matmul_seconds(attention)

    block_seconds = max(
        card.matmul_seconds(matmuls, networks.decoder_int8) + attention_seconds(card) + card.pass_seconds(passes)
        for card in cards
    )
    download = cards[0].upload_seconds(WINDOW_FRAMES * shape.height * shape.width * 3 * value_bytes)
    return windows * (math.ceil(len(grid) / len(cards)) * config.decoder_blocks * block_seconds + download)


def _tile_grid(config: VideoVAEConfig, shape: ClipShape) -> TileGrid:
    return TileGrid(config, shape.height // PIXELS_PER_LATENT, shape.width // PIXELS_PER_LATENT)
