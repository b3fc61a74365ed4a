"""`h3-pool convert` switches the H3 loaders of a saved ComfyUI workflow to the pool's, or back."""

import argparse
import json
from pathlib import Path
from typing import Any

from ..errors import H3Error, as_path
from ..workflows.switch import Entry, Switched, switch_loaders

SUMMARY = "switch a saved ComfyUI workflow's H3 loaders to the pool's, or back"


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("workflow", metavar="WORKFLOW", help="a JSON file from ComfyUI's Export or Export (API)")
    parser.add_argument("--output", required=True, metavar="FILE", help="the file to write; it may be WORKFLOW itself")
    parser.add_argument("--back", action="store_true", help="switch the pool's loaders to ComfyUI's own")


def run(arguments: argparse.Namespace) -> int:
    source = as_path("WORKFLOW", arguments.workflow)
    output = as_path("--output", arguments.output)
    result = switch_loaders(_read(source), arguments.back)
    _write(output, result.workflow)
    for entry in result.switched:
        print(f"Switched {_describe(entry)}")
    for entry in result.left:
        print(f"Left     {_describe(entry)}")
    print(f"{_outcome(result)} Wrote {output}")
    return 0


def _read(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except OSError as error:
        raise H3Error(f"{path} cannot be read: {error.strerror}. Give the path of a workflow's JSON file.") from None
    except ValueError as error:
        raise H3Error(
            f"{path} is not JSON: {error}. Open it in ComfyUI, and save it with Export in the File menu."
        ) from None


def _write(path: Path, workflow: Any) -> None:
    """Write beside the file and then rename, so that a failure leaves an existing workflow intact."""
    text = json.dumps(workflow, indent=2, ensure_ascii=False) + "\n"
    partial = Path(f"{path}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            # Half of an emoji, which a browser may save in a prompt, is written as its JSON escape.
            partial.write_text(text, encoding="utf-8", errors="backslashreplace")
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise H3Error(f"{path} cannot be written: {error.strerror}. Give another --output.") from None


def _describe(entry: Entry) -> str:
    return f"node {entry.node}, {entry.type}: {entry.file or 'a file that another node names'}. {entry.remark}".strip()


def _outcome(result: Switched) -> str:
    if result.switched or result.left:
        return f"Switched {len(result.switched)} of {len(result.switched) + len(result.left)} H3 loaders."
    if result.already:
        return "The H3 loaders were switched already, so nothing changed."
    return "No loader of H3's files was found, so nothing changed."
