"""The sizes of H3's networks. Defaults are the published values that tensor shapes do not reveal."""

from dataclasses import dataclass, replace
from enum import Enum


class Part(Enum):
    """A network of the pipeline. The value is the argument of `H3.load` that takes its file."""

    DIT = "model"
    TEXT_ENCODER = "text_encoder"
    VIDEO_VAE = "video_vae"
    AUDIO_VAE = "audio_vae"

    @property
    def title(self) -> str:
        """The network's name in messages."""
        return _TITLES[self]


_TITLES = {
    Part.DIT: "transformer",
    Part.TEXT_ENCODER: "text encoder",
    Part.VIDEO_VAE: "video VAE",
    Part.AUDIO_VAE: "audio VAE",
}


@dataclass(frozen=True)
class DiTConfig:
    """The sizes of the diffusion transformer."""

    hidden: int
    blocks: int
    refiner_blocks: int  # these run on the text tokens alone, before the main blocks
    heads: int  # attention heads
    head_dim: int
    ffn: int  # the feed-forward layer's inner width
    video_channels: int  # latent channels
    audio_channels: int
    text_dim: int  # the width of the text encoder's output
    time_features: int  # the width of the timestep's sinusoidal features
    time_hidden: int  # the time embedder's inner width
    time_dim: int  # the width of the time embedding, which is AdaLN's input
    rope_frequencies: tuple[float, ...]  # the same for each of the three axes: time, height and width
    norm_eps: float = 1e-5
    qk_norm_eps: float = 1e-5
    final_norm_eps: float = 1e-5
    # A pruned transformer replaces the time embedder with a table of this many short embeddings. Otherwise it is 0.
    time_table: int = 0
    # It may also hold a basis that maps those back to the unpruned embedding. This is that embedding's width, or 0.
    time_basis: int = 0
    output_heads: int = 1  # a model distilled by PDD has several copies of its output layers
    has_vsa_gates: bool = False  # each block gates the coarse branch of video sparse attention (VSA)

    def block_weights(self, heads: int, ffn: int) -> int:
        """Count the weights in one block's matrices, given its attention heads and feed-forward channels."""
        attention_matrices = 5 if self.has_vsa_gates else 4  # q, k, v and the output, and perhaps VSA's gate
        return self.hidden * (attention_matrices * heads * self.head_dim + 3 * ffn)


def rope_frequencies(count: int, theta: float) -> tuple[float, ...]:
    """Return RoPE's `count` inverse frequencies for the base `theta`."""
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
PRUNED_DIT = replace(PUBLISHED_DIT, time_features=0, time_hidden=0, time_dim=8, time_table=1025)  # the default file's


@dataclass(frozen=True)
class ControlNetConfig:
    """The sizes of a Fun ControlNet-Union, whose blocks are of the DiT's kind."""

    sizes: DiTConfig  # the DiT's, but with its own number of blocks and its own width of the time embedding
    places: tuple[int, ...]  # the DiT's block that each of its blocks follows
    hint_channels: int  # a control video's latents, and for inpainting a mask and the masked video's latents
    grey_holes: bool  # it was trained with masked pixels at ImageNet's mean colour, and not black


@dataclass(frozen=True)
class VideoVAEConfig:
    """The sizes of the video VAE, which has a convolutional encoder and a transformer as its decoder."""

    mean: tuple[float, ...]  # each latent channel's mean and standard deviation, which normalise the latents
    std: tuple[float, ...]
    widths: tuple[int, ...]  # the channels at each level of the encoder
    blocks_per_level: int
    decoder_blocks: int
    decoder_width: int
    decoder_ffn: int
    registers: int  # learned tokens that the decoder adds to its sequence
    head_dim: int = 64
    space_strides: tuple[int, ...] = (2, 2, 2, 2, 1, 1)
    time_strides: tuple[int, ...] = (1, 2, 2, 1, 1, 1)
    norm_groups: int = 32
    encoder_eps: float = 1e-6
    decoder_eps: float = 1e-5
    rope_theta: float = 100.0
    rope_share: float = 0.75  # the fraction of each attention head's channels that RoPE rotates
    tile: int = 256  # the side of the tiles that a frame is cut into, in pixels
    tile_overlap: int = 64

    @property
    def block_weights(self) -> int:
        """The number of weights in one decoder block's matrices."""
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
    """The sizes of the audio VAE, which works on waveforms."""

    mean: tuple[float, ...]  # each latent channel's mean and standard deviation, which normalise the latents
    std: tuple[float, ...]
    encoder_width: int
    encoder_strides: tuple[int, ...]
    trunk_width: int  # the channels on either side of the latent bottleneck
    decoder_width: int
    decoder_strides: tuple[int, ...]
    decoder_kernels: tuple[int, ...]
    block_kernels: tuple[int, ...]  # each upsampling is followed by one residual block for each of these kernel sizes
    block_dilations: tuple[tuple[int, ...], ...]
    heads: int = 8  # attention heads, at the end of the encoder


@dataclass(frozen=True)
class TextEncoderConfig:
    """The sizes of Qwen3-VL: its language model, its vision tower, and how images are prepared for it."""

    vocabulary: int
    hidden: int
    layers: int  # only the layers that H3 runs, so at most CONDITIONING_LAYER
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
    deepstack_blocks: tuple[int, ...] = (8, 16, 24)  # these vision blocks also feed the first language layers
    rope_theta: float = 5_000_000.0
    rope_sections: tuple[int, ...] = (24, 20, 20)  # how many frequencies go to time, height and width
    norm_eps: float = 1e-6
    min_pixels: int = 65_536
    max_pixels: int = 16_777_216
    min_video_pixels: int = 4096  # summed over all the frames that the encoder is shown
    max_video_pixels: int = 25_165_824
    pixel_mean: tuple[float, ...] = (0.5, 0.5, 0.5)
    pixel_std: tuple[float, ...] = (0.5, 0.5, 0.5)


CONDITIONING_LAYER = 50  # H3 reads Qwen3-VL's unnormalised hidden state after this many layers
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

Config = DiTConfig | ControlNetConfig | VideoVAEConfig | AudioVAEConfig | TextEncoderConfig
