"""`embedding:NAME` in a prompt, which stands for saved vectors that take the place of token embeddings."""

import difflib
import re
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from ..errors import H3Error

# A mention starts the prompt or follows white space. Its name ends at white space, or where a label or tag begins.
MENTION = re.compile(r"(?<!\S)embedding:([^\s<\[]+)")
SUFFIXES = (".safetensors", ".pt", ".bin")
KEY = "qwen3vl_32b"  # ComfyUI's name for H3's text encoder


def with_embeddings(prompt: str, folders: Sequence[Path], width: int) -> tuple[str | Tensor, ...]:
    """Split a prompt into its text and the vectors, [n, width], of the embeddings that it mentions.

    As in ComfyUI, the text after a mention has its white space collapsed, and a comma after a name is text.
    """
    first, *rest = MENTION.split(prompt)
    pieces: list[str | Tensor] = [first]
    for mention, text in zip(rest[::2], rest[1::2], strict=True):
        name = mention.rstrip(",")
        commas = mention[len(name) :]
        text = " ".join(text.split())
        pieces += [_read(_find(name, folders), width), f"{commas} {text}" if commas else text]
    return tuple(piece for piece in pieces if isinstance(piece, Tensor) or piece)


def _find(name: str, folders: Sequence[Path]) -> Path:
    """Return the file called `name`, with or without its suffix, in one of the folders or below it.

    The name is only ever compared with the files that are there, so a prompt cannot reach any other file.
    """
    files = [path for folder in folders for path in sorted(folder.rglob("*")) if path.suffix.lower() in SUFFIXES]
    ending = "/" + name.replace("\\", "/")
    for suffix in ("", *SUFFIXES):
        if matches := [path for path in files if path.as_posix().endswith(ending + suffix)]:
            return min(matches, key=lambda path: len(path.parts))
    if not folders:
        raise H3Error(
            f"The prompt asks for embedding:{name}, but there is no folder of embeddings. Set embeddings to the folder "
            "that holds it, or remove it from the prompt."
        )
    similar = difflib.get_close_matches(name, [path.stem for path in files], n=1)
    remedy = f"Did you mean embedding:{similar[0]}?" if similar else "Put it there, or remove it from the prompt."
    raise H3Error(f"The prompt asks for embedding:{name}, which is not in {' or '.join(map(str, folders))}. {remedy}")


def _read(path: Path, width: int) -> Tensor:
    """Return an embedding file's vectors: those under `KEY`, or else its first tensor."""
    from safetensors.torch import load_file

    try:
        is_safetensors = path.suffix.lower() == ".safetensors"
        saved = load_file(path) if is_safetensors else torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # both libraries raise many kinds of error for a file that is not theirs
        raise H3Error(
            f"The embedding {path} does not load ({error!s:.200}). Use a whole .safetensors or .pt file."
        ) from None
    if isinstance(saved, dict):
        saved = saved.get("string_to_param", saved)  # where textual inversion's trainers put them
    vectors = saved.get(KEY, next(iter(saved.values()), None)) if isinstance(saved, dict) else saved
    if not isinstance(vectors, Tensor) or vectors.ndim not in (1, 2) or not vectors.numel():
        raise H3Error(f"The embedding {path} holds no vectors. Use an embedding that was made for H3.")
    if vectors.shape[-1] != width:
        raise H3Error(
            f"The embedding {path} has vectors of {vectors.shape[-1]} values, and this text encoder takes {width}. Use "
            "an embedding that was made for H3."
        )
    if not vectors.float().isfinite().all():
        raise H3Error(f"The embedding {path} holds NaN or infinity. Train it again, or use another.")
    return vectors.detach().to(torch.float32, copy=True).reshape(-1, width)
