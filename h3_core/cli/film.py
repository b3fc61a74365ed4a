"""`h3-pool film` makes a film of any length from a list of shots."""

import argparse
import json
import shutil
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from ..engine.progress import Progress, ResumeFile
from ..engine.recorder import MEDIA_SETTINGS
from ..errors import H3Error, as_path
from ..film.script import read_shots
from ..film.shots import DEFAULT_OVERLAP, Shot
from ..film.takes import Take
from ..pipeline import H3
from . import flags
from .generate import demo_defaults
from .options import generate_options, load_options
from .overwriting import refuse_replacing_input
from .rescue import other_places

SUMMARY = "make a film of any length from a list of shots, and resume one that was stopped"

FILM: flags.Flags = {
    "shot": {"action": "append", "metavar": "PROMPT", "help": "in place of a script; repeat it for each shot"},
    "overlap": {
        "type": int,
        "help": f"frames that a shot repeats of the last: 5, 22, 39, or 0 for cuts (default: {DEFAULT_OVERLAP})",
    },
    "keep": {"metavar": "FOLDER", "help": "where finished shots are kept (default: film.shots beside film.mp4)"},
    "soundtrack": {"metavar": "FILE", "help": "a sound that runs under the whole film, and that the picture follows"},
    **flags.OUTPUT,
}


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "script", nargs="?", metavar="SCRIPT", help="a file with one prompt, or one JSON object of settings, a shot"
    )
    parser.add_argument("--model", required=True, help=flags.MODEL_HELP)
    parser.add_argument("--output", default="film.mp4", help="its suffix chooses the format (default: film.mp4)")
    parser.epilog = "--frames and --seconds give the length of each shot, with its overlap."
    flags.add_groups(parser, film=FILM, **flags.JOB, guidance=flags.GUIDANCE)


def run(arguments: argparse.Namespace) -> int:
    if (arguments.script is None) == (arguments.shot is None):
        raise H3Error("A film needs its shots, once. Give either a script file, or --shot for each prompt.")
    shots = arguments.shot or read_shots(as_path("SCRIPT", arguments.script))
    options = generate_options(arguments) | flags.given(arguments, FILM)
    options.pop("shot", None)
    for settings in (options, *(shot.settings for shot in shots if isinstance(shot, Shot))):
        refuse_replacing_input(arguments, *map(settings.get, MEDIA_SETTINGS))
    # A film's soundtrack does not set its shots' length, as a clip's does.
    options |= demo_defaults(arguments.model, {name: options[name] for name in options.keys() - {"soundtrack"}})
    with H3.load(arguments.model, **load_options(arguments)) as h3, advising_to_resume():
        film = h3.film(shots, output=arguments.output, **options)
    print(json.dumps(film.report))
    print(f"Saved {film.path}")
    return 0


@contextmanager
def advising_to_resume() -> Iterator[None]:
    """If a film fails after a finished step, see that its shots are on a disk, and say how to go on."""
    try:
        yield
    except BaseException as error:
        shots, progress, file = (vars(error).get(name) for name in ("shots", "progress", "resume_file"))
        unfinished = _UnfinishedShot(progress, file) if progress and file else None
        if not shots and unfinished is None:
            raise
        advice = _advice(shots or [], unfinished)
        if isinstance(error, H3Error):
            raise H3Error(f"{error}\n{advice}") from None
        print(advice, file=sys.stderr)
        raise


class _UnfinishedShot(NamedTuple):
    progress: Progress
    file: ResumeFile  # which should hold it


def _advice(takes: Sequence[Take], unfinished: _UnfinishedShot | None) -> str:
    """Say where the finished work is. If the film's folder could not take it all, it is gathered in another."""
    any_file = unfinished.file.path if unfinished else takes[0].path
    assert any_file is not None  # the command always keeps its shots
    kept = any_file.parent
    work = f"{len(takes)} finished shot(s)"
    if unfinished:
        work += f" and {unfinished.progress.steps_done} step(s) of the next"
    steps_are_kept = unfinished is None or unfinished.file.holds(unfinished.progress)
    if steps_are_kept and all(take.in_memory is None for take in takes):
        return f"{work} are kept in {kept}. Run the same command to go on."
    for folder in other_places(kept):
        try:
            for take in takes:
                take.copy_to(folder)
            if unfinished:
                unfinished.progress.save(folder / unfinished.file.path.name)
        except H3Error:  # the next place may have room
            shutil.rmtree(folder, ignore_errors=True)
        else:
            return f"{work} were saved in {folder}. To go on, give that folder as --keep."
    return f"No folder has room for the {work}, so some of that could not be kept."
