"""GGUF files, read through the optional `gguf` package into the same `Header` as a safetensors file.

GGML quantises a tensor in blocks of consecutive values. A matrix whose rows are whole blocks stays in that form. Any
other quantised tensor is small, and is dequantised when it is read.
"""

import functools
import importlib
import json
import math
import re
import struct
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..errors import H3Error
from .safetensors_file import DTYPES, Header, Stored, file_stamp, read_header

MAGIC = b"GGUF"
_SPLIT_NAME = re.compile(r"(.*)-\d{5}-of-(\d{5})\.gguf")  # as llama.cpp names the pieces of a large file
_TRUE_SHAPE = "comfy.gguf.orig_shape."  # ComfyUI-GGUF's converter reshapes a tensor to fit the blocks, and notes this
_LONGEST_LIST = 1024  # longer ones in the metadata are a tokenizer's


@dataclass(frozen=True)
class GGMLBlocks(Stored):
    """A quantised matrix as its bytes, [rows, bytes in a row]."""

    ggml_type: str


@dataclass(frozen=True)
class _DequantisedOnRead(Stored):
    ggml_type: str
    stored_bytes: int

    @property
    def nbytes(self) -> int:
        return self.stored_bytes

    def values(self, bytes_of: Callable[[Stored], Tensor]) -> Tensor:
        return dequantise_on_host(bytes_of(self), self.ggml_type).view(self.shape)


def is_gguf(path: Path) -> bool:
    """Return whether a path is a GGUF file, whatever its name."""
    try:
        with path.open("rb") as file:
            return file.read(len(MAGIC)) == MAGIC
    except OSError:  # a folder, or a file whose trouble the safetensors reader explains
        return False


def block_sizes(ggml_type: str) -> tuple[int, int]:
    """Return how many values and how many bytes a block of this type has."""
    gguf = importlib.import_module("gguf")
    values, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[ggml_type]]
    return values, size


def dequantise_on_host(blocks: Tensor, ggml_type: str) -> Tensor:
    """Turn bytes [..., whole blocks] into float32 values, with the `gguf` package."""
    gguf = importlib.import_module("gguf")
    return torch.from_numpy(gguf.dequantize(blocks.cpu().numpy(), gguf.GGMLQuantizationType[ggml_type]))


def read_gguf(path: Path) -> Header:
    """Read the header of a GGUF file, and of its other pieces if it was split. Metadata other than text is JSON."""
    pieces = [path]
    if split := _SPLIT_NAME.fullmatch(path.name):
        stem, count = split.groups()
        pieces = [path.with_name(f"{stem}-{index + 1:05}-of-{count}.gguf") for index in range(int(count))]
        if missing := [piece for piece in pieces if not piece.is_file()]:
            raise H3Error(f"{path} is one of {len(pieces)} pieces, and {missing[0].name} is missing. Download it too.")
    headers = [_read_piece(piece, file_stamp(piece)) for piece in pieces]
    tensors = {name: stored for header in headers for name, stored in header.tensors.items()}
    return Header(tensors, {key: value for header in headers for key, value in header.metadata.items()})


@functools.lru_cache(8)
def _read_piece(path: Path, stamp: object) -> Header:
    if not is_gguf(path):
        read_header(path)  # which names a web page or a Git LFS pointer for what it is
        raise H3Error(f"{path} is a safetensors file, whatever its name. Give a GGUF file.")
    try:
        gguf = importlib.import_module("gguf")
    except ImportError:
        raise H3Error(
            f'{path} is a GGUF file, which needs the gguf package. Run: "{sys.executable}" -m pip install gguf'
        ) from None
    try:
        reader = _reader_class(gguf)(path)
        fields = {key: field.contents() for key, field in reader.fields.items() if field.data}
    except OSError as error:
        raise H3Error(f"Cannot read {path}: {error.strerror}. Check that it exists and may be read.") from None
    except EOFError as error:
        raise H3Error(f"{path} is cut short: {error}. Download it again.") from None
    except (ValueError, KeyError, IndexError, OverflowError, AttributeError) as error:
        raise H3Error(
            f"{path} is a GGUF file that the gguf package does not understand ({error}). Update that package, or use "
            "another quantisation."
        ) from None
    if reader.byte_order != "I":
        raise H3Error(f"{path} is for big-endian machines. Use the ordinary GGUF file.")
    tensors = {tensor.name: _stored(path, tensor, fields.get(_TRUE_SHAPE + tensor.name)) for tensor in reader.tensors}
    metadata = {key: value if isinstance(value, str) else json.dumps(value) for key, value in fields.items()}
    return Header(tensors, metadata)


def _reader_class(gguf: Any) -> Any:
    class Reader(gguf.GGUFReader):
        """It tells a truncated file from an unknown one, and steps over the tokenizer, which takes long to parse."""

        def _get(self, offset: int, dtype: Any, count: int = 1, *others: Any, **named: Any) -> Any:
            self._require_bytes(offset + int(count) * dtype().itemsize)
            return super()._get(offset, dtype, count, *others, **named)

        def _require_bytes(self, count: int) -> None:
            if count > len(self.data):
                raise EOFError(f"it has {len(self.data):,} bytes, and needs at least {count:,}")

        def _get_field_parts(self, offset: int, value_type: int) -> Any:
            if value_type == gguf.GGUFValueType.ARRAY:
                self._require_bytes(offset + 12)
                item_type, length = struct.unpack_from("<IQ", self.data, offset)
                if length > _LONGEST_LIST:
                    return self._end_of_list(offset + 12, item_type, length) - offset, [], [], []
            return super()._get_field_parts(offset, value_type)

        def _end_of_list(self, offset: int, item_type: int, length: int) -> int:
            if item_type != gguf.GGUFValueType.STRING:
                return offset + length * int(self.gguf_scalar_to_np[item_type]().itemsize)
            for _ in range(length):
                self._require_bytes(offset + 8)
                offset += 8 + struct.unpack_from("<Q", self.data, offset)[0]
            return offset

    return Reader


def _stored(path: Path, tensor: Any, true_shape: Any) -> Stored:
    shape = tuple(reversed(tensor.shape.tolist()))  # GGML lists the innermost axis first
    if isinstance(true_shape, list):
        if not all(isinstance(side, int) for side in true_shape) or math.prod(true_shape) != math.prod(shape):
            raise H3Error(f"{path} notes a shape for {tensor.name} that does not fit it. Use another conversion.")
        shape = tuple(true_shape)
    ggml_type, offset = tensor.tensor_type.name, int(tensor.data_offset)
    if ggml_type in DTYPES:
        return Stored(path, offset, DTYPES[ggml_type], shape)
    block_values, block_bytes = block_sizes(ggml_type)
    _require_dequantiser(path, ggml_type)
    if len(shape) == 2 and shape[1] % block_values == 0 and tensor.name.endswith(".weight"):
        return GGMLBlocks(path, offset, torch.uint8, (shape[0], shape[1] // block_values * block_bytes), ggml_type)
    return _DequantisedOnRead(path, offset, torch.float32, shape, ggml_type, int(tensor.n_bytes))


@functools.cache
def _require_dequantiser(path: Path, ggml_type: str) -> None:
    try:
        dequantise_on_host(torch.zeros(block_sizes(ggml_type)[1], dtype=torch.uint8), ggml_type)
    except NotImplementedError:
        raise H3Error(
            f"{path} is quantised as {ggml_type}, which the gguf package cannot dequantise. Update that package, or "
            "use another quantisation, such as Q4_K."
        ) from None
