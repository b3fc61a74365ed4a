"""The MODEL itself, and what happens between the start and the end of a ComfyUI sampler's run."""

import copy
import re
from contextlib import ExitStack
from typing import Any, ClassVar

import comfy.model_patcher
import comfy.patcher_extension
import comfy.supported_models
import comfy.utils
import torch

from ...h3_core.architecture import DiTConfig
from ...h3_core.engine.params import SamplingParams
from ...h3_core.engine.session import Session
from ...h3_core.errors import H3Error
from ...h3_core.geometry import ClipShape, Latents
from ...h3_core.sampling.noise import latent_shapes
from ..host import convert
from ..host.handle import Handle, acquire_engine
from ..host.schema import tell
from .compatibility import WRAPPER_KEY, check_model
from .diffusion_model import Call, PooledTransformer, outside_sampler
from .lora_export import as_loras

# ComfyUI's sampler does its own arithmetic here. On a worker's device, it would unload the workers to make room.
CPU = torch.device("cpu")


class _SamplerRun:
    """One ComfyUI sampler's use of one MODEL.

    The session on the pool opens at the first forward, because only that brings the sigmas and the conditions.
    """

    # The run whose session is open. A guider may call two MODELs in turn, but the workers serve one session at a time.
    current: ClassVar["_SamplerRun | None"] = None

    def __init__(self, patcher: "PooledModel") -> None:
        self._patcher = patcher
        self._session_context = ExitStack()
        self._session: Session | None = None
        self._shifts: tuple[float, float] | None = None  # that the session was opened with

    def __call__(self, call: Call) -> Latents:
        current = _SamplerRun.current
        if current is not None and (current is not self or self._shifts != call.shifts):
            current.close()
        if self._session is None:
            self._session = self._open(call)
            self._shifts = call.shifts
            _SamplerRun.current = self
        return self._session.predict(call.conditioning, call.x, call.sigma, call.batch_item)

    def _open(self, call: Call) -> Session:
        base = self._patcher.model
        handle = base.h3_handle
        h3 = acquire_engine(handle)
        video_shift, audio_shift = call.shifts
        request = SamplingParams(
            seed=call.seed,
            sampler=base.h3_sampler,
            video_shift=video_shift,
            audio_shift=audio_shift,
            sigmas=call.sigmas,
            loras=(*handle.loras, *as_loras(self._patcher.patches, base.state_dict(), h3.pool.scratch)),
            cache=handle.cache,
            sparse=handle.sparse,
            external_sampler=True,
        )
        try:
            sampling = h3.sampling(request, references=bool(call.conditioning.references))
        except H3Error as error:
            # The path of a temporary file that we wrote would mean nothing to the user.
            exported_path = rf"{re.escape(str(h3.pool.scratch))}.from-comfyui-\w+\.safetensors"
            raise H3Error(re.sub(exported_path, "A LoRA from ComfyUI's loader", str(error))) from None
        return self._session_context.enter_context(h3.session(sampling))

    def close(self) -> None:
        """End the session if one is open, and show on the cache's node what the cache did."""
        session = self._session
        if session is None:
            return
        self._session = None
        _SamplerRun.current = None
        self._session_context.close()
        cache_node = self._patcher.model.h3_handle.cache_node
        if cache_node is not None and session.forwards:
            tell(cache_node, session.report()["cache"]["summary"])


class PooledModel(comfy.model_patcher.ModelPatcher):
    """The MODEL. Its size is 0, since `ComfyMemoryProxy` already reports the workers' memory to ComfyUI."""

    def model_size(self) -> int:
        return 0

    def pre_run(self) -> None:
        check_model(self, self.model.h3_handle.cache is not None)
        super().pre_run()
        self._end_run()
        self.model.diffusion_model.predict = _SamplerRun(self)

    def cleanup(self) -> None:
        self._end_run()
        super().cleanup()

    def _end_run(self) -> None:
        sampler_run = self.model.diffusion_model.predict
        self.model.diffusion_model.predict = outside_sampler
        if isinstance(sampler_run, _SamplerRun):
            sampler_run.close()


def _before_loading(executor: Any, noise: Any, latent: Any, sampler: Any, *arguments: Any, **options: Any) -> Any:
    """Check the MODEL and note the sampler's name, as a wrapper around ComfyUI's whole sampling call.

    `pre_run` would be too late. ComfyUI applies patches as it loads the MODEL, and one that ours cannot take would fail
    there with a message that names no cause.
    """
    patcher = executor.class_obj.model_patcher
    check_model(patcher, patcher.model.h3_handle.cache is not None)
    function = getattr(sampler, "sampler_function", sampler)
    patcher.model.h3_sampler = getattr(function, "__name__", type(function).__name__).removeprefix("sample_")
    return executor(noise, latent, sampler, *arguments, **options)


def build(handle: Handle, dit: DiTConfig, shifts: tuple[float, float]) -> PooledModel:
    """Build ComfyUI's stock H3 model around a `PooledTransformer`."""
    config = comfy.supported_models.MiniMaxH3({"image_model": "minimax_h3", "disable_unet_model_creation": True})
    config.sampling_settings = config.sampling_settings | {"shift": shifts[0], "audio_shift": shifts[1]}
    config.set_inference_dtype(torch.float32, None)
    base = config.get_model({}, device=CPU)
    base.diffusion_model = PooledTransformer(dit, shifts)
    base.h3_handle = handle
    base.h3_sampler = None  # the name of the sampler that is running
    _check_conventions(base, dit)
    patcher = PooledModel(base, CPU, CPU)
    patcher.add_wrapper_with_key(comfy.patcher_extension.WrappersMP.OUTER_SAMPLE, WRAPPER_KEY, _before_loading)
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
