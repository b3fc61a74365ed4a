"""A clip's latents, and the safetensors file that holds them."""

from __future__ import annotations

import json
import os
import secrets
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .errors import H3Error, PathLike, as_path

FORMAT_KEY = "h3_pool_latents"  # in the file's metadata; its value is the format's version
FORMAT_VERSION = "1"
RECIPE_NOTE = "recipe"  # also in the file's metadata
SOUNDTRACK = "soundtrack"  # the name of a third tensor
RATE_NOTE = "soundtrack_rate"
H3_RATE = "32000"  # of a soundtrack whose file states none


class _Streams(NamedTuple):
    video: Tensor  # [1, 24, T, H/16, W/16]
    audio: Tensor  # [1, 32, 2, A]


class Latents(_Streams):
    """A clip in the two VAEs' latent spaces. T counts latent video frames, and A latent audio frames."""

    # These two are no fields, so that latents still unpack as a pair.
    recipe: dict[str, Any] | None = None  # what made them, if they are the result of a job
    soundtrack: tuple[Tensor, int] | None = None  # the samples [channels, N] and the rate of a sound that they kept

    def with_recipe(self, recipe: dict[str, Any] | None) -> Latents:
        """Return the same latents with another recipe, or with none."""
        return self._with(recipe=recipe)

    def with_soundtrack(self, soundtrack: tuple[Tensor, int] | None) -> Latents:
        """Return the same latents with the original of their sound."""
        return self._with(soundtrack=soundtrack)

    def _with(self, **changes: object) -> Latents:
        latents = Latents(*self)
        vars(latents).update(vars(self) | changes)
        return latents

    def save(self, path: PathLike, notes: Mapping[str, str] | None = None) -> Path:
        """Write one safetensors file, with the recipe, any soundtrack and `notes`, and return its path."""
        return LatentsFile(self, dict(notes or {}), {}).write(path)

    @staticmethod
    def load(path: PathLike) -> Latents:
        """Read a file that `save` wrote."""
        return LatentsFile.read(path).latents


class LatentsFile(NamedTuple):
    """Everything in a file of latents. Its tensors are named `video` and `audio`, and the extras follow them."""

    latents: Latents
    notes: dict[str, str]  # text, in the metadata
    extras: dict[str, Tensor]  # further tensors, such as a sampler's history

    def write(self, path: PathLike, partial: Path | None = None, sync: bool = True) -> Path:
        """Write the file, and return its path. An earlier file is replaced only when the new one is on the disk.

        Until then the new one is called `partial`, or by default has a random name. A file that need not outlive a
        loss of power is written sooner without `sync`.
        """
        from safetensors.torch import save

        target = as_path("The path for the latents", path)
        tensors, notes = self.extras | self.latents._asdict(), self.notes | {FORMAT_KEY: FORMAT_VERSION}
        if self.latents.recipe:
            notes.setdefault(RECIPE_NOTE, json.dumps(self.latents.recipe))
        if self.latents.soundtrack:
            tensors[SOUNDTRACK], notes[RATE_NOTE] = self.latents.soundtrack[0], str(self.latents.soundtrack[1])
        # safetensors refuses tensors that share their memory or are not contiguous.
        copies = {name: x.detach().cpu().clone(memory_format=torch.contiguous_format) for name, x in tensors.items()}
        data = save(copies, notes)
        partial = partial or target.parent / f".h3-{secrets.token_hex(4)}.partial"
        try:
            target.parent.mkdir(parents=True, exist_ok=True)
            with partial.open("wb") as file:
                file.write(data)
                if sync:
                    file.flush()
                    os.fsync(file.fileno())
            partial.replace(target)
        except OSError as error:
            raise H3Error(
                f"Cannot write the latents to {target}: {error.strerror}. Free some space, or choose another place."
            ) from None
        finally:
            with suppress(OSError):  # it has been renamed, or was never made
                partial.unlink()
        return target

    @staticmethod
    def read(path: PathLike) -> LatentsFile:
        """Read a file that `write` or `Latents.save` wrote."""
        from safetensors import SafetensorError, safe_open

        source = as_path("The path of the latents", path)
        remedy = "Give a file of latents that H3 Pool saved."
        try:
            source.open("rb").close()  # safetensors' own errors do not say why a file cannot be opened
            with safe_open(source, "pt") as file:
                notes = dict(file.metadata() or {})
                version = notes.pop(FORMAT_KEY, None)
                names = file.keys() if version == FORMAT_VERSION else []
                # The copies do not depend on the mapped file, which may be replaced later.
                tensors = {name: file.get_tensor(name).clone() for name in names}
        except OSError as error:
            raise H3Error(f"Cannot read {source}: {error.strerror or error}. {remedy}") from None
        except SafetensorError as error:
            raise H3Error(f"{source} is not a whole safetensors file ({error}). {remedy}") from None
        if version not in (None, FORMAT_VERSION):
            raise H3Error(
                f"{source} has latents in format {version:.20}, and this release reads format {FORMAT_VERSION}. "
                "Update H3 Pool."
            )
        if not tensors.keys() >= set(Latents._fields):
            raise H3Error(f"{source} holds no H3 Pool latents. {remedy}")
        latents = Latents(tensors.pop("video"), tensors.pop("audio"))
        if SOUNDTRACK in tensors and (rate := notes.pop(RATE_NOTE, H3_RATE)).isdecimal():
            latents = latents.with_soundtrack((tensors.pop(SOUNDTRACK), int(rate)))
        return LatentsFile(latents.with_recipe(_take_recipe(notes)), notes, tensors)


def _take_recipe(notes: dict[str, str]) -> dict[str, Any] | None:
    """Remove the recipe from a file's notes, and return it. A note of that name that is no JSON object stays."""
    try:
        recipe = json.loads(notes.get(RECIPE_NOTE, "null"))
    except ValueError:
        return None
    if not isinstance(recipe, dict):
        return None
    del notes[RECIPE_NOTE]
    return recipe
