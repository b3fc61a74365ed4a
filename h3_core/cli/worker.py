"""`h3-pool worker` lends this machine's devices to a pool on another machine."""

import argparse
import signal
import sys
from pathlib import Path

from ..architecture import Part
from ..checkpoint import demo, demo_controlnet
from ..checkpoint.checkpoint import as_path
from ..errors import H3Error
from ..pool.remote_agent import serve
from ..pool.scratch import Scratch
from ..rpc.auth import SECRET_VARIABLE, Rendezvous
from ..rpc.worker_args import CONTROLNETS, LORAS
from ..runtime.devices import EXAMPLES, REMOTE, resolve_devices
from ..weights import folders

SUMMARY = f"lend this machine's devices to a pool elsewhere; needs ${SECRET_VARIABLE}"


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--join", required=True, metavar="HOST:PORT", help="the address that the pool listens on")
    parser.add_argument("--devices", default="auto", help=EXAMPLES)
    for flag in ("--model", "--video-vae"):
        parser.add_argument(
            flag, action="append", default=[], help="this machine's copy, if its path is not the caller's; may repeat"
        )
    parser.add_argument(
        "--loras", action="append", default=[], metavar="FOLDER", help="where this machine keeps its LoRAs; may repeat"
    )
    parser.add_argument("--controlnets", action="append", default=[], metavar="FOLDER", help="the same for ControlNets")


def run(arguments: argparse.Namespace) -> int:
    rendezvous = Rendezvous.shared(arguments.join, None)
    devices = resolve_devices(arguments.devices)
    if REMOTE in devices:
        raise H3Error(f"A worker lends its own machine's devices. Remove '{REMOTE}' from --devices.")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    with Scratch() as scratch:
        serve(rendezvous, devices, scratch, _local_files(arguments, scratch))


def _local_files(arguments: argparse.Namespace, scratch: Path) -> dict[str, list[str]]:
    """List this machine's copies of each kind of file. The demo and its random twin are always among them."""
    models = [as_path("--model", path) for path in arguments.model]
    demo_folder = demo.build(scratch)
    demo_controlnet.ensure_in(demo_folder)
    models += [demo_folder, demo.build_random(scratch)]
    files: dict[str, list[str]] = {}
    for model in models:
        for part, path in folders.every_path(model):
            files.setdefault(part.value, []).append(str(path))
    files[Part.VIDEO_VAE.value] += [str(as_path("--video-vae", path)) for path in arguments.video_vae]
    files[LORAS] = [str(as_path("--loras", path)) for path in arguments.loras]
    files[CONTROLNETS] = [*(str(as_path("--controlnets", path)) for path in arguments.controlnets), str(demo_folder)]
    return files
