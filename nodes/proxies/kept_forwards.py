"""The logs in which the runs of ComfyUI's samplers keep their work, from the first forward to the sampler's end."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import folder_paths
from comfy_execution.utils import get_executing_context

from ...h3_core.engine.forward_log import ForwardInput, ForwardLog
from ...h3_core.engine.params import ResolvedParams
from ...h3_core.errors import H3Error
from ..host.handle import Handle
from ..host.kept_work import STEPS_ARE_KEPT, Work, drop_finished_logs, sampling_work

log = logging.getLogger("h3_pool")

_in_use: list[tuple[Work, ForwardLog]] = []  # by the running sampler, one for each of its MODELs


def log_for(handle: Handle, sampling: ResolvedParams, settings: str, first: ForwardInput) -> ForwardLog:
    """Return the log of an earlier run that began in the same way and is to be used again, or else a new one."""
    context = get_executing_context()
    # Two samplers may begin alike, and part only after the first forward, as they do with different cfgs.
    work = sampling_work(handle, sampling, settings, first, context and (context.node_id, context.list_index))
    forwards: ForwardLog = work.recall() or ForwardLog(Path(folder_paths.get_temp_directory()), drop_finished_logs)
    if forwards:
        log.warning("The last run's %d forward passes were kept. None of them is computed again.", len(forwards))
    _in_use.append((work, forwards))
    return forwards


@contextmanager
def keeping_forwards() -> Iterator[None]:
    """Keep the logs of the sampler in this block once it ends or fails. A cancel leaves what was kept as it is."""
    earlier = len(_in_use)  # a sampler may run another from its callback
    try:
        yield
    except Exception as error:
        for work, forwards in _in_use[earlier:]:
            work.keep(forwards)
            if forwards:
                _note_on(error, forwards)
        raise
    else:
        for work, forwards in _in_use[earlier:]:
            forwards.latest_input = None  # only an error needs it
            work.keep(forwards)
    finally:
        del _in_use[earlier:]


def _note_on(error: Exception, forwards: ForwardLog) -> None:
    """Give an error the latest latents, and if it is for the user, the news that no step is lost."""
    vars(error)["latents"] = forwards.latest_input
    if isinstance(error, H3Error) and STEPS_ARE_KEPT not in str(error):
        error.args = (f"{error} {STEPS_ARE_KEPT}",)
