"""One forward of the transformer in this process, with any attention function."""

import math

import torch

from h3_core.architecture import Part
from h3_core.checkpoint.loras import open_loras
from h3_core.model.adaln import AdaLNTable
from h3_core.model.dit import DiT, TPShard, offloaded_blocks
from h3_core.model.forward_context import plan_run
from h3_core.model.packing import Packing
from h3_core.parallel.comm.communicator import SingleRank
from h3_core.parallel.layout import Layout
from h3_core.parallel.mesh import Mesh
from h3_core.runtime.devices import QuantKernels
from h3_core.weights.loader import OnDisk, Weights
from h3_core.weights.lora.sharding import Patches

from . import runs

ALONE = Mesh(Layout(1, 1, 1, (1.0,)), 0, SingleRank(), SingleRank(), SingleRank())


class Watched(OnDisk):
    def __init__(self, component):
        super().__init__(component)
        self.reads = []

    def read(self, name, shape):
        self.reads.append(name)
        return super().read(name, shape)


def resident(config, weights, held=None, room=math.inf):
    blocks = offloaded_blocks(config, weights, held or TPShard.whole(config))
    blocks.fill(room)
    return DiT(config, weights, blocks)


def blocks_of(dit):
    found = []
    dit.blocks.run(lambda index, block: found.append(block))
    return found


def patches(checkpoint, *loras):
    return Patches(open_loras(loras, checkpoint))


def forward(
    checkpoint, attend, tokens, dtype, device, loras=(), sparse=None, mesh=ALONE, has=QuantKernels.NONE, **options
):
    """The velocities of this rank's rows."""
    config, conditioning = checkpoint.dit, runs.conditioning(checkpoint, tokens)
    weights = Weights(OnDisk(checkpoint.components[Part.DIT]), device, dtype, has, patches=patches(checkpoint, *loras))
    dit = resident(config, weights, TPShard.of(mesh.layout, mesh.rank, config))
    plan = plan_run(dit, weights, conditioning.text, Packing(conditioning, runs.SHAPE), mesh, attend, sparse, **options)
    generator = torch.Generator().manual_seed(0)
    video, audio = (
        torch.randn(size, generator=generator)[own.start : own.stop].to(device)
        for size, own in (((42, 96), plan.video), ((74, 32), plan.audio))
    )
    return dit(video, audio, AdaLNTable(config, weights).at([0.2, 0.4, 0.999, 1.0]), plan)
