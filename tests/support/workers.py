"""Watching real worker processes from outside."""

import json
import socket
import time
from contextlib import contextmanager

import psutil


class Cancelled(BaseException):
    """Like ComfyUI's, it is no Exception."""


class Spy:
    """The test's side of spy/sitecustomize.py."""

    def __init__(self, folder):
        self.folder = folder

    def take(self, pid):
        """(name, bytes sent) of each call since the last time."""
        log = self.folder / f"{pid}.log"
        lines = log.read_text().splitlines() if log.exists() else []
        log.unlink(missing_ok=True)
        return [(name, int(size)) for name, size in map(str.split, lines)]

    def faults_left(self):
        return json.loads((self.folder / "fault").read_text()).get("times")

    @contextmanager
    def fault(self, call, rank, action, times=10**6):
        """`action` is "raise", "slip", "crash", "run out", "misroute", "hold" or seconds to sleep, that many times."""
        (self.folder / "next").write_text(json.dumps({"call": call, "rank": rank, "action": action, "times": times}))
        (self.folder / "next").replace(self.folder / "fault")
        try:
            yield
        finally:
            (self.folder / "next").write_text("{}")
            (self.folder / "next").replace(self.folder / "fault")


def pids(pool):
    with pool.use() as workers:
        return [member.pid for member in workers.group.members]


def mapped(pid):
    return {region.path for region in psutil.Process(pid).memory_maps()}


def alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def eventually(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (result := condition()) and time.monotonic() < deadline:
        time.sleep(0.05)
    return result


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]
