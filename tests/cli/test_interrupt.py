"""Ctrl-C on the command line."""

import signal
import subprocess
import sys

import pytest

from support import ROOT

# The program interrupts itself when a module is first imported, which fixes the moment.
PROGRAM = """if True:
    import runpy, signal, sys

    class Finder:
        def find_spec(self, name, path, target=None):
            if name == module:
                try:
                    signal.raise_signal(signal.SIGINT)
                except KeyboardInterrupt:
                    raise ImportError("as a compiled module reports it") from None

    module = sys.argv.pop(1)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    sys.meta_path.insert(0, Finder())
    runpy.run_module("h3_core", run_name="__main__")
"""


@pytest.mark.parametrize("module", ["torch", "safetensors.numpy"], ids=["while importing", "while building the demo"])
def test_ctrl_c_ends_the_command_quietly(tmp_path, module):
    flags = ["generate", "--model", "demo", "--prompt", "Cats", "--devices", "cpu", "--output", tmp_path / "a.mp4"]
    done = subprocess.run([sys.executable, "-c", PROGRAM, module, *flags], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 128 + signal.SIGINT and "Traceback" not in done.stderr
