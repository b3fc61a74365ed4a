"""The heartbeat by which a worker reports that it is alive, its memory, and whether it is making progress."""

import sys
import threading
import time
import traceback
from dataclasses import dataclass
from pathlib import Path

from ..parallel import comm

COMMUNICATORS = Path(comm.__file__).parent  # a call into this folder waits for other ranks
BEAT_SECONDS = 1.0
STACK_SECONDS = 2.0  # after this long inside one call, the heartbeat includes the stack
SHOWN_FRAMES = 8


@dataclass(frozen=True)
class Heartbeat:
    """What a worker sends every second, from a thread of its own."""

    held: int = 0  # bytes of weights
    used: int = 0  # bytes in all
    state: str = ""  # what it is doing, such as "sampling"; empty while idle
    still: float = 0.0  # seconds that the main thread has been inside the same call
    stack: str = ""  # of that call, once it has lasted STACK_SECONDS
    exchanging: bool = False  # that call waits for other ranks


class StallDetector:
    """Watches the main thread from another thread. A hung device leaves a worker alive, but stuck inside one call."""

    def __init__(self) -> None:
        self._since = time.monotonic()  # when the main thread was first seen at its current instruction
        self._instruction = -1

    def look(self) -> tuple[float, str, bool]:
        """Return a heartbeat's `still`, `stack` and `exchanging`."""
        frame = sys._current_frames()[threading.main_thread().ident or 0]
        now = time.monotonic()
        # Every new frame has `f_trace_lines` set, so clearing it marks this one as seen. Holding on to the frame to
        # recognise it would keep its tensors alive.
        is_new_frame = frame.f_trace_lines
        if is_new_frame or frame.f_lasti != self._instruction:
            frame.f_trace_lines = False
            self._since = now
            self._instruction = frame.f_lasti
        if now - self._since < STACK_SECONDS:
            return now - self._since, "", False
        stack = traceback.extract_stack(frame)
        exchanging = any(Path(call.filename).parent == COMMUNICATORS for call in stack)
        return now - self._since, "".join(traceback.format_list(stack[-SHOWN_FRAMES:])), exchanging
