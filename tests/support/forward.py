"""One forward of the transformer in this process, with any attention function."""

import math

import torch

from h3_core.architecture import Part
from h3_core.checkpoint.loras import open_loras
from h3_core.model.adaln import AdaLNTable
from h3_core.model.dit import DiT, offloaded_blocks
from h3_core.model.packing import Packing
from h3_core.model.sequence_setup import set_up_sequence
from h3_core.ops.reference import REFERENCE_OPS
from h3_core.parallel.comm.communicator import SingleRank
from h3_core.parallel.layout import Layout
from h3_core.parallel.mesh import Mesh
from h3_core.parallel.tensor_parallel import TPShard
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
    return [dit.blocks[index] for index in dit.blocks.prefetched()]


def patches(checkpoint, *loras):
    return Patches(open_loras(loras, checkpoint))


def forward(
    checkpoint,
    attend,
    tokens,
    dtype,
    device,
    loras=(),
    pattern=None,
    mesh=ALONE,
    has=QuantKernels.NONE,
    ops=REFERENCE_OPS,
):
    """The velocities of this rank's tokens. `pattern` builds a pattern's attention from the sequence's segments."""
    config, conditioning = checkpoint.dit, runs.conditioning(checkpoint, tokens)
    weights = Weights(OnDisk(checkpoint.components[Part.DIT]), device, dtype, has, patches=patches(checkpoint, *loras))
    dit = resident(config, weights, TPShard.of(mesh.layout, mesh.rank, config))
    packing = Packing(conditioning, runs.SHAPE)
    built = pattern(packing.segments) if pattern else None
    ctx = set_up_sequence(dit, weights, conditioning.text, packing, mesh, attend, built, ops)
    generator = torch.Generator().manual_seed(0)
    video, audio = (
        torch.randn(size, generator=generator)[local.start : local.stop].to(device)
        for size, local in (((42, 96), ctx.video_tokens), ((74, 32), ctx.audio_tokens))
    )
    return dit(video, audio, AdaLNTable(config, weights).at([0.2, 0.4, 0.999, 1.0]), ctx)
