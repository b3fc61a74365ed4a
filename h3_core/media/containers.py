"""Opening a video or sound file."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ..errors import H3Error


@contextmanager
def opened(path: str | os.PathLike[str]) -> Iterator[Any]:
    """Only ever a local file: FFmpeg would also take a URL for a name, and follow those in a playlist."""
    import av

    file = Path(path).expanduser().absolute()
    # Tags need not be UTF-8. PyAV 19 takes any, and has dropped the argument.
    lenient: dict[str, Any] = {"metadata_errors": "ignore"} if int(av.__version__.partition(".")[0]) < 19 else {}
    try:
        with av.open(f"file:{file}", options={"protocol_whitelist": "file"}, **lenient) as container:
            yield container
    except (av.FFmpegError, OSError) as error:
        raise H3Error(f"Cannot read {file}: {error.strerror}. Give a whole video or sound file.") from None
