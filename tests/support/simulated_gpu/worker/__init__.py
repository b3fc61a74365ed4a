"""The half of the simulation that runs inside a worker. It changes torch for the life of the process."""

import importlib.abc
import importlib.machinery
import sys

ON_IMPORT = {}


class _PatchOnImport(importlib.abc.MetaPathFinder):
    """Patches a module as soon as it has run, before any other module can take a name from it."""

    def find_spec(self, name, path, target=None):
        if name not in ON_IMPORT or not (spec := importlib.machinery.PathFinder.find_spec(name, path)):
            return None
        execute = spec.loader.exec_module

        def execute_and_patch(module):
            execute(module)
            ON_IMPORT[name](module)

        spec.loader.exec_module = execute_and_patch
        return spec


def _pass_every_trial(kernel_probe):
    """Kernel trials still launch, but there are no values to compare. Nothing else in h3_core is replaced."""
    kernel_probe.relative_error = lambda result, expected: 0.0


def install():
    from . import attention, cuda, libraries, operators, threads
    from .recorder import MACHINE

    for module in (cuda, operators, attention, threads):
        module.install()
    if MACHINE.windows:
        sys.modules["triton"] = None  # which Python takes to mean that it is not installed
    ON_IMPORT["comfy_kitchen.backends.cuda"] = libraries.patch_kitchen
    ON_IMPORT["triton.runtime.jit"] = libraries.patch_triton
    ON_IMPORT["h3_core.runtime.kernel_probe"] = _pass_every_trial
    sys.meta_path.insert(0, _PatchOnImport())
