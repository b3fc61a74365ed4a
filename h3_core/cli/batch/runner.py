"""Making a batch's clips: one after another on the whole pool, or one on each card at the same time."""

import logging
import threading
from collections import deque
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, wait

from ...errors import H3Error, OutOfMemoryError, WorkersLostError
from ...pipeline import H3
from ..rescue import keep_steps, resume_file_for, save_elsewhere
from .folder import is_finished
from .jobs import Order

log = logging.getLogger("h3_pool")

WAIT_SECONDS = 0.2  # on Windows, Ctrl-C does not interrupt a wait without a time limit


class Runner:
    """Makes clips, and keeps count of how each job ended. A job that fails does not stop the others."""

    def __init__(self, orders: Sequence[Order]) -> None:
        self.made = 0
        self.skipped = 0
        self.failures: list[tuple[Order, str]] = []
        self.waiting: deque[Order] = deque()
        self._lock = threading.Lock()
        self._interrupted = False
        for order in orders:
            self._sort(order)
        self._total = len(self.waiting)

    def _sort(self, order: Order) -> None:
        try:
            if not is_finished(order.output, order.recipe):
                self.waiting.append(order)
                return
        except H3Error as error:
            self._fail(order, error)
        else:
            self.skipped += 1
            resume_file_for(order.output, None).remove()  # a kill may have come just after the clip was saved

    def run_in_turn(self, h3: H3) -> None:
        """Make the waiting clips one after another."""
        while order := self._next():
            try:
                self._make(h3, order)
            except Exception as error:  # it is reported, and listed again at the end
                self._fail(order, error)

    def run_side_by_side(self, cards: Sequence[H3]) -> None:
        """Let each card take the next waiting clip whenever it is free.

        A clip that costs a card its workers is left waiting, for the whole pool to make afterwards.
        """
        set_aside: list[Order] = []
        with ThreadPoolExecutor(len(cards), "h3-pool-card") as threads:
            try:
                lanes = [threads.submit(self._run_card, h3, set_aside) for h3 in cards]
                while wait(lanes, WAIT_SECONDS).not_done:
                    pass
            except BaseException:
                self._interrupted = True
                for h3 in cards:
                    h3.close()  # which ends its thread's job
                raise
        for lane in lanes:
            lane.result()
        self.waiting.extendleft(reversed(set_aside))

    def _run_card(self, h3: H3, set_aside: list[Order]) -> None:
        while order := self._next():
            try:
                self._make(h3, order)
            except Exception as error:  # it is reported, and listed again at the end
                if self._interrupted:
                    return
                if not isinstance(error, WorkersLostError):
                    self._fail(order, error)
                    continue
                log.warning(
                    "%s could not make %s alone, so that waits for the whole pool. %s", h3.pool.devices[0], order, error
                )
                set_aside.append(order)
                if not isinstance(error, OutOfMemoryError):  # the card itself may be at fault
                    return

    def _next(self) -> Order | None:
        with self._lock:
            return self.waiting.popleft() if self.waiting and not self._interrupted else None

    def _make(self, h3: H3, order: Order) -> None:
        job = order.check(h3)
        output = job.output
        assert output is not None
        resume = resume_file_for(output, None)
        # Hours may have passed since the first look, and may pass again before the file is written.
        if not is_finished(output, job.recipe):
            log.info("Making %s: %.60s", order, order.prompt)
            latents, report = h3.run(job, resume=resume)
            if not is_finished(output, job.recipe):
                h3.finish(latents, report, output, job.inputs.soundtrack)
        resume.remove()
        with self._lock:
            self.made += 1
            print(f"Saved {output.first_file(job.shape.frames)} ({self.made} of {self._total})", flush=True)

    def _fail(self, order: Order, error: Exception) -> None:
        is_for_users = isinstance(error, H3Error)
        reason = str(error) if is_for_users else f"An error in H3 Pool itself, {error!r}. Please report it."
        clip = vars(error).get("clip")
        if clip is not None and (saved := save_elsewhere(clip, order.output)):
            reason += f" The finished clip was saved as {saved} instead."
        elif (progress := vars(error).get("progress")) is not None:
            reason += f" {keep_steps(progress, order.output)}"
        log.error("Failed: %s: %s", order, reason, exc_info=None if is_for_users else error)
        self.failures.append((order, reason))
