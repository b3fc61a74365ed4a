"""Prints a block's size and estimated time in each weight format, on one simulated card."""

import contextlib
import sys
import tempfile
from pathlib import Path

from h3_core.architecture import Part
from h3_core.checkpoint.checkpoint import open_checkpoint
from h3_core.engine.workload import BLOCK_LAYERS
from h3_core.pool.pool import Pool

from .. import holes, runs
from . import Machine, estimated_seconds, jobs, simulate

FORMATS = ("int8_tensorwise", "w6a8_int8", "asym_w4a8_int8", "convrot_w4a4", "mxfp8", "Q8_0", "Q4_K")
BLOCKS = 2


def main(card="RTX 5060 Ti"):
    machine = Machine(card, windows=True)
    with (
        tempfile.TemporaryDirectory() as folder,
        simulate(machine) as simulation,
        contextlib.closing(Pool([machine.devices])) as pool,
    ):
        models = jobs.write_models(Path(folder))
        for name in FORMATS:
            checkpoint = open_checkpoint(models, {Part.DIT: holes.write_transformer(models, name, BLOCKS)})
            h3 = runs.on(pool, checkpoint, attention="fast", dtype="auto")
            record = jobs.Rig(models, h3, simulation).step()
            weights = checkpoint.components[Part.DIT].bytes_in(BLOCK_LAYERS) / BLOCKS
            seconds = estimated_seconds(record, machine) / BLOCKS
            print(f"{name:16} {weights / 2**20:4.0f} MiB {seconds:5.2f} s {record.launches // BLOCKS:5} launches")


if __name__ == "__main__":
    main(*sys.argv[1:])
