"""The widgets for a clip's size and length, which several nodes share."""

from typing import Any

from comfy_api.latest import io

from ...h3_core.errors import H3Error
from ...h3_core.geometry import FPS, MAX_FRAMES, MAX_SIDE, SIDE_STEP

ASPECT_RATIOS = ["auto", "21:9", "16:9", "3:2", "4:3", "1:1", "3:4", "2:3", "9:16", "9:21"]
_SIDE = "A multiple of 32. Leave width and height at 0 to use aspect_ratio and short_edge."
TOOLTIPS = {
    "width": _SIDE,
    "height": _SIDE,
    "frames": "The clip's length in frames, at 24 a second. H3 makes 5, 22, 39 and so on in steps of 17, so another "
    "number is rounded up: 124 is about 5 seconds, and 362 about 15. Leave it at 0 to use seconds.",
    "aspect_ratio": "auto follows the clip that is continued or the earliest keyframe, else 16:9.",
    "short_edge": "Goes with aspect_ratio. 0 is 768, the size H3 was trained at.",
    "seconds": "The clip's length in seconds, rounded up by at most 0.7 to one that H3 can make. H3 was trained on 5 "
    "to 15. Leave it at 0 to use frames; with both at 0, the clip lasts about 5 seconds.",
}


def pixels_input(name: str, tooltip: str, advanced: bool | None = None) -> io.Input:
    return io.Int.Input(
        name, default=0, min=0, max=MAX_SIDE, step=SIDE_STEP, optional=True, advanced=advanced, tooltip=tooltip
    )


def size_inputs(advanced: tuple[str, ...] = (), **tooltips: str) -> list[io.Input]:
    """Make the six widgets. Those named in `advanced` start folded away, and `tooltips` replace the usual ones."""

    def options(name: str) -> dict[str, Any]:
        return {"advanced": name in advanced or None, "tooltip": (TOOLTIPS | tooltips)[name]}

    return [
        pixels_input("width", **options("width")),
        pixels_input("height", **options("height")),
        io.Int.Input("frames", default=0, min=0, max=MAX_FRAMES, optional=True, **options("frames")),
        io.Combo.Input("aspect_ratio", ASPECT_RATIOS, default="auto", optional=True, **options("aspect_ratio")),
        pixels_input("short_edge", **options("short_edge")),
        io.Float.Input(
            "seconds", default=0.0, min=0.0, max=MAX_FRAMES // FPS, step=0.5, optional=True, **options("seconds")
        ),
    ]


def size_arguments(widgets: dict[str, Any], still: bool = False) -> dict[str, Any]:
    """Return those of the six widgets that are not at 0 or auto, as the core's arguments."""
    arguments = {name: value for name, value in widgets.items() if value not in (0, "auto")}
    if still and (lengths := [name for name in ("frames", "seconds") if name in arguments]):
        raise H3Error(f"A still has no length. Set {lengths[0]} to 0, or turn still off.")
    return arguments
