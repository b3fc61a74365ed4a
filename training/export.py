"""Turning the trained networks into the file that ships: H3's own names and shapes, in float16 and compressed."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from h3_core.checkpoint.demo import COLOURS

from .audio_vae import LATENT_CHANNELS as AUDIO_CHANNELS
from .official_names import DIT_NAMES, VAE_NAMES, to_native
from .transformer import FREQUENCIES, HEAD_DIM, HEADS
from .video_vae import DECODER_HEADS
from .video_vae import LATENT_CHANNELS as VIDEO_CHANNELS

FORMAT_VERSION = 1
WIDE_HEAD_DIM = 128
WIDE_FREQUENCIES = 16

State = Mapping[str, Tensor]


def widened(narrow: State) -> dict[str, Tensor]:
    """Return a transformer of the demo's full shapes that computes exactly what the narrow one does.

    Each narrow channel of a head goes where RoPE turns it at the same frequency, and all new channels are zero.
    """
    turned = [WIDE_FREQUENCIES * part + index for part in range(6) for index in FREQUENCIES]  # two halves of three axes
    places = torch.tensor([*turned, *range(6 * WIDE_FREQUENCIES, WIDE_HEAD_DIM)][:HEAD_DIM])

    def spread(x: Tensor) -> Tensor:
        """Widen the first axis, which has whole heads."""
        heads = x.unflatten(0, (-1, HEAD_DIM))
        return heads.new_zeros(len(heads), WIDE_HEAD_DIM, *x.shape[1:]).index_copy(1, places, heads).flatten(0, 1)

    # Doubling q and k keeps their mean square. Normalised, they are then twice as large, and attention's own scale is
    # half, so the norms' weights take back the remaining factor of two.
    wide = dict(narrow)
    for name, x in narrow.items():
        if name.endswith(("to_q.weight", "to_k.weight")):
            wide[name] = 2 * spread(x)
        elif name.endswith("to_v.weight"):
            wide[name] = spread(x)
        elif name.endswith("to_out.0.weight"):
            wide[name] = spread(x.T).T
        elif name.endswith(("norm_q.weight", "norm_k.weight")):
            wide[name] = spread(x) / 2**0.5
    for stream, channels in (("", 4 * VIDEO_CHANNELS), ("audio_", AUDIO_CHANNELS)):
        unused = channels - len(narrow[f"{stream}proj_out.bias"])
        wide[f"{stream}proj_in.weight"] = F.pad(narrow[f"{stream}proj_in.weight"], (0, unused))
        wide[f"{stream}proj_out.weight"] = F.pad(narrow[f"{stream}proj_out.weight"], (0, 0, 0, unused))
        wide[f"{stream}proj_out.bias"] = F.pad(narrow[f"{stream}proj_out.bias"], (0, unused))
    return wide


def write(networks: Mapping[str, State], path: Path) -> None:
    """Write one .npz file, whose keys are a network's folder, a slash and a tensor's name."""
    transformer = dict(networks["transformer"])
    words = dict(zip(COLOURS, transformer.pop("prompts.colours"), strict=True))
    folders = {
        "words": words | {"": transformer.pop("prompts.other")},
        "transformer": to_native(widened(transformer), DIT_NAMES, HEADS),
        "video_vae": to_native({**networks["video_encoder"], **networks["video_decoder"]}, VAE_NAMES, DECODER_HEADS),
        "audio_vae": {**networks["audio_encoder"], **networks["audio_decoder"]},
    }
    arrays = {f"{folder}/{name}": x.half().numpy() for folder, state in folders.items() for name, x in state.items()}
    np.savez_compressed(path, allow_pickle=False, version=np.array(FORMAT_VERSION), **arrays)
