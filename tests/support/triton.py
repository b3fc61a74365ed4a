"""Triton settles at import whether it interprets or compiles, so each use has a process of its own."""

import os
import subprocess
import sys

import pytest

from . import ROOT


def run_with_triton(script, **environment):
    pytest.importorskip("triton")
    environment = os.environ | environment | {"PYTHONPATH": f"{ROOT}{os.pathsep}{ROOT / 'tests'}"}
    done = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
