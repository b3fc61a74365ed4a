"""The last stage of a job: decoding its latents, into memory or straight into a file."""

import logging
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..architecture import Part
from ..checkpoint import demo
from ..clip import Clip, LazyFrames
from ..errors import H3Error
from ..geometry import ClipShape, Latents
from ..media.audio import Sound
from ..media.output import Output, SaveError
from ..pool.pool import Pool
from ..runtime.devices import REMOTE
from .execution import ExecutionConfig
from .stages import Stages

log = logging.getLogger("h3_pool")

VAES = (Part.VIDEO_VAE, Part.AUDIO_VAE)


def deliver(
    stages: Stages,
    latents: Latents,
    report: dict[str, Any],
    output: Output | None = None,
    *,
    audio: Tensor | None = None,
    soundtrack: Sound | None = None,
    on_frames: Callable[[int, int], None] = lambda done, total: None,
    lazy: bool = False,
) -> Clip:
    """Decode a clip. With an `output`, each frame is written as it arrives and then dropped.

    `audio` takes the place of the decoded sound. `on_frames` gets the progress in frames. The frames of a `lazy`
    clip are decoded only when they are asked for.
    """
    shape = ClipShape.of(latents)
    stages.checkpoint.need(Part.VIDEO_VAE)  # before the sound takes any time
    started = time.perf_counter()
    seconds = dict(report.get("seconds", {}))
    report = report | {"seconds": seconds}
    with stages.pool.stage("decode", shape.frames):
        if audio is None:
            audio = stages.decode_audio(latents.audio) if shape.frames > 1 else torch.zeros(2, 0)
        if output is None and not lazy:
            video = stages.decode_video(latents.video, lambda frames, done: on_frames(done, shape.frames))
            clip = Clip(video, audio, latents, report, soundtrack)
        else:
            frames = LazyFrames(shape, partial(LaterDecoder(stages).stream_video, latents.video))
            clip = Clip(frames, audio, latents, report, soundtrack)
        if output is not None:
            try:
                clip.write(output, on_frames)
            except SaveError as error:
                error.clip = clip
                raise
    seconds["decode"] = time.perf_counter() - started
    return clip


class LaterDecoder:
    """Decodes for a clip or film that did not keep its frames, at any later time.

    It does not keep the pool alive. If that has ended, it starts workers of its own, with only the VAEs.
    """

    def __init__(self, stages: Stages) -> None:
        self._pool = weakref.ref(stages.pool)
        self._checkpoint = stages.checkpoint
        self._execution = stages.execution
        self._devices = stages.pool.devices
        self._scratch = stages.pool.scratch

    def stream_video(self, latents: Tensor, on_frames: Callable[[Tensor, int], object]) -> None:
        with self.stages() as stages:
            stages.stream_video(latents, on_frames)

    @contextmanager
    def stages(self) -> Iterator[Stages]:
        pool = self._pool()
        if pool is not None and not pool.closed:
            yield Stages(self._checkpoint, pool, self._execution)
            return
        log.info("The frames were not kept and the pool has ended, so new workers decode them again.")
        local = [rank for rank, device in enumerate(self._devices) if device != REMOTE]
        if not local:
            raise H3Error("The frames were not kept, and no device is left to decode them. Read them before closing.")
        memory = self._execution.memory
        execution = replace(self._execution, memory=tuple(memory[rank] for rank in local) if memory[1:] else memory)
        with Pool([self._devices[rank] for rank in local], "host") as pool:  # the transport that works everywhere
            yield self._reopen(pool, execution)

    def _reopen(self, pool: Pool, execution: ExecutionConfig) -> Stages:
        paths = {part: network.path for part, network in self._checkpoint.components.items() if part in VAES}
        for part, path in paths.items():
            if path.is_relative_to(self._scratch):  # the demo's files went with the first pool's folder
                paths[part] = demo.build(pool.scratch).parent / path.relative_to(self._scratch)
        stages = Stages.of_files(pool, paths, execution)
        for part, path in paths.items():
            if stages.checkpoint.need(part).digest != self._checkpoint.need(part).digest:
                raise H3Error(f"The frames were not kept, and {path} has changed since. Restore it, or use decode.")
        return stages
