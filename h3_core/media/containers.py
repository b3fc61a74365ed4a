"""Opening a video or audio file with PyAV."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ..errors import H3Error, as_path


@contextmanager
def opened(path: str | os.PathLike[str]) -> Iterator[Any]:
    """Open a file as a PyAV container, and turn any failure to read it into an H3Error.

    Only local files are allowed. FFmpeg would otherwise take a URL for a name, and follow the URLs in a playlist.
    """
    import av

    file = as_path("A video's or sound's path", path).absolute()
    # A file's tags need not be UTF-8. PyAV 19 accepts such tags by itself, and no longer has this argument.
    lenient: dict[str, Any] = {"metadata_errors": "ignore"} if int(av.__version__.partition(".")[0]) < 19 else {}
    try:
        with av.open(f"file:{file}", options={"protocol_whitelist": "file"}, **lenient) as container:
            yield container
    except (av.FFmpegError, OSError) as error:
        raise H3Error(f"Cannot read {file}: {error.strerror}. Give a whole video or sound file.") from None
