"""Streams, events and host threads, which here only write down what waits for what."""

import itertools
import json
import os
import pickle
import threading
from pathlib import Path

from ..machine import Machine
from ..record import Step

_settings = json.loads(os.environ["H3_SIMULATED_GPU"])
MACHINE = Machine(**_settings["machine"])
_PID = os.getpid()


class Recorder:
    """A worker uses one card, so its process has one recorder."""

    def __init__(self):
        self.card = 0
        self.clock = 0.0  # the estimated seconds of all work so far, which is what the worker sees when it times any
        self.latest_step = {}  # of each thread
        self._numbers = itertools.count()
        self._unsaved = []
        self._saving = threading.Lock()

    def add(self, actor, after=(), work=None, host="", name=None):
        name = name or (_PID, next(self._numbers))
        self._unsaved.append(Step((self.card, _PID, *actor), name, after, work, host))
        if work:
            self.clock += MACHINE.seconds(work)
        return name

    def on_thread(self, after=(), **details):
        thread = threading.get_ident()
        self.latest_step[thread] = self.add(("thread", thread), after, **details)
        return self.latest_step[thread]

    def save(self):
        with self._saving, Path(_settings["folder"], f"{_PID}.record").open("ab") as file:
            steps = self._unsaved[:]
            del self._unsaved[: len(steps)]
            batch = pickle.dumps(steps)
            file.write(len(batch).to_bytes(8, "little") + batch)


RECORDER = Recorder()
STREAMS = []


class Stream:
    def __init__(self, device=None, priority=0):
        self.cuda_stream = len(STREAMS)
        STREAMS.append(self)
        self.last = None

    def queue(self, work=None, after=()):
        queued = RECORDER.on_thread(host="launch" if work else "")
        self.last = RECORDER.add(("stream", self.cuda_stream), (queued, *after), work)
        return self.last

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event):
        self.queue(after=(event.step,))

    def wait_stream(self, stream):
        self.wait_event(stream.record_event())

    def synchronize(self):
        RECORDER.on_thread((self.last,), host="synchronise")


class Event:
    def __init__(self, enable_timing=False, blocking=False):
        self.step = None

    def record(self, stream=None):
        self.step = (stream or CURRENT.stream).queue()
        self._clock = RECORDER.clock

    def wait(self, stream=None):
        (stream or CURRENT.stream).wait_event(self)

    def synchronize(self):
        RECORDER.on_thread((self.step,), host="synchronise")

    def elapsed_time(self, end):
        return 1e3 * (end._clock - self._clock)


class _Current(threading.local):
    stream = Stream()  # every thread starts on the default stream
    backend = None  # is set while a call is in a fallback that consists of ordinary kernels


CURRENT = _Current()


def synchronize_device():
    RECORDER.on_thread(tuple(stream.last for stream in STREAMS), host="synchronise")
