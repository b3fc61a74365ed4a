"""A small, fully randomised H3 in diffusers and transformers: the source of every expected value."""

import copy
import functools
import json
import math
import shutil
import warnings

import torch
from diffusers import (
    AutoencoderKLMiniMaxH3,
    AutoencoderKLMiniMaxH3Audio,
    MiniMaxH3Blocks,
    MiniMaxH3ModularPipeline,
    MiniMaxH3Scheduler,
    MiniMaxH3Transformer3DModel,
)
from einops import rearrange
from transformers import (
    AutoTokenizer,
    Qwen2VLImageProcessor,
    Qwen3VLConfig,
    Qwen3VLForConditionalGeneration,
    Qwen3VLProcessor,
    Qwen3VLVideoProcessor,
)

from . import comfyui_path

ADDED = ["<d>", "</d>", "<|cutoff|>", "<|lyrics_start|>", "<|lyrics_end|>", "<|caption_start|>", "<|caption_end|>"]
TEXT_DIM = 48


class ShortClips(MiniMaxH3ModularPipeline):
    min_duration = 0.0


def randomise(module, generator):
    """Default initial values leave gates at 0 and norms at 1, which would hide mistakes."""
    for name, parameter in module.named_parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        if name.endswith("weight_g"):
            value = 0.6 + 0.1 * noise
        elif name.endswith("bias") or (".act." in name):
            value = 0.1 * noise
        elif parameter.ndim == 1 or name.endswith("alpha"):
            value = 1 + 0.2 * noise
        else:
            value = noise / math.sqrt(parameter[0].numel())
        parameter.data = value
    for name, buffer in module.named_buffers():
        if name.endswith("filter"):
            buffer += 0.02 * torch.randn(buffer.shape, generator=generator)
    return module.eval()


def statistics(channels, generator):
    mean, spread = torch.rand(2, channels, generator=generator)
    return {"latents_mean": (mean - 0.5).tolist(), "latents_std": (spread + 0.5).tolist()}


def build(folder, unusual=False):
    """Save a diffusers folder and return its pipeline.

    Whatever shapes do not reveal has its published value, so the same weights also work as single files. With
    `unusual`, each such setting differs instead, and only the config files tell.
    """
    generator = torch.Generator().manual_seed(int(unusual))

    def odd(**settings):
        return settings if unusual else {}

    transformer = MiniMaxH3Transformer3DModel(
        num_attention_heads=8,
        attention_head_dim=32,
        hidden_size=64,
        num_layers=3,
        ffn_dim=192,
        text_dim=TEXT_DIM,
        freq_dim=16,
        time_embed_hidden_dim=24,
        time_embed_dim=16,
        rope_freq_dim=4,
        **odd(rope_theta=50.0, norm_eps=0.1, qk_norm_eps=0.2, final_norm_eps=0.3),
    )
    vae = AutoencoderKLMiniMaxH3(
        block_out_channels=(8, 8, 12, 12, 16, 16) if unusual else (32, 32, 32, 64, 32, 32),
        layers_per_block=1 + unusual,
        decoder_num_layers=2,
        decoder_num_attention_heads=2,
        **statistics(24, generator),
        **odd(norm_num_groups=4, norm_eps=0.1, decoder_norm_eps=0.2, decoder_attention_head_dim=24),
        **odd(decoder_rope_theta=7.0, decoder_rope_dim_ratio=0.5, decoder_num_register_tokens=2, decoder_ffn_mult=3),
        **odd(spatial_downsample_factors=(1, 2, 2, 2, 2, 1), temporal_downsample_factors=(1, 1, 2, 2, 1, 1)),
    )
    audio_vae = AutoencoderKLMiniMaxH3Audio(
        encoder_dim=2,
        latent_dim=64 if unusual else 512,
        decoder_dim=256,
        **statistics(32, generator),
        **odd(num_attention_heads=2, resblock_kernel_sizes=(3, 5), resblock_dilation_sizes=((1, 2), (2, 4))),
    )
    rope = {"rope_type": "default", "mrope_interleaved": True, "mrope_section": [4, 2, 2] if unusual else [24, 20, 20]}
    text = {"vocab_size": 151936, "hidden_size": TEXT_DIM, "intermediate_size": 80, "num_hidden_layers": 52}
    text |= {
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "head_dim": 128,
        "rope_theta": 5e6,
        "rope_scaling": rope,
    }
    vision = {"depth": 27, "num_heads": 16, "hidden_size": 64, "intermediate_size": 48, "out_hidden_size": TEXT_DIM}
    text_encoder = Qwen3VLForConditionalGeneration(
        Qwen3VLConfig(
            text_config=text | odd(head_dim=16, rope_theta=100.0, rms_norm_eps=0.1),
            vision_config=vision | odd(depth=3, num_heads=2, deepstack_visual_indexes=[0, 2]),
        )
    )
    networks = {"transformer": transformer, "vae": vae, "audio_vae": audio_vae, "text_encoder": text_encoder}
    networks["transformer_ref"] = copy.deepcopy(transformer)
    for name, network in networks.items():
        randomise(network, generator)
        network.save_pretrained(folder / name, max_shard_size="200KB" if name == "transformer" else "1GB")

    tokenizer = _tokenizer(folder / "tokenizer")
    pixels = {
        "patch_size": 16,
        "temporal_patch_size": 2,
        "merge_size": 2,
        "image_mean": [0.5] * 3,
        "image_std": [0.5] * 3,
    }
    pixels |= {"size": {"shortest_edge": 65536, "longest_edge": 16777216}}
    pixels |= odd(size={"shortest_edge": 1024, "longest_edge": 4096}, image_mean=[0.3, 0.4, 0.5], image_std=[0.4] * 3)
    videos = {"size": {"shortest_edge": 4096, "longest_edge": 25165824}}
    videos = pixels | videos | odd(size={"shortest_edge": 1024, "longest_edge": 16384})
    processor = Qwen3VLProcessor(Qwen2VLImageProcessor(**pixels), tokenizer, Qwen3VLVideoProcessor(**videos))
    processor.save_pretrained(folder / "processor")
    shifts = {"scheduler": 7.0, "audio_scheduler": 2.0} if unusual else {"scheduler": 12.0, "audio_scheduler": 3.0}
    schedulers = {name: MiniMaxH3Scheduler(shift=shift) for name, shift in shifts.items()}
    for name, scheduler in schedulers.items():
        scheduler.save_pretrained(folder / name)

    pipeline = ShortClips(blocks=MiniMaxH3Blocks())
    pipeline.update_components(**networks, **schedulers, tokenizer=tokenizer, processor=processor)
    return pipeline


def _tokenizer(folder):
    """Qwen's vocabulary, with H3's seven tokens declared the way the official folder declares them."""
    shutil.copytree(comfyui_path() / "comfy" / "text_encoders" / "qwen25_tokenizer", folder)
    settings = json.loads((folder / "tokenizer_config.json").read_text(encoding="utf-8"))
    settings["additional_special_tokens"] += ADDED
    (folder / "tokenizer_config.json").write_text(json.dumps(settings), encoding="utf-8")
    return AutoTokenizer.from_pretrained(folder)


def with_cache_dit(pipeline, transformer, config, prompt, noise, steps, shape):
    """The latents that diffusers makes with the cache-dit package on this transformer, and the steps that it reused."""
    import cache_dit

    settings = cache_dit.DBCacheConfig(
        Fn_compute_blocks=config.fn,
        Bn_compute_blocks=config.bn,
        max_warmup_steps=config.warmup,
        residual_diff_threshold=config.threshold,
        max_continuous_cached_steps=-1 if config.max_consecutive is None else config.max_consecutive,
        steps_computation_mask=config.mask and list(config.mask),
        steps_computation_policy="static" if config.mask else "dynamic",
        num_inference_steps=steps,
    )
    calls, computed, blocks = [], set(), transformer.transformer_blocks
    blocks[0].register_forward_hook(lambda *_: calls.append(None))
    blocks[config.fn].register_forward_hook(lambda *_: computed.add(len(calls) - 1))
    pattern = {"forward_pattern": cache_dit.ForwardPattern.Pattern_3, "check_forward_pattern": False}
    taylor = cache_dit.TaylorSeerCalibratorConfig(taylorseer_order=config.taylor_order) if config.taylor_order else None
    adapter = cache_dit.BlockAdapter(transformer=transformer, blocks=blocks, **pattern)
    cache_dit.enable_cache(adapter, cache_config=settings, calibrator_config=taylor)
    plain, cached = pipeline.transformer, transformer.forward
    transformer.forward = functools.wraps(plain.forward)(lambda **inputs: cached(**inputs))  # diffusers reads its names
    pipeline.update_components(transformer=transformer)
    try:
        latents = generate(pipeline, prompt, noise, steps, shape.width, shape.height, shape.frames)[0]
    finally:
        pipeline.update_components(transformer=plain)
    return latents, [step for step in range(steps) if step not in computed]


def generate(pipeline, prompt, noise, steps, width, height, frames, **conditions):
    """Latents, frames and sound, shaped as ours."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        state = pipeline(
            prompt=prompt,
            width=width,
            height=height,
            num_frames=frames,
            num_inference_steps=steps + 1,
            latents=noise[0].clone(),
            audio_latents=noise[1][0].transpose(0, 1).clone(),
            generator=torch.Generator().manual_seed(0),
            output_type="pt",
            **conditions,
        )
    latents = state.get("latents"), state.get("audio_latents").transpose(0, 1)[None]
    return latents, state.get("videos")[0].permute(0, 2, 3, 1), state.get("audio")[0]


def at_row_times(pipeline, x, sigmas, masks):
    """The text's states, and diffusers' velocities for `x` with each row at the time `1 − mask × sigma`.

    `masks` are by row. No video row is cleaner than a keyframe.
    """
    seen = {}
    hook = pipeline.transformer.register_forward_pre_hook(
        lambda _, __, inputs: seen.update(copy.deepcopy(inputs)), with_kwargs=True
    )
    frames, height, width = x[0].shape[2:]
    try:
        generate(pipeline, "Cats", x, 1, 16 * width, 16 * height, frames // 5 * 17 + 5)
    finally:
        hook.remove()
    times = torch.full(seen["token_tags"].shape, 1 - sigmas[0])
    times[seen["video_indices"]] = (1 - masks[0] * sigmas[0]).clamp(max=0.999)
    times[seen["audio_indices"]] = 1 - masks[1] * sigmas[1]
    seen["timestep"], seen["timestep_indices"] = times.unique(return_inverse=True)
    with torch.no_grad():
        video, audio = pipeline.transformer(**seen | {"return_dict": False})
    video = rearrange(video, "1 (t h w) (c p q) -> 1 c t (h p) (w q)", t=frames, h=height // 2, p=2, q=2)
    return seen["encoder_hidden_states"][0], (video, rearrange(audio, "1 (side t) c -> 1 c side t", side=2))
