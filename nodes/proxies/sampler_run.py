"""What happens between the start and the end of a ComfyUI sampler's run: one session on the pool."""

import re
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, ClassVar

from comfy.context_windows import ContextSchedules

from ...h3_core.checkpoint.loras import Lora
from ...h3_core.engine.forward_log import ForwardInput, ForwardLog, LoggedSession
from ...h3_core.engine.params import ResolvedParams, SamplingParams
from ...h3_core.errors import H3Error
from ...h3_core.geometry import Latents
from ...h3_core.inputs.control import EncodedControl
from ...h3_core.pipeline import H3
from ..host.handle import Handle, acquire_engine, engine
from ..host.kept_work import digest_of
from ..host.preflight import check_graph
from ..host.schema import tell
from .attention_nodes import with_attention_nodes
from .compatibility import refusal
from .controlnet import encode_hint, encoded_controls
from .diffusion_model import Call
from .kept_forwards import log_for
from .lora_export import as_loras, checksum_of

MOVING_WINDOWS = (ContextSchedules.UNIFORM_STANDARD, ContextSchedules.UNIFORM_LOOPED)


class SamplerRun:
    """One ComfyUI sampler's use of one MODEL.

    The session on the pool opens at the first forward, because only that brings the sigmas and the conditions.
    """

    # The run whose session is open. A guider may call two MODELs in turn, but the workers serve one session at a time.
    current: ClassVar["SamplerRun | None"] = None

    def __init__(self, patcher: Any, control_wrappers: Sequence[Any]) -> None:
        self._patcher = patcher
        self._handle: Handle = patcher.model.h3_handle
        self._control_wrappers = control_wrappers
        self._session_context = ExitStack()
        self._session: LoggedSession | None = None
        self._forwards: ForwardLog | None = None
        self._opened_for: object = None  # the shifts and patches of the call that opened the session

    def __call__(self, call: Call) -> Latents:
        settings = call.shifts, call.patches
        current = SamplerRun.current
        if current is not None and (current is not self or self._opened_for != settings):
            current.close()
        if self._session is None:
            self._session = self._open(call)
            self._opened_for = settings
            SamplerRun.current = self
        return self._session.predict(_input_of(call))

    def close(self) -> None:
        """End the session if one is open, and show on the cache's node what the cache did."""
        if self._session is None:
            return
        session, self._session = self._session.session, None
        SamplerRun.current = None
        self._session_context.close()
        if self._handle.cache_node is not None and session.forwards:
            tell(self._handle.cache_node, session.report()["cache"]["summary"])

    def _open(self, call: Call) -> LoggedSession:
        check_graph()
        if call.patches.sparse is not None and self._handle.sparse is not None:
            raise H3Error("Model Sparse Attention and H3 Sparse Attention both set the attention. Remove one of them.")
        controls = self._stock_controls(call)  # first, because ComfyUI may load its own VAE to encode their hints
        h3 = acquire_engine(self._handle)
        request = self._request(call, controls)
        stock_loras = as_loras(self._patcher.patches, self._patcher.model.state_dict(), h3.pool.scratch)
        sampling = with_attention_nodes(_resolve(request, stock_loras, call, h3), call.patches, h3)
        self._check_context_windows(sampling, has_controls=bool(controls or self._handle.controls))
        settings = digest_of(request, [(checksum_of(lora), lora.strength) for lora in stock_loras], sampling.attention)
        if self._forwards is None:
            self._forwards = log_for(self._handle, sampling, settings, _input_of(call))
        return LoggedSession(self._session_context.enter_context(h3.session(sampling)), self._forwards, settings)

    def _stock_controls(self, call: Call) -> list[EncodedControl]:
        """Return the ControlNets of ComfyUI's own nodes.

        A later Model Sparse Attention replaces their patches on the blocks, so they are also found by their wrappers.
        """
        for wrapper in self._control_wrappers:
            encode_hint(wrapper, call.x)
        patches = dict.fromkeys([*(wrapper.__self__ for wrapper in self._control_wrappers), *call.patches.controls])
        return encoded_controls(list(patches), call.sigmas, engine(self._handle).pool.scratch)

    def _request(self, call: Call, stock_controls: Sequence[EncodedControl]) -> SamplingParams:
        handle = self._handle
        video_shift, audio_shift = call.shifts
        return SamplingParams(
            seed=call.seed,
            sampler=self._patcher.model.h3_sampler,
            video_shift=video_shift,
            audio_shift=audio_shift,
            sigmas=call.sigmas,
            loras=handle.loras,
            cache=handle.cache,
            sparse=handle.sparse,
            controls=(*handle.controls, *stock_controls),
            external_sampler=True,
        )

    def _check_context_windows(self, sampling: ResolvedParams, has_controls: bool) -> None:
        handler = self._patcher.model_options.get("context_handler")
        if handler is not None and has_controls:
            raise refusal(
                "a ControlNet together with context windows",
                "Every window would follow the start of the control video. Remove one of the two nodes.",
            )
        match handler:
            case object(context_schedule=object(name=name)) if name in MOVING_WINDOWS:
                if sampling.working_cache or sampling.recipe.heads:
                    raise H3Error(
                        f"The context windows of {name} move from step to step, and a cache or a PDD model needs "
                        f"each window at every step. Set context_schedule to {ContextSchedules.STATIC_STANDARD}."
                    )


def _input_of(call: Call) -> ForwardInput:
    return ForwardInput(call.conditioning, call.x, call.sigma, call.batch_item)


def _resolve(request: SamplingParams, stock_loras: Sequence[Lora], call: Call, h3: H3) -> ResolvedParams:
    """Check a run's settings, with the LoRAs of ComfyUI's own loaders after the others."""

    def without_temporary_path(message: str) -> str:
        """The path of a file that we wrote would mean nothing to the user."""
        path = rf"({re.escape(str(h3.pool.scratch))}.)?from-comfyui-\w+\.safetensors"
        message, found = re.subn(path, "A LoRA from ComfyUI's loader", message)
        return f"{message} That setting is on the node H3 LoRA." if found and "qkv_layout" in message else message

    request = replace(request, loras=(*(request.loras or ()), *stock_loras))
    try:
        sampling = h3.sampling(request, references=bool(call.conditioning.references))
    except H3Error as error:
        raise H3Error(without_temporary_path(str(error))) from None
    return replace(sampling, notices=tuple(map(without_temporary_path, sampling.notices)))
