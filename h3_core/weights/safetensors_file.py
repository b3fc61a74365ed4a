"""Safetensors files and their shard indexes: checked from the header alone, then mapped read-only.

The safetensors package maps a file copy-on-write, which Linux refuses for a file larger than RAM plus swap and Windows
charges against the page file once per process. A read-only map costs nothing, and all ranks share its pages.
"""

import codecs
import json
import math
import mmap
import sys
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..errors import H3Error, is_integer
from ..runtime.host_memory import trim_working_set

DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}
MAX_HEADER_BYTES = 100_000_000  # the format's own limit

# Files that get mistaken for safetensors: how each begins, in lower case, and what to tell the user.
_OTHER_FILE_TYPES = (
    (b"version https://git-lfs", "a Git LFS pointer, not the weights. Run `git lfs pull`, or download the file itself"),
    (b"gguf", "a GGUF file, which only a network's weights may be. Use a .safetensors file"),
    (b"pk\x03\x04", "a pickled checkpoint, which can run code when opened. Use a .safetensors file"),
    (b"<!doctype", "a web page. Download the file again from its direct link"),
    (b"<html", "a web page. Download the file again from its direct link"),
)


@dataclass(frozen=True)
class Stored:
    """A tensor on disk: its file, its offset in bytes, its dtype and its shape."""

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

    def values(self, bytes_of: Callable[["Stored"], Tensor]) -> Tensor:
        """Return the tensor, given a function that maps a stored tensor's bytes."""
        data = bytes_of(self)
        if self.offset % self.dtype.itemsize:
            data = data.clone()  # torch cannot view misaligned bytes as a wider dtype
        return data.view(self.dtype).view(self.shape)


@dataclass(frozen=True)
class Header:
    """The tensors and metadata of one file, or of all the shards of an index."""

    tensors: dict[str, Stored]
    metadata: dict[str, str]
    settings: dict[str, Any] = field(default_factory=dict)  # what it holds in place of a config.json
    notices: tuple[str, ...] = ()  # warnings about what had to be guessed to gather the tensors


class Mapper:
    """A set of memory-mapped files. A file stays mapped for as long as the mapper or a view of the file lives."""

    def __init__(self) -> None:
        self._maps: dict[Path, tuple[mmap.mmap, Tensor]] = {}  # each file's map, and its bytes as a tensor

    def view(self, stored: Stored) -> Tensor:
        """Return a tensor as a view of its file. The view is read-only: writing to it crashes the process."""
        return stored.values(self._bytes_of) if stored.nbytes else torch.empty(stored.shape, dtype=stored.dtype)

    def _bytes_of(self, stored: Stored) -> Tensor:
        if stored.path not in self._maps:
            with stored.path.open("rb") as file:
                mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "The given buffer is not writable")
                self._maps[stored.path] = mapped, torch.frombuffer(mapped, dtype=torch.uint8)
        _, file_bytes = self._maps[stored.path]
        return file_bytes[stored.offset : stored.offset + stored.nbytes]

    def forget(self, stored: Stored) -> None:
        """Drop a tensor's pages from this process's memory. Views stay valid, and the page cache may keep the data."""
        if not stored.nbytes or stored.path not in self._maps:
            return
        mapped, file_bytes = self._maps[stored.path]
        start = stored.offset - stored.offset % mmap.PAGESIZE
        length = stored.offset + stored.nbytes - start
        if sys.platform == "win32":
            trim_working_set(file_bytes.data_ptr() + start, length)
        else:
            mapped.madvise(mmap.MADV_DONTNEED, start, length)


def file_stamp(path: Path) -> tuple[int, int] | None:
    """Return a file's size and modification time, which show whether it was replaced, or None if it is gone."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns


def parse_json(text: str | bytes, source: object, remedy: str = "Download it again") -> dict[str, Any]:
    """Parse a JSON object. `source` names it in errors, which end with `remedy`."""
    try:
        value = json.loads(text)  # given bytes, it also accepts a byte-order mark and UTF-16
    except (ValueError, RecursionError) as error:
        raise H3Error(f"{source} is not valid JSON ({error}). {remedy}.") from None
    if not isinstance(value, dict):
        raise H3Error(f"{source} should hold a JSON object. {remedy}.")
    return value


def parse_embedded_json(text: str | bytes, source: object) -> dict[str, Any]:
    """Parse a JSON object from the metadata or a tensor of a whole file, which a new download would not change."""
    return parse_json(text, source, "The tool that wrote the file put it there, so use another export")


def read_json(path: Path) -> dict[str, Any]:
    try:
        return parse_json(path.read_bytes(), path)
    except OSError as error:
        raise H3Error(f"Cannot read {path}: {error.strerror}. Check that it exists and may be read.") from None


def read_header(path: Path) -> Header:
    """Read and check one file's header. The file holds 8 bytes of length, that much JSON, and then the tensors."""
    try:
        size = path.stat().st_size
        with path.open("rb") as file:
            opening = file.read(64)
            length = int.from_bytes(opening[:8], "little")
            if opening[8:9] != b"{" or length > MAX_HEADER_BYTES:
                raise H3Error(f"{path} is {_describe_other_file(opening)}.")
            file.seek(8)
            text = file.read(length)
    except OSError as error:
        raise H3Error(f"Cannot read {path}: {error.strerror}. Check that it exists and may be read.") from None
    if len(text) < length:
        raise H3Error(f"{path} is cut short inside its header. Download it again.")
    entries = parse_json(text, f"The header of {path}")
    metadata = entries.pop("__metadata__", None)
    tensors = {name: _parse_entry(path, name, entry, 8 + length) for name, entry in entries.items()}
    needed = max((tensor.offset + tensor.nbytes for tensor in tensors.values()), default=0)
    if needed > size:
        raise H3Error(f"{path} is cut short: it has {size:,} of {needed:,} bytes. Download it again.")
    if not isinstance(metadata, dict):
        metadata = {}
    return Header(tensors, {key: str(value) for key, value in metadata.items()})


def _describe_other_file(opening: bytes) -> str:
    """Say what a file that is not safetensors seems to be, and what to do about it, from its first bytes."""
    if not opening:
        return "empty. Download it again"
    start = opening.removeprefix(codecs.BOM_UTF8).lstrip().lower()
    for magic, description in _OTHER_FILE_TYPES:
        if start.startswith(magic):
            return description
    return "not a safetensors file, whatever its name. Choose a .safetensors file"


def _parse_entry(path: Path, name: str, entry: Any, data_start: int) -> Stored:
    match entry:
        case {"dtype": str(dtype), "shape": [*shape], "data_offsets": [int(start), int(stop)]}:
            if dtype not in DTYPES:
                raise H3Error(f"{path} stores {name} as {dtype}, which H3 Pool does not read. Use a bf16 file.")
            if start >= 0 and all(is_integer(size) and 0 <= size < 2**40 for size in shape):
                stored = Stored(path, data_start + start, DTYPES[dtype], tuple(shape))
                if stored.nbytes == stop - start:
                    return stored
    raise H3Error(f"The header of {path} is damaged at {name}. Download the file again.")


def read_tensors(path: Path) -> Header:
    """Read the header of a file, or of a folder that holds either one file or an index with its shards."""
    if not path.is_dir():
        return read_header(path)
    files = sorted(path.glob("*.safetensors.index.json")) or sorted(path.glob("*.safetensors"))
    if not files:
        raise H3Error(f"{path} holds no .safetensors file. Download the weights into it.")
    if len(files) > 1:
        raise H3Error(
            f"{path} holds {files[0].name}, {files[1].name} and no single index. Name the file you mean or, if they "
            "are shards, download their .safetensors.index.json."
        )
    return _read_shards(files[0]) if files[0].suffix == ".json" else read_header(files[0])


def _read_shards(index: Path) -> Header:
    weight_map = read_json(index).get("weight_map")  # tensor name -> the shard that holds it
    if not isinstance(weight_map, dict) or not all(isinstance(shard, str) for shard in weight_map.values()):
        raise H3Error(f"{index} has no usable weight_map. Download it again.")
    shards = sorted(set(weight_map.values()))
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
    for name, shard in weight_map.items():
        if name not in headers[shard].tensors:
            raise H3Error(f"{index} puts {name} in {shard}, which lacks it. Download both again from the same release.")
    metadata = {key: value for header in headers.values() for key, value in header.metadata.items()}
    return Header({name: headers[shard].tensors[name] for name, shard in weight_map.items()}, metadata)
