"""The memory that the networks other than the transformer need while they work, beside any blocks that they keep.

These are generous estimates in bytes. They decide only how much of the transformer gives way.
"""

from ..architecture import TextEncoderConfig, VideoVAEConfig
from ..geometry import PIXELS_PER_LATENT
from ..model.vae_tiling import TILE_BATCH, WINDOW, WINDOW_FRAMES
from ..runtime.memory import STREAM_SLOTS

PIXELS_PER_TOKEN = 1024


def text_encoder(config: TextEncoderConfig, value_bytes: int, characters: int, pixels: int) -> int:
    """Estimate all that the text encoder needs with every layer streamed, if its file is not quantised."""
    layer = config.hidden * (2 * (config.heads + config.kv_heads) * config.head_dim + 3 * config.ffn)
    return text_activations(config, value_bytes, characters, pixels) + STREAM_SLOTS * layer * value_bytes


def text_activations(config: TextEncoderConfig, value_bytes: int, characters: int, pixels: int) -> int:
    """Count the tokens' states, one matrix being dequantised, and the vision tower if it is used.

    The states are linear in the tokens, because attention always runs in a fused kernel.
    """
    tokens = characters + pixels // PIXELS_PER_TOKEN
    states = tokens * (4 * config.ffn + 8 * config.hidden)
    tower = _vision_tower_weights(config) if pixels else 0
    return (states + tower) * value_bytes + (value_bytes + 2) * config.hidden * config.ffn


def _vision_tower_weights(config: TextEncoderConfig) -> int:
    blocks = config.vision_blocks * config.vision_hidden * (4 * config.vision_hidden + 2 * config.vision_ffn)
    merged = config.vision_hidden * config.vision_merge**2
    return blocks + (1 + len(config.deepstack_blocks)) * merged * (merged + config.hidden)


def video_encoder(config: VideoVAEConfig, value_bytes: int, frames: int) -> int:
    """Count the convolutions' weights, and a few copies of one tile at the first level."""
    weights = 27 * (2 * config.blocks_per_level + 1) * sum(width**2 for width in config.widths)
    return value_bytes * (weights + 6 * frames * config.tile**2 * config.widths[0])


def video_decoder(config: VideoVAEConfig, value_bytes: int, pixels: int) -> int:
    """Count a batch's states, and a window of frames as overlapping tiles, joined, reordered and being sent."""
    states = WINDOW * (config.tile // PIXELS_PER_LATENT) ** 2 * (4 * config.decoder_ffn + 12 * config.decoder_width)
    return (TILE_BATCH * states + 2 * config.block_weights + 7 * 3 * WINDOW_FRAMES * pixels) * value_bytes


def audio_vae(stored_bytes: int, samples: int) -> int:
    """Count the weights, and several copies of a late level, which has about 8 channels for each stereo sample."""
    return stored_bytes + samples * 2 * 8 * 4 * 16
