"""The command's flags, and the steps from them to an estimate. Settings are resolved by the code that a run uses."""

import argparse
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ...attention.pattern import Segment
from ...attention.registry import KERNELS
from ...engine.encoded_sizes import PROMPT_TOKENS, encoded_sizes, planned_job
from ...engine.execution import FAST, ExecutionConfig
from ...engine.params import ResolvedParams, SamplingParams, resolve_params
from ...engine.workload import RunSummary
from ...errors import H3Error, whole_number
from ...geometry import MAX_TOKENS
from ...inputs.conditions import prepare_inputs
from ...planner import search
from ...planner.hardware import Hardware
from ...planner.job_time import job_time
from ...planner.workload import Workload
from ...pool.pool import Pool
from ...pool.scratch import Scratch
from ...runtime.devices import Vendor, vendor_of
from .. import flags
from ..options import execution_config, generate_options
from .described import describe
from .models import Model, open_model
from .report import Basis, Report

SUMMARY = "estimate a job's time and memory, and show the layout that would be chosen"
START_SECONDS = 20.0  # assumed for described cards: to import torch, open the devices and try their kernels


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--model", help="a path; or a published set that need not be here: default (int8), or bf16 (if none is given)"
    )
    parser.add_argument(
        "--prompt-tokens", type=int, default=PROMPT_TOKENS, help=f"the prompt's length (default: {PROMPT_TOKENS})"
    )
    flags.add_groups(parser, **flags.JOB, described=flags.DESCRIBED)


@dataclass(frozen=True)
class _Request:
    """A job as the flags give it, with its conditions reduced to their sizes."""

    model: Model
    execution: ExecutionConfig
    params: SamplingParams
    segments: list[Segment]

    def resolve(self, devices: int, vendor: Vendor) -> tuple[ResolvedParams, RunSummary]:
        params = resolve_params(self.params, self.model.checkpoint, self.execution, devices, vendor)
        return params, params.summary(self.segments)


@dataclass(frozen=True)
class _Setup:
    """The job on particular hardware."""

    params: ResolvedParams
    work: Workload
    hardware: Hardware
    ring_allowed: bool
    basis: Basis


def run(arguments: argparse.Namespace) -> int:
    with Scratch() as scratch:
        print(_report(arguments, scratch))
    return 0


def _report(arguments: argparse.Namespace, scratch: Path) -> Report:
    options = generate_options(arguments)
    size = {name: options.pop(name) for name in flags.SIZE if name in options}
    inputs = prepare_inputs(options.pop("conditions"), controls=options["controls"], **size)
    model = open_model(arguments.model, flags.given(arguments, flags.FILES), bool(inputs.references), scratch)
    dit = model.transformer.dit
    prompt_tokens = whole_number("--prompt-tokens", arguments.prompt_tokens, 1, MAX_TOKENS)
    sizes = encoded_sizes(inputs, prompt_tokens, dit, model.networks.text_encoder)
    sizes.conditioning.check(dit, inputs.shape)
    segments = sizes.conditioning.segments(inputs.shape)
    request = _Request(model, execution_config(arguments), SamplingParams(**options), segments)

    setup = _set_up(request, arguments)
    params = setup.params
    job = planned_job(inputs.shape, sizes, params, model.networks, model.file_bytes, setup.work)
    search_arguments = setup.work, setup.hardware, request.execution.parallel, setup.ring_allowed
    chosen = search.plan(*search_arguments)
    return Report(
        job=job,
        work=setup.work,
        hardware=setup.hardware,
        basis=setup.basis,
        chosen=chosen,
        rivals=search.survey(*search_arguments),
        time=job_time(job, chosen, setup.work, setup.hardware),
        warnings=[
            *inputs.notices,
            *inputs.shape.notices,
            *params.warnings(sizes.conditioning),
            *setup.basis.notices,
            *chosen.warnings,
        ],
    )


def _set_up(request: _Request, arguments: argparse.Namespace) -> _Setup:
    described = flags.given(arguments, flags.DESCRIBED)
    devices = flags.given(arguments, flags.DEVICES)
    if arguments.transport:
        devices["transport"] = arguments.transport
    if not described:
        return _measured(request, devices)
    if devices or "cards" not in described:
        raise H3Error(
            "Describe hardware with --cards and its --link, or measure real --devices and their --transport; not both."
        )
    return _described(request, described)


def _measured(request: _Request, devices: dict[str, Any]) -> _Setup:
    """Start the workers, which measure their devices and choose their kernels. No weights are loaded."""
    execution = request.execution
    transformer = request.model.transformer
    with Pool(**devices) as pool:
        execution.check(pool.devices, transformer.dit)
        params, run = request.resolve(len(pool.devices), vendor_of(pool.devices[0]))
        started = time.perf_counter()
        with pool.use() as workers:
            kernels, work, hardware = execution.assess(workers, transformer, run)
    basis = Basis(True, time.perf_counter() - started, kernels.label, kernels.notices)
    return _Setup(params, work, hardware, kernels.supports_ring, basis)


def _described(request: _Request, described: dict[str, Any]) -> _Setup:
    """Take the cards for NVIDIA's with every kernel installed, or for Ascend's if the attention kernel says so."""
    execution = request.execution
    backend = execution.dense_backend
    kernels = [kernel for kernel in KERNELS if (kernel.exact if backend == "auto" else kernel.backend == backend)]
    on_nvidia = backend == FAST or any(Vendor.NVIDIA in kernel.vendors for kernel in kernels)
    is_exact = any(kernel.exact for kernel in kernels)
    hardware = describe(**described, int8_attention=on_nvidia and not is_exact)
    execution.check_memory(len(hardware.cards))

    params, run = request.resolve(len(hardware.cards), Vendor.NVIDIA if on_nvidia else Vendor.ASCEND)
    pattern = params.attention.pattern
    label = "exact" if is_exact else backend.replace(FAST, "int8")
    sparse_in_int8 = on_nvidia and pattern.prefers_int8
    cards = (
        replace(card, int8=on_nvidia, dense_backend=label, sparse_in_int8=sparse_in_int8) for card in hardware.cards
    )
    hardware = replace(hardware, cards=tuple(cards)).within(execution.memory)
    work = request.model.transformer.workload(4 if execution.dtype == "float32" else 2, run)

    reason = pattern.dense_reason(run.segments)
    notices = (f"This run's attention stays dense, because {reason}.",) if reason else ()
    ring_allowed = pattern.supports_ring and any(kernel.lse for kernel in kernels)
    return _Setup(params, work, hardware, ring_allowed, Basis(False, START_SECONDS, label, notices))
