"""Checks that the devices make the clip that the demo was trained on: a ball that bounces, with a tone each time."""

from dataclasses import dataclass
from pathlib import Path

from ...checkpoint.checkpoint import Checkpoint
from ...engine.execution import ExecutionConfig
from ...errors import H3Error
from ...pipeline import H3
from ...pool.pool import Pool
from .demo_scene import watch
from .findings import FAILED, OK, Finding

COLOUR = "red"


@dataclass(frozen=True)
class DemoCheck:
    """The demo's clip, made with the layout and the kernels that the planner chooses."""

    checkpoint: Checkpoint
    output: Path | None  # where the latest clip is saved, for a person to watch

    def run(self, pool: Pool, transport: str, dtype: str) -> Finding:
        """Return a finding whose one cell says what the clip shows."""
        name = f"The demo's clip over {transport}"
        h3 = H3(self.checkpoint, pool, ExecutionConfig(dtype=dtype), progress=False)
        try:
            clip = h3.generate(f"A {COLOUR} ball bounces.", width=128, height=96, frames=39, steps=8, seed=1)
        except H3Error as error:
            return Finding.of_error((f"{name} was not made",), error)
        if self.output is not None:
            clip.save(self.output)
        scene = watch(clip.video, clip.audio)
        if faults := scene.faults(COLOUR):
            return Finding((f"{name} is wrong: {', and '.join(faults)}",), FAILED)
        return Finding((f"{name} is right: {scene}",), OK)
