"""Keeping the work of another program's sampler, whose own state we can neither save nor restore.

What we can keep is each prediction that it asked for. Run again with the same seed, it asks for the same ones, gets
them at once, and so arrives where it was, whatever its method.
"""

import logging
import os
import shutil
import tempfile
import weakref
from collections import defaultdict, deque
from collections.abc import Hashable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
import torch

from ..cache.decision import Decision
from ..geometry import Latents
from ..model.conditioning import Conditioning
from .fingerprints import data_fingerprint
from .sampling_loop import remembered_steps
from .session import Session

log = logging.getLogger("h3_pool")

RESERVED_BYTES = 2**30  # the log leaves this much of its disk free, for the clip itself


class Question(NamedTuple):
    """The arguments of `Session.predict`."""

    conditioning: Conditioning
    x: Latents
    sigma: float
    batch_item: Hashable


class ForwardLog:
    """The predictions of one run, by the digests of their inputs.

    They are kept in a nameless file in `folder`, because decoding may need all the RAM. It goes when this object does.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._file: IO[bytes] | None = None
        self._entries: dict[str, tuple[int, Decision]] = {}  # where each lies in the file, and what the cache did
        self._has_warned = False

    def __len__(self) -> int:
        return len(self._entries)

    def find(self, key: str) -> tuple[Latents, Decision] | None:
        if self._file is None or key not in self._entries:
            return None
        offset, decision = self._entries[key]
        self._file.seek(offset)
        return Latents(*(torch.from_numpy(np.load(self._file)) for _ in Latents._fields)), decision

    def add(self, key: str, velocity: Latents, decision: Decision) -> None:
        """Keep a prediction. If the disk refuses it, the run goes on."""
        try:
            self._entries[key] = self._append(velocity), decision
        except OSError as error:
            if not self._has_warned:
                reason = error.strerror or error
                log.warning("Sampling goes on, but its steps cannot be kept in %s: %s.", self._folder, reason)
            self._has_warned = True

    def _append(self, velocity: Latents) -> int:
        self._folder.mkdir(parents=True, exist_ok=True)
        if shutil.disk_usage(self._folder).free < RESERVED_BYTES:
            raise OSError("its disk is nearly full")
        if self._file is None:
            self._file = tempfile.TemporaryFile(buffering=0, dir=self._folder)  # noqa: SIM115
            weakref.finalize(self, self._file.close)
        offset = self._file.seek(0, os.SEEK_END)
        for stream in velocity:
            np.save(self._file, stream.numpy())
        return offset


class LoggedSession:
    """A session that answers from a log for as long as it can, and then computes and adds to the log.

    `settings` is a digest of all that decides a prediction besides its `Question`.
    """

    def __init__(self, session: Session, forwards: ForwardLog, settings: str) -> None:
        self.session = session
        self._forwards = forwards
        self._settings = settings
        self._is_recalling = bool(forwards)
        depth = remembered_steps(session.sampling.working_cache)
        # For each batch item, the last recalled forwards that its cache had computed.
        self._cache_inputs = defaultdict[Hashable, deque[Question]](lambda: deque(maxlen=depth))

    def predict(self, question: Question) -> Latents:
        if self._is_recalling:
            if found := self._forwards.find(self._key(question)):
                return self._recall(question, *found)
            self._is_recalling = False
            for inputs in self._cache_inputs.values():  # the cache was the workers', so it has to be rebuilt
                while inputs:
                    self.session.predict(*inputs.popleft(), replay=True)
        with ThreadPoolExecutor(1) as hasher:  # so that hashing takes no time from the step
            key = hasher.submit(self._key, question)
            velocity = self.session.predict(*question)
        self._forwards.add(key.result(), velocity, self.session.last_decision)
        return velocity

    def _key(self, question: Question) -> str:
        return data_fingerprint([self._settings, question])

    def _recall(self, question: Question, velocity: Latents, decision: Decision) -> Latents:
        if (step := self.session.sampling.schedule.step_at(question.sigma)) is not None:
            self.session.decisions.setdefault(step, decision)
        if not decision.reused:
            self._cache_inputs[question.batch_item].append(question._replace(x=Latents(*map(torch.clone, question.x))))
        return velocity
