"""Queue an API workflow on a running ComfyUI, wait for it, and fetch its clip. It needs only Python.

python docs/queue_workflow.py workflows/api/text_to_video.json --prompt "A brass band of cats" --output cats.mp4
"""

import argparse
import json
import sys
import time
from pathlib import Path
from typing import Any
from urllib.error import HTTPError
from urllib.parse import urlencode
from urllib.request import Request, urlopen


def call(url: str, body: object = None) -> bytes:
    data = None if body is None else json.dumps(body).encode()
    with urlopen(Request(url, data, {"Content-Type": "application/json"}), timeout=60) as response:
        return bytes(response.read())


def negative_nodes(workflow: dict[str, Any]) -> set[str]:
    """Return the nodes whose first output, a text encoder's conditioning, serves only as a negative prompt."""

    def links(node: str, negative: bool) -> list[tuple[str, int]]:
        inputs = workflow[node]["inputs"].items()
        given = [value for name, value in inputs if name.startswith("negative") == negative]
        return [(link[0], link[1]) for link in given if isinstance(link, list) and link and link[0] in workflow]

    def upstream(outputs: list[tuple[str, int]]) -> set[tuple[str, int]]:
        found = set()
        while outputs:
            if (output := outputs.pop()) not in found:
                found.add(output)
                outputs += links(output[0], negative=False)
        return found

    behind_negatives = upstream([link for node in workflow for link in links(node, negative=True)])
    others = workflow.keys() - {node for node, _ in behind_negatives}
    used_otherwise = upstream([link for node in others for link in links(node, negative=False)])
    return {node for node, output in behind_negatives - used_otherwise if output == 0}


def set_input(nodes: list[dict[str, Any]], names: tuple[str, ...], value: object) -> None:
    matches = [(node["inputs"], name) for node in nodes for name in names if name in node["inputs"]]
    if not matches:
        sys.exit(f"No node of this workflow has a {names[0]}. Leave --{names[0]} out.")
    for inputs, name in matches:
        inputs[name] = value


def finished(server: str, job: str) -> dict[str, Any]:
    while True:
        queue = json.loads(call(f"{server}/queue"))  # first, so that a job which ends in between is in the history
        if history := json.loads(call(f"{server}/history/{job}")):
            return dict(history[job])
        if job not in [entry[1] for entry in queue["queue_running"] + queue["queue_pending"]]:
            sys.exit("The job was taken off ComfyUI's queue. Queue it again.")
        time.sleep(0.5)


def run(arguments: argparse.Namespace) -> None:
    server, workflow = arguments.server.rstrip("/"), json.loads(arguments.workflow.read_bytes())
    if not isinstance(workflow, dict) or not all(isinstance(n, dict) and "inputs" in n for n in workflow.values()):
        sys.exit(f"{arguments.workflow} is not in API form. Use its twin in workflows/api, or ComfyUI's Export (API).")
    if arguments.prompt is not None:
        set_input(
            [workflow[node] for node in workflow.keys() - negative_nodes(workflow)], ("prompt",), arguments.prompt
        )
    if arguments.seed is not None:
        set_input(list(workflow.values()), ("seed", "noise_seed"), arguments.seed)
    result = finished(server, json.loads(call(f"{server}/prompt", {"prompt": workflow}))["prompt_id"])
    if result["status"]["status_str"] != "success":
        sys.exit(result["status"]["messages"][-1][1].get("exception_message", "The job was cancelled."))
    files = [file for output in result["outputs"].values() for file in output.get("images", ())]
    if not (clips := [file for file in files if file["filename"].endswith(".mp4")]):
        sys.exit("The workflow saved no MP4. Add a Save Video node.")
    arguments.output.write_bytes(call(f"{server}/view?{urlencode(clips[0])}"))
    print(arguments.output)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workflow", type=Path)
    parser.add_argument("--server", default="http://127.0.0.1:8188")
    parser.add_argument("--prompt", help="replaces the prompt, and leaves a negative prompt as it is")
    parser.add_argument("--seed", type=int)
    parser.add_argument("--output", type=Path, default=Path("clip.mp4"))
    try:
        run(parser.parse_args())
    except HTTPError as error:
        sys.exit(f"ComfyUI refused the workflow: {error.read().decode(errors='replace')}")
    except (OSError, ValueError) as error:
        sys.exit(f"{error}. Check the workflow file, the output's folder, and that ComfyUI runs at --server.")
