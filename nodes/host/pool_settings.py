"""The settings of the pool, and finding them for a text encoder or a VAE, whose own loader has none."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ...h3_core.engine.execution import ExecutionConfig
from ...h3_core.planner.search import ParallelConfig
from ...h3_core.runtime.memory import budgets
from .graph import Node, nodes_that_will_run
from .model_files import AUTO

log = logging.getLogger("h3_pool")

DIFFUSION_LOADERS = ("H3PoolUNETLoader", "H3PoolLoad")
STAGE_INPUTS = ("devices", "transport", "attention", "dtype", "memory")  # those that matter outside sampling


@dataclass(frozen=True)
class PoolSettings:
    """Which workers to start, and how they run a network."""

    devices: str = AUTO
    transport: str = AUTO
    execution: ExecutionConfig = field(default_factory=ExecutionConfig)

    @staticmethod
    def of(inputs: Mapping[str, Any]) -> "PoolSettings":
        """Read a diffusion loader's inputs. An absent one, a 0 and an empty text all leave the choice to us."""
        parallel = ParallelConfig.checked(
            inputs.get("tensor") or None,
            inputs.get("ulysses") or None,
            inputs.get("ring") or None,
            inputs.get("shares", "").strip() or None,
            inputs.get("exchange", AUTO),
            inputs.get("head_chunks") or None,
        )
        attention, dtype = inputs.get("attention", AUTO), inputs.get("dtype", AUTO)
        execution = ExecutionConfig(parallel, attention, dtype, budgets(inputs.get("memory", "")))
        return PoolSettings(inputs.get("devices", AUTO), inputs.get("transport", AUTO), execution)


def settings_in_running_graph() -> list[PoolSettings]:
    """List the settings of each diffusion loader in the running graph, whether or not it has run yet.

    ComfyUI may run a text encoder before that loader, and caches both, so the graph itself is the only sure source.
    """
    certain = nodes_that_will_run()
    loaders = [node for node in certain if node.type in DIFFUSION_LOADERS]
    if certain and not loaders:  # the loader may be behind a switch, or only a part of the graph may be running
        graph = certain[0].graph
        loaders = [Node(node_id, graph) for node_id in graph if graph[node_id].get("class_type") in DIFFUSION_LOADERS]
    return [PoolSettings.of(inputs) for loader in loaders if (inputs := _known_inputs(loader)) is not None]


def _known_inputs(loader: Node) -> dict[str, Any] | None:
    """Return those of `STAGE_INPUTS` that a loader sets, or None if one of them has yet to be computed."""
    inputs = {}
    for name in STAGE_INPUTS:
        source = loader.source(name)
        if source is None:
            if name in loader.inputs:
                inputs[name] = loader.inputs[name]
            continue
        origin = [source, *source.chain("value")][-1]
        if not origin.type.startswith("Primitive") or "value" not in origin.inputs:
            log.warning(
                "%s computes %s for %s, which the text encoder and the VAEs cannot know in advance. They use the pool "
                "that is running, or else all devices. Type the value in, or link a primitive node.",
                origin.title,
                name,
                loader.title,
            )
            return None
        inputs[name] = origin.inputs["value"]
    return inputs
