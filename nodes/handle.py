"""The `h3` value that travels through the graph, and the one warm pool behind it."""

from dataclasses import dataclass

import comfy.model_management

from ..h3_core.architecture import Part
from ..h3_core.checkpoint import open_checkpoint
from ..h3_core.devices import Vendor, vendor_of
from ..h3_core.pipeline import H3, locate
from ..h3_core.pool.supervisor import Pool
from ..h3_core.strategy import Strategy
from .model_files import Stamp, host_tokenizer


@dataclass(frozen=True)
class Handle:
    """Only a description, so ComfyUI may cache it for as long as it likes."""

    model: str
    parts: tuple[tuple[Part, str | None], ...]
    stamps: tuple[Stamp, ...]
    variant: str
    qkv_layout: str
    devices: str
    transport: str
    strategy: Strategy


# ComfyUI runs one node at a time, and locks a node's class while it does, so this state lives in the module.
_warm: tuple[Handle, H3] | None = None


def engine(handle: Handle) -> H3:
    """Only a change of devices or transport restarts the workers, and only once the new settings have proved valid."""
    global _warm
    if _warm is not None and _warm[0] == handle:
        return _warm[1]
    if _warm is not None and (_warm[0].devices, _warm[0].transport) == (handle.devices, handle.transport):
        pool = _warm[1].pool
    else:
        pool = Pool(
            handle.devices, handle.transport, poll=comfy.model_management.throw_exception_if_processing_interrupted
        )
    checkpoint = open_checkpoint(
        locate(handle.model, pool),
        dict(handle.parts),
        None,
        handle.variant,
        handle.qkv_layout,
        spare_tokenizer=host_tokenizer(),
    )
    h3 = H3(checkpoint, pool, handle.strategy)
    if _warm is not None and _warm[1].pool is not pool:
        _warm[1].close()
    _warm = handle, h3
    return h3


def at_work(handle: Handle) -> H3:
    """The engine, with ComfyUI's own models out of the way of its workers."""
    h3 = engine(handle)
    if vendor_of(h3.pool.devices[0]) is not Vendor.CPU:
        comfy.model_management.unload_all_models()
        comfy.model_management.soft_empty_cache()
    return h3
