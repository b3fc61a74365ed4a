"""A worker's heartbeat: that it lives, what it holds, and whether its main thread still moves."""

import sys
import threading
import time
import traceback
from dataclasses import dataclass
from pathlib import Path

from ..parallel import comm

COMMUNICATORS = Path(comm.__file__).parent  # a call into this folder waits for other ranks
BEAT_SECONDS = 1.0
STACK_SECONDS = 2.0  # in one call, after which a pulse tells where
SHOWN_FRAMES = 8


@dataclass(frozen=True)
class Heartbeat:
    held: int = 0  # bytes of weights
    used: int = 0  # bytes in all
    state: str = ""  # of the request that it is serving
    still: float = 0.0  # seconds that it has been in one and the same call
    stack: str = ""
    exchanging: bool = False  # that call waits for other ranks


class StallDetector:
    """Watches the main thread from another. A hung device keeps a worker alive, but inside one call."""

    def __init__(self) -> None:
        self._since, self._instruction = time.monotonic(), -1

    def look(self) -> tuple[float, str, bool]:
        """The last three fields of a pulse."""
        frame, now = sys._current_frames()[threading.main_thread().ident or 0], time.monotonic()
        # The flag is only a mark that this call has been seen. Keeping the frame instead would keep its tensors.
        if frame.f_trace_lines or frame.f_lasti != self._instruction:
            frame.f_trace_lines, self._since, self._instruction = False, now, frame.f_lasti
        if now - self._since < STACK_SECONDS:
            return now - self._since, "", False
        stack = traceback.extract_stack(frame)
        exchanging = any(Path(call.filename).parent == COMMUNICATORS for call in stack)
        return now - self._since, "".join(traceback.format_list(stack[-SHOWN_FRAMES:])), exchanging
