"""The URIs in a request for SGLang, as local files. Nothing is fetched from a network."""

import base64
import hashlib
import mimetypes
import re
from pathlib import Path
from urllib.parse import unquote, urlsplit
from urllib.request import url2pathname

from ...errors import H3Error
from ...media.output import remedy, writable_folder

REMOTE = re.compile(r"[a-z][a-z0-9+.-]+://|//|\\\\", re.IGNORECASE)  # a scheme, or a host as Windows names one
DATA = re.compile(r"data:([^;,]*)[^,]*;base64,", re.IGNORECASE)


def local_path(uri: object, data_folder: Path) -> str:
    """Return the path that a URI stands for. The contents of a `data:` URI are saved in `data_folder`."""
    if not isinstance(uri, str) or not uri:
        raise H3Error(f"A condition's uri is {uri!r:.60}. Give a path, or a file: or data: URI.")
    scheme = uri.partition(":")[0].lower() if ":" in uri else ""
    if scheme == "data":
        return str(_save_data(uri, data_folder))
    path = _file_path(uri) if scheme == "file" else uri
    if REMOTE.match(path):
        raise H3Error(f"{uri!r:.80} is on a network, and nothing is fetched. Download it, and give the file's path.")
    return path


def _file_path(uri: str) -> str:
    try:
        parts = urlsplit(uri)
    except ValueError as error:
        raise H3Error(f"{uri!r:.80} is no valid URI: {error}. Give the file's path instead.") from None
    host = "" if parts.netloc.lower() in ("", "localhost") else f"//{parts.netloc}"
    return host + url2pathname(parts.path)


def _save_data(uri: str, folder: Path) -> Path:
    """Write the data to a file that is named by its digest. It stays, because the clip's recipe refers to it."""
    header = DATA.match(uri)
    if header is None:
        raise H3Error(f"{uri!r:.60} is not in base64. Write it like data:image/png;base64,iVBOR...")
    try:
        # Like SGLang, this takes either alphabet, with or without the padding.
        text = "".join(unquote(uri[header.end() :]).split()).rstrip("=")
        data = base64.b64decode(text + "=" * (-len(text) % 4), altchars=b"-_", validate=True)
    except ValueError:
        raise H3Error(f"The base64 of {uri!r:.60} is broken. Encode the file again.") from None
    suffix = mimetypes.guess_extension(header[1]) or ""
    path = writable_folder(folder) / f"{hashlib.sha256(data).hexdigest()[:16]}{suffix}"
    try:
        if not path.exists() or path.stat().st_size != len(data):  # a kill may have cut it short
            path.write_bytes(data)
    except OSError as error:
        raise H3Error(f"Cannot write {path}: {error.strerror}. {remedy(error.errno)}") from None
    return path
