"""What a ControlNet is told to follow: a video of edges, depth or poses, or a mask to paint in."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from ..errors import PathLike
from ..geometry import ClipShape
from ..media.footage import Footage
from ..media.images import Picture


@dataclass(frozen=True, eq=False)
class Control:
    """A Fun ControlNet-Union file, with the video that it follows, the mask that it paints in, or both.

    `video` and `source` are paths, lists of pictures, or frames [T, H, W, C] in 0..1 or uint8. `mask` may also be a
    tensor [H, W] or [T, H, W]. Where it is 1 the clip is new, and elsewhere it follows `source`. One picture in any of
    the three holds for the whole clip.
    """

    file: PathLike
    video: Footage | Picture | None = None
    mask: Footage | Picture | None = None
    source: Footage | Picture | None = None
    strength: float = 1.0
    start: float = 0.0  # it acts from this share of the schedule
    end: float = 1.0  # up to this one
    first_frame: int = 0  # the frame of `video`, `mask` and `source` at which the clip begins


@dataclass(frozen=True, eq=False)
class EncodedControl:
    """A ControlNet with a hint that another program has encoded, as ComfyUI's Apply node does.

    The hint is [1, 24 or 49, T, h, w], or a function that returns that for a clip's shape.
    """

    file: PathLike
    hint: Tensor | Callable[[ClipShape], Tensor]
    strength: float = 1.0
    sigma_start: float = 1.0  # it acts from this sigma of the video
    sigma_end: float = 0.0  # down to this one
    places: tuple[int, ...] | None = None  # the DiT's blocks that its blocks follow, if not as the file says
