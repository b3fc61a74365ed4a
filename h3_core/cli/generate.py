"""`h3-pool generate` makes one clip, and `h3-pool image` one still."""

import argparse
import json
from collections.abc import Callable
from typing import Any

from ..checkpoint import demo
from ..clip import Clip
from ..engine.job import EDIT, NOT_FOR_STILLS
from ..inputs.continuation import Continuation
from ..inputs.references import Reference
from ..media.output import checked_output
from ..pipeline import H3
from . import flags
from .options import generate_options, load_options
from .overwriting import refuse_replacing_input
from .rescue import rescuing, resume_file_for

SUMMARY = "make a clip with sound, or edit or continue one"
IMAGE_SUMMARY = "make a still picture"

# At H3's own size, even the demo takes many minutes on a CPU.
DEMO_SHORT_EDGE = 192
DEMO_FRAMES = 39

GROUPS = flags.JOB | {"edit": flags.EDIT, "guidance": flags.GUIDANCE, "saving": flags.OUTPUT | flags.KEEP}


def add_flags(parser: argparse.ArgumentParser) -> None:
    _add_flags(parser, "what to show and what is heard; put speech in <d>...</d>", "clip.mp4", GROUPS)


def add_image_flags(parser: argparse.ArgumentParser) -> None:
    refused = (*NOT_FOR_STILLS, "continuation")
    groups = {title: {name: table[name] for name in table if name not in refused} for title, table in GROUPS.items()}
    _add_flags(parser, "what to show", "image.png", groups)


def _add_flags(parser: argparse.ArgumentParser, prompt: str, output: str, groups: dict[str, flags.Flags]) -> None:
    parser.add_argument("--model", required=True, help=flags.MODEL_HELP)
    parser.add_argument("--prompt", required=True, help=prompt)
    parser.add_argument("--output", default=output, help=f"its suffix chooses the format (default: {output})")
    flags.add_groups(parser, **groups)


def run(arguments: argparse.Namespace) -> int:
    options = generate_options(arguments)
    return _make(H3.generate, arguments, options | demo_defaults(arguments.model, options))


def run_image(arguments: argparse.Namespace) -> int:
    options = generate_options(arguments)
    if arguments.model == demo.NAME:
        options |= _demo_size(options)
    return _make(H3.image, arguments, options)


def _make(method: Callable[..., Clip], arguments: argparse.Namespace, options: dict[str, Any]) -> int:
    output = checked_output(arguments.output, arguments.quality, arguments.bit_depth)
    # Scripts may rely on a clip replacing its own reference video, which has always been allowed.
    conditions = [item for item in options["conditions"] if method is H3.image or not isinstance(item, Reference)]
    refuse_replacing_input(arguments, conditions, *map(options.get, (*EDIT, "controls")))
    resume = resume_file_for(output, arguments.resume)
    saving = flags.given(arguments, flags.OUTPUT) | {"output": output.path, "save_latents": arguments.save_latents}
    with H3.load(arguments.model, **load_options(arguments)) as h3, rescuing(arguments, output, resume):
        clip = method(h3, arguments.prompt, **options, **saving, resume=resume)
    print(json.dumps(clip.report))
    print(f"Saved {output.first_file(clip.shape.frames)}")
    return 0


def demo_defaults(model: str, options: dict[str, Any]) -> dict[str, int]:
    """Return the size and length that a clip of the demo gets where `options` leave them open."""
    return _demo_size(options) | _demo_length(options) if model == demo.NAME else {}


def _demo_size(options: dict[str, Any]) -> dict[str, int]:
    """Return a small size, unless the user gave one or an existing clip does."""
    continues = any(isinstance(condition, Continuation) for condition in options["conditions"])
    if continues or options.keys() & {"width", "height", "short_edge", "source"}:
        return {}
    return {"short_edge": DEMO_SHORT_EDGE}


def _demo_length(options: dict[str, Any]) -> dict[str, int]:
    """Return a short length, unless the user gave one or a source or soundtrack does."""
    return {} if options.keys() & {"frames", "seconds", "source", "soundtrack"} else {"frames": DEMO_FRAMES}
