"""A worker's life: connect, serve requests in order, and leave when the caller or the parent does."""

import faulthandler
import os
import queue
import sys
import threading
import time
import traceback
from typing import Any

import psutil
import torch

from .. import cpu_kernels
from ..errors import H3Error
from ..rpc import shm_buffer
from ..rpc.auth import RefusedError, connect
from ..rpc.channel import ZERO_COPY_JOBS, Channel
from ..rpc.heartbeat import BEAT_SECONDS, Heartbeat, StallDetector
from ..rpc.worker_args import REFUSED, WorkerArgs, crash_log_path
from ..runtime import kernel_probe
from ..runtime.devices import Vendor, vendor_of
from .handlers import Jobs


def main() -> None:
    args = WorkerArgs.parse(sys.stdin.buffer.read())
    stack = crash_log_path(args.scratch, args.index)
    kernel_probe.keep_record(stack.parent, args.index, crashed=stack.is_file() and stack.stat().st_size > 0)
    try:  # the descriptor stays open for life
        faulthandler.enable(os.open(stack, os.O_WRONLY | os.O_CREAT | os.O_TRUNC))
    except OSError:  # a full disk must not stop the worker
        faulthandler.enable()
    torch.set_num_threads(args.threads)
    if vendor_of(args.device) is Vendor.CPU:
        cpu_kernels.register()
    threading.Thread(target=_watch_parent, args=(args,), daemon=True).start()
    channel = _connect(args)
    if args.mailbox is not None:
        channel.inbox, channel.outbox = shm_buffer.open_pair(args.mailbox)
    requests: queue.SimpleQueue[Any] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(channel, requests), daemon=True).start()
    jobs = Jobs(args, address=channel.connection.getsockname()[0])
    _send(channel, (args.machine, args.index, os.getpid()))
    threading.Thread(target=_beat, args=(channel, jobs), daemon=True).start()
    with torch.no_grad():  # not inference_mode: Ascend's kernels may need version counters
        while True:
            number, job, arguments = requests.get()
            reply = _serve(jobs, number, job, arguments)
            del arguments  # which may be in the mailbox
            jobs.take_stock()
            _send(channel, Heartbeat(jobs.held, jobs.used))
            _send(channel, reply, job in ZERO_COPY_JOBS)
            del reply


def _serve(jobs: Jobs, number: int, job: str, arguments: dict[str, Any]) -> tuple[int, str, Any]:
    jobs.current = job
    try:
        return number, "done", jobs.table[job](**arguments)
    except H3Error as error:
        return number, "refused", str(error)
    except Exception:
        return number, "failed", traceback.format_exc()
    finally:
        jobs.current = ""


def _watch_parent(args: WorkerArgs) -> None:
    """The socket alone would not do: a process that the parent forked keeps it open."""
    try:
        parent = psutil.Process(args.parent)
        while parent.is_running() and parent.status() != psutil.STATUS_ZOMBIE:
            time.sleep(BEAT_SECONDS)
    except psutil.NoSuchProcess:
        pass
    os._exit(0)  # the main thread may be inside a kernel or a collective


def _connect(args: WorkerArgs) -> Channel:
    while True:
        try:
            return connect(args.rendezvous)
        except RefusedError:
            os._exit(REFUSED)
        except OSError:  # the pool is not listening yet
            time.sleep(BEAT_SECONDS / 2)


def _listen(channel: Channel, requests: queue.SimpleQueue[Any]) -> None:
    try:
        while True:
            requests.put(channel.receive())
    except OSError:
        os._exit(0)


def _send(channel: Channel, message: Any, zero_copy: bool = False) -> None:
    try:
        channel.send(message, zero_copy)
    except OSError:
        os._exit(0)


def _beat(channel: Channel, jobs: Jobs) -> None:
    """A slow worker keeps this up, and a frozen one does not."""
    stillness = StallDetector()
    while True:
        job = jobs.current
        _send(channel, Heartbeat(jobs.held, jobs.used, job, *(stillness.look() if job else ())))
        time.sleep(BEAT_SECONDS)
