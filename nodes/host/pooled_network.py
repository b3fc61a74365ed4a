"""A text encoder or a VAE that was loaded by itself, and runs on whichever pool the running graph asks for."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from ...h3_core.architecture import Part
from ...h3_core.checkpoint import demo
from ...h3_core.checkpoint.checkpoint import Checkpoint
from ...h3_core.checkpoint.parts import open_parts
from ...h3_core.engine.stages import Stages
from ...h3_core.pool.pool import Pool
from ...h3_core.weights import folders
from ...h3_core.weights.component import Component
from .handle import embedding_folders, new_pool, pool_of_graph
from .model_files import host_tokenizer
from .pool_settings import PoolSettings

log = logging.getLogger("h3_pool")

ONE_CPU = PoolSettings(devices="cpu")


class PooledNetwork:
    """One network's file, checked from its header. It holds no workers or weights, so ComfyUI may cache it.

    `path` may be the demo's name. With `on_cpu`, each use has a CPU worker of its own, which leaves the pool alone.
    """

    def __init__(self, part: Part, path: str, on_cpu: bool = False) -> None:
        self._part = part
        self._on_cpu = on_cpu
        self._is_demo = path == demo.NAME
        if self._is_demo:
            log.warning(demo.NOTICE)
            self._checkpoint = self._demo_on(pool_of_graph().pool)
        else:
            self._checkpoint = open_parts({part: path}, host_tokenizer())
        for notice in self.component.notices:
            log.warning("%s", notice)

    @property
    def component(self) -> Component:
        return self._checkpoint.need(self._part)

    @contextmanager
    def stages(self) -> Iterator[Stages]:
        """Yield the stages that run this network, after unloading ComfyUI's models from the workers' devices."""
        if self._on_cpu:
            with new_pool(ONE_CPU) as pool:
                yield self._stages_on(pool, ONE_CPU)
        else:
            shared = pool_of_graph()
            shared.memory_proxy.claim_devices()
            yield self._stages_on(shared.pool, shared.settings)

    def _stages_on(self, pool: Pool, settings: PoolSettings) -> Stages:
        checkpoint = self._demo_on(pool) if self._is_demo else self._checkpoint
        return Stages(checkpoint, pool, settings.execution, embedding_folders())

    def _demo_on(self, pool: Pool) -> Checkpoint:
        """Open the demo's network. It lives in a pool's folder, and goes whenever that pool is stopped or replaced."""
        paths = folders.find(demo.build(pool.scratch), "auto").paths
        return open_parts({self._part: paths[self._part]})
