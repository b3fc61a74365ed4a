"""Kernels that only CPUs use. A worker on a CPU registers them as it starts, and no other module knows of them.

With H3_POOL_CPU_KERNELS=0 it does not, and runs the portable code that Windows and Ascend users get.
"""

import os

import torch

from ..attention import registry as attention_registry
from ..attention.sparse import vsa
from ..attention.sparse.kernels import tiled_kernel
from ..ops import linear
from ..ops import registry as ops_registry
from ..runtime.devices import Vendor
from . import matmul, norms, onednn, vsa_cpu

SWITCH = "H3_POOL_CPU_KERNELS"
NORMS = ops_registry.Provider("CPU", lambda device: device.vendor is Vendor.CPU, "torch", norms.__name__)


def register() -> None:
    """Add the CPU kernels to the registries that a worker chooses from, unless they are switched off."""
    if os.environ.get(SWITCH) == "0":
        return
    attention_registry.KERNELS.append(onednn.KERNEL)
    vsa.REGISTERED_KERNELS[Vendor.CPU] = tiled_kernel("CPU", vsa_cpu.attend_tiles)
    ops_registry.PROVIDERS.append(NORMS)
    if not matmul.has_bfloat16_instructions():
        linear.MATMUL_KERNELS["cpu", torch.bfloat16] = matmul.widened
