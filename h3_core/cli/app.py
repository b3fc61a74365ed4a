"""The entry point of `h3-pool`: its table of commands, and how errors reach the user."""

import argparse
import io
import logging
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ..errors import H3Error, as_path
from . import (
    INTERRUPTED,
    batch,
    convert,
    decode,
    doctor,
    download,
    film,
    flags,
    generate,
    join,
    plan,
    remake,
    tune,
    worker,
)


@dataclass(frozen=True)
class Command:
    """One subcommand. `run` takes the parsed flags and returns the exit code."""

    summary: str
    add_flags: Callable[[argparse.ArgumentParser], None]
    run: Callable[[argparse.Namespace], int]
    log_level: int = logging.INFO


def _add_download_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--models", default="models", help="ComfyUI's models folder, or a new one (default: models)")
    parser.add_argument("--yes", action="store_true", help="do not ask")


def _run_download(arguments: argparse.Namespace) -> int:
    download.download(as_path("--models", arguments.models), arguments.yes)
    return 0


def _add_doctor_flags(parser: argparse.ArgumentParser) -> None:
    flags.add_groups(parser, pool=flags.DEVICES | flags.PRECISION)
    parser.add_argument("--output", help="a file for the demo's clip, which should show a red ball that bounces")


def _run_doctor(arguments: argparse.Namespace) -> int:
    healthy = doctor.examine(print, output=arguments.output, **flags.given(arguments, flags.DEVICES | flags.PRECISION))
    return 0 if healthy else 1


COMMANDS = {
    "generate": Command(generate.SUMMARY, generate.add_flags, generate.run),
    "image": Command(generate.IMAGE_SUMMARY, generate.add_image_flags, generate.run_image),
    "decode": Command(decode.SUMMARY, decode.add_flags, decode.run),
    "join": Command(join.SUMMARY, join.add_flags, join.run),
    "film": Command(film.SUMMARY, film.add_flags, film.run),
    "batch": Command(batch.SUMMARY, batch.add_flags, batch.run),
    "remake": Command(remake.SUMMARY, remake.add_flags, remake.run),
    "convert": Command(convert.SUMMARY, convert.add_flags, convert.run),
    "download": Command(
        "fetch the default weights from Hugging Face, after showing their size", _add_download_flags, _run_download
    ),
    "plan": Command(plan.SUMMARY, plan.add_flags, plan.run),
    "tune": Command(tune.SUMMARY, tune.add_flags, tune.run, logging.ERROR),
    "doctor": Command(
        "check every layout, transport and backend on these devices", _add_doctor_flags, _run_doctor, logging.ERROR
    ),
    "worker": Command(worker.SUMMARY, worker.add_flags, worker.run),
}


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="h3-pool", description="MiniMax-H3 on all your GPUs or NPUs.")
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, command in COMMANDS.items():
        subparser = subparsers.add_parser(name, help=command.summary, description=command.summary, allow_abbrev=False)
        subparser.set_defaults(command=command)
        command.add_flags(subparser)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and return its exit code. An error meant for the user is printed as one line."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # so that a name which the console cannot show does not fail a run
        sys.stdout.reconfigure(errors="backslashreplace")
    arguments = build_parser().parse_args(argv)
    arguments.argv = list(sys.argv[1:] if argv is None else argv)  # for printing a command that goes on from a failure
    command: Command = arguments.command
    logging.basicConfig(format="%(message)s")
    logging.getLogger("h3_pool").setLevel(command.log_level)
    try:
        return command.run(arguments)
    except H3Error as error:
        print(f"h3-pool: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return INTERRUPTED
