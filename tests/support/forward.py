"""One forward of the transformer in this process, with any attention function."""

import torch

from h3_core.architecture import Part
from h3_core.model.dit import DiT, Slice
from h3_core.model.modulation import ModulationTable
from h3_core.model.packing import Packing
from h3_core.model.plan import plan_run
from h3_core.parallel.layout import Layout
from h3_core.parallel.link import Alone
from h3_core.parallel.mesh import Mesh
from h3_core.weights.reader import OnDisk, Weights

from . import runs


def forward(checkpoint, attend, tokens, dtype, device):
    config, conditioning = checkpoint.dit, runs.conditioning(checkpoint, tokens)
    weights = Weights(OnDisk(checkpoint.components[Part.DIT]), device, dtype)
    dit, mesh = DiT(config, weights, Slice.whole(config)), Mesh(Layout(1, 1, 1, (1.0,)), 0, Alone(), Alone(), Alone())
    plan = plan_run(dit, weights, conditioning.text, Packing(conditioning, runs.SHAPE), mesh, attend)
    generator = torch.Generator().manual_seed(0)
    video, audio = (torch.randn(size, generator=generator).to(device) for size in ((42, 96), (74, 32)))
    return dit(video, audio, ModulationTable(config, weights).at([0.2, 0.4, 0.999, 1.0]), plan)
