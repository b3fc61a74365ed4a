"""Asking the planner how a pool should run a batch."""

from ..inputs.conditions import PreparedInputs
from ..planner import batch, search
from ..planner.batch import BatchPlan
from ..pool.pool import Pool, Workers
from ..runtime.devices import REMOTE
from .encoded_sizes import PROMPT_TOKENS, encoded_sizes, planned_job
from .execution import ExecutionConfig
from .params import ResolvedParams
from .workload import ModelSummary, networks_of


def plan_batch(
    pool: Pool, execution: ExecutionConfig, sampling: ResolvedParams, inputs: PreparedInputs, clips: int
) -> BatchPlan:
    """Say whether `clips` jobs like this one should run one on each device. Give the batch's largest.

    Unless the answer is plain, it starts the pool, whose workers measure their devices. No weights are loaded.
    """
    if len(pool.devices) == 1 or clips == 1:
        return BatchPlan(False, "There is only one device or one clip.")
    if REMOTE in pool.devices:
        return BatchPlan(False, "Devices on other machines work only as part of one pool.")
    if execution.parallel != search.ParallelConfig():
        return BatchPlan(False, "The layout was set by hand.")

    checkpoint = sampling.checkpoint
    networks = networks_of(checkpoint)
    sizes = encoded_sizes(inputs, PROMPT_TOKENS, checkpoint.dit, networks.text_encoder)
    run = sampling.summary(sizes.conditioning.segments(inputs.shape))
    file_bytes = sum(component.bytes_in() for component in checkpoint.components.values())

    def compare(workers: Workers) -> BatchPlan:
        kernels, work, hardware = execution.assess(workers, ModelSummary.of(checkpoint), run)
        together = search.plan(work, hardware, execution.parallel, kernels.supports_ring)
        job = planned_job(inputs.shape, sizes, sampling, networks, file_bytes, work)
        return batch.compare(job, together, work, hardware, clips)

    with pool.stage("start"):
        return pool.run_with_restarts(compare)
