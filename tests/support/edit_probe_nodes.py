"""Nodes that only the tests' ComfyUI has, for comparing edits with its own guides and masks."""

from types import SimpleNamespace

import comfy.utils
import torch


class FixedEncodings:
    """VAEs that answer with given latents, and media for them to encode, so that a stock node gets those latents."""

    RETURN_TYPES, FUNCTION = ("VAE", "VAE", "IMAGE", "AUDIO"), "make"

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"path": ("STRING",), "frames": ("INT",)}}

    def make(self, path, frames):
        video, audio = torch.load(path)
        sound = {"waveform": torch.zeros(1, 2, 800 * audio.shape[3]), "sample_rate": 32_000}
        vaes = SimpleNamespace(encode=lambda pixels: video), SimpleNamespace(encode=lambda waveform: audio)
        return *vaes, torch.zeros(frames, 64, 96, 3), sound


class MasksIntoModel:
    """Adds the two things that ComfyUI does with a black-and-white mask from 0.34 on, and that older hosts lack.

    It passes the masks into the model, and shows the model what is kept: the sound clean, the picture with 0.1% noise.
    """

    RETURN_TYPES, FUNCTION = ("MODEL",), "patch"

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"model": ("MODEL",), "path": ("STRING",)}}

    def patch(self, model, path):
        model = model.clone()
        clean, noise, masks = torch.load(path)
        kept = 0.999 * clean[0] + 0.001 * noise[0], clean[1]

        def call(apply, arguments):
            streams = comfy.utils.unpack_latents(arguments["input"], arguments["c"]["latent_shapes"])
            shown = [torch.where(mask > 0, x, own) for mask, x, own in zip(masks, streams, kept, strict=True)]
            options = arguments["c"] | {"denoise_mask": masks[0], "audio_denoise_mask": masks[1]}
            return apply(comfy.utils.pack_latents(shown)[0], arguments["timestep"], **options)

        model.set_model_unet_function_wrapper(call)
        return (model,)


NODE_CLASS_MAPPINGS = {"TestFixedEncodings": FixedEncodings, "TestMasksIntoModel": MasksIntoModel}
