"""What can be known before sampling about the stages after it: that their files are there, and their frames fit."""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import psutil
import torch

from ..architecture import Part
from ..checkpoint.checkpoint import Checkpoint
from ..errors import H3Error
from ..geometry import ClipShape
from ..model.vae_tiling import WINDOW_FRAMES
from ..weights.component import Component, open_component

BYTES_PER_PIXEL = 3 * 4  # decoded frames are RGB in float32
STREAMED_FRAMES = 2 * WINDOW_FRAMES  # about as many are in memory at once when they go straight to a file
# A container's limit on memory, under either version of cgroups. psutil reports the whole machine's memory there.
CGROUP_LIMITS = Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes")
GIB = 2**30


def check_files(checkpoint: Checkpoint, parts: Iterable[Part]) -> None:
    """Raise unless the model has these parts, and their files are still the ones that it was loaded from."""
    for part in parts:
        _check_unchanged(checkpoint.need(part))
        if part is Part.TEXT_ENCODER and checkpoint.tokenizer is not None:
            require_file("tokenizer", checkpoint.tokenizer)


def require_file(title: str, path: Path) -> None:
    if not os.access(path, os.R_OK):
        raise H3Error(f"The {title} {path} is gone, or can no longer be read. Put it back, or choose another.")


def _check_unchanged(component: Component) -> None:
    for path in component.stamps:
        require_file(component.part.title, path)
    if not component.changed_on_disk():
        return
    if open_component(component.part, component.path, component.address.qkv_layout).digest != component.digest:
        raise H3Error(f"The {component.part.title} {component.path} has been replaced. Load the model again.")


def check_memory(shape: ClipShape, streamed: bool = False) -> None:
    """Raise unless this process has room for a clip's decoded frames. If they are `streamed`, few are kept."""
    frames = min(shape.frames, STREAMED_FRAMES) if streamed else shape.frames
    needed = frames * shape.height * shape.width * BYTES_PER_PIXEL
    room = _room()
    if needed > room:
        reason = f"only {room / GIB:.2f} GiB are free"
    elif not _can_allocate(needed):
        reason = "the system refuses this process that much"
    else:
        return
    instead = "" if streamed else " Or, in Python, give output, which writes the frames without keeping them."
    raise H3Error(
        f"Decoding a clip of {shape} needs {needed / GIB:.2f} GiB of RAM, and {reason}. Make it smaller or shorter, "
        f"or free some memory.{instead}"
    )


def _room() -> int:
    ram = int(psutil.virtual_memory().available)
    for file in CGROUP_LIMITS:
        with suppress(OSError, ValueError):  # there is no such file, or it says "max"
            ram = min(ram, int(file.read_text(encoding="ascii")))
    return ram + int(psutil.swap_memory().free)


def _can_allocate(size: int) -> bool:
    """Ask for the memory without touching it. That meets a limit on the address space, and Windows' commit limit."""
    try:
        torch.empty(size, dtype=torch.uint8, device="cpu")
    except RuntimeError:
        return False
    return True
