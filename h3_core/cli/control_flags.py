"""The flags for ControlNets. Each --control begins one, and the flags after it are that one's."""

import argparse
from collections.abc import Callable
from typing import Any

from ..errors import H3Error
from ..inputs.control import Control


def _flag(setting: str, parse: Callable[[str], object], metavar: str, summary: str) -> dict[str, Any]:
    """Describe the flag for one field of Control. All append to one list, which keeps their order."""

    def tagged(text: str) -> tuple[str, object]:
        return setting, parse(text)

    tagged.__name__ = parse.__name__  # argparse names the type in its message about a bad value
    return {"type": tagged, "action": "append", "dest": "control_settings", "metavar": metavar, "help": summary}


CONTROL: dict[str, dict[str, Any]] = {
    "control": _flag(
        "file", str, "FILE", "a Fun ControlNet-Union, or demo; may repeat, each with its own flags after it"
    ),
    "control_video": _flag("video", str, "FILE", "the edges, depth or poses that it follows"),
    "control_mask": _flag("mask", str, "FILE", "a picture or video that is white where it paints in"),
    "control_source": _flag("source", str, "FILE", "the video that it keeps outside the mask"),
    "control_strength": _flag("strength", float, "NUMBER", "default: 1"),
    "control_start": _flag("start", float, "SHARE", "the share of the schedule from which it acts (default: 0)"),
    "control_end": _flag("end", float, "SHARE", "the share of the schedule up to which it acts (default: 1)"),
    "control_first_frame": _flag("first_frame", int, "FRAME", "where the clip begins in its videos (default: 0)"),
}


def controls(arguments: argparse.Namespace) -> list[Control]:
    """Return the ControlNets that the flags describe."""
    described: list[dict[str, Any]] = []
    for setting, value in arguments.control_settings or ():
        flag = f"--control-{setting.replace('_', '-')}"
        if setting == "file":
            described.append({})
        elif not described:
            raise H3Error(f"{flag} comes before any --control. Put it after the --control FILE that it belongs to.")
        elif setting in described[-1]:
            raise H3Error(f"One ControlNet has {flag} twice. To stack two, give --control FILE before each.")
        described[-1][setting] = value
    return [Control(**settings) for settings in described]
