"""The `h3` value that travels through the graph, and the one warm pool behind it and behind the drop-in loaders."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import comfy.model_management
import folder_paths

from ...h3_core.architecture import Part
from ...h3_core.attention.sparse.config import SparseConfig
from ...h3_core.cache.config import CacheConfig
from ...h3_core.checkpoint.loras import Lora
from ...h3_core.engine.execution import ExecutionConfig
from ...h3_core.inputs.control import Control
from ...h3_core.pipeline import H3, ModelFiles
from ...h3_core.pool.pool import Pool
from .memory import ComfyMemoryProxy
from .model_files import AUTO, Stamp, host_tokenizer, stamps
from .pool_settings import PoolSettings, settings_in_running_graph
from .prompts import running_prompt_id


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
    controls: tuple[Control, ...] = ()

    @staticmethod
    def of(model: str, parts: Mapping[Part, str | None], inputs: Mapping[str, Any]) -> "Handle":
        """Make a loader's handle from the paths of its files, and its other inputs."""
        settings = PoolSettings.of(inputs)
        return Handle(
            model=model,
            parts=tuple(parts.items()),
            stamps=stamps(model, *parts.values()),
            variant=inputs.get("variant", AUTO),
            qkv_layout=inputs.get("qkv_layout", AUTO),
            head_layout=inputs.get("head_layout", AUTO),
            devices=settings.devices,
            transport=settings.transport,
            execution=settings.execution,
        )


@dataclass
class SharedPool:
    """The pool that was used last. It is kept with its workers for the next node that asks for the same devices."""

    settings: PoolSettings
    pool: Pool
    memory_proxy: ComfyMemoryProxy
    # The model that was opened on it last, under a handle without what matters only to a run.
    opened: tuple[Handle, H3] | None = None

    def serves(self, settings: PoolSettings) -> bool:
        return (self.settings.devices, self.settings.transport) == (settings.devices, settings.transport)


# ComfyUI runs one node at a time, and locks a node's class while it does, so this state lives in the module.
_warm: SharedPool | None = None


def embedding_folders() -> tuple[Path, ...]:
    return tuple(Path(folder) for folder in folder_paths.get_folder_paths("embeddings"))


def new_pool(settings: PoolSettings) -> Pool:
    """Make a pool that ComfyUI's cancel button interrupts. Its workers start at its first use."""
    cancel = comfy.model_management.throw_exception_if_processing_interrupted
    pool = Pool(settings.devices, settings.transport, poll=cancel)
    pool.activity.job_id = running_prompt_id
    return pool


def _pool_for(settings: PoolSettings) -> SharedPool:
    """Return the warm pool if it has these devices and this transport, or else a new one that is not yet kept."""
    if _warm is not None and _warm.serves(settings):
        return replace(_warm, settings=settings)
    pool = new_pool(settings)
    return SharedPool(settings, pool, ComfyMemoryProxy(pool))


def _keep(shared: SharedPool) -> SharedPool:
    """Make this the warm pool, and end the workers of any other."""
    global _warm
    if _warm is not None and _warm.pool is not shared.pool:
        _warm.pool.close()
    _warm = shared
    return shared


def _open(handle: Handle) -> tuple[SharedPool, H3]:
    """Open a model on the warm pool. That pool is replaced only once the new settings have proved valid."""
    handle = replace(handle, loras=(), cache=None, cache_node=None, sparse=None, controls=())
    shared = _pool_for(PoolSettings(handle.devices, handle.transport, handle.execution))
    opened = shared.opened  # read once, since the stop button's thread may clear it
    if opened is None or opened[0] != handle:
        files = ModelFiles(
            model=handle.model,
            parts=dict(handle.parts),
            variant=handle.variant,
            qkv_layout=handle.qkv_layout,
            head_layout=handle.head_layout,
            spare_tokenizer=host_tokenizer(),
            embeddings=embedding_folders(),
        )
        opened = shared.opened = handle, H3.on_pool(shared.pool, files, handle.execution)
    return _keep(shared), opened[1]


def pool_of_graph() -> SharedPool:
    """Return the pool for a text encoder or a VAE: that of the running graph's diffusion loader.

    Among several loaders, one whose pool is warm comes first. With none, the warm pool serves, or else all devices do.
    """
    choices = settings_in_running_graph() or [_warm.settings if _warm else PoolSettings()]
    already_warm = [settings for settings in choices if _warm and _warm.serves(settings)]
    settings = (already_warm or choices)[0]
    shared = _pool_for(settings)
    settings.execution.check_memory(len(shared.pool.devices))
    return _keep(shared)


def warm_pool() -> Pool | None:
    return _warm.pool if _warm else None


def stop_pool() -> None:
    """End the workers and any run in progress. Any thread may call this."""
    warm = _warm
    if warm is not None:
        warm.opened = None  # the demo model lives in the pool's folder, which stopping removes
        warm.pool.stop()


def engine(handle: Handle) -> H3:
    """Return the engine for a node that only reads headers or settings, and leaves the devices alone."""
    return _open(handle)[1]


def acquire_engine(handle: Handle) -> H3:
    """Return the engine for a node that computes, after unloading ComfyUI's models from the workers' devices."""
    shared, h3 = _open(handle)
    shared.memory_proxy.claim_devices()
    return h3
