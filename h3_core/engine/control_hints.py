"""Making a ControlNet's hint for a clip: [the control video's latents | what is visible | the masked source's]."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from ..errors import H3Error
from ..geometry import CHUNK_FRAMES, PATCH, TAIL_FRAMES, ClipShape
from ..inputs.control_media import ControlMedia
from ..model.packing import video_to_tokens
from ..model.video_vae.normalisation import PIXEL_MEAN
from .controls import ResolvedControl

# From frames [T, H, W, 3] to the mean of the video VAE's posterior, on which the ControlNet was trained.
EncodeMean = Callable[[Tensor], Tensor]


def hint_tokens(control: ResolvedControl, shape: ClipShape, encode: EncodeMean, warn: Callable[..., None]) -> Tensor:
    """Return a hint with a row for each of the clip's video tokens. Channels that it has no input for are zeros."""
    if isinstance(control.hint, ControlMedia):
        hint = _encode_media(control.hint, control.network.grey_holes, shape, encode, warn)
    else:
        hint = control.hint(shape) if callable(control.hint) else control.hint
        _check_encoded(hint, control, shape)
    tokens = video_to_tokens(hint.detach())
    return F.pad(tokens, (0, control.network.hint_channels * PATCH**2 - tokens.shape[1]))


def _encode_media(
    media: ControlMedia, grey_holes: bool, shape: ClipShape, encode: EncodeMean, warn: Callable[..., None]
) -> Tensor:
    size = shape.width, shape.height
    # The VAE takes one frame or 17k+5. A clip of another length gets the start of the next longer hint.
    frames = 1 if shape.frames == 1 else shape.frames + (TAIL_FRAMES - shape.frames) % CHUNK_FRAMES
    parts = []
    if media.video:
        parts.append(encode(media.video.fitted(size, frames, warn)))
    if media.mask:
        visible = media.mask.fitted(size, frames, warn).amax(dim=3, keepdim=True) < 128  # [T, H, W, 1]
        if visible.all():
            warn("The ControlNet's mask is all black, so nothing is painted in. White marks what is to be new.")
        if media.source:
            source = media.source.fitted(size, frames, warn)
        else:
            source = torch.zeros(frames, shape.height, shape.width, 3, dtype=torch.uint8)
        masked = encode(_with_holes(source, visible, grey_holes))
        visibility = F.interpolate(visible[None, None, ..., 0].float(), masked.shape[2:], mode="trilinear")
        parts = [*(parts or [torch.zeros_like(masked)]), visibility, masked]
    return torch.cat(parts, dim=1)[:, :, : shape.latent_size[0]]


def _with_holes(source: Tensor, visible: Tensor, grey: bool) -> Tensor:
    """Blank what is not visible: black, or the colour that the VAE normalises to zero, which uint8 cannot hold."""
    if not grey:
        return source * visible
    pixels = source.float().div_(255)
    return torch.where(visible, pixels, torch.tensor(PIXEL_MEAN), out=pixels)


def _check_encoded(hint: object, control: ResolvedControl, shape: ClipShape) -> None:
    channels = sorted({control.network.sizes.video_channels, control.network.hint_channels})
    if isinstance(hint, Tensor) and any(hint.shape == (1, count, *shape.latent_size) for count in channels):
        return
    given = f"shaped {list(hint.shape)}" if isinstance(hint, Tensor) else f"{hint!r:.60}"
    wanted = ", ".join(["1", " or ".join(map(str, channels)), *map(str, shape.latent_size)])
    raise H3Error(f"A ControlNet's hint is {given}, and a clip of {shape} needs [{wanted}]. Encode it for this clip.")
