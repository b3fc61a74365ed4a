"""Decoded frames as a player shows them: tone-mapped, with square pixels, turned and mirrored, by FFmpeg's filters."""

import struct
from collections.abc import Mapping
from fractions import Fraction
from typing import Any, NamedTuple

from PIL import Image

from ..errors import H3Error

Filter = tuple[str, str]  # an FFmpeg filter's name and its arguments


class HDRCurve(NamedTuple):
    """A transfer curve for high dynamic range. Its levels are shares of the full signal."""

    name: str
    knee: float  # about 90 nits. Darker values are kept, and brighter ones are compressed.
    white: float  # 203 nits, which ITU-R BT.2408 equates with SDR's white


UNSPECIFIED = 2  # FFmpeg's code, for each colour tag
HDR_CURVES = {16: HDRCurve("PQ", 0.5, 0.58), 18: HDRCurve("HLG", 0.6, 0.75)}  # by FFmpeg's code for the transfer


def colour_tags(stream: Any) -> dict[str, int]:
    """Return those of a video stream's colour tags that are set, as FFmpeg's codes."""
    codec = stream.codec_context
    tags = {"color_trc": codec.color_trc, "color_primaries": codec.color_primaries, "colorspace": codec.colorspace}
    return {name: int(code) for name, code in tags.items() if code != UNSPECIFIED}


class _Orientation(NamedTuple):
    """What to do to a stored picture, in this order. The three give every quarter turn and mirror image."""

    transpose: bool = False
    flip_across: bool = False
    flip_down: bool = False


class Display:
    """Converts the frames of one video stream to RGB pictures. Make it once the stream's first frame is decoded.

    `container_tags` are the stream's `colour_tags` from before that, since the frames' own then take their place.
    """

    def __init__(self, stream: Any, container_tags: Mapping[str, int]) -> None:
        self._tags = {**container_tags, **colour_tags(stream)}  # PyAV 16's frames do not have them all
        self.hdr = HDR_CURVES.get(self._tags.get("color_trc", UNSPECIFIED))
        self._name = stream.container.name.removeprefix("file:")
        self._pixel_aspect = stream.sample_aspect_ratio or Fraction(1)
        self._graphs: dict[object, Any] = {}  # a stream may change its format part of the way through

    def size(self, frame: Any) -> tuple[int, int]:
        """Return the (width, height) at which a frame is shown."""
        width, height = self._with_square_pixels(frame)
        return (height, width) if _orientation(frame).transpose else (width, height)

    def picture(self, frame: Any) -> Image.Image:
        """Return a frame as it is shown."""
        import av

        try:
            return self._converted(frame)
        except av.FFmpegError as error:
            raise H3Error(
                f"FFmpeg cannot convert the colours of {self._name}, which has the format {frame.format.name} and the "
                f"colour matrix {int(frame.colorspace)} ({error.strerror}). Export it again in BT.709."
            ) from None

    def _converted(self, frame: Any) -> Image.Image:
        if filters := self._filters(frame):
            key = _source_arguments(frame), filters
            if key not in self._graphs:
                self._graphs = {key: _graph(*key)}
            self._graphs[key].push(frame)
            frame = self._graphs[key].pull()
        # PyAV 16 uses a frame's colour range only if it is passed in. It uses the frame's colour matrix only if another
        # one is asked for, and which one does not matter for RGB.
        return frame.to_image(src_color_range=frame.color_range, dst_colorspace="ITU601")

    def _with_square_pixels(self, frame: Any) -> tuple[int, int]:
        return max(1, round(frame.width * self._pixel_aspect)), frame.height

    def _filters(self, frame: Any) -> tuple[Filter, ...]:
        filters = []
        if self.hdr:
            filters += _tone_mapping(self._tags)
        width, height = self._with_square_pixels(frame)
        if width != frame.width:
            filters.append(("scale", f"w={width}:h={height}:flags=lanczos"))
        turns = ("transpose", "dir=cclock_flip"), ("hflip", ""), ("vflip", "")
        filters += [turn for turn, wanted in zip(turns, _orientation(frame), strict=True) if wanted]
        return tuple(filters)


def tone_mapped(picture: Image.Image, transfer: int, primaries: int) -> Image.Image:
    """Return a photo in SDR, given FFmpeg's codes for its colours. One that is not HDR is returned as it is."""
    if transfer not in HDR_CURVES:
        return picture
    import av

    frame = av.VideoFrame.from_image(picture)
    graph = _graph(
        _source_arguments(frame), tuple(_tone_mapping({"color_trc": transfer, "color_primaries": primaries}))
    )
    graph.push(frame)
    converted: Image.Image = graph.pull().to_image()
    return converted


def _tone_mapping(tags: Mapping[str, int]) -> list[Filter]:
    """Return the filters from HDR with these colour tags to SDR in BT.709.

    FFmpeg's colorimetric conversion keeps every colour that SDR has, but clips what is brighter than SDR's white. So
    the highlights are first rolled off towards that white. Its perceptual conversion would darken the whole picture.
    """
    curve = HDR_CURVES[tags["color_trc"]]
    knee, room = curve.knee * 65535, (curve.white - curve.knee) * 65535
    roll_off = f"'min(val,{knee})+{room}*tanh(max(val-{knee},0)/{room})'"
    return [
        ("setparams", ":".join(f"{name}={code}" for name, code in tags.items())),  # the frames may have none
        ("format", "rgb48le"),
        ("lutrgb", f"r={roll_off}:g={roll_off}:b={roll_off}"),
        ("scale", "out_primaries=bt709:out_transfer=bt709:intent=relative_colorimetric"),
        ("format", "rgb24"),
    ]


def _orientation(frame: Any) -> _Orientation:
    """Read a frame's display matrix, to the nearest quarter turn. It shows (x, y) at (a·x + c·y, b·x + d·y)."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return _Orientation()
    a, b, _, c, d = struct.unpack_from("=5i", matrix)
    if abs(b) > abs(a):
        return _Orientation(transpose=True, flip_across=c < 0, flip_down=b < 0)
    return _Orientation(flip_across=a < 0, flip_down=d < 0)


def _source_arguments(frame: Any) -> str:
    """Describe a frame's format to FFmpeg's `buffer` filter."""
    return (
        f"video_size={frame.width}x{frame.height}:pix_fmt={frame.format.name}:time_base=1/1:pixel_aspect=1/1"
        f":colorspace={int(frame.colorspace)}:range={int(frame.color_range)}"
    )


def _graph(source_arguments: str, filters: tuple[Filter, ...]) -> Any:
    import av.filter

    graph = av.filter.Graph()
    chain = ("buffer", source_arguments), *filters, ("buffersink", "")
    graph.link_nodes(*(graph.add(name, arguments) for name, arguments in chain)).configure()
    return graph
