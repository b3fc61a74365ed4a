"""A clip's inputs: keyframes, which it shows at given frames, its other conditions, and what an edit starts from."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from PIL import Image
from torch import Tensor

from ..errors import H3Error, whole_number
from ..geometry import MAX_FRAMES, ClipShape, resolve_shape, still_shape
from ..media.images import Picture, cropped, resized, rgb
from ..media.video import Poll
from .clips import AnyClip, FittedClip, open_clip
from .continuation import Continuation, fit_continuation
from .control import Control
from .control_media import ControlMedia
from .default_shape import with_length_of, with_size_of
from .masks import AnyMask, fit_mask
from .references import PreparedReference, Reference, fit_references
from .soundtrack import AnySound, Soundtrack, fit_soundtrack, is_of_source, open_soundtrack, soundtrack_of
from .source import LONGEST_COUNTED, fit_source


@dataclass(frozen=True, eq=False)
class Keyframe:
    """A picture that the clip shows at `frame`. Negative frames count from the end.

    `image` is a PIL image, a path, or a tensor [H, W], [H, W, C] or [1, H, W, C] in 0..1.
    """

    image: Picture
    frame: int = 0


Condition = Keyframe | Reference | Continuation
ConditionT = TypeVar("ConditionT", Keyframe, Reference, Continuation)


@dataclass(frozen=True)
class PreparedInputs:
    """A clip's shape, and everything that it is made from, fitted to that shape."""

    shape: ClipShape
    keyframes: dict[int, Tensor]  # uint8 [H, W, 3] by frame, in time order
    references: tuple[PreparedReference, ...]
    continuation: FittedClip | None = None
    source: FittedClip | None = None
    mask: Tensor | None = None  # over the video latents, [T, h, w]; 1 is generated anew
    soundtrack: Soundtrack | None = None
    keeps_source_sound: bool = False  # `soundtrack` is then None if that sound exists only as latents
    notices: tuple[str, ...] = ()  # about what fitting changed

    @property
    def pins_sound(self) -> bool:
        return self.keeps_source_sound or self.soundtrack is not None


def prepare_inputs(
    conditions: Iterable[Condition] | None,
    poll: Poll = lambda: None,
    *,
    source: AnyClip | None = None,
    mask: AnyMask | None = None,
    soundtrack: AnySound | None = None,
    controls: object = None,
    still: bool = False,
    **size: Any,
) -> PreparedInputs:
    """Resolve the clip's shape from `size`, the arguments of `resolve_shape`, and load its inputs to fit it.

    What `size` leaves open follows the source, the clip that is continued, the earliest keyframe, the soundtrack and
    the first of the `controls`, whose hints the session fits for itself.
    """
    given = _listed(conditions)
    keyframes = load_keyframes(_of_kind(given, Keyframe))
    continuation = _only_continuation(given)
    continued = open_clip("the clip to continue", continuation.clip, poll) if continuation else None
    edited = None if source is None else open_clip("the source", source, poll, LONGEST_COUNTED)
    keeps_source_sound = is_of_source(soundtrack)
    sound = None if soundtrack is None or keeps_source_sound else open_soundtrack(soundtrack)
    if mask is not None and edited is None:
        raise H3Error("There is a mask, but no source for it to keep parts of. Give a source too.")

    notices: list[str] = []
    hint = _first_hint(controls)
    size = with_size_of(edited or continued, size, leading_size(keyframes) or (hint.size if hint else None), still)
    shape = still_shape(**size) if still else resolve_shape(**with_length_of(edited, sound, hint, size))
    pictures = len(keyframes) + (continued is not None) + (edited is not None)
    references = fit_references(_of_kind(given, Reference), shape, poll, pictures)
    inputs = PreparedInputs(shape, fit_keyframes(keyframes, shape), references, keeps_source_sound=keeps_source_sound)
    if continuation and continued:
        inputs = replace(inputs, continuation=fit_continuation(continued, continuation.frames, shape, poll, notices))
        _refuse_keyframes_in_overlap(inputs.keyframes, continuation.frames)
    if edited and mask is not None:
        inputs = replace(inputs, mask=fit_mask(mask, edited, shape, poll))
    if keeps_source_sound:
        inputs = replace(inputs, soundtrack=soundtrack_of(edited, shape))
    elif sound:
        inputs = replace(inputs, soundtrack=fit_soundtrack(sound, shape, notices))
    if edited:
        inputs = replace(inputs, source=fit_source(edited, shape, poll, notices))
    return replace(inputs, notices=(*notices, *(notice for reference in references for notice in reference.notices)))


def _listed(conditions: Iterable[Condition] | None) -> list[Condition]:
    if conditions is None:
        return []
    given = list(conditions) if isinstance(conditions, Iterable) else [conditions]
    if not all(isinstance(condition, Condition) for condition in given):
        raise H3Error(
            "conditions must be a list of Keyframe, Reference and Continuation, like [Keyframe(image, frame=0)]."
        )
    return given


def _of_kind(conditions: Sequence[Condition], kind: type[ConditionT]) -> list[ConditionT]:
    return [condition for condition in conditions if isinstance(condition, kind)]


def _first_hint(controls: object) -> ControlMedia | None:
    """Open the media of the first ControlNet that is switched on. The sampling settings refuse what is no Control."""
    given = controls if isinstance(controls, Iterable) else [controls]
    return next((ControlMedia(control) for control in given if isinstance(control, Control) and control.strength), None)


def _only_continuation(conditions: Sequence[Condition]) -> Continuation | None:
    continuations = _of_kind(conditions, Continuation)
    if len(continuations) > 1:
        raise H3Error(f"There are {len(continuations)} continuations, and a clip can continue only one. Keep one.")
    return next(iter(continuations), None)


def _refuse_keyframes_in_overlap(keyframes: Iterable[int], overlap: int) -> None:
    if (earliest := min(keyframes, default=overlap)) < overlap:
        raise H3Error(
            f"A keyframe is at frame {earliest}, but the first {overlap} frames come from the clip that is continued. "
            f"Move it to frame {overlap} or later, or remove it."
        )


def load_keyframes(keyframes: Iterable[Keyframe]) -> list[tuple[int, Image.Image]]:
    """Check and read each keyframe, and return its frame number with its RGB image."""
    return [
        (whole_number("A keyframe's frame", keyframe.frame, -MAX_FRAMES, MAX_FRAMES), rgb(keyframe.image))
        for keyframe in keyframes
    ]


def leading_size(keyframes: Sequence[tuple[int, Image.Image]]) -> tuple[int, int] | None:
    """Return the (width, height) of the earliest keyframe, which an automatic aspect ratio follows."""
    if not keyframes:
        return None
    # The clip's length is not known yet, so frames that count from the end are taken to come after all others.
    from_start = [keyframe for keyframe in keyframes if keyframe[0] >= 0]
    _, image = min(from_start or keyframes, key=lambda keyframe: keyframe[0])
    return image.size


def fit_keyframes(keyframes: Sequence[tuple[int, Image.Image]], shape: ClipShape) -> dict[int, Tensor]:
    """Resize the keyframes to the clip, and return uint8 [H, W, 3] by frame, in time order.

    The earliest is stretched to the clip's size, and the others are scaled and cropped to it.
    """
    by_frame: dict[int, Image.Image] = {}
    for frame, image in keyframes:
        if not -shape.frames <= frame < shape.frames:
            raise H3Error(
                f"A keyframe is at frame {frame}, but the clip has {shape.frames} frames. Use 0 to "
                f"{shape.frames - 1}, or -1 for the last."
            )
        position = frame % shape.frames
        if position in by_frame:
            raise H3Error(f"Two keyframes are at frame {position}. Move one, for instance to -1, the last frame.")
        by_frame[position] = image
    fitted: dict[int, Tensor] = {}
    for position, image in sorted(by_frame.items()):
        fit = resized if position == min(by_frame) else cropped
        fitted[position] = fit(image, (shape.width, shape.height))
    return fitted
