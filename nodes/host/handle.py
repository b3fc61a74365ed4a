"""The `h3` value that travels through the graph, and the one warm pool behind it."""

from dataclasses import dataclass, replace

import comfy.model_management

from ...h3_core.architecture import Part
from ...h3_core.attention.sparse.config import SparseConfig
from ...h3_core.cache.config import CacheConfig
from ...h3_core.checkpoint.loras import Lora
from ...h3_core.engine.execution import ExecutionConfig
from ...h3_core.pipeline import H3, ModelFiles
from ...h3_core.pool.pool import Pool
from .memory import ComfyMemoryProxy
from .model_files import Stamp, host_tokenizer


@dataclass(frozen=True)
class Handle:
    """Describes a model and how to run it. It holds no workers or weights, so ComfyUI may cache it indefinitely."""

    model: str
    parts: tuple[tuple[Part, str | None], ...]
    stamps: tuple[Stamp, ...]  # so that a handle for files that were since replaced compares unequal
    variant: str
    qkv_layout: str
    head_layout: str
    devices: str
    transport: str
    execution: ExecutionConfig
    loras: tuple[Lora, ...] = ()
    cache: CacheConfig | None = None
    cache_node: str | None = None  # the ID of the node that shows what the cache did
    sparse: SparseConfig | None = None


@dataclass
class _Warm:
    """The engine that was used last, kept with its workers for the next node that asks for the same one."""

    handle: Handle  # without its LoRAs, cache and sparse attention, which matter only to a run
    h3: H3
    memory_proxy: ComfyMemoryProxy
    must_reopen: bool = False  # the checkpoint's files may be gone


# ComfyUI runs one node at a time, and locks a node's class while it does, so this state lives in the module.
_warm: _Warm | None = None


def _warmed(handle: Handle) -> _Warm:
    """Return the warm engine, replacing it first if `handle` describes another.

    Only a change of devices or transport restarts the workers, and only once the new settings have proved valid.
    """
    global _warm
    handle = replace(handle, loras=(), cache=None, cache_node=None, sparse=None)
    if _warm is not None and _warm.handle == handle and not _warm.must_reopen:
        return _warm
    if _warm is not None and (_warm.handle.devices, _warm.handle.transport) == (handle.devices, handle.transport):
        pool = _warm.h3.pool
        memory_proxy = _warm.memory_proxy
    else:
        pool = Pool(
            handle.devices, handle.transport, poll=comfy.model_management.throw_exception_if_processing_interrupted
        )
        memory_proxy = ComfyMemoryProxy(pool)
    files = ModelFiles(
        model=handle.model,
        parts=dict(handle.parts),
        variant=handle.variant,
        qkv_layout=handle.qkv_layout,
        head_layout=handle.head_layout,
        spare_tokenizer=host_tokenizer(),
    )
    h3 = H3.on_pool(pool, files, handle.execution)
    if _warm is not None and _warm.h3.pool is not pool:
        _warm.h3.close()
    _warm = _Warm(handle, h3, memory_proxy)
    return _warm


def warm_pool() -> Pool | None:
    return _warm.h3.pool if _warm else None


def stop_pool() -> None:
    """End the workers and any run in progress. Any thread may call this."""
    warm = _warm
    if warm is not None:
        warm.must_reopen = True  # the demo model lives in the pool's folder, which stopping removes
        warm.h3.pool.stop()


def engine(handle: Handle) -> H3:
    """Return the engine for a node that only reads headers or settings, and leaves the devices alone."""
    return _warmed(handle).h3


def acquire_engine(handle: Handle) -> H3:
    """Return the engine for a node that computes, after unloading ComfyUI's models from the workers' devices."""
    warm = _warmed(handle)
    warm.memory_proxy.claim_devices()
    return warm.h3
