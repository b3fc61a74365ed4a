"""What ComfyUI's queue knows of the prompts that use the pool: which one runs, and how the latest one ended."""

from typing import Any, NamedTuple

from comfy_execution.utils import get_executing_context
from server import PromptServer

from .graph import Node

HISTORY_DEPTH = 50  # how many finished prompts are searched for one that used the pool
ENDINGS = {"execution_success": "finished", "execution_interrupted": "cancelled", "execution_error": "failed"}

_stopped_prompt: str | None = None  # the ID of the last one that the stop button ended


class Prompt(NamedTuple):
    """One queued run of a workflow."""

    id: str
    workflow_id: str | None  # of the workflow in the browser, if it came from one
    uses_pool: bool


def _prompt_of(queue_item: tuple[Any, ...]) -> Prompt:
    _, prompt_id, graph, extra_data, *_ = queue_item
    metadata = extra_data.get("extra_pnginfo")  # any client may have sent it, and ComfyUI does not check its form
    workflow = metadata.get("workflow") if isinstance(metadata, dict) else None
    workflow_id = workflow.get("id") if isinstance(workflow, dict) else None
    return Prompt(prompt_id, workflow_id, any(node["class_type"].startswith("H3Pool") for node in graph.values()))


def running_prompt() -> Prompt | None:
    """Return the prompt that ComfyUI is running, if it has any of H3 Pool's nodes."""
    running, _ = PromptServer.instance.prompt_queue.get_current_queue_volatile()
    return next((prompt for prompt in map(_prompt_of, running) if prompt.uses_pool), None)


def running_prompt_id() -> str | None:
    """Return the ID of the prompt whose node is calling, or None in a script that runs nodes without a server."""
    context = get_executing_context()
    return context.prompt_id if context else None


def cancel(prompt: Prompt) -> None:
    """Cancel a prompt as ComfyUI's own button does, unless it has ended meanwhile."""
    global _stopped_prompt
    _stopped_prompt = prompt.id
    PromptServer.instance.prompt_queue.interrupt_if_running(prompt.id)


def latest_outcome() -> str | None:
    """Return `running`, `finished`, `cancelled` or `failed` for the latest prompt that used the pool."""
    if running_prompt():
        return "running"
    for entry in reversed(PromptServer.instance.prompt_queue.get_history(max_items=HISTORY_DEPTH).values()):
        prompt = _prompt_of(entry["prompt"])
        if prompt.uses_pool and entry["status"]:
            outcome = _outcome_of(entry)
            # A node whose workers are stopped under it ends with an error.
            return "cancelled" if outcome == "failed" and prompt.id == _stopped_prompt else outcome
    return None


def outcome_of_last_with(nodes: dict[str, Any]) -> str | None:
    """Return how the last prompt ended that needed these nodes with these inputs, or None if the history has none."""

    def needs_nodes(queue_item: tuple[Any, ...]) -> bool:
        _, _, graph, _, outputs, *_ = queue_item
        if not all(node.items() <= graph.get(node_id, {}).items() for node_id, node in nodes.items()):
            return False
        return any(nodes.keys() <= Node(output, graph).with_sources().keys() for output in outputs)

    if not nodes:
        return None
    history = PromptServer.instance.prompt_queue.get_history().values()
    return next((_outcome_of(entry) for entry in reversed(history) if needs_nodes(entry["prompt"])), None)


def _outcome_of(entry: dict[str, Any]) -> str | None:
    messages = entry["status"]["messages"] if entry["status"] else ()
    return next((ENDINGS[event] for event, _ in messages if event in ENDINGS), None)
