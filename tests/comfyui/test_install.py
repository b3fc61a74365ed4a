"""The pack as ComfyUI, its registry and a script see it."""

import ast
import json
import subprocess
import sys
import threading
from urllib.parse import quote

import pytest
import torch

from support import ROOT
from support.host import PACK_FOLDER
from support.media import read_mp4
from support.workers import alive, eventually


@pytest.fixture
def nodes(comfy):
    return {name: node for name, node in comfy.call("/object_info").items() if node["category"] == "H3 Pool"}


def test_every_input_has_a_tooltip_and_a_line_of_help_in_both_languages(comfy, nodes):
    chinese = comfy.call("/i18n")["zh"]["nodeDefs"]
    assert chinese.keys() == nodes.keys() == {page.name for page in (ROOT / "web" / "docs").iterdir()}
    for name, node in nodes.items():
        inputs = node["input"].get("required", {}) | node["input"].get("optional", {})
        folder = f"/extensions/{quote(PACK_FOLDER.partition('.')[0])}/docs/{name}"  # as the front end asks
        pages = {own: comfy.read(f"{folder}/{own}.md").decode().replace("`", "") for own in ("en", "zh", "fr")}
        assert list(chinese[name]["inputs"]) == list(inputs) and pages["fr"] == pages["en"]
        for key, (_, options) in inputs.items():
            assert options["tooltip"] and f"| {key} | {options['tooltip']} |" in pages["en"]
            assert f"| {key} | {chinese[name]['inputs'][key]['tooltip']} |" in pages["zh"]


def test_searching_for_minimax_finds_every_node(nodes):
    assert [name for name, node in nodes.items() if "MiniMax" not in (node["search_aliases"] or ())] == []


def test_no_message_tells_the_user_to_unset_a_widget():
    def texts(path):
        """The file's strings, without its docstrings."""
        tree = ast.parse(path.read_text(encoding="utf-8"))
        docstrings = {node.value for node in ast.walk(tree) if isinstance(node, ast.Expr)}
        return [str(node.value) for node in ast.walk(tree) if isinstance(node, ast.Constant) and node not in docstrings]

    paths = [path for folder in ("h3_core", "nodes") for path in (ROOT / folder).rglob("*.py")]
    assert [text for path in paths for text in texts(path) if "unset" in text.lower()] == []


def test_importing_the_pack_changes_nothing_and_its_metadata_parses(comfy, tmp_path):
    inputs = {"folder": str(comfy.base / "custom_nodes" / PACK_FOLDER), "path": str(tmp_path / "found")}
    comfy.run({"import": {"class_type": "TestImportAgain", "inputs": inputs}})
    before, after, config = torch.load(tmp_path / "found")
    assert before == after
    assert len(config["project"]["supported_accelerators"]) == 3 and config["project"]["license"]["file"] == "LICENSE"
    assert config["tool_comfy"]["publisher_id"] and config["project"]["supported_comfyui_version"] == ">=0.30.0"


def test_the_script_queues_a_workflow_and_fetches_the_clip_or_says_why_not(comfy, workflow, tmp_path):
    def queue(graph, *flags):
        (tmp_path / "graph.json").write_text(json.dumps(graph), encoding="utf-8-sig")
        command = [sys.executable, ROOT / "docs" / "queue_workflow.py", "graph.json", *flags]
        command += ["--server", f"http://{comfy.address}"]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, env={"no_proxy": "*"}).stderr

    graph = workflow("demo", TextEncode={"width": 96, "height": 64, "short_edge": 0}, Sampler={"steps": 1})
    assert queue(graph, "--prompt", "猫", "--seed", "4321", "--output", "a b.mp4") == ""
    assert read_mp4(tmp_path / "a b.mp4")[0].shape == (39, 64, 96, 3)
    *_, sent = (job["prompt"][2] for job in comfy.call("/history").values())
    assert (sent["2"]["inputs"]["prompt"], sent["3"]["inputs"]["seed"]) == ("猫", 4321)
    assert "Only one of width and height" in queue(workflow("text_to_video", TextEncode={"width": 64}))
    assert "value_not_in_list" in queue(workflow("demo", Load={"model": "absent.safetensors"}))
    assert "not in API form" in queue(json.loads((ROOT / "workflows" / "demo.json").read_text()))


def test_stopping_the_pool_ends_a_run_and_the_next_one_starts_new_workers(comfy, workflow):
    seen = {}

    def stop(event):
        if event["type"] == "progress" and event["data"]["value"] == 3:
            seen.update(comfy.call("/h3_pool/status"))
            threading.Thread(target=comfy.call, args=("/h3_pool/stop", {})).start()

    [error] = comfy.queue(workflow("demo", Sampler={"steps": 1000}), stop).data("execution_error")
    assert "The pool was stopped" in error["exception_message"]
    assert eventually(lambda: not any(alive(worker["pid"]) for worker in seen["workers"]))
    assert seen["state"] == "sample" and seen["progress"]["total"] == 1000 and seen["progress"]["left"] > 0
    comfy.run(workflow("demo", Sampler={"steps": 1}))
    assert comfy.call("/h3_pool/status")["state"] == "idle"
