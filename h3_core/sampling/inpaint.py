"""Starting from existing latents, and keeping the parts of them that a mask protects."""

from dataclasses import dataclass, replace

import torch
from einops import reduce
from torch import Tensor

from ..errors import H3Error
from ..geometry import PATCH, Latents
from ..model.conditioning import Conditioning
from ..model.packing import latents_to_tokens, pad_mask
from .samplers import Predict

MASK_LEVELS = 256  # masks are quantised, since each distinct value costs a row of the AdaLN table


@dataclass(frozen=True)
class Source:
    """The latents that a run starts from. Masks have their shapes, with 1 for "generate" and 0 for "keep"."""

    latents: Latents
    masks: Latents | None = None

    def __post_init__(self) -> None:
        if not all(x.isfinite().all() for x in (*self.latents, *(self.masks or ()))):
            raise H3Error("The latent or its mask holds NaN or infinity. Check the node that made it.")


def masked(conditioning: Conditioning, video: Tensor | None, audio: Tensor | None) -> Conditioning:
    """Add masks over the latents to the conditioning. A token takes its patch's highest mask value, rounded up."""

    def per_token(mask: Tensor | None, pattern: str, **sizes: int) -> Tensor | None:
        if mask is None:
            return None
        highest = reduce(mask.to("cpu", torch.float32), pattern, "max", **sizes)
        quantised = (highest.clamp(0, 1) * MASK_LEVELS).ceil() / MASK_LEVELS
        return None if quantised.min() == 1 else quantised

    return replace(
        conditioning,
        video_mask=per_token(
            None if video is None else pad_mask(video), "1 c t (h p) (w q) -> (t h w)", p=PATCH, q=PATCH
        ),
        audio_mask=per_token(audio, "1 c side t -> (side t)"),
    )


def inpainting(predict: Predict, conditioning: Conditioning, source: Source, noise: Latents) -> Predict:
    """Wrap `predict` so that sampling keeps what the source's masks protect.

    The model sees each token at `mask × sigma`, and its estimate of the clean clip is blended with the source by the
    mask. `noise` is given as tokens, and both `predict` and the wrapper work on tokens.
    """
    assert source.masks is not None
    clean = latents_to_tokens(source.latents)
    value_masks = latents_to_tokens(source.masks)
    token_masks = [
        torch.ones(()) if mask is None else mask[:, None] for mask in (conditioning.video_mask, conditioning.audio_mask)
    ]
    # What the model sees of a token that is wholly kept. Video has the same trace of noise as a keyframe.
    kept = Latents(noise.video.lerp(clean.video, Conditioning.video_condition_timestep), clean.audio)

    def predict_masked(x: Latents, video_sigma: float, audio_sigma: float) -> Latents:
        model_input = Latents(kept.video.lerp(x.video, token_masks[0]), kept.audio.lerp(x.audio, token_masks[1]))
        predicted = predict(model_input, video_sigma, audio_sigma)
        velocities = []
        for stream, sigma in enumerate((video_sigma, audio_sigma)):
            denoised = model_input[stream] + sigma * token_masks[stream] * predicted[stream]
            blended = clean[stream].lerp(denoised, value_masks[stream])
            velocities.append((blended - x[stream]) / sigma)
        return Latents(*velocities)

    return predict_masked
