"""What stands in the transformer's place: it has the names of its weights, and hands each call on."""

from collections.abc import Callable, Sequence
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
from .compatibility import SHIFTS, check_call

# What the host's payload calls the conditioning's options,
OPTIONS = {"text_token_tags": "minimax_token_tags"} | {
    name: f"minimax_{name}" for name in ("keyframes", "refs", "visual_cond_noise_aug", "audio_cond_noise_aug")
}
# and what else it may hold.
KNOWN = {*OPTIONS, "seed", "audio_scale", "layout", "frame_count", "cond_video_latents", "cond_audio_latents"}


@dataclass(frozen=True)
class Call:
    conditioning: Conditioning
    x: Latents
    sigma: float
    sigmas: tuple[float, ...]  # that the sampler plans
    shifts: tuple[float, float]
    seed: int
    batch_item: int


def unattended(call: Call) -> Latents:
    raise H3Error("H3 Pool's MODEL was called outside a ComfyUI sampler. Give that node the stock model loader's.")


class PooledTransformer(host.MiniMaxH3Model):
    """The host's `forward` stays: it runs other nodes' wrappers, and on newer hosts carries audio and scales masks."""

    def __init__(self, dit: DiTConfig, shifts: tuple[float, float]) -> None:
        torch.nn.Module.__init__(self)
        self.dtype, self.hidden_size, self.patch_size = torch.float32, dit.hidden, (1, PATCH, PATCH)
        self.latents_dim, self.audio_latents_dim = dit.video_channels, dit.audio_channels
        self.sigma_shift_video, self.sigma_shift_audio = shifts
        self.predict: Callable[[Call], Latents] = unattended
        self._shapes = needed_tensors(dit, FusedOrder.STACKED, FusedOrder.STACKED, {})

    def __getattr__(self, name: str) -> Any:
        # Not an AttributeError, which nodes take for a layer that this model lacks, and then change nothing.
        if any(key.partition(".")[0] == name for key in vars(self).get("_shapes", ())):
            raise H3Error(
                f"This node reaches for the transformer's {name}, but H3 Pool keeps the layers in its workers. Remove "
                "it, or give it the stock model loader's MODEL. For a LoRA, use the plain loader or H3 LoRA."
            )
        return super().__getattr__(name)

    def _save_to_state_dict(self, destination: dict[str, Tensor], prefix: str, keep_vars: bool) -> None:
        """LoRA loaders match their keys against these."""
        destination.update({prefix + name: torch.empty(shape, device="meta") for name, shape in self._shapes.items()})

    def preprocess_text_embeds(self, text_states: Tensor) -> Tensor:
        return text_states  # workers refine the text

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
        options, payload = transformer_options or {}, minimax_payload or {}
        check_call(options, others | {name: value for name, value in payload.items() if name not in KNOWN})
        if isinstance(x, Tensor) or len(x) != 2:
            raise H3Error(convert.NOT_H3)
        if context is None:
            raise H3Error("The conditioning has no text. Connect H3's text encoder.")
        own = self.sigma_shift_video, self.sigma_shift_audio
        video_shift, audio_shift = (float(options.get(name, shift)) for name, shift in zip(SHIFTS, own, strict=True))
        given = {option: payload.get(name) for name, option in OPTIONS.items()}
        results = []
        batch_size = len(x[0]) // len(
            options.get("cond_or_uncond") or [0]
        )  # a prompt and its negative may share a call
        for index in range(len(x[0])):
            one = slice(index, index + 1)
            masks = (
                None if mask is None else mask[index % len(mask)][None] for mask in (denoise_mask, audio_denoise_mask)
            )
            sigma = max(float(timestep.flatten()[index % timestep.numel()]) / 1000, 1e-6)
            call = Call(
                conditioning=masked(convert.from_conditioning([[context[one].cpu(), given]]), *masks),
                x=Latents(*(stream[one].to("cpu", torch.float32) for stream in x)),
                sigma=sigma,
                sigmas=tuple(options["sample_sigmas"].tolist()) if "sample_sigmas" in options else (sigma, 0.0),
                shifts=(video_shift, audio_shift),
                seed=int(payload.get("seed") or 0),
                batch_item=index % batch_size,
            )
            video, audio = self.predict(call)
            if not convert.HOST_CARRIES_AUDIO:  # it steps audio on the video's sigmas, at the slope of audio's own
                carry = Schedule((), video_shift, audio_shift).audio_carry
                audio = audio * (carry(0) / carry(sigma) ** 2)
            results.append((-video, -audio))
        return [torch.cat(streams).to(like) for streams, like in zip(zip(*results, strict=True), x, strict=True)]
