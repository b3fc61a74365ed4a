"""`h3-pool decode` turns saved latents into a clip."""

import argparse
import logging

from ..architecture import Part
from ..engine.deliver import VAES
from ..engine.fingerprints import file_fingerprint
from ..engine.preflight import check_memory
from ..engine.progress import NOTE, Progress
from ..engine.recipe_format import DECODED_WITH, is_whole
from ..errors import H3Error, as_path
from ..geometry import ClipShape
from ..inputs.soundtrack import fit_soundtrack, open_soundtrack
from ..latents import RECIPE_NOTE, LatentsFile
from ..media.output import checked_output
from ..media.tags import Recipe
from ..pipeline import H3
from . import flags
from .options import load_options
from .overwriting import refuse_replacing_input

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
    refuse_replacing_input(arguments, arguments.soundtrack)
    recipe = file.latents.recipe if is_whole(file.latents.recipe) else None
    if recipe is None and (file.latents.recipe is not None or RECIPE_NOTE in file.notes):
        log.warning("The recipe in %s is damaged or of a newer format, so the clip is saved without it.", path)
    notices: list[str] = []
    sound = file.latents.soundtrack if arguments.soundtrack is None else arguments.soundtrack
    soundtrack = None if sound is None else fit_soundtrack(open_soundtrack(sound), shape, notices)
    if soundtrack is None and recipe and "soundtrack" in recipe["settings"]:
        notices.append("This clip had a soundtrack. Give it with --soundtrack to save its original samples.")
    for notice in notices:
        log.warning("%s", notice)
    with H3.load(arguments.model, **load_options(arguments)) as h3:
        h3.check_files([Part.VIDEO_VAE] if shape.frames == 1 else [Part.VIDEO_VAE, Part.AUDIO_VAE])
        report = {"recipe": _as_decoded(recipe, h3, arguments.soundtrack)} if recipe else {}
        h3.finish(file.latents, report, output, soundtrack)
    print(f"Saved {output.first_file(shape.frames)}")
    return 0


def _as_decoded(recipe: Recipe, h3: H3, soundtrack: str | None) -> Recipe:
    """Note in a recipe which of its VAEs, and whether its sound, this command has replaced."""
    others = {
        part.title: network.path.name
        for part, network in h3.checkpoint.components.items()
        if part in VAES and not network.digest.startswith(str(recipe["weights"].get(part.value, "")))
    }
    if soundtrack is not None:
        path = as_path("--soundtrack", soundtrack)
        if file_fingerprint(path) not in recipe["files"].values():
            others["soundtrack"] = path.name
    return recipe | ({DECODED_WITH: others} if others else {})
