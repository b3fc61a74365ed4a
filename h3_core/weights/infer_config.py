"""A network's configuration: sizes from tensor shapes, and the rest from its config files or H3's published values."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from .. import geometry
from ..architecture import (
    CONDITIONING_LAYER,
    AudioVAEConfig,
    Config,
    DiTConfig,
    Part,
    TextEncoderConfig,
    VideoVAEConfig,
    rope_frequencies,
)
from ..errors import H3Error
from .json_config import Settings, count, list_of, number, positive, size
from .quant.schemes import Scheme
from .safetensors_file import Mapper, Stored


@dataclass(frozen=True)
class HeaderView:
    """The evidence for one network's configuration: its tensors' shapes and its JSON settings."""

    path: Path
    tensors: dict[str, Stored]
    schemes: dict[str, Scheme]
    settings: Settings

    def dim(self, axis: int, *names: str) -> int:
        """Return the size along `axis` of the first of these tensors that exists."""
        name = next((name for name in names if name in self.tensors), names[0])
        stored = self.tensors.get(name)
        if stored is None or len(stored.shape) <= axis or 0 in stored.shape:
            raise H3Error(
                f"{self.path} has no usable {names[0]}, so it is only a part of an H3 network or a variant that H3 "
                "Pool does not know. Use a file that docs/weights.md lists."
            )
        scheme = self.schemes.get(name.removesuffix(".weight"))
        if axis == 1 and scheme is not None:
            return int(stored.shape[axis] * scheme.values_per_byte)
        return stored.shape[axis]

    def count_layers(self, prefix: str) -> int:
        """Count the layers named PREFIX.0, PREFIX.1 and so on.

        It goes by the highest index, so that a gap in the numbers is later reported as missing tensors.
        """
        matches = (re.match(rf"{re.escape(prefix)}\.([0-9]{{1,3}})\.", name) for name in self.tensors)
        return max((int(match[1]) + 1 for match in matches if match), default=0)

    def take_values(self, name: str) -> tuple[float, ...] | None:
        """Remove a small tensor that belongs in the configuration, and return its values if it was there."""
        stored = self.tensors.pop(name, None)
        if stored is None:
            return None
        self.check(stored.nbytes < 2**16, f"its {name} is far too large")
        return tuple(Mapper().view(stored).flatten().float().tolist())

    def latent_statistics(self, channels: int) -> tuple[tuple[float, ...], tuple[float, ...]]:
        """Return each latent channel's mean and standard deviation, from a VAE's tensors or else its settings."""
        mean, std = (
            self.take_values(name) or self.settings.get(list_of(number), tuple[float, ...](), name)
            for name in ("latents_mean", "latents_std")
        )
        if not len(mean) == len(std) == channels:
            raise H3Error(
                f"{self.path} comes without {channels} latents_mean and latents_std values. Keep its config.json "
                "beside it, or use ComfyUI's single file, which holds them."
            )
        return mean, std

    def check(self, condition: bool, problem: str) -> None:
        """Raise an error that states `problem`, unless `condition` holds."""
        if not condition:
            raise H3Error(
                f"{self.path} is not an H3 network: {problem}. Use MiniMax-H3's own files, with their config.json."
            )


def _dit(header: HeaderView) -> DiTConfig:
    get = header.settings.get
    header.settings.require([1, geometry.PATCH, geometry.PATCH], "patch_size")
    head_dim = header.dim(0, "blocks.0.attn.q_norm.weight")
    frequencies = header.take_values("rope.inv_freq") or rope_frequencies(
        get(size, 16, "rope_inv_freq_len", "rope_freq_dim"), get(positive, 10_000.0, "rope_theta")
    )
    # Each frequency rotates a pair of channels for each of the three axes.
    header.check(
        6 * len(frequencies) <= head_dim, f"{len(frequencies)} rotary frequencies do not fit heads of {head_dim}"
    )
    pruned = "adaln_t_table" in header.tensors
    table_rows = header.dim(0, "adaln_t_table") if pruned else 0
    header.check(table_rows != 1, "its adaln_t_table has one row")
    # PDD's output heads are stacked along the rows of each output layer.
    output_heads = max(1, header.dim(0, "final_layer.audio_out.weight") // header.dim(1, "audio_patch_proj.weight"))
    pdd_steps = get(size, output_heads, "pdd_steps")
    header.check(
        pdd_steps == output_heads, f"its config has pdd_steps={pdd_steps}, and its weights have {output_heads} head(s)"
    )
    return DiTConfig(
        hidden=header.dim(0, "video_patch_proj.weight"),
        blocks=min(1000, get(size, header.count_layers("blocks"), "num_layers")),
        refiner_blocks=header.count_layers("token_refiner.blocks"),
        heads=max(1, header.dim(1, "blocks.0.attn.out_proj.weight") // head_dim),
        head_dim=head_dim,
        ffn=header.dim(1, "blocks.0.mlp.fc2.weight"),
        video_channels=header.dim(1, "video_patch_proj.weight") // geometry.PATCH**2,
        audio_channels=header.dim(1, "audio_patch_proj.weight"),
        text_dim=header.dim(1, "condition_proj.weight"),
        time_features=0 if pruned else header.dim(1, "time_embedder.proj_in.weight"),
        time_hidden=0 if pruned else header.dim(0, "time_embedder.proj_in.weight"),
        time_dim=header.dim(1, "adaln_t_table") if pruned else header.dim(0, "time_embedder.proj_out.weight"),
        time_table=table_rows,
        time_basis=header.dim(1, "adaln_basis") if pruned and "adaln_basis" in header.tensors else 0,
        output_heads=output_heads,
        has_vsa_gates="blocks.0.attn.to_gate_compress.weight" in header.tensors,
        rope_frequencies=frequencies,
        norm_eps=get(positive, DiTConfig.norm_eps, "norm_eps"),
        qk_norm_eps=get(positive, DiTConfig.qk_norm_eps, "qk_norm_eps"),
        final_norm_eps=get(positive, DiTConfig.final_norm_eps, "final_norm_eps"),
    )


def _video_vae(header: HeaderView) -> VideoVAEConfig:
    get = header.settings.get
    published = VideoVAEConfig  # its defaults are the published values
    header.settings.require(geometry.CHUNK_FRAMES, "vae_clip_length", "clip_length")
    header.settings.require(geometry.CHUNK_LATENTS - geometry.TAIL_LATENTS, "vae_token_drop", "token_drop")
    header.settings.require("reflect", "padding_mode", "spatial_padding_mode")
    levels = range(header.count_layers("encoder.down"))
    config = VideoVAEConfig(
        *header.latent_statistics(header.dim(0, "post_quant_conv.weight")),
        widths=tuple(header.dim(0, f"encoder.down.{level}.block.0.conv1.weight") for level in levels),
        blocks_per_level=header.count_layers("encoder.down.0.block"),
        decoder_blocks=header.count_layers("decoder.transformer_blocks"),
        decoder_width=header.dim(0, "decoder.x_embedder.weight"),
        decoder_ffn=header.dim(1, "decoder.transformer_blocks.0.ff.w2.weight"),
        registers=header.dim(1, "decoder.register_tokens"),
        head_dim=get(size, published.head_dim, "vit_decoder_kwargs.dim_head", "decoder_attention_head_dim"),
        space_strides=get(list_of(size), published.space_strides, "space_down", "spatial_downsample_factors"),
        time_strides=get(list_of(size), published.time_strides, "time_down", "temporal_downsample_factors"),
        norm_groups=get(size, published.norm_groups, "norm_num_groups"),
        encoder_eps=get(positive, published.encoder_eps, "norm_eps"),
        decoder_eps=get(positive, published.decoder_eps, "decoder_norm_eps"),
        rope_theta=get(positive, published.rope_theta, "vit_decoder_kwargs.rope_theta", "decoder_rope_theta"),
        rope_share=get(positive, published.rope_share, "vit_decoder_kwargs.rope_dim_ratio", "decoder_rope_dim_ratio"),
        tile=get(size, published.tile, "vae_tile_size"),
        tile_overlap=get(size, published.tile_overlap, "vae_tile_overlap_min"),
    )
    header.check(
        len(config.space_strides) == len(config.time_strides) == len(levels)
        and (math.prod(config.space_strides), math.prod(config.time_strides)) == (geometry.PIXELS_PER_LATENT, 4)
        and max(config.space_strides) == 2,
        "it does not compress 16 times in space and 4 times in time",
    )
    header.check(
        all(width % config.norm_groups == 0 for width in config.widths), "its norm groups do not divide its widths"
    )
    header.check(
        config.decoder_width % config.head_dim == 0
        and config.rope_share <= 1
        and int(config.head_dim * config.rope_share) % 6 == 0,
        f"heads of {config.head_dim} do not fit its decoder",
    )
    header.check(
        config.tile > config.tile_overlap
        and math.gcd(config.tile, config.tile_overlap) % geometry.PIXELS_PER_LATENT == 0,
        "its tile size and overlap are off the latent grid",
    )
    return config


def _audio_vae(header: HeaderView) -> AudioVAEConfig:
    def conv_dim(axis: int, name: str) -> int:
        # A convolution with weight normalisation stores weight_v in place of weight.
        return header.dim(axis, f"{name}.weight", f"{name}.weight_v")

    get = header.settings.get
    header.settings.require(geometry.SAMPLE_RATE, "sample_rate", "sampling_rate")
    # A resampling convolution's kernel is twice its stride, less one for odd strides in the decoder.
    downsampling_blocks = range(1, header.count_layers("encoder.block") - 2)
    encoder_strides = tuple(conv_dim(2, f"encoder.block.{i}.block.4") // 2 for i in downsampling_blocks)
    kernels = tuple(conv_dim(2, f"decoder.ups.{i}.0") for i in range(header.count_layers("decoder.ups")))
    decoder_strides = get(list_of(size), tuple((kernel + 1) // 2 for kernel in kernels), "decoder_rates")
    header.check(
        math.prod(encoder_strides) == math.prod(decoder_strides) == geometry.AUDIO_HOP
        and len(decoder_strides) == len(kernels),
        f"it does not hold {geometry.AUDIO_HOP} samples a latent",
    )
    blocks = range(header.count_layers("decoder.resblocks") // len(kernels))
    config = AudioVAEConfig(
        *header.latent_statistics(header.dim(1, "dec_in_proj.weight")),
        encoder_width=conv_dim(0, "encoder.block.0"),
        encoder_strides=encoder_strides,
        trunk_width=header.dim(0, "dec_in_proj.weight"),
        decoder_width=conv_dim(0, "decoder.conv_pre"),
        decoder_strides=decoder_strides,
        decoder_kernels=kernels,
        block_kernels=tuple(conv_dim(2, f"decoder.resblocks.{block}.convs1.0") for block in blocks),
        block_dilations=get(list_of(list_of(size)), ((1, 3, 5),) * len(blocks), "resblock_dilation_sizes"),
        heads=get(size, AudioVAEConfig.heads, "num_attention_heads"),
    )
    header.check(len(config.block_dilations) == len(blocks) > 0, "its dilations do not match its residual blocks")
    return config


def _text_encoder(header: HeaderView) -> TextEncoderConfig:
    def processor_keys(key: str) -> tuple[str, str]:
        return key, f"image_processor.{key}"

    def rope_keys(key: str) -> tuple[str, ...]:
        return tuple(f"text_config.{section}{key}" for section in ("rope_parameters.", "rope_scaling.", ""))

    get = header.settings.get
    published = TextEncoderConfig  # its defaults are the published values
    layer = "language_model.layers.0"
    header.settings.require("default", *rope_keys("rope_type"))
    head_dim = header.dim(0, f"{layer}.self_attn.q_norm.weight")
    layers = get(size, header.count_layers("language_model.layers"), "text_config.num_hidden_layers")
    config = TextEncoderConfig(
        vocabulary=header.dim(0, "language_model.embed_tokens.weight"),
        hidden=header.dim(1, "language_model.embed_tokens.weight"),
        layers=min(layers, CONDITIONING_LAYER),
        heads=header.dim(0, f"{layer}.self_attn.q_proj.weight") // head_dim,
        kv_heads=header.dim(0, f"{layer}.self_attn.k_proj.weight") // head_dim,
        head_dim=head_dim,
        ffn=header.dim(0, f"{layer}.mlp.up_proj.weight"),
        vision_hidden=header.dim(1, "visual.pos_embed.weight"),
        vision_blocks=header.count_layers("visual.blocks"),
        vision_ffn=header.dim(0, "visual.blocks.0.mlp.linear_fc1.weight"),
        vision_positions=header.dim(0, "visual.pos_embed.weight"),
        vision_patch=header.dim(3, "visual.patch_embed.proj.weight"),
        vision_patch_frames=header.dim(2, "visual.patch_embed.proj.weight"),
        vision_merge=get(size, published.vision_merge, "vision_config.spatial_merge_size"),
        vision_heads=get(size, published.vision_heads, "vision_config.num_heads"),
        deepstack_blocks=get(list_of(count), published.deepstack_blocks, "vision_config.deepstack_visual_indexes"),
        rope_theta=get(positive, published.rope_theta, *rope_keys("rope_theta")),
        rope_sections=get(list_of(count), published.rope_sections, *rope_keys("mrope_section")),
        norm_eps=get(positive, published.norm_eps, "text_config.rms_norm_eps"),
        min_pixels=get(
            size, published.min_pixels, *processor_keys("min_pixels"), *processor_keys("size.shortest_edge")
        ),
        max_pixels=get(size, published.max_pixels, *processor_keys("max_pixels"), *processor_keys("size.longest_edge")),
        min_video_pixels=get(size, published.min_video_pixels, "video_processor.size.shortest_edge"),
        max_video_pixels=get(size, published.max_video_pixels, "video_processor.size.longest_edge"),
        pixel_mean=get(list_of(number), published.pixel_mean, *processor_keys("image_mean")),
        pixel_std=get(list_of(positive), published.pixel_std, *processor_keys("image_std")),
    )
    header.check(
        config.vision_hidden % config.vision_heads == 0
        and max(config.deepstack_blocks, default=0) < config.vision_blocks,
        "its vision tower has other sizes than Qwen3-VL-32B's, and no config.json gives them",
    )
    return config


# For each network, the function that infers its configuration.
READERS: dict[Part, Callable[[HeaderView], Config]] = {
    Part.DIT: _dit,
    Part.VIDEO_VAE: _video_vae,
    Part.AUDIO_VAE: _audio_vae,
    Part.TEXT_ENCODER: _text_encoder,
}
