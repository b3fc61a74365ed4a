"""Record the order that host threads and processes give each other, through queues, futures, events and sockets.

Other means, such as a bare lock, go unseen. Work that relies on one is reported as a race.
"""

import queue
import socket
import threading
import weakref
from collections import Counter, deque
from concurrent.futures import Future

from .recorder import RECORDER


def _order(owner, signal, wait):
    """Whoever returns from the method `wait` comes after whoever last called the method `signal` of that object."""
    real_signal, real_wait = getattr(owner, signal), getattr(owner, wait)

    def signalling(self, *arguments, **options):
        self.signalled = RECORDER.on_thread()
        return real_signal(self, *arguments, **options)

    def waiting(self, *arguments, **options):
        result = real_wait(self, *arguments, **options)
        RECORDER.on_thread((vars(self).get("signalled"),))
        return result

    setattr(owner, signal, signalling)
    setattr(owner, wait, waiting)


class _Items(deque):
    """The contents of a queue. Taking an item comes after putting it in."""

    def append(self, item):
        super().append((RECORDER.on_thread(), item))

    def popleft(self):
        put, item = super().popleft()
        RECORDER.on_thread((put,))
        return item


class _SimpleQueue(queue.SimpleQueue):
    """The same for the queue that is written in C, and that thread pools use."""

    def put(self, item, block=True, timeout=None):
        super().put((RECORDER.on_thread(), item))

    def get(self, block=True, timeout=None):
        put, item = super().get(block, timeout)
        RECORDER.on_thread((put,))
        return item

    def put_nowait(self, item):
        self.put(item)

    def get_nowait(self):
        return self.get(block=False)


def _order_sockets():
    """A message is named by its connection and its end in the byte stream, which sender and receiver both know."""
    totals = weakref.WeakKeyDictionary()
    sendall, recv, recv_into = socket.socket.sendall, socket.socket.recv, socket.socket.recv_into

    def message(connection, direction, length):
        if connection not in totals:
            totals[connection] = Counter(), (connection.getsockname(), connection.getpeername())
        counts, ends = totals[connection]
        counts[direction] += length
        return *(ends if direction == "sent" else reversed(ends)), counts[direction]

    def sending(connection, data):
        RECORDER.on_thread(name=message(connection, "sent", memoryview(data).nbytes))
        RECORDER.save()  # a worker is killed without notice, and a reply must not overtake its record
        sendall(connection, data)

    def receiving_into(connection, *arguments):
        if length := recv_into(connection, *arguments):
            RECORDER.on_thread((message(connection, "received", length),))
        return length

    def receiving(connection, *arguments):
        if data := recv(connection, *arguments):
            RECORDER.on_thread((message(connection, "received", len(data)),))
        return data

    socket.socket.sendall, socket.socket.recv, socket.socket.recv_into = sending, receiving, receiving_into


def install():
    _order(Future, "set_result", "result")
    _order(threading.Event, "set", "wait")
    queue.SimpleQueue = _SimpleQueue
    queue.deque = _Items
    _order_sockets()
