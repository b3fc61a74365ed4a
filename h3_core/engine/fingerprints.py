"""Short digests of a job's inputs, by which a later run can tell whether they are still the same."""

import hashlib
import stat
from collections.abc import Sequence
from dataclasses import is_dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from ..clip import Clip
from ..errors import H3Error

DIGITS = 16
PIPE = "a pipe"  # in place of the digest of a file that cannot be read again
ORIENTATION = 0x0112  # the one EXIF tag that changes how a picture is read
# A file up to BLOCKS * BLOCK_BYTES is hashed whole. Of a larger one, such as a LoRA, that much is sampled evenly.
BLOCKS = 256
BLOCK_BYTES = 2**18


def file_fingerprint(path: Path) -> str:
    """Return the digest of a file's contents, or of those of the files in a folder."""
    try:
        if path.is_dir():
            files = sorted(file for file in path.iterdir() if file.is_file())
            return data_fingerprint([file_fingerprint(file) for file in files])
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):  # a pipe can be read only once, and the job has done that
            return PIPE
        return _sampled_digest(path, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    except OSError as error:
        raise H3Error(f"Cannot read {path}: {error.strerror}. Check its name.") from None


@lru_cache(maxsize=256)
def _sampled_digest(path: Path, size: int, *times: int) -> str:
    """Hash a file. Its `times` are there so that the cache notices a change."""
    digest = hashlib.sha256(str(size).encode())
    with path.open("rb") as file:
        for offset in range(0, size, max(BLOCK_BYTES, size // BLOCKS)):
            file.seek(offset)
            digest.update(file.read(BLOCK_BYTES))
    return digest.hexdigest()[:DIGITS]


def data_fingerprint(value: object) -> str:
    """Return the digest of a tensor, array, picture, clip, text or number, or of a collection of them."""
    digest = hashlib.sha256()
    if isinstance(value, Clip):
        # Frames that were decoded from the latents add nothing, and might have to be decoded again.
        return data_fingerprint([value.latents or value.video, value.audio])
    if isinstance(value, dict):
        return data_fingerprint(list(value.items()))
    if is_dataclass(value):
        return data_fingerprint([type(value).__name__, vars(value)])
    if isinstance(value, Tensor):
        digest.update(f"{value.dtype} {list(value.shape)}".encode())
        for row in torch.atleast_2d(value.detach()):  # one at a time, so that a long video is not copied
            digest.update(row.cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    elif isinstance(value, np.ndarray):
        digest.update(f"{value.dtype} {value.shape}".encode())
        digest.update(np.ascontiguousarray(value).data)
    elif isinstance(value, Image.Image):
        digest.update(repr((value.mode, value.size, value.getpalette(), value.getexif().get(ORIENTATION))).encode())
        digest.update(value.tobytes())
    elif isinstance(value, Sequence) and not isinstance(value, str):
        digest.update(" ".join(map(data_fingerprint, value)).encode())
    else:
        digest.update(ascii(value).encode())
    return digest.hexdigest()[:DIGITS]
