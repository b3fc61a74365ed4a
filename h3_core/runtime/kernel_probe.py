"""Trying a kernel before it is trusted: run it, compare it with a reference, and survive its failure.

A bad kernel may take its process with it. So a worker notes on disk which kernel it is trying, and the pool's later
workers pass over one that crashed.
"""

import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar
from urllib.parse import quote

from torch import Tensor

from ..errors import UnavailableError
from .devices import Device

log = logging.getLogger("h3_pool")

T = TypeVar("T")

_marker: Path | None = None  # exists during a trial, and holds the kernel's label. Only a worker has one.


@dataclass(frozen=True)
class Failure:
    reason: str
    is_absent: bool = False  # this machine lacks the kernel, as opposed to having one that fails


def probe(label: str, device: Device, trial: Callable[[], T]) -> T | Failure:
    """Return what `trial` returns, or why it failed. A trial loads its kernel and calls `require_close`."""
    try:
        with trying(label, device):
            return trial()
    except Exception as error:  # third-party builds fail in every way; the caller reports it and tries the next
        return Failure(str(error) or repr(error), isinstance(error, UnavailableError))


def relative_error(result: Tensor, expected: Tensor) -> float:
    """Return the norm of the difference over the norm of `expected`, which is on the CPU."""
    return float((result.cpu().float() - expected).norm() / expected.norm())


def require_close(result: Tensor, expected: Tensor, tolerance: float) -> None:
    error = relative_error(result, expected)
    if not error <= tolerance:  # NaN fails too
        raise ValueError(f"a trial run was off by {error:.1%}")


def keep_record(folder: Path, index: int, crashed: bool) -> None:
    """Start recording this worker's trials. `crashed` tells that the worker before it ended by a fault, not a kill."""
    global _marker
    _marker = folder / f"trying-{index}"
    with suppress(OSError):  # there is a marker only if that worker ended during a trial
        if crashed:
            _mark_as_fatal(_marker)
        else:
            _marker.unlink()


def _fatal_marker(marker: Path, label: str) -> Path:
    return marker.with_name(f"fatal-{quote(label, safe='')}")


def _mark_as_fatal(marker: Path) -> None:
    marker.replace(_fatal_marker(marker, marker.read_text(encoding="utf-8")))


@contextmanager
def trying(label: str, device: Device) -> Iterator[None]:
    """Keep the kernel's label on disk while it is tried. Raises at once for one that crashed a worker before."""
    if _marker is None:
        yield
        return
    if _fatal_marker(_marker, label).exists():
        raise RuntimeError("it crashed a worker when it was last tried")
    with suppress(OSError):  # a full disk must not cost the kernel
        _marker.write_text(label, encoding="utf-8")
    try:
        yield
    except Exception:
        _exit_if_device_is_unusable(_marker, label, device)
        raise
    finally:
        with suppress(OSError):
            _marker.unlink()


def _exit_if_device_is_unusable(marker: Path, label: str, device: Device) -> None:
    """After an illegal access or instruction, a device fails every later call of this process."""
    try:
        device.synchronize()
    except Exception as error:
        log.error("%s left %s unusable, so this worker ends: %s", label, device.name, error)
        with suppress(OSError):
            _mark_as_fatal(marker)
        os._exit(1)
