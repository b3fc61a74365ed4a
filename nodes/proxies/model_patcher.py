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
from .compatibility import OURS, check_model
from .diffusion_model import Call, PooledTransformer, unattended
from .lora_export import as_loras

CPU = torch.device("cpu")  # where ComfyUI steps. On a worker's device it would unload the workers to make room.


class _SamplerRun:
    """One sampler's use of one MODEL. The session opens at the first call, which tells the sigmas and conditions."""

    current: ClassVar["_SamplerRun | None"] = None  # a guider may call two MODELs in turn, and workers serve one run

    def __init__(self, patcher: "PooledModel") -> None:
        self._patcher, self._held = patcher, ExitStack()
        self._session: Session | None = None
        self._settings: object = None

    def __call__(self, call: Call) -> Latents:
        if _SamplerRun.current is not None and (_SamplerRun.current is not self or self._settings != call.shifts):
            _SamplerRun.current.close()
        if self._session is None:
            self._session, self._settings, _SamplerRun.current = self._open(call), call.shifts, self
        return self._session.predict(call.conditioning, call.x, call.sigma, call.batch_item)

    def _open(self, call: Call) -> Session:
        base, handle = self._patcher.model, self._patcher.model.h3_handle
        h3 = acquire_engine(handle)
        loras = *handle.loras, *as_loras(self._patcher.patches, base.state_dict(), h3.pool.scratch)
        request = SamplingParams(
            seed=call.seed,
            sampler=base.h3_sampler,
            video_shift=call.shifts[0],
            audio_shift=call.shifts[1],
            sigmas=call.sigmas,
            loras=loras,
            cache=handle.cache,
            external_sampler=True,
        )
        try:
            sampling = h3.sampling(request, bool(call.conditioning.references))
        except H3Error as error:
            written = rf"{re.escape(str(h3.pool.scratch))}.from-comfyui-\w+\.safetensors"
            raise H3Error(re.sub(written, "A LoRA from ComfyUI's loader", str(error))) from None
        return self._held.enter_context(h3.session(sampling))

    def close(self) -> None:
        session, self._session, node = self._session, None, self._patcher.model.h3_handle.cache_node
        if session is not None:
            _SamplerRun.current = None
            self._held.close()
            if node is not None and session.forwards:
                tell(node, session.report()["cache"]["summary"])


class PooledModel(comfy.model_patcher.ModelPatcher):
    """It weighs nothing. The workers' memory is listed with ComfyUI apart from it, as for the other nodes."""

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
        sampler_run, self.model.diffusion_model.predict = self.model.diffusion_model.predict, unattended
        if isinstance(sampler_run, _SamplerRun):
            sampler_run.close()


def _before_loading(executor: Any, noise: Any, latent: Any, sampler: Any, *arguments: Any, **options: Any) -> Any:
    """Loading applies patches, and would fail on ours with a message that names no cause."""
    patcher = executor.class_obj.model_patcher
    check_model(patcher, patcher.model.h3_handle.cache is not None)
    function = getattr(sampler, "sampler_function", sampler)
    patcher.model.h3_sampler = getattr(function, "__name__", type(function).__name__).removeprefix("sample_")
    return executor(noise, latent, sampler, *arguments, **options)


def build(handle: Handle, dit: DiTConfig, shifts: tuple[float, float]) -> PooledModel:
    config = comfy.supported_models.MiniMaxH3({"image_model": "minimax_h3", "disable_unet_model_creation": True})
    config.sampling_settings = config.sampling_settings | {"shift": shifts[0], "audio_shift": shifts[1]}
    config.set_inference_dtype(torch.float32, None)
    base = config.get_model({}, device=CPU)
    base.diffusion_model, base.h3_handle, base.h3_sampler = PooledTransformer(dit, shifts), handle, None
    _rehearse(base, dit)
    patcher = PooledModel(base, CPU, CPU)
    patcher.add_wrapper_with_key(comfy.patcher_extension.WrappersMP.OUTER_SAMPLE, OURS, _before_loading)
    return patcher


def _rehearse(base: Any, dit: DiTConfig) -> None:
    """One call on a made-up flow, so that a host which has changed a sign or a scale is noticed now."""
    base, network, sigma = copy.copy(base), base.diffusion_model, 0.5
    x, shapes = comfy.utils.pack_latents([torch.ones(size) for size in latent_shapes(dit, ClipShape(32, 32, 5))])
    base.latent_shapes, calls = shapes, list[Call]()
    given = base.extra_conds(cross_attn=torch.zeros(1, 1, dit.text_dim), device=CPU, latent_shapes=shapes, seed=1)

    def toward_zero(call: Call) -> Latents:
        calls.append(call)
        return Latents(-call.x.video / call.sigma, 0 * call.x.audio)

    network.predict = toward_zero
    try:
        denoised = base.apply_model(x, torch.tensor([sigma]), **{name: own.cond for name, own in given.items()})
    finally:
        network.predict = unattended
    [call], video = calls, comfy.utils.unpack_latents(denoised, shapes)[0]
    carried = convert.HOST_CARRIES_AUDIO and call.shifts[0] != call.shifts[1]
    if call.sigma != sigma or call.seed != 1 or video.any() or carried == bool((call.x.audio == 1).all()):
        raise RuntimeError("it calls H3's transformer by other conventions")
