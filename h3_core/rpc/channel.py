"""What crosses the control channel: a JSON tree followed by raw tensor bytes. Nothing is pickled."""

import dataclasses
import json
import socket
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..errors import H3Error
from ..runtime.sockets import fill, read
from ..weights.safetensors_file import DTYPES
from .messages import record_types
from .shm_buffer import ShmBuffer

RECORDS = record_types()
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
MAX_TREE_BYTES = 2**24
IN_SHM_BUFFER = 2**31  # added to the length of a tree whose tensors are there


class MalformedMessageError(ConnectionError):
    """What arrived is no message that this version can read."""


def _flatten(value: Any, tensors: list[Tensor]) -> Any:
    if isinstance(value, Tensor):
        tensors.append(value.detach().cpu().contiguous())
        return {"tensor": [DTYPE_NAMES[value.dtype], list(value.shape)]}
    if isinstance(value, torch.dtype):
        return {"dtype": DTYPE_NAMES[value]}
    if dataclasses.is_dataclass(value):
        if RECORDS.get(type(value).__name__) is not type(value):
            raise TypeError(f"{type(value).__name__} cannot be sent: no request or reply is annotated with it")
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        return {"record": [type(value).__name__, _flatten(fields, tensors)]}
    if isinstance(value, dict):
        return {"dict": {key: _flatten(item, tensors) for key, item in value.items()}}
    if isinstance(value, (list, tuple)):
        return [_flatten(item, tensors) for item in value]
    return value


def _rebuild(value: Any, make: Callable[[Tensor], Tensor]) -> Any:
    """Rebuild a message. `make` turns each meta tensor into a real one, in order. Lists come back as tuples."""
    match value:
        case {"tensor": [dtype, shape]}:
            return make(torch.empty(shape, dtype=DTYPES[dtype], device="meta"))
        case {"dtype": dtype}:
            return DTYPES[dtype]
        case {"record": [name, fields]}:
            return RECORDS[name](**_rebuild(fields, make))
        case {"dict": items}:
            return {key: _rebuild(item, make) for key, item in items.items()}
        case list():
            return tuple(_rebuild(item, make) for item in value)
    return value


def _bytes_of(tensor: Tensor) -> memoryview:
    """Return the bytes of a contiguous tensor, whose axes of length 1 may still have any stride."""
    return (
        tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8).numpy().data if tensor.numel() else memoryview(b"")
    )


class Channel:
    """One end of a worker's connection. Any thread may send, and one receives.

    A broken connection or a malformed message is an OSError.
    """

    def __init__(self, connection: socket.socket) -> None:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.connection = connection
        self._sending = threading.Lock()
        self.outbox: ShmBuffer | None = None
        self.inbox: ShmBuffer | None = None

    def send(self, message: Any, zero_copy: bool = False) -> None:
        tensors: list[Tensor] = []
        tree = json.dumps(_flatten(message, tensors)).encode()
        pieces = list(map(_bytes_of, tensors))
        with self._sending:
            posted = zero_copy and (outbox := self.outbox) is not None and outbox.put(pieces)
            self.connection.sendall((len(tree) + (IN_SHM_BUFFER if posted else 0)).to_bytes(4, "big") + tree)
            for piece in () if posted else pieces:
                self.connection.sendall(piece)

    def receive(self) -> Any:
        length = int.from_bytes(read(self.connection, 4), "big")
        inbox = self.inbox if length >= IN_SHM_BUFFER else None
        length -= 0 if inbox is None else IN_SHM_BUFFER
        if length > MAX_TREE_BYTES:
            raise MalformedMessageError(f"a message claims {length} bytes")
        tensors: list[Tensor] = []

        def make(like: Tensor) -> Tensor:
            tensors.append(like if inbox else torch.empty(like.shape, dtype=like.dtype, device="cpu"))
            return tensors[-1]

        try:
            message = _rebuild(tree := json.loads(read(self.connection, length)), make)
            if inbox is not None:
                lent = inbox.lend(tensors)[::-1]
                return _rebuild(tree, lambda like: lent.pop())
        except (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RuntimeError, H3Error) as error:
            raise MalformedMessageError(f"a message could not be read: {error!r}") from error
        for tensor in tensors:
            fill(self.connection, _bytes_of(tensor))
        return message

    def close(self) -> None:
        self.outbox = self.inbox = None
        try:
            self.connection.shutdown(socket.SHUT_RDWR)  # wakes a thread that is blocked on it, which close() would not
        except OSError:
            pass  # the other side was first
        self.connection.close()
