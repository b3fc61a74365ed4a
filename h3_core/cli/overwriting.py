"""Refusing an output that would replace an input, as it easily does when both have a command's default name."""

import argparse
import os
from collections.abc import Iterator
from dataclasses import is_dataclass

from ..errors import H3Error, as_path

OUTPUT_FLAGS = {"output": "--output", "save_latents": "--save-latents"}


def refuse_replacing_input(arguments: argparse.Namespace, *inputs: object) -> None:
    """Raise if the command would write to one of the files that `inputs` name, at any depth."""
    for name, flag in OUTPUT_FLAGS.items():
        given = vars(arguments).get(name)
        if given is None or not (target := as_path(flag, given)).exists():
            continue
        for path in _paths_in(inputs):
            if os.path.exists(path) and os.path.samefile(path, target):
                raise H3Error(f"The output would replace {target}, which it starts from. Give {flag} another name.")


def _paths_in(value: object) -> Iterator[str]:
    if isinstance(value, (str, os.PathLike)):
        yield os.path.expanduser(value)
    elif is_dataclass(value):
        yield from _paths_in(list(vars(value).values()))
    elif isinstance(value, (list, tuple)):
        for item in value:
            yield from _paths_in(item)
