"""`h3-pool join` puts a video and its continuations together."""

import argparse

from ..film.join import join_clips
from ..film.shots import DEFAULT_OVERLAP
from . import flags
from .overwriting import refuse_replacing_input

SUMMARY = "join a video and its continuations, showing each overlap once"


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("videos", metavar="VIDEO", nargs="+", help="two or more, each continuing the one before")
    parser.add_argument("--output", required=True, help="its suffix chooses the format")
    parser.add_argument(
        "--overlap",
        type=int,
        default=DEFAULT_OVERLAP,
        help=f"the frames with which each was continued: 5, 22 or 39, or 0 for a cut (default: {DEFAULT_OVERLAP})",
    )
    flags.add_groups(parser, saving=flags.OUTPUT)


def run(arguments: argparse.Namespace) -> int:
    refuse_replacing_input(arguments, arguments.videos)
    saved = join_clips(arguments.videos, arguments.output, arguments.overlap, **flags.given(arguments, flags.OUTPUT))
    print(f"Saved {saved}")
    return 0
