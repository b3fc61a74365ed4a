"""The sizes of H3's four networks. Defaults are the published values that tensor shapes do not reveal."""

from dataclasses import dataclass
from enum import Enum


class Part(Enum):
    """A network of the pipeline. The value is the argument of `H3.load` that takes its file."""

    DIT = "model"
    TEXT_ENCODER = "text_encoder"
    VIDEO_VAE = "video_vae"
    AUDIO_VAE = "audio_vae"

    @property
    def title(self) -> str:
        return {"model": "transformer", "text_encoder": "text encoder"}.get(self.value, f"{self.value[:5]} VAE")


@dataclass(frozen=True)
class DiTConfig:
    hidden: int
    blocks: int
    refiner_blocks: int
    heads: int
    head_dim: int
    ffn: int
    video_channels: int
    audio_channels: int
    text_dim: int
    time_features: int
    time_hidden: int
    time_dim: int
    rope_frequencies: tuple[float, ...]  # for each of the three axes
    norm_eps: float = 1e-5
    qk_norm_eps: float = 1e-5
    final_norm_eps: float = 1e-5
    time_table: int = 0  # a pruned transformer has a table of this many rows in place of the time embedder
    time_basis: int = 0  # and may have a basis that leads from its rows back to the unpruned embedding, this wide
    output_heads: int = 1  # PDD's
    gated: bool = False  # its blocks have a gate for sparse attention's coarse result

    def block_weights(self, heads: int, ffn: int) -> int:
        """In one block's attention and feed-forward matrices, for this many heads and feed-forward channels."""
        return self.hidden * ((4 + self.gated) * heads * self.head_dim + 3 * ffn)


def rope_frequencies(count: int, theta: float) -> tuple[float, ...]:
    return tuple(theta ** (-index / count) for index in range(count))


PUBLISHED_DIT = DiTConfig(
    hidden=5376,
    blocks=50,
    refiner_blocks=2,
    heads=56,
    head_dim=128,
    ffn=14336,
    video_channels=24,
    audio_channels=32,
    text_dim=5120,
    time_features=256,
    time_hidden=5376,
    time_dim=2688,
    rope_frequencies=rope_frequencies(16, 10_000.0),
)


@dataclass(frozen=True)
class VideoVAEConfig:
    mean: tuple[float, ...]  # of each latent channel
    std: tuple[float, ...]
    widths: tuple[int, ...]  # of each encoder level
    blocks_per_level: int
    decoder_blocks: int
    decoder_width: int
    decoder_ffn: int
    registers: int
    head_dim: int = 64
    space_strides: tuple[int, ...] = (2, 2, 2, 2, 1, 1)
    time_strides: tuple[int, ...] = (1, 2, 2, 1, 1, 1)
    norm_groups: int = 32
    encoder_eps: float = 1e-6
    decoder_eps: float = 1e-5
    rope_theta: float = 100.0
    rope_share: float = 0.75  # of a head's channels that rotate
    tile: int = 256  # pixels
    tile_overlap: int = 64

    @property
    def block_weights(self) -> int:
        """In one decoder block's matrices."""
        return self.decoder_width * (4 * self.decoder_width + 3 * self.decoder_ffn)


PUBLISHED_VIDEO_VAE = VideoVAEConfig(
    mean=(),  # the statistics come with the weights
    std=(),
    widths=(128, 256, 256, 512, 512, 1024),
    blocks_per_level=2,
    decoder_blocks=36,
    decoder_width=2048,
    decoder_ffn=8192,
    registers=4,
)


@dataclass(frozen=True)
class AudioVAEConfig:
    mean: tuple[float, ...]
    std: tuple[float, ...]
    encoder_width: int
    encoder_strides: tuple[int, ...]
    trunk_width: int
    decoder_width: int
    decoder_strides: tuple[int, ...]
    decoder_kernels: tuple[int, ...]
    block_kernels: tuple[int, ...]
    block_dilations: tuple[tuple[int, ...], ...]
    heads: int = 8


@dataclass(frozen=True)
class TextEncoderConfig:
    vocabulary: int
    hidden: int
    layers: int  # those that run: at most CONDITIONING_LAYER
    heads: int
    kv_heads: int
    head_dim: int
    ffn: int
    vision_hidden: int
    vision_blocks: int
    vision_ffn: int
    vision_positions: int
    vision_patch: int = 16
    vision_patch_frames: int = 2
    vision_merge: int = 2
    vision_heads: int = 16
    deepstack_blocks: tuple[int, ...] = (8, 16, 24)
    rope_theta: float = 5_000_000.0
    rope_sections: tuple[int, ...] = (24, 20, 20)
    norm_eps: float = 1e-6
    min_pixels: int = 65_536
    max_pixels: int = 16_777_216
    min_video_pixels: int = 4096  # over all the frames that it is shown
    max_video_pixels: int = 25_165_824
    pixel_mean: tuple[float, ...] = (0.5, 0.5, 0.5)
    pixel_std: tuple[float, ...] = (0.5, 0.5, 0.5)


CONDITIONING_LAYER = 50  # H3 reads Qwen3-VL's unnormalised state after this many layers
PUBLISHED_TEXT_ENCODER = TextEncoderConfig(
    vocabulary=151_936,
    hidden=5120,
    layers=CONDITIONING_LAYER,
    heads=64,
    kv_heads=8,
    head_dim=128,
    ffn=25_600,
    vision_hidden=1152,
    vision_blocks=27,
    vision_ffn=4304,
    vision_positions=2304,
)

Config = DiTConfig | VideoVAEConfig | AudioVAEConfig | TextEncoderConfig
