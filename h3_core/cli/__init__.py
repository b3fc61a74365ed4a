"""The `h3-pool` command. It runs in the caller, and Ctrl-C ends it quietly at any moment."""

import os
import signal
import sys
from collections.abc import Sequence

INTERRUPTED = 130  # the shell's exit code for Ctrl-C


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and return its exit code. Without `argv` the process is ours, and so is its handling of Ctrl-C."""
    owns_ctrl_c = argv is None and signal.getsignal(signal.SIGINT) is signal.default_int_handler
    if owns_ctrl_c:  # an exception inside torch's import may abort the process, and there is nothing to tidy yet
        signal.signal(signal.SIGINT, _exit_at_once)
    from . import app

    if not owns_ctrl_c:
        return app.main(argv)
    try:
        signal.signal(signal.SIGINT, _interrupt)
        return app.main(argv)
    except BaseException:
        # A library that is being imported or called may turn KeyboardInterrupt into an error of its own.
        if signal.getsignal(signal.SIGINT) is _exit_at_once:
            return INTERRUPTED
        raise
    finally:
        signal.signal(signal.SIGINT, _exit_at_once)
        sys.stdout.flush()


def _interrupt(number: int, frame: object) -> None:
    """Let the command save its work and tidy up. A second Ctrl-C does not wait for that."""
    signal.signal(signal.SIGINT, _exit_at_once)
    raise KeyboardInterrupt


def _exit_at_once(number: int, frame: object) -> None:
    os._exit(INTERRUPTED)  # workers and temporary files go with this process in any case
