"""Keeping a command's work when it fails, and telling the user how to go on from there."""

import argparse
import hashlib
import os
import re
import secrets
import shlex
import shutil
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from ..clip import Clip
from ..engine.job import resume_path
from ..engine.progress import Progress, ResumeFile
from ..errors import H3Error
from ..media.output import Output, writable_folder
from . import flags

RESUME_SUFFIX = ".resume.safetensors"
LONGEST_NAME = 200  # bytes. File systems take 255, and a longer name might leave no room for the suffix.
ROOMY = 2**30  # bytes; a folder with fewer free is tried last
# The flags of a run that `h3-pool decode` also takes.
DECODE_FLAGS = ("model", *flags.FILES, *flags.DEVICES, *flags.DECODING, *flags.OUTPUT)


def resume_file_for(output: Output, given: str | None) -> ResumeFile:
    """Return the file that `--resume` names, or else one beside the output."""
    if given is not None:
        return ResumeFile(resume_path(given), replace_other_job=False)  # it may be all that is left of another run
    return ResumeFile(output.path.with_name(_short(output.path.name) + RESUME_SUFFIX))


def _short(name: str) -> str:
    encoded = os.fsencode(name)
    return name if len(encoded) <= LONGEST_NAME else f"{name[:32]}-{hashlib.sha256(encoded).hexdigest()[:8]}"


@contextmanager
def rescuing(arguments: argparse.Namespace, output: Output, resume: ResumeFile) -> Iterator[None]:
    """If the block fails after a finished step, save its work where there is room, and say how to go on."""
    try:
        yield
    except BaseException as error:
        progress = vars(error).get("progress")
        if progress is None:
            raise
        clip = vars(error).get("clip")
        if clip is not None and (saved := save_elsewhere(clip, output)):
            resume.remove()
            advice = f"The finished clip was saved as {saved} instead."
        else:
            advice = _keep(progress, arguments, output, resume)
        if isinstance(error, H3Error):
            raise H3Error(f"{error}\n{advice}") from None
        print(advice, file=sys.stderr)
        raise


def save_elsewhere(clip: Clip, output: Output) -> Path | None:
    for path in other_places(output.path):
        with suppress(H3Error):  # the next place may have room
            return clip.write(replace(output, path=path))
    return None


def _keep(progress: Progress, arguments: argparse.Namespace, output: Output, resume: ResumeFile) -> str:
    """See that the progress is in a file, and return the advice that goes with it."""
    path = _save_progress(progress, output, resume)
    if path is None:
        return "No folder has room for the finished steps, so they could not be kept."
    target = next(filter(_can_write, (output.path, *other_places(output.path))), output.path)
    changes = [] if target == output.path else ["--output", str(target)]
    if changes or path != resume.path:
        changes += ["--resume", str(path)]
    advice = (
        f"{progress.steps_done} of {progress.report['steps']} steps are kept in {path}. To go on from there, run:\n"
        f"  {_command([*arguments.argv, *changes])}"
    )
    if not progress.finished:
        return advice
    given = {name: value for name in DECODE_FLAGS if (value := vars(arguments)[name]) is not None}
    options = [f"--{name.replace('_', '-')}={value}" for name, value in (given | {"output": target}).items()]
    decode = _command(["decode", str(path), *options])
    return f"{advice}\nOr, to decode them with another VAE or other settings, change this:\n  {decode}"


def _can_write(file: Path) -> bool:
    try:
        writable_folder(file.parent)
    except H3Error:
        return False
    return not os.path.isdir(file)


def _save_progress(progress: Progress, output: Output, resume: ResumeFile) -> Path | None:
    """Return the file that holds this progress, which is written elsewhere if the resume file cannot take it."""
    if resume.holds(progress):
        return resume.path
    elsewhere = (path.with_name(path.name + RESUME_SUFFIX) for path in other_places(output.path))
    for path in (resume.path, *elsewhere):
        with suppress(H3Error):  # the next place may have room
            progress.save(path)
            if path != resume.path:
                resume.remove()  # it has an earlier step, which nothing will read
            return path
    return None


def keep_steps(progress: Progress, output: Output) -> str:
    """See that the finished steps of one job among several are in a file, and say how the next run finds them."""
    resume = resume_file_for(output, None)
    path = _save_progress(progress, output, resume)
    if path is None:
        return "No folder has room for its finished steps, so they could not be kept."
    kept = f"Its {progress.steps_done} finished step(s) are kept"
    if path == resume.path:
        return f"{kept} for the next run."
    return f"{kept} in {path}. To go on from there, make room, move that file to {resume.path}, and run again."


def other_places(target: Path) -> list[Path]:
    """Return a new name like `target` in the working, home and temporary folders, those with room first."""
    free = {}
    for find in (Path.cwd, Path.home, tempfile.gettempdir):
        with suppress(OSError, RuntimeError):  # there is no such folder
            folder = Path(find())
            free[folder] = shutil.disk_usage(folder).free
    name = f"{_short(target.stem)}-rescued-{secrets.token_hex(3)}{target.suffix}"
    return [folder / name for folder in sorted(free, key=lambda folder: free[folder] < ROOMY)]


def _command(words: Sequence[str]) -> str:
    """Write a command so that this system's shell reads the same words."""
    program = [sys.executable, "-m", "h3_core"] if Path(sys.argv[0]).name == "__main__.py" else ["h3-pool"]
    return " ".join(map(quoted_for_windows if sys.platform == "win32" else shlex.quote, (*program, *words)))


def quoted_for_windows(word: str) -> str:
    """Quote a word for cmd.exe. `subprocess.list2cmdline` would leave the < and > of a prompt's tags to redirect."""
    if re.fullmatch(r"[\w./\\:=-]+", word):
        return word
    escaped = re.sub(r'(\\+)(?="|\Z)', r"\1\1", word)  # backslashes are special only before a quote
    return '"' + escaped.replace('"', '""') + '"'
