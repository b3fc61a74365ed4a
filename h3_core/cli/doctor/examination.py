"""Runs the doctor's checks on every transport, and writes its report."""

import platform
import sys
from collections.abc import Callable
from importlib import metadata

from ...checkpoint import demo
from ...checkpoint.checkpoint import open_checkpoint
from ...clip import Clip
from ...engine.execution import ExecutionConfig
from ...errors import H3Error
from ...media.output import check_output
from ...pool.pool import Pool
from ...pool.scratch import Scratch
from ...runtime.devices import REMOTE, Vendor, library_of, resolve_devices, vendor_of
from ...runtime.memory import GIB
from . import kernel_checks, layout_checks
from .demo_check import DemoCheck
from .findings import FAILED, OK, UNAVAILABLE, Finding, findings_table, notes
from .kernel_checks import KernelChecks, quantised_checks, sparse_checks
from .layout_checks import LayoutChecks

Write = Callable[[str], None]

PACKAGES = (  # whose versions a bug report needs
    "torch",
    "torch-npu",
    "transformers",
    "comfy-kitchen",
    "triton",
    "triton-windows",
    "flash-attn",
    "flash-attn-3",
    "flash-attn-4",
    "sageattention",
    "mindiesd",
    "sgl-kernel-npu",
)
NOT_ON_REMOTE = "Quantised and sparse kernels are not checked in a pool with remote devices. Run the doctor there too."


def examine(
    write: Write, devices: str = "auto", listen: str | None = None, dtype: str = "auto", output: str | None = None
) -> bool:
    """Write the report line by line. Return whether everything that is available passed.

    The demo's clip is saved to `output`, if that is given.
    """
    target = check_output(output)
    names = resolve_devices(devices)
    on_cpu = vendor_of(names[0]) is Vendor.CPU
    transports = [library_of(names[0]), "host"] if len(names) > 1 else [library_of(names[0])]
    demo_findings: list[Finding] = []
    layout_findings: list[Finding] = []
    kernel_findings: list[Finding] = []
    write(_versions())

    with Scratch() as scratch, Pool("cpu") as cpu:
        shape = layout_checks.CPU_CLIP if on_cpu else layout_checks.ACCELERATOR_CLIP
        demo_check = DemoCheck(open_checkpoint(demo.build(scratch), {}), target.path if target else None)
        layouts = LayoutChecks(open_checkpoint(demo.build_random(scratch), {}), shape)
        kernels = KernelChecks(quantised_checks(scratch) + sparse_checks(scratch), cpu)
        if on_cpu:
            reference = _reference_clip(write, layouts, cpu, dtype)
        else:
            with Pool(names[0]) as first_device:
                reference = _reference_clip(write, layouts, first_device, dtype)
            labels = "one rank, against the CPU in float32", "", f"sdpa: {reference.report['attention']}"
            exact = _reference_clip(write, layouts, cpu, "float32")
            layout_findings.append(layout_checks.judge(labels, reference, exact, reference.report["dtype"]))
        dtype = reference.report["dtype"]
        write(f"Devices: {', '.join(names)}; {dtype}; {reference.report['tokens']} tokens.")

        for transport in transports:
            print(f"Checking {transport}...", file=sys.stderr)
            with Pool(names, transport, listen) as pool:
                if error := _startup_error(pool):
                    layout_findings.append(Finding.of_error(("any", transport, "any"), error))
                    continue
                demo_findings.append(demo_check.run(pool, transport, dtype))
                layout_findings += layouts.run(pool, transport, reference)
                if REMOTE in names:  # another machine has only the plain demo and its random twin
                    kernel_findings.append(Finding((), UNAVAILABLE, NOT_ON_REMOTE))
                else:
                    kernel_findings += kernels.run(pool, transport, dtype)

    for finding in demo_findings:
        write(f"- {finding.result}: {finding.cells[0]}.")
    write(f"\n{findings_table(layout_checks.HEADING, layout_findings)}\n")
    write(f"{findings_table(kernel_checks.HEADING, kernel_findings)}\n")
    findings = demo_findings + layout_findings + kernel_findings
    for line in (*_provider_lines(kernels.providers), *notes(findings)):
        write(line)
    results = {finding.result for finding in findings}
    return OK in results and FAILED not in results


def _reference_clip(write: Write, layouts: LayoutChecks, pool: Pool, dtype: str) -> Clip:
    """Name the only device of a pool, and make the clip on it."""
    with pool.use() as workers:
        [card] = workers.hardware().cards
    free = f", {card.memory / GIB:.0f} GiB free" if card.memory else ""
    write(f"Reference on {pool.devices[0]}: {card.model}{free}")
    return layouts.clip(pool, ExecutionConfig(attention="sdpa", dtype=dtype))


def _startup_error(pool: Pool) -> H3Error | None:
    try:
        with pool.use():
            return None
    except H3Error as error:
        return error


def _provider_lines(providers: dict[str, dict[str, set[str]]]) -> list[str]:
    """Say for each device whose kernel ran each fused operation. `torch` means that none is fused."""
    lines = []
    for device, operations in providers.items():
        kernels = [f"{operation}: {' and '.join(sorted(labels))}" for operation, labels in operations.items()]
        lines.append(f"- Kernels on {device}: {'; '.join(kernels)}")
    return lines


def _versions() -> str:
    installed = {(each.name or "").lower().replace("_", "-"): each.version for each in metadata.distributions()}
    packages = ", ".join(f"{name} {installed[name]}" for name in PACKAGES if name in installed)
    return f"{platform.platform()}, Python {platform.python_version()}, {packages}"
