"""`h3-pool`: its flags, which follow the Python names, and the short commands."""

import argparse
import json
import logging
import re
import signal
import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from ..architecture import Part
from ..cache.config import PRESETS, CacheConfig
from ..checkpoint import demo
from ..checkpoint.checkpoint import as_path
from ..checkpoint.fasth3 import HEAD_LAYOUTS
from ..checkpoint.loras import Lora
from ..engine.execution import ATTENTIONS, DTYPES
from ..errors import H3Error
from ..inputs.conditions import Keyframe
from ..inputs.references import OFFICIAL_SHORT_EDGE, Reference
from ..media.mp4 import output_path
from ..parallel.mesh import TRANSPORTS
from ..pipeline import H3
from ..pool.remote_agent import serve
from ..pool.scratch import Scratch
from ..rpc.auth import LISTEN_VARIABLE, SECRET_VARIABLE, Rendezvous
from ..rpc.worker_args import LORAS
from ..runtime.devices import EXAMPLES, REMOTE, resolve_devices
from ..sampling.samplers import DEFAULT_SAMPLER, SAMPLERS
from ..sampling.schedule import AUDIO_SHIFT, STEPS, VIDEO_SHIFT
from ..weights import folders
from ..weights.component import QKV_LAYOUTS
from . import doctor, download, plan

Flags = dict[str, dict[str, Any]]


def _numbers(text: str) -> list[float]:
    return [float(part) for part in text.split(",")]


def _keyframe(text: str) -> Keyframe:
    path, _, frame = text.rpartition("@")
    return Keyframe(path, int(frame)) if path and frame.removeprefix("-").isdecimal() else Keyframe(text)


def _reference(kind: str, text: str) -> Callable[[], Reference]:
    """Made later, so that a mistake in it is reported like any other."""
    if kind == "audio":
        return partial(Reference.audio, text)
    path, _, edge = text.rpartition("@")
    path, short_edge = (path, int(edge)) if path and edge.isdecimal() else (text, None)
    return partial(Reference.image if kind == "image" else Reference.video, path, short_edge=short_edge)


def _lora(text: str) -> Lora:
    match = re.fullmatch(r"(.+)@([-+]?[0-9]*\.?[0-9]+)(?:,([0-9]*\.?[0-9]+))?", text)
    return Lora(match[1], float(match[2]), float(match[3]) if match[3] else None) if match else Lora(text)


PARTS: Flags = {
    part.value: {"help": "file or folder (default: the model folder's own)"} for part in Part if part is not Part.DIT
}
LORA: Flags = {
    "lora": {
        "type": _lora,
        "action": "append",
        "dest": "loras",
        "metavar": "FILE[@STRENGTH[,ALPHA]]",
        "help": "may repeat; a Turbo LoRA brings its steps and shifts",
    }
}
FILES: Flags = {
    **PARTS,
    "tokenizer": {"help": "folder (default: found beside the text encoder or in ComfyUI)"},
    "variant": {"choices": folders.VARIANTS, "help": "which of a folder's two transformers to use"},
    "qkv_layout": {"choices": QKV_LAYOUTS, "help": "row order of a single transformer file"},
    "head_layout": {"choices": HEAD_LAYOUTS, "help": "how a PDD checkpoint stores its heads"},
}
DEVICES: Flags = {
    "devices": {"help": f"{EXAMPLES}; add '{REMOTE}' for each device that another machine brings"},
    "listen": {"metavar": "HOST:PORT", "help": f"where remote devices join (default: ${LISTEN_VARIABLE})"},
}
PRECISION: Flags = {"dtype": {"choices": DTYPES, "help": "precision of the networks"}}
LAYOUT: Flags = {
    "ulysses": {"type": int, "help": "ranks that share the attention heads (default: planned)"},
    "ring": {"type": int, "help": "ranks that pass keys and values round (default: planned)"},
    "tensor": {"type": int, "help": "ranks that share the weights (default: planned)"},
    "shares": {"help": "each device's part of the work, like 3,2 (default: planned)"},
    "attention": {"choices": ATTENTIONS, "help": "auto takes the fastest exact backend"},
    "transport": {"choices": TRANSPORTS, "help": "how ranks exchange tensors"},
    "memory": {"help": "each device's budget, like 14GiB or 14GiB,22GiB (default: what is free)"},
    **PRECISION,
}
SIZE: Flags = {
    "width": {"type": int, "help": "pixels; give with --height"},
    "height": {"type": int, "help": "pixels; give with --width"},
    "aspect_ratio": {"help": "like 16:9, or auto: the first keyframe's, else 16:9"},
    "short_edge": {"type": int, "help": "pixels (default: 768)"},
    "frames": {"type": int, "help": "at 24 a second, rounded up to 17k+5"},
    "seconds": {"type": float, "help": "in place of --frames (default: 5)"},
}
SAMPLING: Flags = {
    "steps": {"type": int, "help": f"default: the LoRA's or the checkpoint's, else {STEPS}"},
    "seed": {"type": int, "help": "default: 0"},
    "sampler": {"choices": SAMPLERS, "help": f"default: {DEFAULT_SAMPLER}"},
    "video_shift": {"type": float, "help": f"default: the LoRA's or the checkpoint's, usually {VIDEO_SHIFT:g}"},
    "audio_shift": {"type": float, "help": f"default: the LoRA's or the checkpoint's, usually {AUDIO_SHIFT:g}"},
    "sigmas": {"type": _numbers, "help": "the video's schedule itself, like 1,0.9,0.6,0"},
    "vsa_sparsity": {"type": float, "help": "the share of tiles that sparse attention skips (default: as trained)"},
    "vsa_ref_keep_rate": {
        "type": float,
        "help": "the share of a reference video's that it keeps (default: as trained)",
    },
    "vsa_tile_size": {"type": int, "help": "64, 128 or 256, for a model that does not record it"},
}
CACHE: Flags = {
    "cache": {
        "choices": PRESETS,
        "nargs": "?",
        "const": "balanced",
        "help": "skip blocks in steps that change little; any flag below changes the preset (default: balanced)",
    },
    "cache_fn": {"type": int, "help": "first blocks, which always run"},
    "cache_bn": {"type": int, "help": "last blocks, which always run"},
    "cache_warmup": {"type": int, "help": "first steps, which are always computed"},
    "cache_threshold": {"type": float, "help": "a step that changes less than this is reused"},
    "cache_max_consecutive": {"type": int, "help": "the most steps reused in a row; -1 for no cap"},
    "cache_taylor_order": {"type": int, "help": "0 repeats the last result; more extrapolates it"},
    "cache_mask": {"help": "fixes the steps: 1 to compute and 0 to reuse, like 1111010101"},
    "cache_audio_check": {"action": argparse.BooleanOptionalAction, "help": "judge the sound apart (default: yes)"},
}
DESCRIBED: Flags = {
    "cards": {
        "metavar": "COUNTxGIB@TFLOPS",
        "help": "describe hardware instead of measuring it, like 2x80@700 or 1x32@209,1x24@165",
    },
    "link": {"type": float, "help": f"GB/s that a described card can send (default: {plan.LINK_GB:g}, about PCIe 4)"},
    "ram": {"type": float, "help": "GiB of host memory in each described machine"},
    "machines": {"type": int, "help": "how many machines the described cards are spread over (default: 1)"},
    "network": {
        "type": float,
        "help": f"GB/s that a described card can send to another machine (default: {plan.NETWORK_GB:g})",
    },
}
DEMO_SHORT_EDGE, DEMO_FRAMES = 192, 39  # at H3's own size, even the demo takes many minutes on a CPU


def _given(arguments: argparse.Namespace, flags: Flags) -> dict[str, Any]:
    return {name: value for name, value in vars(arguments).items() if name in flags and value is not None}


def _cache(arguments: argparse.Namespace) -> CacheConfig | None:
    if not (given := _given(arguments, CACHE)):
        return None
    preset = CacheConfig.preset(given.pop("cache", "balanced"))
    return preset.changed(**{flag.removeprefix("cache_"): value for flag, value in given.items()})


def _generate(arguments: argparse.Namespace) -> int:
    target, size = output_path(arguments.output), _given(arguments, SIZE)
    if arguments.model == demo.NAME:
        if not size.keys() & {"width", "height", "short_edge"}:
            size["short_edge"] = DEMO_SHORT_EDGE
        if not size.keys() & {"frames", "seconds"}:
            size["frames"] = DEMO_FRAMES
    with H3.load(arguments.model, **_given(arguments, FILES | DEVICES | LAYOUT)) as h3:
        conditions = [*(arguments.keyframe or ()), *(make() for make in arguments.references or ())]
        sampling = _given(arguments, SAMPLING)
        sampling |= {"conditions": conditions, "loras": arguments.loras, "cache": _cache(arguments)}
        clip = h3.generate(arguments.prompt, **size, **sampling, output=target)
    print(json.dumps(clip.report))
    print(f"Saved {target}")
    return 0


def _download(arguments: argparse.Namespace) -> int:
    download.download(as_path("--models", arguments.models), arguments.yes)
    return 0


def _plan(arguments: argparse.Namespace) -> int:
    files = plan.files_of(arguments.model, _given(arguments, PARTS), arguments.loras or ())
    size, layout, devices, described = (_given(arguments, flags) for flags in (SIZE, LAYOUT, DEVICES, DESCRIBED))
    print(plan.advise(files, size, layout, devices, described, _cache(arguments)))
    return 0


def _doctor(arguments: argparse.Namespace) -> int:
    return 0 if doctor.examine(print, **_given(arguments, DEVICES | PRECISION)) else 1


def _worker(arguments: argparse.Namespace) -> int:
    rendezvous, devices = Rendezvous.shared(arguments.join, None), resolve_devices(arguments.devices)
    if REMOTE in devices:
        raise H3Error(f"A worker lends its own machine's devices. Remove '{REMOTE}' from --devices.")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    with Scratch() as scratch:
        library: dict[str, list[str]] = {}
        for model in (*(as_path("--model", path) for path in arguments.model), demo.build(scratch)):
            for part, path in folders.every_path(model):
                library.setdefault(part.value, []).append(str(path))
        library[Part.VIDEO_VAE.value] += [str(as_path("--video-vae", path)) for path in arguments.video_vae]
        library[LORAS] = [str(as_path("--loras", path)) for path in arguments.loras]
        serve(rendezvous, devices, scratch, library)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="h3-pool", description="MiniMax-H3 on all your GPUs or NPUs.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(
        name: str, run: Callable[[argparse.Namespace], int], summary: str, **groups: Flags
    ) -> argparse.ArgumentParser:
        own = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        own.set_defaults(run=run)
        for title, flags in groups.items():
            group = own.add_argument_group(title)
            for flag, options in flags.items():
                group.add_argument(f"--{flag.replace('_', '-')}", **options)
        return own

    generate = command(
        "generate",
        _generate,
        "make a clip with sound",
        files=FILES | LORA,
        size=SIZE,
        sampling=SAMPLING,
        cache=CACHE,
        pool=DEVICES | LAYOUT,
    )
    generate.add_argument(
        "--model",
        required=True,
        help="a MiniMax-H3 or models folder, a transformer file, or demo, whose clips are noise",
    )
    generate.add_argument("--prompt", required=True, help="what to show and what is heard; put speech in <d>...</d>")
    generate.add_argument("--output", default="clip.mp4", help="default: clip.mp4")
    generate.add_argument(
        "--keyframe",
        type=_keyframe,
        action="append",
        metavar="IMAGE[@FRAME]",
        help="frame 0 by default, -1 for the last; may repeat",
    )
    for kind, metavar, summary in (
        (
            "image",
            "FILE[@SHORT_EDGE]",
            f"<Picture i>; shrunk to the clip's area, or officially at {OFFICIAL_SHORT_EDGE}",
        ),
        ("video", "FILE[@SHORT_EDGE]", "<Video k>, and its sound as <Audio j>"),
        ("audio", "FILE", "<Audio j>"),
    ):
        generate.add_argument(
            f"--reference-{kind}",
            type=partial(_reference, kind),
            action="append",
            dest="references",
            metavar=metavar,
            help=f"{summary}; references keep their order",
        )
    fetch = command("download", _download, "fetch the default weights from Hugging Face, after showing their size")
    fetch.add_argument("--models", default="models", help="ComfyUI's models folder, or a new one (default: models)")
    fetch.add_argument("--yes", action="store_true", help="do not ask")
    planned = command(
        "plan",
        _plan,
        "show the layout that would be chosen, and its cost",
        files=PARTS | LORA,
        size=SIZE,
        pool=DEVICES | LAYOUT,
        cache=CACHE,
        described=DESCRIBED,
    )
    planned.add_argument(
        "--model", help="a path; or a published set that need not be here: default (int8), or bf16 (if none is given)"
    )
    command("doctor", _doctor, "check every layout, transport and backend on these devices", pool=DEVICES | PRECISION)
    worker = command("worker", _worker, f"lend this machine's devices to a pool elsewhere; needs ${SECRET_VARIABLE}")
    worker.add_argument("--join", required=True, metavar="HOST:PORT", help="the address that the pool listens on")
    worker.add_argument("--devices", default="auto", help=EXAMPLES)
    for flag in ("--model", "--video-vae"):
        worker.add_argument(
            flag, action="append", default=[], help="this machine's copy, if its path is not the caller's; may repeat"
        )
    worker.add_argument(
        "--loras", action="append", default=[], metavar="FOLDER", help="where this machine keeps its LoRAs; may repeat"
    )
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    logging.basicConfig(format="%(message)s")
    logging.getLogger("h3_pool").setLevel(logging.ERROR if arguments.run is _doctor else logging.INFO)
    try:
        return int(arguments.run(arguments))
    except H3Error as error:
        print(f"h3-pool: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
