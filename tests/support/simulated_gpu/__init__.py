"""A simulated NVIDIA GPU, on which real workers run true-size networks without computing. See docs/simulated-gpu.md."""

import json
import os
import pickle
import tempfile
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from unittest import mock

import pytest
import torch

from .. import ROOT
from .machine import Machine
from .record import Record
from .replay import estimated_seconds, races

__all__ = ["Machine", "estimated_seconds", "races", "simulate"]


class Simulation:
    """Reads what the workers have recorded."""

    def __init__(self, folder):
        self._folder = folder
        self._offsets = {}
        self._steps = []

    def latest(self):
        """The record since the last call. Ask between requests, while the workers are idle."""
        first = len(self._steps)
        for path in self._folder.glob("*.record"):
            with path.open("rb") as file:
                file.seek(self._offsets.get(path, 0))
                while len(header := file.read(8)) == 8:
                    length = int.from_bytes(header, "little")
                    if len(batch := file.read(length)) < length:  # it is still being written
                        break
                    self._steps += pickle.loads(batch)
                    self._offsets[path] = file.tell()
        return Record(self._steps[first:])

    def whole(self):
        self.latest()
        return Record(self._steps)


@contextmanager
def simulate(machine, kitchen=None):
    """Give `machine`'s cards to the workers that start in this context. `kitchen` is a folder with a comfy-kitchen."""
    if not torch.version.cuda:
        pytest.skip("the simulated GPU needs a CUDA build of torch")
    paths = [Path(__file__).with_name("startup"), kitchen, ROOT / "tests", os.environ.get("PYTHONPATH")]
    with tempfile.TemporaryDirectory() as folder:
        environment = {
            "H3_SIMULATED_GPU": json.dumps({"machine": asdict(machine), "folder": folder}),
            "PYTHONPATH": os.pathsep.join(str(path) for path in paths if path),
            "CUDA_VISIBLE_DEVICES": "",  # a real card must never be handed a simulated address
        }
        with mock.patch.dict(os.environ, environment), mock.patch("torch.cuda.device_count", lambda: machine.cards):
            yield Simulation(Path(folder))
