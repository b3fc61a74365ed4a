"""The script that a worker process runs.

Inside ComfyUI this package is imported under a name made from its path, and may not be installed at all, so the worker
loads it from where this file lies. `multiprocessing` is no way in: its spawn would import ComfyUI's main.py again.
"""

if __name__ == "__main__":
    import gc
    import importlib.util
    import signal
    import sys
    from pathlib import Path

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the caller, which then decides about its workers
    here = Path(__file__).resolve().parent
    sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != here]
    spec = importlib.util.spec_from_file_location("h3_core", here.parent / "__init__.py")
    assert spec is not None and spec.loader is not None
    sys.modules["h3_core"] = importlib.util.module_from_spec(spec)
    gc.disable()  # importing torch makes much that stays and no garbage, and collecting takes a fifth of its time
    spec.loader.exec_module(sys.modules["h3_core"])
    worker = importlib.import_module("h3_core.worker.main")
    gc.freeze()
    gc.enable()
    worker.main()
