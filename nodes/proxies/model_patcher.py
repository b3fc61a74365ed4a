"""The MODEL itself: ComfyUI's stock H3 model around the stand-in for its transformer."""

import copy
import inspect
from collections.abc import Callable
from typing import Any

import comfy.model_base
import comfy.supported_models
import comfy.utils
import torch
from comfy.ldm.minimax.model import PackedLayout
from comfy.patcher_extension import WrappersMP

from ...h3_core.architecture import DiTConfig
from ...h3_core.geometry import PIXELS_PER_LATENT, ClipShape, Latents, frames_in
from ...h3_core.sampling.noise import latent_shapes
from ..host import convert
from ..host.handle import Handle
from ..host.preflight import check_room_to_decode
from .compatibility import WRAPPER_KEY, check_model
from .controlnet import is_control_wrapper
from .diffusion_model import Call, PooledTransformer, outside_sampler
from .kept_forwards import keeping_forwards
from .sampler_run import SamplerRun
from .stock_patches import read_patches
from .weightless import CPU, WeightlessPatcher

CONTROL_WRAPPERS = "h3_pool_controlnet"  # a kind of wrapper that ComfyUI copies with the MODEL, but never calls
HOST_LIMITS_GUIDES = "frame_count" in inspect.signature(PackedLayout).parameters


class _WithAnyGuides(comfy.model_base.MiniMaxH3):
    """Passes keyframes by the packed layout of ComfyUI 0.30, which has room only for the first and the last frame.

    The workers pack the sequence themselves.
    """

    def extra_conds(self, minimax_keyframes: Any = None, **options: Any) -> Any:
        conds = super().extra_conds(**options)
        conds["minimax_payload"].cond["keyframes"] = minimax_keyframes
        return conds


class PooledModel(WeightlessPatcher):
    """The MODEL."""

    def check(self) -> None:
        """Refuse the changes to this MODEL that the workers cannot apply."""
        read_patches(self.model_options["transformer_options"])
        check_model(self, self.model.h3_handle.cache is not None)

    def add_wrapper_with_key(self, wrapper_type: str, key: str | None, wrapper: Callable[..., Any]) -> None:
        """Set a ControlNet's wrapper aside for `SamplerRun`, which needs every hint before the first step."""
        if wrapper_type == WrappersMP.DIFFUSION_MODEL and is_control_wrapper(wrapper):
            wrapper_type, key = CONTROL_WRAPPERS, WRAPPER_KEY
        super().add_wrapper_with_key(wrapper_type, key, wrapper)

    def model_patches_models(self) -> list[Any]:
        """List the models that ComfyUI loads with this one. A ControlNet runs in the workers, so it is left out."""
        function_wrapper = self.model_options.get("model_function_wrapper")
        return list(function_wrapper.models()) if hasattr(function_wrapper, "models") else []

    def model_patches_call_function(self, function_name: str = "cleanup", arguments: Any = None) -> None:
        """Leave out the patches inside the transformer, so that a ControlNet keeps its hint for the next run."""
        function_wrapper = self.model_options.get("model_function_wrapper")
        if hasattr(function_wrapper, function_name):
            getattr(function_wrapper, function_name)(**(arguments or {}))

    def pre_run(self) -> None:
        self.check()
        super().pre_run()
        self._end_run()
        self.model.diffusion_model.predict = SamplerRun(self, self.get_all_wrappers(CONTROL_WRAPPERS))

    def cleanup(self) -> None:
        self._end_run()
        super().cleanup()

    def _end_run(self) -> None:
        sampler_run = self.model.diffusion_model.predict
        self.model.diffusion_model.predict = outside_sampler
        if isinstance(sampler_run, SamplerRun):
            sampler_run.close()


def _around_sampling(executor: Any, noise: Any, latent: Any, sampler: Any, *arguments: Any, **options: Any) -> Any:
    """Wrap ComfyUI's whole sampling call, to check the MODEL, note the sampler's name and keep its work.

    `pre_run` would be too late. ComfyUI applies patches as it loads the MODEL, and one that ours cannot take would fail
    there with a message that names no cause.
    """
    patcher = executor.class_obj.model_patcher
    patcher.check()
    match options.get("latent_shapes"):
        case [(clips, _, latent_frames, height, width), _]:  # any other latent is refused at the first forward
            shape = ClipShape(width * PIXELS_PER_LATENT, height * PIXELS_PER_LATENT, frames_in(latent_frames))
            check_room_to_decode(shape, clips)
    function = getattr(sampler, "sampler_function", sampler)
    patcher.model.h3_sampler = getattr(function, "__name__", type(function).__name__).removeprefix("sample_")
    with keeping_forwards():
        return executor(noise, latent, sampler, *arguments, **options)


def build(handle: Handle, dit: DiTConfig, shifts: tuple[float, float]) -> PooledModel:
    """Build ComfyUI's stock H3 model around a `PooledTransformer`."""
    config = comfy.supported_models.MiniMaxH3({"image_model": "minimax_h3", "disable_unet_model_creation": True})
    config.sampling_settings = config.sampling_settings | {"shift": shifts[0], "audio_shift": shifts[1]}
    config.set_inference_dtype(torch.float32, None)
    base = _WithAnyGuides(config, device=CPU) if HOST_LIMITS_GUIDES else config.get_model({}, device=CPU)
    base.diffusion_model = PooledTransformer(dit, shifts)
    base.h3_handle = handle
    base.h3_sampler = None  # the name of the sampler that is running
    _check_conventions(base, dit)
    patcher = PooledModel(base, CPU, CPU)
    patcher.add_wrapper_with_key(WrappersMP.OUTER_SAMPLE, WRAPPER_KEY, _around_sampling)
    return patcher


def _check_conventions(base: Any, dit: DiTConfig) -> None:
    """Run one forward with a made-up prediction, to notice now if ComfyUI has changed a sign or a scale."""
    base = copy.copy(base)
    transformer = base.diffusion_model
    sigma = 0.5
    x, shapes = comfy.utils.pack_latents([torch.ones(size) for size in latent_shapes(dit, ClipShape(32, 32, 5))])
    base.latent_shapes = shapes
    conds = base.extra_conds(cross_attn=torch.zeros(1, 1, dit.text_dim), device=CPU, latent_shapes=shapes, seed=1)
    calls: list[Call] = []

    def predict_zero_video(call: Call) -> Latents:
        calls.append(call)
        return Latents(-call.x.video / call.sigma, 0 * call.x.audio)

    transformer.predict = predict_zero_video
    try:
        denoised = base.apply_model(x, torch.tensor([sigma]), **{name: cond.cond for name, cond in conds.items()})
    finally:
        transformer.predict = outside_sampler
    [call] = calls
    denoised_video = comfy.utils.unpack_latents(denoised, shapes)[0]
    audio_was_scaled = not bool((call.x.audio == 1).all())
    audio_should_be_scaled = convert.HOST_CARRIES_AUDIO and call.shifts[0] != call.shifts[1]
    if call.sigma != sigma or call.seed != 1 or denoised_video.any() or audio_was_scaled != audio_should_be_scaled:
        raise RuntimeError("it calls H3's transformer by other conventions")
