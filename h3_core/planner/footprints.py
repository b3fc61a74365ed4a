"""The memory that the networks other than the transformer need while they work, beside any blocks that they keep.

These are generous estimates in bytes. They decide only how much of the transformer gives way.
"""

from ..architecture import TextEncoderConfig, VideoVAEConfig
from ..geometry import PIXELS_PER_LATENT
from ..model.vae_tiling import TILE_BATCH, WINDOW, WINDOW_FRAMES

PIXELS_PER_TOKEN = 1024


def text_encoder(config: TextEncoderConfig, value_bytes: int, characters: int, pixels: int) -> int:
    """One layer, the float32 copies that dequantising its largest matrix takes, and the vision tower if it is used."""
    layer = config.hidden * (2 * (config.heads + config.kv_heads) * config.head_dim + 3 * config.ffn)
    tower = config.vision_blocks * config.vision_hidden * (4 * config.vision_hidden + 2 * config.vision_ffn)
    merged = config.vision_hidden * config.vision_merge**2
    tower += (1 + len(config.deepstack_blocks)) * merged * (merged + config.hidden)
    states = (characters + pixels // PIXELS_PER_TOKEN) * (4 * config.ffn + 8 * config.hidden)
    return (layer + states + (tower if pixels else 0)) * value_bytes + 8 * config.hidden * config.ffn


def video_encoder(config: VideoVAEConfig, frames: int) -> int:
    """Its convolutions in float32, and a few copies of one tile at the first level."""
    weights = 27 * (2 * config.blocks_per_level + 1) * sum(width**2 for width in config.widths)
    return 4 * (weights + 6 * frames * config.tile**2 * config.widths[0])


def video_decoder(config: VideoVAEConfig, value_bytes: int, pixels: int) -> int:
    """A batch's states, and a window of frames of this many pixels as overlapping tiles, joined and reordered."""
    states = WINDOW * (config.tile // PIXELS_PER_LATENT) ** 2 * (4 * config.decoder_ffn + 12 * config.decoder_width)
    return (TILE_BATCH * states + 2 * config.block_weights + 6 * 3 * WINDOW_FRAMES * pixels) * value_bytes


def audio_vae(stored_bytes: int, samples: int) -> int:
    """Each of its later levels holds about 8 channels of every stereo sample, several times over."""
    return stored_bytes + samples * 2 * 8 * 4 * 16
