"""Finds the quantised formats. Each is a subclass of `QuantisedLinear` with `names`, in any file of this folder."""

import functools
import importlib
import inspect
import pkgutil

from .. import quant
from .linear import QuantisedLinear


@functools.cache
def layer_classes() -> dict[str, type[QuantisedLinear]]:
    """Return the class of each format, by the format's name."""
    classes: dict[str, type[QuantisedLinear]] = {}
    for file in pkgutil.iter_modules(quant.__path__):
        module = importlib.import_module(f".{file.name}", quant.__name__)
        for _, member in inspect.getmembers(module, inspect.isclass):
            if member.__module__ == module.__name__ and issubclass(member, QuantisedLinear):
                classes |= dict.fromkeys(member.names, member)
    return classes
