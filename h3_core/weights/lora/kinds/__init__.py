"""The kinds of adapter beyond a plain LoRA. Each file here defines one, as a subclass of `AdapterKind`."""

import functools
import importlib
import pkgutil

from ..changes import AdapterKind


@functools.cache
def adapter_kinds() -> tuple[type[AdapterKind], ...]:
    """Return every kind that loads, in an order that is the same in all processes."""
    for module in pkgutil.iter_modules(__path__):
        importlib.import_module(f".{module.name}", __name__)
    return tuple(sorted(AdapterKind.__subclasses__(), key=lambda kind: kind.__name__))
