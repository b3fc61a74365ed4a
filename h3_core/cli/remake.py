"""`h3-pool remake` reads the recipe in a file that we saved, and makes its clip, still or film again."""

import argparse
import json
import logging
import sys
from pathlib import Path
from typing import Any

from ..engine.prompt_list import take_prompt
from ..engine.recipe import MODEL_PATHS
from ..engine.saved_recipe import differences, read_recipe
from ..engine.settings import JSON_SETTINGS, SettingsReader, as_list, check_keys
from ..errors import H3Error, as_path
from ..film.making import make_film
from ..film.plan import FilmPlan
from ..film.script import shot_from_json
from ..media.formats import FORMATS
from ..media.output import Output, checked_output
from ..media.tags import SAVED_AS
from ..pipeline import H3
from . import flags
from .film import advising_to_resume
from .options import load_options
from .rescue import rescuing, resume_file_for

log = logging.getLogger("h3_pool")

SUMMARY = "make a saved clip or film again, from the recipe in its file"

# The arguments of `H3.load` that a recipe may give. A file from someone else must not choose devices or addresses.
MODEL_KEYS = (*MODEL_PATHS, "variant", "qkv_layout", "head_layout", "attention", "dtype")


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="a video, WAV, PNG or latents that H3 Pool saved, or a report")
    parser.add_argument("--show", action="store_true", help="print the recipe as JSON, and make nothing")
    parser.add_argument("--output", help="default: clip.remade.mp4 for clip.mp4")
    parser.add_argument("--model", help="where the model is now (default: as the recipe says)")
    saving = flags.OUTPUT | {"resume": flags.KEEP["resume"]}
    flags.add_groups(parser, saving=saving, files=flags.FILES | flags.EMBEDDINGS, pool=flags.DEVICES | flags.LAYOUT)


def run(arguments: argparse.Namespace) -> int:
    file = as_path("FILE", arguments.file)
    recipe = read_recipe(file)
    if arguments.show:
        print(json.dumps(recipe, indent=2, ensure_ascii=sys.stdout.encoding.lower() != "utf-8"))
        return 0
    output = _output(arguments, file, recipe)
    options = check_keys("The recipe's model", recipe["model"], MODEL_KEYS) | load_options(arguments)
    arguments.model = options["model"] = arguments.model or options.get("model")
    with H3.load(**options) as h3:
        remake = _remake_film if recipe["kind"] == "film" else _remake_clip
        report, path = remake(h3, recipe, file.parent, output, arguments)
    print(json.dumps(report))
    print(f"Saved {path}")
    return 0


def _output(arguments: argparse.Namespace, file: Path, recipe: dict[str, Any]) -> Output:
    """Return the output. In the file's own format, it gets the file's quality and bit depth unless flags give them."""
    usual_suffix = ".png" if recipe["kind"] == "image" else ".mp4"
    suffix = file.suffix if file.suffix.lower() in FORMATS else usual_suffix
    path = as_path("--output", arguments.output or file.with_name(f"{file.stem}.remade{suffix}"))
    saved_as = recipe.get(SAVED_AS, {}) if path.suffix.lower() == file.suffix.lower() else {}
    settings = check_keys("The recipe's output", saved_as, flags.OUTPUT) | flags.given(arguments, flags.OUTPUT)
    return checked_output(path, **settings)


def _remake_clip(
    h3: H3, recipe: dict[str, Any], folder: Path, output: Output, arguments: argparse.Namespace
) -> tuple[dict[str, Any], Path]:
    settings = check_keys("The recipe", recipe["settings"], ("prompt", *JSON_SETTINGS))
    prompt = take_prompt(settings)
    job = h3.check(prompt, still=recipe["kind"] == "image", output=output.path, **SettingsReader(folder).read(settings))
    _warn_of_differences(recipe, job.recipe)
    resume = resume_file_for(output, arguments.resume)
    with rescuing(arguments, output, resume):
        clip = h3.finish(*h3.run(job, resume=resume), output, job.inputs.soundtrack)
    resume.remove()
    return clip.report, output.first_file(clip.shape.frames)


def _remake_film(
    h3: H3, recipe: dict[str, Any], folder: Path, output: Output, arguments: argparse.Namespace
) -> tuple[dict[str, Any], Path]:
    if arguments.resume is not None:
        raise H3Error("--resume is for one clip. A film resumes by itself, from the shots beside its output.")
    settings = check_keys("The recipe", recipe["settings"], ("shots", "overlap", *JSON_SETTINGS))
    shots = [shot_from_json(shot, folder) for shot in as_list(settings.pop("shots", None))]
    plan = FilmPlan(h3, shots, settings.pop("overlap", None), SettingsReader(folder).read(settings), output)
    _warn_of_differences(recipe, plan.recipe)
    with advising_to_resume():
        film = make_film(h3, plan, output)
    return film.report, output.first_file(film.shape.frames)


def _warn_of_differences(old: dict[str, Any], new: dict[str, Any]) -> None:
    for difference in differences(old, new):
        log.warning("The result may differ from the original: %s.", difference)
