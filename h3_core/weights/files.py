"""Reads the header of a network's weights, in whichever container they are."""

import re
from pathlib import Path

from .gguf_file import is_gguf, read_gguf
from .gguf_text_encoder import VISION_FILE_MARK, as_text_encoder
from .safetensors_file import Header, read_tensors

SUFFIXES = (".safetensors", ".gguf")


def is_main_file(name: str) -> bool:
    """Return whether a file's name is one to offer as a network. Vision files and later pieces are found from it."""
    name = Path(name).name.lower()
    if name.startswith("._"):  # macOS puts one beside each file that it copies to another system's disk
        return False
    if name.endswith(".gguf"):
        return VISION_FILE_MARK not in name and not re.search(r"-(?!00001)\d{5}-of-\d{5}\.gguf$", name)
    return name.endswith(SUFFIXES)


def read_weights(path: Path) -> Header:
    """Read the header of a safetensors file, a folder of them, or a GGUF file with any others that belong to it."""
    return as_text_encoder(path, read_gguf(path)) if is_gguf(path) else read_tensors(path)
