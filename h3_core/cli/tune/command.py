"""The command's flags, and the text that it prints."""

import argparse
from collections.abc import Sequence
from contextlib import closing

from ...architecture import PRUNED_DIT
from ...checkpoint import demo
from ...checkpoint.checkpoint import open_checkpoint
from ...errors import H3Error, UnavailableError
from ...geometry import resolve_shape
from ...pool.scratch import Scratch
from ...runtime.devices import EXAMPLES, REMOTE, resolve_devices
from .. import flags
from ..options import execution_config
from ..table import table
from .bench import Bench, Settings, Timing, describe_layout
from .blocks import write_transformer
from .descent import find_best, is_exact

SUMMARY = "time kernels, exchanges and layouts on these devices, without weights, and print the settings to use"
MODELS = {  # each one's sizes, and whether it is stored in int8
    "default": (PRUNED_DIT, True),
    "bf16": (PRUNED_DIT, False),
    demo.NAME: (demo.DIT, True),
}
NOTES = """\
Each time was measured on a few made-up blocks and scaled to the whole transformer, so it is an estimate of a real step.
The wait for streamed blocks comes from the planner, and was not measured.
With attention=fast the time is that of a sparse step on random values. The first fifth of a run's steps are dense."""


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--model",
        choices=MODELS,
        default="default",
        help="whose blocks to imitate: the default int8 file's, a bf16 file's, or the demo's tiny ones",
    )
    pool = {"devices": {"default": "auto", "help": EXAMPLES}, "memory": flags.LAYOUT["memory"], **flags.PRECISION}
    flags.add_groups(parser, size=flags.SIZE, pool=pool)


def run(arguments: argparse.Namespace) -> int:
    shape = resolve_shape(**flags.given(arguments, flags.SIZE))
    devices = resolve_devices(arguments.devices)
    if REMOTE in devices:
        raise H3Error(f"tune times this machine's devices only. Remove '{REMOTE}' from --devices.")
    dit, int8 = MODELS[arguments.model]
    execution = execution_config(arguments)
    execution.check(devices, dit)

    with Scratch() as scratch:
        checkpoint = open_checkpoint(write_transformer(scratch, dit, int8), {})
        with closing(Bench(checkpoint, dit.blocks, shape, ",".join(devices), execution)) as bench:
            winners = find_best(bench.time, devices, dit.heads)

    print(f"{shape}, on {', '.join(devices)}, with blocks like those of the {arguments.model} model.")
    for title, winner, exact in (
        ("Exact attention", winners.exact, True),
        ("Inexact attention, which changes the clip", winners.inexact, False),
    ):
        if winner:
            timings = [timing for timing in bench.timings if is_exact(timing) == exact]
            print(f"\n{title}\n\n{_table(timings, winner)}\n\n{_advice(winner)}")
    print(f"\n{NOTES}" if bench.timings else "\nNothing could be timed.")
    for line in _problem_lines(bench.problems):
        print(f"- {line}")
    return 0 if bench.timings else 1


def _table(timings: Sequence[Timing], winner: Timing) -> str:
    rows = [["Attention", "Layout", "Transport", "Streamed blocks", "Seconds a step", ""]]
    for timing in sorted(timings, key=lambda timing: timing.seconds):
        streamed = str(timing.streamed_blocks)
        if timing.stall_seconds >= 0.01:
            streamed += f", waiting {timing.stall_seconds:.2f} s"
        rows.append(
            [
                f"{timing.settings.get('attention', 'auto')}: {timing.attention}",
                describe_layout(timing.layout),
                timing.transport if timing.layout.size > 1 else "",
                streamed,
                f"{timing.seconds:.3g}",
                "use this" if timing is winner else "",
            ]
        )
    return table(rows)


def _advice(winner: Timing) -> str:
    if not winner.settings:
        return "The defaults are as fast as anything that was tried. There is nothing to set."
    inputs = ", ".join(f"{name} = {value}" for name, value in winner.settings.items())
    return f"Command line: {as_flags(winner.settings)}\nLoad H3 node, and H3.load: {inputs}"


def as_flags(settings: Settings) -> str:
    """Write settings as flags. Double quotes suit both Windows' and POSIX shells."""
    values = {name.replace("_", "-"): f'"{value}"' if " " in str(value) else value for name, value in settings.items()}
    return " ".join(f"--{name} {value}" for name, value in values.items())


def _problem_lines(problems: Sequence[tuple[Settings, H3Error]]) -> list[str]:
    """Give each distinct problem once, with the first settings that met it."""
    lines: dict[str, str] = {}
    for settings, error in problems:
        verdict = "Not available" if isinstance(error, UnavailableError) else "Left out"
        lines.setdefault(str(error), f"{verdict}: {as_flags(settings) or 'the defaults'}. {error}")
    return list(lines.values())
