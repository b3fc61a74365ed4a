"""`h3-pool generate` makes one clip."""

import argparse
import json
from typing import Any

from ..checkpoint import demo
from ..media.mp4 import output_path
from ..pipeline import H3
from . import flags
from .options import generate_options, load_options

SUMMARY = "make a clip with sound"

# At H3's own size, even the demo takes many minutes on a CPU.
DEMO_SHORT_EDGE = 192
DEMO_FRAMES = 39


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--model",
        required=True,
        help="a MiniMax-H3 or models folder, a transformer file, or demo, whose clips are noise",
    )
    parser.add_argument("--prompt", required=True, help="what to show and what is heard; put speech in <d>...</d>")
    parser.add_argument("--output", default="clip.mp4", help="default: clip.mp4")
    flags.add_groups(parser, **flags.JOB)


def run(arguments: argparse.Namespace) -> int:
    target = output_path(arguments.output)
    options = generate_options(arguments)
    if arguments.model == demo.NAME:
        options |= _demo_size(options)
    with H3.load(arguments.model, **load_options(arguments)) as h3:
        clip = h3.generate(arguments.prompt, **options, output=target)
    print(json.dumps(clip.report))
    print(f"Saved {target}")
    return 0


def _demo_size(options: dict[str, Any]) -> dict[str, int]:
    """Return a small size and a short length, for whichever of the two the user left open."""
    size = {}
    if not options.keys() & {"width", "height", "short_edge"}:
        size["short_edge"] = DEMO_SHORT_EDGE
    if not options.keys() & {"frames", "seconds"}:
        size["frames"] = DEMO_FRAMES
    return size
