"""Starting from existing latents, and keeping the parts of them that a mask protects."""

from dataclasses import dataclass, replace

import torch
from einops import reduce
from torch import Tensor

from ..errors import H3Error
from ..geometry import PATCH, Latents
from ..model.conditioning import Conditioning
from ..model.packing import latents_to_tokens
from .samplers import Predict

MASK_LEVELS = 256  # each distinct value of a mask costs a token of modulation


@dataclass(frozen=True)
class Source:
    """Masks are shaped as the latents, with 1 where they are generated and 0 where they are kept."""

    latents: Latents
    masks: Latents | None = None

    def __post_init__(self) -> None:
        if not all(x.isfinite().all() for x in (*self.latents, *(self.masks or ()))):
            raise H3Error("The latent or its mask holds NaN or infinity. Check the node that made it.")


def masked(conditioning: Conditioning, video: Tensor | None, audio: Tensor | None) -> Conditioning:
    """A token is as noisy as the noisiest of its values, rounded up."""

    def tokens(mask: Tensor | None, pattern: str, **sizes: int) -> Tensor | None:
        if mask is None:
            return None
        levels = (reduce(mask.to("cpu", torch.float32), pattern, "max", **sizes).clamp(0, 1) * MASK_LEVELS).ceil()
        return None if levels.min() == MASK_LEVELS else levels / MASK_LEVELS

    return replace(
        conditioning,
        video_mask=tokens(video, "1 c t (h p) (w q) -> (t h w)", p=PATCH, q=PATCH),
        audio_mask=tokens(audio, "1 c side t -> (side t)"),
    )


def inpainting(predict: Predict, conditioning: Conditioning, source: Source, noise: Latents) -> Predict:
    """The model sees each token at `mask × sigma`, and what it makes of it is blended with the source by the mask.

    `noise`, and the latents of both predictions, are tokens.
    """
    assert source.masks is not None
    clean, masks = latents_to_tokens(source.latents), latents_to_tokens(source.masks)
    strengths = [
        torch.ones(()) if own is None else own[:, None] for own in (conditioning.video_mask, conditioning.audio_mask)
    ]
    pinned = noise.video.lerp(clean.video, Conditioning.video_anchor_time), clean.audio

    def blended(x: Latents, *sigmas: float) -> Latents:
        seen = Latents(*map(torch.lerp, pinned, x, strengths))
        moves = zip(seen, predict(seen, *sigmas), strengths, sigmas, strict=True)
        denoised = map(torch.lerp, clean, [own + sigma * strength * v for own, v, strength, sigma in moves], masks)
        return Latents(*((target - own) / sigma for target, own, sigma in zip(denoised, x, sigmas, strict=True)))

    return blended
