"""The stand-in for ComfyUI's H3 transformer. It has only the weights' names, and sends each call to the pool."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import comfy.ldm.minimax.model as host
import torch
from torch import Tensor

from ...h3_core.architecture import DiTConfig
from ...h3_core.checkpoint.audit import needed_tensors
from ...h3_core.errors import H3Error
from ...h3_core.geometry import PATCH, Latents
from ...h3_core.model.conditioning import Conditioning
from ...h3_core.sampling.inpaint import masked
from ...h3_core.sampling.schedule import Schedule
from ...h3_core.weights.key_maps import FusedOrder
from ..host import convert
from .compatibility import AUDIO_SHIFT_OPTION, VIDEO_SHIFT_OPTION, check_inputs
from .layers import Blocks, out_of_reach
from .stock_patches import StockPatches, read_patches
from .weightless import WeightlessModule

# ComfyUI passes the conditioning's options to the transformer in a "payload", under shorter names.
OPTION_BY_PAYLOAD_KEY = {
    "text_token_tags": "minimax_token_tags",
    "keyframes": "minimax_keyframes",
    "refs": "minimax_refs",
    "visual_cond_noise_aug": "minimax_visual_cond_noise_aug",
    "audio_cond_noise_aug": "minimax_audio_cond_noise_aug",
}
# Any other key of the payload would be a feature that we ignore, so it is refused.
KNOWN_PAYLOAD_KEYS = {
    *OPTION_BY_PAYLOAD_KEY,
    "seed",
    "audio_scale",
    "layout",
    "frame_count",
    "cond_video_latents",
    "cond_audio_latents",
}
NOT_H3 = (
    "This latent has no sound, and H3 samples video and sound together. Use Empty MiniMax H3 AV Latent, or add sound "
    "with Concat AV Latent. For a still from Empty Latent Image, update ComfyUI."
)


@dataclass(frozen=True)
class Call:
    """One forward of one clip, as a ComfyUI sampler asks for it."""

    conditioning: Conditioning
    x: Latents
    sigma: float
    sigmas: tuple[float, ...]  # the sampler's whole schedule
    shifts: tuple[float, float]  # video, audio
    seed: int
    patches: StockPatches
    batch_item: Hashable  # the same at every step for one clip, prompt and context window


def outside_sampler(call: Call) -> Latents:
    """Take the place of `PooledTransformer.predict` while no sampler is running."""
    raise H3Error("H3 Pool's MODEL was called outside a ComfyUI sampler. Give that node the stock model loader's.")


class PooledTransformer(WeightlessModule, host.MiniMaxH3Model):
    """ComfyUI's H3 transformer without its layers.

    Only `_forward` is replaced. ComfyUI's `forward` runs other nodes' wrappers, and in newer ComfyUI versions also
    rescales the audio and the masks.
    """

    def __init__(self, dit: DiTConfig, shifts: tuple[float, float]) -> None:
        super().__init__(needed_tensors(dit, FusedOrder.STACKED, FusedOrder.STACKED, {}))
        self.dtype = torch.float32
        self.hidden_size = dit.hidden
        self.patch_size = (1, PATCH, PATCH)
        self.latents_dim = dit.video_channels
        self.audio_latents_dim = dit.audio_channels
        self.sigma_shift_video, self.sigma_shift_audio = shifts
        self.predict: Callable[[Call], Latents] = outside_sampler
        self.blocks = Blocks(dit)

    def __getattr__(self, name: str) -> Any:
        weight_names = vars(self).get("_shapes", ())  # `self._shapes` would recurse here until it is set
        if any(weight_name.partition(".")[0] == name for weight_name in weight_names):
            raise out_of_reach(name)
        return super().__getattr__(name)

    def preprocess_text_embeds(self, text_states: Tensor) -> Tensor:
        return text_states  # workers refine the text

    def forward(self, x: Sequence[Tensor], *arguments: Any, **options: Any) -> Any:
        if isinstance(x, Tensor) or len(x) != 2:
            raise H3Error(NOT_H3)
        return super().forward(x, *arguments, **options)

    def _forward(
        self,
        x: Sequence[Tensor],
        timestep: Tensor,
        context: Tensor,
        transformer_options: dict[str, Any] | None = None,
        minimax_payload: dict[str, Any] | None = None,
        denoise_mask: Tensor | None = None,
        audio_denoise_mask: Tensor | None = None,
        **others: Any,
    ) -> list[Tensor]:
        """Predict each clip of the batch on the pool, in ComfyUI's convention: velocities are `noise − clean`."""
        options = transformer_options or {}
        payload = minimax_payload or {}
        patches = read_patches(options)
        check_inputs(others | {key: value for key, value in payload.items() if key not in KNOWN_PAYLOAD_KEYS})
        if context is None:
            raise H3Error("The conditioning has no text. Connect H3's text encoder.")
        video_shift = float(options.get(VIDEO_SHIFT_OPTION, self.sigma_shift_video))
        audio_shift = float(options.get(AUDIO_SHIFT_OPTION, self.sigma_shift_audio))
        conditioning_options = {option: payload.get(key) for key, option in OPTION_BY_PAYLOAD_KEY.items()}
        # ComfyUI may join the batches of a prompt and of its negative into one call.
        prompts = options.get("cond_or_uncond") or [0]
        batch_size = len(x[0]) // len(prompts)
        window = tuple(options["context_window"].index_list) if "context_window" in options else ()
        videos, audios = [], []
        for index in range(len(x[0])):
            item = slice(index, index + 1)
            conditioning = convert.from_conditioning([[context[item].cpu(), conditioning_options]])
            sigma = max(float(timestep.flatten()[index % timestep.numel()]) / 1000, 1e-6)  # ComfyUI passes 1000 σ
            call = Call(
                conditioning=masked(conditioning, _mask_of(denoise_mask, index), _mask_of(audio_denoise_mask, index)),
                x=Latents(*(stream[item].to("cpu", torch.float32) for stream in x)),
                sigma=sigma,
                sigmas=tuple(options["sample_sigmas"].tolist()) if "sample_sigmas" in options else (sigma, 0.0),
                shifts=(video_shift, audio_shift),
                seed=int(payload.get("seed") or 0),
                patches=patches,
                batch_item=(index % batch_size, prompts[index // batch_size], window),
            )
            video, audio = self.predict(call)
            if not convert.HOST_CARRIES_AUDIO:
                # This ComfyUI steps audio along the video's sigmas, so it needs the velocity times d(σ audio)/dσ.
                carry = Schedule((), video_shift, audio_shift).audio_carry
                audio = audio * (carry(0) / carry(sigma) ** 2)
            videos.append(-video)
            audios.append(-audio)
        return [torch.cat(videos).to(x[0]), torch.cat(audios).to(x[1])]


def _mask_of(masks: Tensor | None, index: int) -> Tensor | None:
    """Return the mask for one clip of a batch. A shorter batch of masks repeats."""
    return None if masks is None else masks[index % len(masks)][None]
