"""Safetensors files and their shard indexes: checked from the header alone, then mapped read-only.

The safetensors package maps a file copy-on-write, which Linux refuses for a file larger than RAM plus swap and Windows
charges against the page file once per process. A read-only map costs nothing, and all ranks share its pages.
"""

import json
import math
import mmap
import sys
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..errors import H3Error
from ..runtime.host_memory import trim_working_set

DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}
MAX_HEADER_BYTES = 100_000_000  # the format's own limit

_IMPOSTORS = (
    (b"version https://git-lfs", "a Git LFS pointer, not the weights. Run `git lfs pull`, or download the file itself"),
    (b"gguf", "a GGUF file, which H3 Pool does not read. Use a .safetensors file"),
    (b"pk\x03\x04", "a pickled checkpoint, which can run code when opened. Use a .safetensors file"),
    (b"<!doctype", "a web page. Download the file again from its direct link"),
    (b"<html", "a web page. Download the file again from its direct link"),
)


@dataclass(frozen=True)
class Stored:
    """Where one tensor lies."""

    path: Path
    offset: int
    dtype: torch.dtype
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def first_bytes(self, count: int) -> bytes:
        with self.path.open("rb") as file:
            file.seek(self.offset)
            return file.read(min(count, self.nbytes))


@dataclass(frozen=True)
class Header:
    tensors: dict[str, Stored]
    metadata: dict[str, str]


class Mapper:
    """Gives stored tensors as views of their files. A file stays mapped while the mapper or a view of it lives."""

    def __init__(self) -> None:
        self._maps: dict[Path, tuple[mmap.mmap, Tensor]] = {}

    def view(self, stored: Stored) -> Tensor:
        """Read-only: writing to the result ends the process."""
        if not stored.nbytes:
            return torch.empty(stored.shape, dtype=stored.dtype)
        if stored.path not in self._maps:
            with stored.path.open("rb") as file:
                mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "The given buffer is not writable")
                self._maps[stored.path] = mapped, torch.frombuffer(mapped, dtype=torch.uint8)
        data = self._maps[stored.path][1][stored.offset : stored.offset + stored.nbytes]
        return (data.clone() if stored.offset % stored.dtype.itemsize else data).view(stored.dtype).view(stored.shape)

    def forget(self, stored: Stored) -> None:
        """Stop counting a tensor as this process's memory. Views stay valid, and the page cache may keep the data."""
        if not stored.nbytes or stored.path not in self._maps:
            return
        mapped, data = self._maps[stored.path]
        start = stored.offset - stored.offset % mmap.PAGESIZE
        length = stored.offset + stored.nbytes - start
        if sys.platform == "win32":
            trim_working_set(data.data_ptr() + start, length)
        else:
            mapped.madvise(mmap.MADV_DONTNEED, start, length)


def file_stamp(path: Path) -> tuple[int, int] | None:
    """Changes when the file is replaced or removed."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns


def parse_json(text: str | bytes, source: object) -> dict[str, Any]:
    try:
        value = json.loads(text)  # given bytes, it also accepts a byte-order mark and UTF-16
    except (ValueError, RecursionError) as error:
        raise H3Error(f"{source} is not valid JSON ({error}). Download it again.") from None
    if not isinstance(value, dict):
        raise H3Error(f"{source} should hold a JSON object. Download it again.")
    return value


def read_json(path: Path) -> dict[str, Any]:
    try:
        return parse_json(path.read_bytes(), path)
    except OSError as error:
        raise H3Error(f"Cannot read {path}: {error.strerror}. Check that it exists and may be read.") from None


def read_header(path: Path) -> Header:
    try:
        size = path.stat().st_size
        with path.open("rb") as file:
            opening = file.read(64)
            length = int.from_bytes(opening[:8], "little")
            if opening[8:9] != b"{" or length > MAX_HEADER_BYTES:
                raise H3Error(f"{path} is {_impostor(opening)}.")
            file.seek(8)
            text = file.read(length)
    except OSError as error:
        raise H3Error(f"Cannot read {path}: {error.strerror}. Check that it exists and may be read.") from None
    if len(text) < length:
        raise H3Error(f"{path} is cut short inside its header. Download it again.")
    entries = parse_json(text, f"The header of {path}")
    metadata = entries.pop("__metadata__", None)
    tensors = {name: _stored(path, name, entry, 8 + length) for name, entry in entries.items()}
    if (needed := max((tensor.offset + tensor.nbytes for tensor in tensors.values()), default=0)) > size:
        raise H3Error(f"{path} is cut short: it has {size:,} of {needed:,} bytes. Download it again.")
    return Header(tensors, {key: str(value) for key, value in metadata.items()} if isinstance(metadata, dict) else {})


def _impostor(opening: bytes) -> str:
    start = opening.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    unknown = "not a safetensors file. Choose a .safetensors file, or download it again"
    return next((problem for sign, problem in _IMPOSTORS if start.startswith(sign)), unknown)


def _stored(path: Path, name: str, entry: Any, data_start: int) -> Stored:
    match entry:
        case {"dtype": str(dtype), "shape": [*shape], "data_offsets": [int(start), int(stop)]}:
            if dtype not in DTYPES:
                raise H3Error(f"{path} stores {name} as {dtype}, which H3 Pool does not read. Use a bf16 file.")
            if start >= 0 and all(type(side) is int and 0 <= side < 2**40 for side in shape):
                stored = Stored(path, data_start + start, DTYPES[dtype], tuple(shape))
                if stored.nbytes == stop - start:
                    return stored
    raise H3Error(f"The header of {path} is damaged at {name}. Download the file again.")


def read_tensors(path: Path) -> Header:
    """All tensors of a file, or of a folder that holds one file or an index with its shards."""
    if not path.is_dir():
        return read_header(path)
    found = sorted(path.glob("*.safetensors.index.json")) or sorted(path.glob("*.safetensors"))
    if not found:
        raise H3Error(f"{path} holds no .safetensors file. Download the weights into it.")
    if len(found) > 1:
        raise H3Error(
            f"{path} holds {found[0].name}, {found[1].name} and no single index. Name the file you mean or, if they "
            "are shards, download their .safetensors.index.json."
        )
    return _read_shards(found[0]) if found[0].suffix == ".json" else read_header(found[0])


def _read_shards(index: Path) -> Header:
    homes = read_json(index).get("weight_map")
    if not isinstance(homes, dict) or not all(isinstance(shard, str) for shard in homes.values()):
        raise H3Error(f"{index} has no usable weight_map. Download it again.")
    shards = sorted(set(homes.values()))
    if strays := [shard for shard in shards if any(mark in shard for mark in "/\\:\0")]:
        raise H3Error(
            f"{index} names {strays[0]!r}, which is outside its folder. Download it again from a source you trust."
        )
    if missing := [shard for shard in shards if not (index.parent / shard).is_file()]:
        raise H3Error(
            f"{index.parent} lacks {len(missing)} of its {len(shards)} shards, starting with {missing[0]}. Finish the "
            "download."
        )
    headers = {shard: read_header(index.parent / shard) for shard in shards}
    for name, shard in homes.items():
        if name not in headers[shard].tensors:
            raise H3Error(f"{index} puts {name} in {shard}, which lacks it. Download both again from the same release.")
    metadata = {key: value for header in headers.values() for key, value in header.metadata.items()}
    return Header({name: headers[shard].tensors[name] for name, shard in homes.items()}, metadata)
