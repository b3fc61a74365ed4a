"""Keeping the work of another program's sampler, whose own state we can neither save nor restore.

What we can keep is each prediction that it asked for. Run again with the same seed, it asks for the same ones, gets
them at once, and so arrives where it was, whatever its method.
"""

import logging
import secrets
import shutil
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch

from ..cache.decision import Decision
from ..errors import H3Error
from ..latents import Latents, LatentsFile
from ..model.conditioning import Conditioning
from .fingerprints import data_fingerprint
from .sampling_loop import remembered_steps
from .session import Session

log = logging.getLogger("h3_pool")

RESERVED_BYTES = 2**30  # the log leaves this much of its disk free, for the clip itself


class ForwardInput(NamedTuple):
    """The arguments of `Session.predict`."""

    conditioning: Conditioning
    x: Latents
    sigma: float
    batch_item: Hashable


class ForwardLog:
    """The predictions of one run, by the digests of their inputs.

    They are kept in files, because decoding may need all the RAM. These are in a folder of their own in `parent`, which
    goes when this object does. `make_room` is called if that disk is nearly full.
    """

    def __init__(self, parent: Path, make_room: Callable[[], object] = lambda: None) -> None:
        self.nbytes = 0
        self.latest_input: Latents | None = None  # the sampler's latents at the last forward that it asked for
        self._folder = parent / f"h3_pool_steps_{secrets.token_hex(8)}"
        self._make_room = make_room
        self._decisions: dict[str, Decision] = {}  # what the cache did in each
        self._has_warned = False
        weakref.finalize(self, shutil.rmtree, self._folder, ignore_errors=True)

    def __len__(self) -> int:
        return len(self._decisions)

    def find(self, key: str) -> tuple[Latents, Decision] | None:
        if key not in self._decisions:
            return None
        try:
            return Latents.load(self._folder / key), self._decisions[key]
        except H3Error as error:
            log.warning("The run is computed again from here, because a kept step is gone. %s", error)
            return None

    def add(self, key: str, velocity: Latents, decision: Decision) -> None:
        """Keep a prediction. If the disk refuses it, the run goes on."""
        try:
            self._require_room()
            LatentsFile(velocity, {}, {}).write(self._folder / key, sync=False)
        except (H3Error, OSError) as error:
            if not self._has_warned:
                log.warning("Sampling goes on, but its steps cannot be kept. %s", error)
            self._has_warned = True
        else:
            self._decisions[key] = decision
            self.nbytes += sum(stream.nbytes for stream in velocity)

    def _require_room(self) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        if shutil.disk_usage(self._folder).free < RESERVED_BYTES:
            self._make_room()
        if shutil.disk_usage(self._folder).free < RESERVED_BYTES:
            raise H3Error(f"The disk of {self._folder.parent} is nearly full.")


class LoggedSession:
    """A session that answers from a log for as long as it can, and then computes and adds to the log.

    `settings` is a digest of all that decides a prediction besides its `ForwardInput`.
    """

    def __init__(self, session: Session, forwards: ForwardLog, settings: str) -> None:
        self.session = session
        self._forwards = forwards
        self._settings = settings
        self._is_recalling = bool(forwards)
        depth = remembered_steps(session.sampling.working_cache)
        # For each batch item, the last recalled forwards that its cache had computed.
        self._cache_inputs = defaultdict[Hashable, deque[ForwardInput]](lambda: deque(maxlen=depth))

    def predict(self, forward: ForwardInput) -> Latents:
        self._forwards.latest_input = forward.x
        if self._is_recalling:
            if found := self._forwards.find(self._key(forward)):
                return self._recall(forward, *found)
            self._is_recalling = False
            for inputs in self._cache_inputs.values():  # the cache was the workers', so it has to be rebuilt
                while inputs:
                    self.session.predict(*inputs.popleft(), replay=True)
        with ThreadPoolExecutor(1) as hasher:  # so that hashing takes no time from the step
            key = hasher.submit(self._key, forward)
            velocity = self.session.predict(*forward)
        self._forwards.add(key.result(), velocity, self.session.last_decision)
        return velocity

    def _key(self, forward: ForwardInput) -> str:
        return data_fingerprint([self._settings, forward])

    def _recall(self, forward: ForwardInput, velocity: Latents, decision: Decision) -> Latents:
        self.session.skip(*forward, decision)
        if not decision.reused:
            self._cache_inputs[forward.batch_item].append(forward._replace(x=Latents(*map(torch.clone, forward.x))))
        return velocity
