"""A worker's loop, with stand-ins for its channel and its handlers."""

import queue
import threading
from concurrent.futures import Future
from types import SimpleNamespace

import pytest
import torch

from h3_core.rpc.messages import Call, Response
from h3_core.worker.main import serve_forever

SECONDS = 30


@pytest.fixture
def worker():
    """Each request's reply is its `value`. The channel sends only while `reading` is set, like a full socket."""
    calls, served, responses = queue.SimpleQueue(), queue.SimpleQueue(), queue.SimpleQueue()
    reading = threading.Event()

    def send(message, zero_copy):
        reading.wait()
        if isinstance(message, Response):
            responses.put(message)

    def serve(request):
        served.put(request)
        return request.value

    def call(number, value):
        calls.put(Call(number, SimpleNamespace(value=value, zero_copy=False)))
        served.get(timeout=SECONDS)

    handlers = SimpleNamespace(serve=serve, heartbeat=lambda: None)
    threading.Thread(target=serve_forever, args=(SimpleNamespace(send=send), handlers, calls), daemon=True).start()
    return SimpleNamespace(call=call, reading=reading, response=lambda: responses.get(timeout=SECONDS))


def test_requests_are_served_while_earlier_replies_wait_and_replies_keep_their_order(worker):
    download = Future()
    for number, value in enumerate(("first", download, "third")):
        worker.call(number, value)
    worker.reading.set()
    assert worker.response() == Response(0, "done", "first")
    download.set_result("second")
    assert [worker.response(), worker.response()] == [Response(1, "done", "second"), Response(2, "done", "third")]


def test_a_download_that_fails_is_reported_as_its_requests_failure(worker):
    download = Future()
    download.set_exception(torch.OutOfMemoryError("out of memory"))
    worker.reading.set()
    worker.call(7, download)
    response = worker.response()
    assert (response.number, response.outcome) == (7, "failed") and "out of memory" in response.value
