"""The `h3` value that travels through the graph, and the one warm pool behind it."""

from dataclasses import dataclass, replace

import comfy.model_management

from ...h3_core.architecture import Part
from ...h3_core.cache.config import CacheConfig
from ...h3_core.checkpoint.checkpoint import open_checkpoint
from ...h3_core.checkpoint.loras import Lora
from ...h3_core.engine.execution import ExecutionConfig
from ...h3_core.pipeline import H3, locate
from ...h3_core.pool.pool import Pool
from .memory import ComfyMemoryProxy
from .model_files import Stamp, host_tokenizer


@dataclass(frozen=True)
class Handle:
    """Only a description, so ComfyUI may cache it for as long as it likes."""

    model: str
    parts: tuple[tuple[Part, str | None], ...]
    stamps: tuple[Stamp, ...]
    variant: str
    qkv_layout: str
    head_layout: str
    devices: str
    transport: str
    execution: ExecutionConfig
    loras: tuple[Lora, ...] = ()
    cache: CacheConfig | None = None
    cache_node: str | None = None  # shows what the cache did


@dataclass(frozen=True)
class _Warm:
    handle: Handle  # without what only a run needs
    h3: H3
    memory_proxy: ComfyMemoryProxy


# ComfyUI runs one node at a time, and locks a node's class while it does, so this state lives in the module.
_warm: _Warm | None = None


def _warmed(handle: Handle) -> _Warm:
    """Only a change of devices or transport restarts the workers, and only once the new settings have proved valid."""
    global _warm
    handle = replace(handle, loras=(), cache=None, cache_node=None)
    if _warm is not None and _warm.handle == handle:
        return _warm
    if _warm is not None and (_warm.handle.devices, _warm.handle.transport) == (handle.devices, handle.transport):
        pool, memory_proxy = _warm.h3.pool, _warm.memory_proxy
    else:
        pool = Pool(
            handle.devices, handle.transport, poll=comfy.model_management.throw_exception_if_processing_interrupted
        )
        memory_proxy = ComfyMemoryProxy(pool)
    checkpoint = open_checkpoint(
        locate(handle.model, pool),
        dict(handle.parts),
        None,
        handle.variant,
        handle.qkv_layout,
        spare_tokenizer=host_tokenizer(),
        head_layout=handle.head_layout,
    )
    h3 = H3(checkpoint, pool, handle.execution)
    if _warm is not None and _warm.h3.pool is not pool:
        _warm.h3.close()
    _warm = _Warm(handle, h3, memory_proxy)
    return _warm


def warm_pool() -> Pool | None:
    return _warm.h3.pool if _warm else None


def stop_pool() -> None:
    """From any thread. The demo's files go with the pool's folder, so the next run must open its model again."""
    global _warm
    if (warm := _warm) is not None:
        _warm = replace(warm, handle=replace(warm.handle, model=""))
        warm.h3.pool.stop()


def engine(handle: Handle) -> H3:
    return _warmed(handle).h3


def acquire_engine(handle: Handle) -> H3:
    """The engine, with ComfyUI's own models out of the way of its workers."""
    warm = _warmed(handle)
    warm.memory_proxy.move_in()
    return warm.h3
