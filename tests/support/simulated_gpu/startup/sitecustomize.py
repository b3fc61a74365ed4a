"""Python runs this as it starts. In a worker of a simulated machine, it puts the simulated GPU in place."""

import gc
import os
import sys

if "H3_SIMULATED_GPU" in os.environ and sys.orig_argv[-1].endswith("boot.py"):
    gc.disable()  # as boot.py does while torch is imported; it turns it on again
    from support.simulated_gpu import worker

    worker.install()
