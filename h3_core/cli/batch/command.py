"""The flags of `h3-pool batch`, and its choice between the whole pool and one clip on each card."""

import argparse
import logging
import sys
from contextlib import ExitStack
from typing import Any

from ...engine.batch_plan import plan_batch
from ...errors import H3Error, as_path
from ...media.formats import FORMATS
from ...media.output import Output, writable_folder
from ...pipeline import H3
from ...runtime.devices import REMOTE
from .. import flags
from ..generate import demo_defaults
from ..options import generate_options, load_options
from .folder import Destination
from .jobs import Defaults, read_orders
from .runner import Runner
from .seeds import read_seeds

log = logging.getLogger("h3_pool")

SUMMARY = "make the clips of a file of prompts or jobs, and skip those that are finished"

LAYOUT_FLAGS = ("ulysses", "ring", "tensor", "shares", "exchange", "head_chunks")  # these ask for the whole pool
BATCH: flags.Flags = {
    "seeds": {"help": "make each prompt with these seeds, like 1-4 or 1,5,9; a line's own seed comes first"},
    "format": {"choices": [suffix.removeprefix(".") for suffix in FORMATS], "default": "mp4", "help": "default: mp4"},
    **flags.OUTPUT,
    "per_card": {
        "action": argparse.BooleanOptionalAction,
        "help": "make one clip on each card, or else each clip on all cards (default: the planner chooses)",
    },
}


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("jobs", metavar="JOBS", help="a file with one prompt, or one JSON object of settings, a line")
    parser.add_argument("--model", required=True, help=flags.MODEL_HELP)
    parser.add_argument("--output", required=True, metavar="FOLDER", help="where the clips go")
    flags.add_groups(parser, batch=BATCH, **flags.JOB, edit=flags.EDIT, guidance=flags.GUIDANCE)


def run(arguments: argparse.Namespace) -> int:
    jobs_file = as_path("JOBS", arguments.jobs)
    defaults = _defaults(arguments)
    with H3.load(arguments.model, **load_options(arguments)) as h3:
        _check_per_card(arguments, h3)
        runner = Runner(read_orders(jobs_file, h3, defaults))
        log.info("%d clip(s) to make, and %d finished already.", len(runner.waiting), runner.skipped)
        per_card = _uses_each_card(arguments, h3, runner)
        if not per_card:
            runner.run_in_turn(h3)
    if per_card:
        with ExitStack() as stack:
            ranks = range(min(len(h3.pool.devices), len(runner.waiting)))
            runner.run_side_by_side([stack.enter_context(_on_one_card(arguments, h3, rank)) for rank in ranks])
    if runner.waiting:
        with H3.load(arguments.model, **load_options(arguments)) as h3:
            runner.run_in_turn(h3)
    print(f"{runner.made} made, {runner.skipped} finished earlier, {len(runner.failures)} failed.", flush=True)
    for order, reason in sorted(runner.failures, key=lambda failure: failure[0].line):
        print(f"h3-pool: {jobs_file}, {order}: {reason}", file=sys.stderr)
    return 1 if runner.failures else 0


def _defaults(arguments: argparse.Namespace) -> Defaults:
    settings = generate_options(arguments)
    if arguments.seeds is not None and "seed" in settings:
        raise H3Error("There are both --seed and --seeds. Keep one.")
    seeds = read_seeds(settings.pop("seed", 0) if arguments.seeds is None else arguments.seeds)
    suffix = f".{arguments.format}"
    Output.of(f"clip{suffix}", arguments.quality, arguments.bit_depth)  # so that a bad flag is not blamed on a line
    folder = writable_folder(as_path("--output", arguments.output))
    destination = Destination(folder, None, suffix, arguments.quality, arguments.bit_depth)
    return Defaults(settings, seeds, destination, lambda given: demo_defaults(arguments.model, given))


def _whole_pool_reason(arguments: argparse.Namespace, h3: H3) -> str | None:
    """Say what, if anything, rules out one clip on each card."""
    if REMOTE in h3.pool.devices:
        return "some devices are on another machine"
    given = [name for name in LAYOUT_FLAGS if vars(arguments)[name] is not None]
    return f"--{given[0].replace('_', '-')} spreads each clip over the cards" if given else None


def _check_per_card(arguments: argparse.Namespace, h3: H3) -> None:
    if arguments.per_card and (reason := _whole_pool_reason(arguments, h3)):
        raise H3Error(f"--per-card cannot be used, because {reason}. Leave one of the two out.")


def _uses_each_card(arguments: argparse.Namespace, h3: H3, runner: Runner) -> bool:
    """Follow the flag, or else the planner, which judges by the largest job."""
    if len(h3.pool.devices) == 1 or not runner.waiting or _whole_pool_reason(arguments, h3):
        return False
    if arguments.per_card is not None:
        return bool(arguments.per_card)
    largest = max(runner.waiting, key=lambda order: order.tokens)
    try:
        job = largest.check(h3)
        plan = plan_batch(h3.pool, h3.execution, job.sampling, job.inputs, len(runner.waiting))
    except H3Error as error:  # that job will fail in its turn, but the smaller ones may well fit
        log.warning("Each clip gets the whole pool, because %s cannot be planned. %s", largest, error)
        return False
    log.info("%s", plan.reason)
    return plan.per_device


def _on_one_card(arguments: argparse.Namespace, whole: H3, rank: int) -> H3:
    options: dict[str, Any] = load_options(arguments) | {"devices": [whole.pool.devices[rank]], "progress": False}
    if len(whole.execution.memory) > 1:
        options["memory"] = whole.execution.memory[rank]
    return H3.load(arguments.model, **options)
