"""A network's configuration: sizes from tensor shapes, and the rest from its config files or H3's published values."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch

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
from .safetensors_file import Mapper, Stored


@dataclass(frozen=True)
class HeaderView:
    path: Path
    tensors: dict[str, Stored]
    settings: Settings

    def side(self, axis: int, *names: str) -> int:
        """One side of the first of these tensors that exists."""
        stored = next((self.tensors[name] for name in names if name in self.tensors), None)
        if stored is None or len(stored.shape) <= axis or 0 in stored.shape:
            raise H3Error(f"{self.path} has no usable {names[0]}. It is incomplete or not H3's; download it again.")
        return stored.shape[axis] * (
            2 if axis == 1 and stored.dtype == torch.uint8 else 1
        )  # NVFP4 packs two inputs a byte

    def repeats(self, prefix: str) -> int:
        """One more than the highest index after `prefix`, so that a gap counts as missing tensors."""
        matches = (re.match(rf"{re.escape(prefix)}\.([0-9]{{1,3}})\.", name) for name in self.tensors)
        return max((int(match[1]) + 1 for match in matches if match), default=0)

    def take_values(self, name: str) -> tuple[float, ...] | None:
        """Remove a small tensor that belongs in the configuration."""
        stored = self.tensors.pop(name, None)
        self.check(stored is None or stored.nbytes < 2**16, f"its {name} is far too large")
        return None if stored is None else tuple(Mapper().view(stored).flatten().float().tolist())

    def statistics(self, channels: int) -> tuple[tuple[float, ...], tuple[float, ...]]:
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

    def check(self, holds: bool, problem: str) -> None:
        if not holds:
            raise H3Error(
                f"{self.path} is not an H3 network: {problem}. Use MiniMax-H3's own files, with their config.json."
            )


def _dit(found: HeaderView) -> DiTConfig:
    get = found.settings.get
    found.settings.require([1, geometry.PATCH, geometry.PATCH], "patch_size")
    head_dim = found.side(0, "blocks.0.attn.q_norm.weight")
    frequencies = found.take_values("rope.inv_freq") or rope_frequencies(
        get(size, 16, "rope_inv_freq_len", "rope_freq_dim"), get(positive, 10_000.0, "rope_theta")
    )
    found.check(
        6 * len(frequencies) <= head_dim, f"{len(frequencies)} rotary frequencies do not fit heads of {head_dim}"
    )
    table = found.side(0, "adaln_t_table") if "adaln_t_table" in found.tensors else 0
    found.check(table != 1, "its adaln_t_table has one row")
    heads = max(1, found.side(0, "final_layer.audio_out.weight") // found.side(1, "audio_patch_proj.weight"))
    stated = get(size, heads, "pdd_steps")
    found.check(stated == heads, f"its config has pdd_steps={stated}, and its weights have {heads} head(s)")
    return DiTConfig(
        hidden=found.side(0, "video_patch_proj.weight"),
        blocks=min(1000, get(size, found.repeats("blocks"), "num_layers")),
        refiner_blocks=found.repeats("token_refiner.blocks"),
        heads=max(1, found.side(1, "blocks.0.attn.out_proj.weight") // head_dim),
        head_dim=head_dim,
        ffn=found.side(1, "blocks.0.mlp.fc2.weight"),
        video_channels=found.side(1, "video_patch_proj.weight") // geometry.PATCH**2,
        audio_channels=found.side(1, "audio_patch_proj.weight"),
        text_dim=found.side(1, "condition_proj.weight"),
        time_features=0 if table else found.side(1, "time_embedder.proj_in.weight"),
        time_hidden=0 if table else found.side(0, "time_embedder.proj_in.weight"),
        time_dim=found.side(1, "adaln_t_table") if table else found.side(0, "time_embedder.proj_out.weight"),
        time_table=table,
        time_basis=found.side(1, "adaln_basis") if table and "adaln_basis" in found.tensors else 0,
        output_heads=heads,
        gated="blocks.0.attn.to_gate_compress.weight" in found.tensors,
        rope_frequencies=frequencies,
        norm_eps=get(positive, DiTConfig.norm_eps, "norm_eps"),
        qk_norm_eps=get(positive, DiTConfig.qk_norm_eps, "qk_norm_eps"),
        final_norm_eps=get(positive, DiTConfig.final_norm_eps, "final_norm_eps"),
    )


def _video_vae(found: HeaderView) -> VideoVAEConfig:
    get, published = found.settings.get, VideoVAEConfig
    found.settings.require(geometry.CHUNK_FRAMES, "vae_clip_length", "clip_length")
    found.settings.require(geometry.CHUNK_LATENTS - geometry.TAIL_LATENTS, "vae_token_drop", "token_drop")
    found.settings.require("reflect", "padding_mode", "spatial_padding_mode")
    levels = range(found.repeats("encoder.down"))
    config = VideoVAEConfig(
        *found.statistics(found.side(0, "post_quant_conv.weight")),
        widths=tuple(found.side(0, f"encoder.down.{level}.block.0.conv1.weight") for level in levels),
        blocks_per_level=found.repeats("encoder.down.0.block"),
        decoder_blocks=found.repeats("decoder.transformer_blocks"),
        decoder_width=found.side(0, "decoder.x_embedder.weight"),
        decoder_ffn=found.side(1, "decoder.transformer_blocks.0.ff.w2.weight"),
        registers=found.side(1, "decoder.register_tokens"),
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
    found.check(
        len(config.space_strides) == len(config.time_strides) == len(levels)
        and (math.prod(config.space_strides), math.prod(config.time_strides)) == (geometry.PIXELS_PER_LATENT, 4)
        and max(config.space_strides) == 2,
        "it does not compress 16 times in space and 4 times in time",
    )
    found.check(
        all(width % config.norm_groups == 0 for width in config.widths), "its norm groups do not divide its widths"
    )
    found.check(
        config.decoder_width % config.head_dim == 0
        and config.rope_share <= 1
        and int(config.head_dim * config.rope_share) % 6 == 0,
        f"heads of {config.head_dim} do not fit its decoder",
    )
    found.check(
        config.tile > config.tile_overlap
        and math.gcd(config.tile, config.tile_overlap) % geometry.PIXELS_PER_LATENT == 0,
        "its tile size and overlap are off the latent grid",
    )
    return config


def _audio_vae(found: HeaderView) -> AudioVAEConfig:
    def conv_side(axis: int, name: str) -> int:
        return found.side(axis, f"{name}.weight", f"{name}.weight_v")

    get = found.settings.get
    found.settings.require(geometry.SAMPLE_RATE, "sample_rate", "sampling_rate")
    # A resampling convolution's kernel is twice its stride, less one for odd strides in the decoder.
    down = tuple(conv_side(2, f"encoder.block.{i}.block.4") // 2 for i in range(1, found.repeats("encoder.block") - 2))
    kernels = tuple(conv_side(2, f"decoder.ups.{i}.0") for i in range(found.repeats("decoder.ups")))
    up = get(list_of(size), tuple((kernel + 1) // 2 for kernel in kernels), "decoder_rates")
    found.check(
        math.prod(down) == math.prod(up) == geometry.AUDIO_HOP and len(up) == len(kernels),
        f"it does not hold {geometry.AUDIO_HOP} samples a latent",
    )
    blocks = range(found.repeats("decoder.resblocks") // len(kernels))
    config = AudioVAEConfig(
        *found.statistics(found.side(1, "dec_in_proj.weight")),
        encoder_width=conv_side(0, "encoder.block.0"),
        encoder_strides=down,
        trunk_width=found.side(0, "dec_in_proj.weight"),
        decoder_width=conv_side(0, "decoder.conv_pre"),
        decoder_strides=up,
        decoder_kernels=kernels,
        block_kernels=tuple(conv_side(2, f"decoder.resblocks.{block}.convs1.0") for block in blocks),
        block_dilations=get(list_of(list_of(size)), ((1, 3, 5),) * len(blocks), "resblock_dilation_sizes"),
        heads=get(size, AudioVAEConfig.heads, "num_attention_heads"),
    )
    found.check(len(config.block_dilations) == len(blocks) > 0, "its dilations do not match its residual blocks")
    return config


def _text_encoder(found: HeaderView) -> TextEncoderConfig:
    def processor(key: str) -> tuple[str, str]:
        return key, f"image_processor.{key}"

    def rope(key: str) -> tuple[str, ...]:
        return tuple(f"text_config.{home}{key}" for home in ("rope_parameters.", "rope_scaling.", ""))

    get, published, layer = found.settings.get, TextEncoderConfig, "language_model.layers.0"
    found.settings.require("default", *rope("rope_type"))
    head_dim = found.side(0, f"{layer}.self_attn.q_norm.weight")
    layers = get(size, found.repeats("language_model.layers"), "text_config.num_hidden_layers")
    config = TextEncoderConfig(
        vocabulary=found.side(0, "language_model.embed_tokens.weight"),
        hidden=found.side(1, "language_model.embed_tokens.weight"),
        layers=min(layers, CONDITIONING_LAYER),
        heads=found.side(0, f"{layer}.self_attn.q_proj.weight") // head_dim,
        kv_heads=found.side(0, f"{layer}.self_attn.k_proj.weight") // head_dim,
        head_dim=head_dim,
        ffn=found.side(0, f"{layer}.mlp.up_proj.weight"),
        vision_hidden=found.side(1, "visual.pos_embed.weight"),
        vision_blocks=found.repeats("visual.blocks"),
        vision_ffn=found.side(0, "visual.blocks.0.mlp.linear_fc1.weight"),
        vision_positions=found.side(0, "visual.pos_embed.weight"),
        vision_patch=found.side(3, "visual.patch_embed.proj.weight"),
        vision_patch_frames=found.side(2, "visual.patch_embed.proj.weight"),
        vision_merge=get(size, published.vision_merge, "vision_config.spatial_merge_size"),
        vision_heads=get(size, published.vision_heads, "vision_config.num_heads"),
        deepstack_blocks=get(list_of(count), published.deepstack_blocks, "vision_config.deepstack_visual_indexes"),
        rope_theta=get(positive, published.rope_theta, *rope("rope_theta")),
        rope_sections=get(list_of(count), published.rope_sections, *rope("mrope_section")),
        norm_eps=get(positive, published.norm_eps, "text_config.rms_norm_eps"),
        min_pixels=get(size, published.min_pixels, *processor("min_pixels"), *processor("size.shortest_edge")),
        max_pixels=get(size, published.max_pixels, *processor("max_pixels"), *processor("size.longest_edge")),
        min_video_pixels=get(size, published.min_video_pixels, "video_processor.size.shortest_edge"),
        max_video_pixels=get(size, published.max_video_pixels, "video_processor.size.longest_edge"),
        pixel_mean=get(list_of(number), published.pixel_mean, *processor("image_mean")),
        pixel_std=get(list_of(positive), published.pixel_std, *processor("image_std")),
    )
    found.check(
        config.vision_hidden % config.vision_heads == 0
        and max(config.deepstack_blocks, default=0) < config.vision_blocks,
        "its vision tower has other sizes than Qwen3-VL-32B's, and no config.json gives them",
    )
    return config


READERS: dict[Part, Callable[[HeaderView], Config]] = {
    Part.DIT: _dit,
    Part.VIDEO_VAE: _video_vae,
    Part.AUDIO_VAE: _audio_vae,
    Part.TEXT_ENCODER: _text_encoder,
}
