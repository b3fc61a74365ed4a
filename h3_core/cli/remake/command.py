"""The flags of `h3-pool remake`, and the name of what it makes."""

import argparse
import json
import sys
from contextlib import closing
from pathlib import Path

from ...engine.saved_recipe import read_recipe
from ...errors import as_path
from ...media.formats import FORMATS
from ...media.output import Output, checked_output
from ...media.tags import Recipe
from .. import flags
from .remaker import Remaker, saved_as

SUMMARY = "make a saved clip or film again, from the recipe in its file"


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
    with closing(Remaker(arguments, file.parent)) as remaker:
        report, path = remaker.remake(recipe, output)
    print(json.dumps(report))
    print(f"Saved {path}")
    return 0


def _output(arguments: argparse.Namespace, file: Path, recipe: Recipe) -> Output:
    """Return the output. In the file's own format, it gets the file's quality and bit depth unless flags give them."""
    usual_suffix = ".png" if recipe["kind"] == "image" else ".mp4"
    suffix = file.suffix if file.suffix.lower() in FORMATS else usual_suffix
    path = as_path("--output", arguments.output or file.with_name(f"{file.stem}.remade{suffix}"))
    settings = saved_as(recipe) if path.suffix.lower() == file.suffix.lower() else {}
    return checked_output(path, **settings | flags.given(arguments, flags.OUTPUT))
