"""Runs inside every test worker: logs its calls to torch.distributed, and injects the fault that a test asks for."""

import gc
import json
import os
import signal
import sys
import time
from pathlib import Path

CALLS = (
    "all_to_all all_to_all_single all_reduce all_gather all_gather_into_tensor all_gather_object broadcast "
    "broadcast_object_list reduce reduce_scatter reduce_scatter_tensor gather scatter barrier send recv "
    "batch_isend_irecv"
)


def bytes_sent(name, arguments, options):
    if name == "all_to_all_single":
        return (sum(arguments[3]) - arguments[3][options["group"].rank()]) * arguments[1].element_size()
    if name == "batch_isend_irecv":
        return arguments[0][0].tensor.nbytes
    return 0


def watch(module, name, folder):
    real, dist = getattr(module, name), sys.modules["torch.distributed"]

    def call(*arguments, **options):
        if module is dist:
            with (folder / f"{os.getpid()}.log").open("a") as log:
                print(name, bytes_sent(name, arguments, options), file=log)
        fault = json.loads((folder / "fault").read_text()) if (folder / "fault").exists() else {}
        label = "digest check" if name == "all_to_all_single" and str(arguments[0].dtype) == "torch.int32" else name
        due = (
            fault.get("call") == label and fault["times"] and dist.is_initialized() and fault["rank"] == dist.get_rank()
        )
        action = fault["action"] if due else None
        if action is not None:
            (folder / "fewer").write_text(json.dumps(fault | {"times": fault["times"] - 1}))
            (folder / "fewer").replace(folder / "fault")
        if action == "run out":
            raise sys.modules["torch"].OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")
        if action == "raise":
            raise RuntimeError("an injected fault")
        if action == "slip":
            raise TypeError("an injected mistake")
        if action == "crash":
            os.kill(os.getpid(), signal.SIGSEGV)
        while action == "hold" and json.loads((folder / "fault").read_text()):
            time.sleep(0.02)
        if isinstance(action, int | float):
            time.sleep(action)
        result = real(*arguments, **options)
        if action == "misroute" and arguments[0].dtype is sys.modules["torch"].bfloat16:
            result.wait()
            received, first = arguments[0], arguments[2][0]  # the first peer's packet lands last, or its rows do
            received.copy_(received.roll(-first if 0 < first < len(received) else len(received) // 2))
        return result

    setattr(module, name, call)


if "H3_TEST_SPY" in os.environ and sys.orig_argv[-1].endswith("boot.py"):
    gc.disable()  # as boot.py does while torch is imported; it turns it on again
    import torch.distributed

    if "H3_TEST_NO_DISTRIBUTED" in os.environ:  # as in builds of torch that leave it out
        for name in ("Store", "FileStore", "TCPStore", "ProcessGroup", "init_process_group", "new_group"):
            delattr(torch.distributed, name)
    for name in CALLS.split():
        watch(torch.distributed, name, Path(os.environ["H3_TEST_SPY"]))
    # Calls outside any exchange: of the video decoder, the transformer and the text encoder.
    for name in ("layer_norm", "rms_norm", "scaled_dot_product_attention"):
        watch(torch.nn.functional, name, Path(os.environ["H3_TEST_SPY"]))
    watch(torch.ops.aten, "_scaled_dot_product_flash_attention_for_cpu", Path(os.environ["H3_TEST_SPY"]))
