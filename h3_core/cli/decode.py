"""`h3-pool decode` turns saved latents into a clip."""

import argparse
import logging

from ..architecture import Part
from ..engine.preflight import check_memory
from ..engine.progress import NOTE, Progress
from ..errors import H3Error, as_path
from ..geometry import ClipShape
from ..inputs.soundtrack import fit_soundtrack, open_soundtrack
from ..latents import RECIPE_NOTE, LatentsFile
from ..media.output import checked_output
from ..pipeline import H3
from . import flags
from .options import load_options

log = logging.getLogger("h3_pool")

SUMMARY = "turn saved latents into a clip"


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("latents", help="a file from --save-latents, from Latents.save or from Save H3 Latents")
    parser.add_argument("--model", required=True, help=flags.MODEL_HELP)
    parser.add_argument("--output", default="clip.mp4", help="its suffix chooses the format (default: clip.mp4)")
    parser.add_argument("--soundtrack", metavar="FILE", help="a sound to save in place of the decoded one")
    flags.add_groups(parser, files=flags.FILES, saving=flags.OUTPUT, pool=flags.DEVICES | flags.DECODING)


def run(arguments: argparse.Namespace) -> int:
    path = as_path("The path of the latents", arguments.latents)
    file = LatentsFile.read(path)
    if NOTE in file.notes and not (progress := Progress.of_file(file, path)).finished:
        raise H3Error(
            f"{path} holds a run that stopped after {progress.steps_done} of {progress.report['steps']} steps, and "
            "would decode to noise. Finish it first: run its command again, with --resume and this file."
        )
    shape = ClipShape.of(file.latents)
    output = checked_output(arguments.output, arguments.quality, arguments.bit_depth)
    check_memory(shape, streamed=True)
    recipe = file.latents.recipe or {}
    notices = (
        [f"The recipe in {path} is damaged, so the clip is saved without it."] if RECIPE_NOTE in file.notes else []
    )
    soundtrack = None
    if arguments.soundtrack is not None:
        soundtrack = fit_soundtrack(open_soundtrack(arguments.soundtrack), shape, notices)
    elif "soundtrack" in recipe.get("settings", {}):
        notices.append("This clip had a soundtrack. Give it with --soundtrack to save its original samples.")
    for notice in notices:
        log.warning("%s", notice)
    with H3.load(arguments.model, **load_options(arguments)) as h3:
        h3.check_files([Part.VIDEO_VAE] if shape.frames == 1 else [Part.VIDEO_VAE, Part.AUDIO_VAE])
        h3.finish(file.latents, {"recipe": recipe}, output, soundtrack)
    print(f"Saved {output.first_file(shape.frames)}")
    return 0
