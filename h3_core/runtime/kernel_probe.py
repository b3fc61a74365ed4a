"""Trying kernels that may take their process with them. The pool's later workers pass over one that did."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import quote

from .devices import Device

log = logging.getLogger("h3_pool")

_trying: Path | None = None  # exists during a trial, and holds the kernel's label. Only a worker has one.


def keep_record(folder: Path, index: int, crashed: bool) -> None:
    """As a worker starts. `crashed` tells whether the one before it ended by a fault, rather than by being killed."""
    global _trying
    _trying = folder / f"trying-{index}"
    with suppress(OSError):  # as a rule there is none
        if crashed:
            _condemn(_trying)
        else:
            _trying.unlink()


def _verdict(trying: Path, label: str) -> Path:
    return trying.with_name(f"fatal-{quote(label, safe='')}")


def _condemn(trying: Path) -> None:
    trying.replace(_verdict(trying, trying.read_text(encoding="utf-8")))


@contextmanager
def trying(label: str, device: Device) -> Iterator[None]:
    if _trying is None:
        yield
        return
    if _verdict(_trying, label).exists():
        raise RuntimeError("it crashed a worker when it was last tried")
    with suppress(OSError):  # a full disk must not cost the kernel
        _trying.write_text(label, encoding="utf-8")
    try:
        yield
    except Exception:
        _end_if_spoilt(_trying, label, device)
        raise
    finally:
        with suppress(OSError):
            _trying.unlink()


def _end_if_spoilt(trying: Path, label: str, device: Device) -> None:
    """After an illegal access or instruction, a device fails every later call of this process."""
    try:
        device.synchronize()
    except Exception as error:
        log.error("%s left %s unusable, so this worker ends: %s", label, device.name, error)
        with suppress(OSError):
            _condemn(trying)
        os._exit(1)
