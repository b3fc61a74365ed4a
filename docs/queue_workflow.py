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


def set_input(workflow: dict[str, Any], names: tuple[str, ...], value: object) -> None:
    matches = [(node["inputs"], name) for node in workflow.values() for name in names if name in node["inputs"]]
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
    for names, value in ((("prompt",), arguments.prompt), (("seed", "noise_seed"), arguments.seed)):
        if value is not None:
            set_input(workflow, names, value)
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
    parser.add_argument("--prompt")
    parser.add_argument("--seed", type=int)
    parser.add_argument("--output", type=Path, default=Path("clip.mp4"))
    try:
        run(parser.parse_args())
    except HTTPError as error:
        sys.exit(f"ComfyUI refused the workflow: {error.read().decode(errors='replace')}")
    except (OSError, ValueError) as error:
        sys.exit(f"{error}. Check the workflow file, the output's folder, and that ComfyUI runs at --server.")
