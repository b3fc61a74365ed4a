"""Saved workflows and HTTP clients of the released version keep working. tests/released/ holds what it offered.

A later version may add nodes, append optional inputs, outputs and combo choices, and widen a range.
"""

import copy
import json
import uuid
from pathlib import Path
from urllib.parse import quote

import av
import pytest

RELEASED = Path(__file__).parents[1] / "released"
NODES = json.loads((RELEASED / "nodes.json").read_text(encoding="utf-8"))
UI_WORKFLOWS = json.loads((RELEASED / "workflows_ui.json").read_text(encoding="utf-8"))
API_WORKFLOWS = json.loads((RELEASED / "workflows_api.json").read_text(encoding="utf-8"))
WIDGET_TYPES = ("INT", "FLOAT", "STRING", "BOOLEAN", "COMBO")


@pytest.fixture(scope="module")
def schemas(comfy):
    return comfy.call("/object_info")


def inputs_of(schema):
    """Return a node's inputs by name, in the order in which the front end lays them out."""
    inputs = {}
    for section in ("required", "optional"):
        for name in schema["input_order"].get(section, ()):
            kind, options = schema["input"][section][name]
            inputs[name] = options | {"type": kind, "required": section == "required"}
    return inputs


def is_widget(spec):
    return spec["type"] in WIDGET_TYPES and not spec.get("forceInput")


@pytest.mark.parametrize("node", NODES)
def test_a_node_only_gains_optional_inputs_at_the_end(schemas, node):
    inputs = inputs_of(schemas[node])
    released = list(NODES[node]["inputs"])
    assert list(inputs)[: len(released)] == released
    assert [name for name, spec in inputs.items() if spec["required"] and name not in released] == []


@pytest.mark.parametrize("node", NODES)
def test_an_input_keeps_its_type_default_range_and_choices(schemas, node):
    inputs = inputs_of(schemas[node])
    for name, released in NODES[node]["inputs"].items():
        today = inputs[name]
        for key in ("type", "required", "default", "control_after_generate"):
            assert today.get(key) == released.get(key), f"{name}: {key}"
        assert is_widget(today) == is_widget(released), name
        if "min" in released:
            assert today["min"] <= released["min"] and today["max"] >= released["max"], name
        if "choices" in released:
            assert today["options"][: len(released["choices"])] == released["choices"], name
        if "files_and" in released:
            assert set(today["options"]) >= set(released["files_and"]), name


@pytest.mark.parametrize("node", NODES)
def test_a_node_only_gains_outputs_at_the_end(schemas, node):
    outputs = [list(output) for output in zip(schemas[node]["output_name"], schemas[node]["output"], strict=True)]
    released = NODES[node]["outputs"]
    assert outputs[: len(released)] == released


def widgets_by_name(saved_values, inputs):
    """Give each saved value to the widget at its position, as the front end does when it opens a workflow."""
    names = []
    for name, spec in inputs.items():
        if is_widget(spec):
            names.append(name)
        if spec.get("control_after_generate"):
            names.append(None)  # The seed's "fixed" or "randomize" takes a position, but is no input.
    assert len(names) >= len(saved_values)
    return {name: value for name, value in zip(names, saved_values, strict=False) if name is not None}


@pytest.mark.parametrize("name", UI_WORKFLOWS)
def test_a_saved_workflow_opens_with_every_value_and_link_in_its_place(schemas, name):
    for node_id, saved in UI_WORKFLOWS[name].items():
        inputs = inputs_of(schemas[saved["type"]])
        sockets = [socket for socket, spec in inputs.items() if not is_widget(spec)]
        saved_sockets = [socket for socket, _ in saved["slots"]]
        assert sockets[: len(saved_sockets)] == saved_sockets, saved["type"]

        links = {socket: link for socket, link in saved["slots"] if link is not None}
        opened = widgets_by_name(saved["widgets_values"], inputs) | links
        assert opened == API_WORKFLOWS[name][node_id]["inputs"], saved["type"]


@pytest.mark.parametrize("name", API_WORKFLOWS)
def test_a_saved_api_workflow_is_valid_today(schemas, name):
    graph = API_WORKFLOWS[name]
    for node in graph.values():
        node_type = node["class_type"]
        if node_type not in NODES:
            continue  # ComfyUI's own nodes are not ours to hold.
        inputs = inputs_of(schemas[node_type])
        assert {key for key, spec in inputs.items() if spec["required"]} <= node["inputs"].keys() <= inputs.keys()
        for key, value in node["inputs"].items():
            spec = inputs[key]
            if isinstance(value, list):
                source, slot = value
                assert schemas[graph[source]["class_type"]]["output"][slot] == spec["type"], (node_type, key)
            elif spec["type"] in ("INT", "FLOAT"):
                assert spec["min"] <= value <= spec["max"], (node_type, key)
            elif "choices" in NODES[node_type]["inputs"][key]:
                assert value in spec["options"], (node_type, key)


def released_demo():
    """Return the released demo workflow with a new prompt, so that ComfyUI's cache skips no stage."""
    graph = copy.deepcopy(API_WORKFLOWS["demo"])
    graph["2"]["inputs"]["prompt"] += f" {uuid.uuid4()}"
    return graph


def test_the_released_demo_runs_and_the_routes_follow_it_from_stopped_to_idle(comfy):
    stopped = comfy.call("/h3_pool/stop", {})
    assert stopped["state"] == comfy.call("/h3_pool/status")["state"] == "stopped"
    assert isinstance(stopped["workers"], list)

    with av.open(str(comfy.saved(comfy.run(released_demo())))) as clip:
        assert len(clip.streams.audio) == 1
        assert [(frame.width, frame.height) for frame in clip.decode(video=0)] == [(320, 192)] * 39

    status = comfy.call("/h3_pool/status")
    assert status["state"] == "idle"
    assert status.keys() >= {"state", "workers", "seconds", "problem", "layout", "attention", "transport", "last_run"}
    assert status["last_run"].keys() >= {"computed_steps", "cached_steps", "blocks_saved", "restarts"}
    # A stage's name is also the `state` while it runs. Most stages are too short to catch by polling.
    assert status["seconds"].keys() >= {"start", "encode", "load", "sample", "decode"}
    assert len(status["workers"]) == 2
    for worker in status["workers"]:
        assert worker.keys() >= {"device", "model", "pid", "state", "used", "weights", "capacity"}


def test_the_status_of_a_run_has_its_progress(comfy):
    graph = released_demo()
    graph["3"]["inputs"]["steps"] = 1000
    status = {}

    def look_and_cancel(event):
        if event["type"] == "progress" and event["data"]["node"] == "3" and event["data"]["value"] == 3:
            status.update(comfy.call("/h3_pool/status"))
            comfy.call("/interrupt", {})

    assert comfy.queue(graph, look_and_cancel).ending == "execution_interrupted"
    assert status["state"] == "sample"
    assert status["progress"].keys() >= {"done", "total", "pace", "left"}


def test_help_pages_and_templates_are_served_at_their_released_routes(comfy):
    [pack] = [path.name for path in (comfy.base / "custom_nodes").glob("H3*")]
    for node in NODES:
        english, chinese = (comfy.read(f"/extensions/{quote(pack)}/docs/{node}/{code}.md") for code in ("en", "zh"))
        assert english and chinese and english != chinese, node
    for name in UI_WORKFLOWS:
        assert comfy.call(f"/workflow_templates/{quote(pack)}/{name}.json")["nodes"], name
