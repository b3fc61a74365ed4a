"""ComfyUI's own CLIP and VAE loaders, for the tests' small files. Their code runs, with only the sizes changed."""

from functools import partial
from unittest import mock

import comfy.ldm.minimax.audio_vae as audio_vae
import comfy.ldm.minimax.vae as video_vae
import comfy.text_encoders.qwen3vl as qwen
import torch

import nodes

TEXT = {"hidden_size": 48, "intermediate_size": 80, "num_attention_heads": 2, "num_key_value_heads": 1}
VISION = {"hidden_size": 64, "intermediate_size": 48}
VIDEO = {"ch": 32, "ch_mult": (1, 1, 1, 2, 1, 1), "num_res_blocks": 1}
DECODER = {"num_layers": 2, "heads": 2}
AUDIO = {"encoder_dim": 2, "latent_dim": 512, "decoder_dim": 256}


def smaller(module, name, sizes):
    return mock.patch.object(module, name, partial(getattr(module, name), **sizes))


class SmallCLIPLoader(nodes.CLIPLoader):
    def load_clip(self, **inputs):
        with (
            mock.patch.dict(qwen.QWEN3VL_CONFIGS, qwen3vl_32b=partial(qwen.Qwen3VL_32BConfig, **TEXT)),
            mock.patch.dict(qwen.QWEN3VL_VISION["qwen3vl_32b"], VISION),
            mock.patch("comfy.model_management.text_encoder_dtype", lambda *_: torch.float32),
        ):
            return super().load_clip(**inputs)


class SmallVAELoader(nodes.VAELoader):
    def load_vae(self, **inputs):
        with (
            smaller(video_vae, "MiniMaxH3VideoVAE", VIDEO),
            smaller(video_vae, "ViT3DDecoder", DECODER),
            smaller(audio_vae, "MiniMaxH3AudioVAE", AUDIO),
        ):
            return super().load_vae(**inputs)


class DecodeStill:
    """One latent frame, as the newest ComfyUI decodes it: the first real frame of five copies."""

    RETURN_TYPES, FUNCTION = ("IMAGE",), "decode"

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"samples": ("LATENT",), "vae": ("VAE",)}}

    def decode(self, samples, vae):
        network, latent = vae.first_stage_model, samples["samples"].unbind()[0]
        latent = latent * network.latents_std.view(-1, 1, 1, 1) + network.latents_mean.view(-1, 1, 1, 1)
        pixels = network.tiled_decode(latent.repeat(1, 1, 5, 1, 1)) * network.pixel_std + network.pixel_mean
        return (pixels[:, :, network.frame_pre_padding].movedim(1, -1).clamp(0, 1),)


NODE_CLASS_MAPPINGS = {
    "TestSmallCLIPLoader": SmallCLIPLoader,
    "TestSmallVAELoader": SmallVAELoader,
    "TestDecodeStill": DecodeStill,
}
