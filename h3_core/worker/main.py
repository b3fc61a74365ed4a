"""A worker's life: connect, serve requests in order, and leave when the caller or the parent does."""

import faulthandler
import logging
import os
import queue
import sys
import threading
import time
import traceback
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace
from typing import Any, NamedTuple

import psutil
import torch

from .. import cpu_kernels
from ..attention.backends import sdpa
from ..errors import H3Error, UnavailableError
from ..rpc import shm_buffer
from ..rpc.auth import RefusedError, connect
from ..rpc.channel import Channel, MalformedMessageError
from ..rpc.heartbeat import BEAT_SECONDS, StallDetector
from ..rpc.messages import NO_CALL, Call, LogLine, Response
from ..rpc.worker_args import REFUSED, WorkerArgs, crash_log_path
from ..runtime import kernel_probe
from ..runtime.devices import Vendor, is_out_of_memory, vendor_of
from .handlers import Handlers

# Devices, transports and the system report their failures as these. Any other exception is a mistake in the code.
TRANSIENT_ERRORS = (RuntimeError, OSError, MemoryError)
PROGRAMMING_ERRORS = (NotImplementedError, RecursionError)  # although they are RuntimeErrors


class _Reply(NamedTuple):
    response: Response  # whose value may still be a future
    zero_copy: bool


def main() -> None:
    args = WorkerArgs.parse(sys.stdin.buffer.read())
    _record_crashes(args)
    torch.set_num_threads(args.threads)
    if vendor_of(args.device) is Vendor.CPU:
        cpu_kernels.register()
    threading.Thread(target=_watch_parent, args=(args,), daemon=True).start()
    channel = _connect(args)
    if args.shm_handle is not None:
        channel.inbox, channel.outbox = shm_buffer.open_pair(args.shm_handle)
    calls: queue.SimpleQueue[Call] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(channel, calls), daemon=True).start()
    handlers = Handlers(args, address=channel.connection.getsockname()[0])
    _send(channel, (args.machine, args.index, os.getpid()))
    _forward_log(channel)
    threading.Thread(target=_send_heartbeats, args=(channel, handlers), daemon=True).start()
    # Not inference_mode: Ascend's kernels may need version counters.
    with torch.no_grad(), sdpa.comfyui_priority(vendor_of(args.device)):
        serve_forever(channel, handlers, calls)


def serve_forever(channel: Channel, handlers: Handlers, calls: queue.SimpleQueue[Call]) -> None:
    replies: queue.SimpleQueue[_Reply] = queue.SimpleQueue()
    threading.Thread(target=_send_replies, args=(channel, handlers, replies), daemon=True).start()
    while True:
        call = calls.get()
        reply = _Reply(_serve(handlers, call), call.request.zero_copy)
        del call  # its tensors may be in the shared buffer, which is free only once they are gone
        replies.put(reply)
        del reply


def _record_crashes(args: WorkerArgs) -> None:
    """Have a crash in native code leave its stack in a file, and see whether the worker before this one left one."""
    path = crash_log_path(args.scratch, args.index)
    kernel_probe.keep_record(path.parent, args.index, crashed=path.is_file() and path.stat().st_size > 0)
    try:  # the descriptor stays open for life
        faulthandler.enable(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC))
    except OSError:  # a full disk must not stop the worker
        faulthandler.enable()


class _CallersLog(logging.Handler):
    def __init__(self, channel: Channel) -> None:
        super().__init__()
        self._channel = channel

    def emit(self, record: logging.LogRecord) -> None:
        _send(self._channel, LogLine(record.levelno, self.format(record)))


def _forward_log(channel: Channel) -> None:
    """Send this worker's log to the caller, whose own level decides what is shown."""
    log = logging.getLogger("h3_pool")
    log.setLevel(logging.INFO)
    log.addHandler(_CallersLog(channel))
    log.propagate = False


def _serve(handlers: Handlers, call: Call) -> Response:
    return _response(call.number, lambda: handlers.serve(call.request))


def _response(number: int, work: Callable[[], Any]) -> Response:
    try:
        return Response(number, "done", work())
    except H3Error as error:
        return Response(number, "unavailable" if isinstance(error, UnavailableError) else "refused", str(error))
    except Exception as error:
        transient = isinstance(error, TRANSIENT_ERRORS) and not isinstance(error, PROGRAMMING_ERRORS)
        failed = transient or is_out_of_memory(repr(error))
        return Response(number, "failed" if failed else "bug", traceback.format_exc())


def _send_replies(channel: Channel, handlers: Handlers, replies: queue.SimpleQueue[_Reply]) -> None:
    """Send the replies in order. A window of frames takes long to send, and meanwhile the device decodes the next."""
    while True:
        _respond(channel, handlers, *replies.get())


def _respond(channel: Channel, handlers: Handlers, response: Response, zero_copy: bool) -> None:
    if isinstance(response.value, Future):
        response = _response(response.number, response.value.result)
    _send(channel, handlers.heartbeat())
    try:
        _send(channel, response, zero_copy)
    except Exception:  # the reply holds something that cannot be sent, and the caller must not wait for ever
        _send(channel, Response(response.number, "bug", traceback.format_exc()))


def _watch_parent(args: WorkerArgs) -> None:
    """End when the parent does. The socket alone would not tell: a process that the parent forked keeps it open."""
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


def _listen(channel: Channel, calls: queue.SimpleQueue[Call]) -> None:
    try:
        while True:
            calls.put(channel.receive())
    except MalformedMessageError:
        _send(channel, Response(NO_CALL, "bug", traceback.format_exc()))
    except OSError:
        pass  # the caller has gone
    os._exit(0)


def _send(channel: Channel, message: Any, zero_copy: bool = False) -> None:
    try:
        channel.send(message, zero_copy)
    except OSError:
        os._exit(0)


def _send_heartbeats(channel: Channel, handlers: Handlers) -> None:
    """A slow worker keeps this up, and a frozen one does not."""
    stalls = StallDetector()
    while True:
        heartbeat = handlers.heartbeat()
        if heartbeat.state:
            still, stack, exchanging = stalls.look()
            heartbeat = replace(heartbeat, still=still, stack=stack, exchanging=exchanging)
        _send(channel, heartbeat)
        time.sleep(BEAT_SECONDS)
