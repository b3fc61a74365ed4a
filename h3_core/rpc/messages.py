"""The envelopes in which requests and replies travel, and the list of all the dataclasses that may."""

import dataclasses
import typing
from dataclasses import dataclass
from typing import Any, Literal

from .heartbeat import Heartbeat
from .requests import Request

Outcome = Literal[
    "done",
    "refused",  # an H3Error: the user can mend it, and the worker is still sound
    "unavailable",  # the same for an UnavailableError
    "failed",  # the device, the transport or the memory gave out; new workers may succeed
    "bug",  # an error in H3 Pool's own code, which new workers would only repeat
    "lost",  # the connection broke. The caller notes this itself.
]
NO_CALL = -1  # the number of a response that answers no call in particular


@dataclass(frozen=True)
class Call:
    number: int
    request: Request[Any]


@dataclass(frozen=True)
class Response:
    number: int
    outcome: Outcome
    value: Any  # the request's reply, or else the text of the error


@dataclass(frozen=True)
class LogLine:
    """A line of a worker's log, which the caller repeats in its own."""

    level: int
    text: str


def _collect(annotation: Any, records: dict[str, type]) -> None:
    """Add every dataclass that a value of this type can contain."""
    for argument in typing.get_args(annotation):
        _collect(argument, records)
    cls = typing.get_origin(annotation) or annotation
    if not isinstance(cls, type) or not cls.__module__.startswith(__name__.rpartition(".rpc.")[0]):
        return
    if dataclasses.is_dataclass(cls):
        if cls.__name__ in records:
            assert records[cls.__name__] is cls, f"two records are named {cls.__name__}"
            return
        records[cls.__name__] = cls
        for field_type in typing.get_type_hints(cls).values():
            _collect(field_type, records)
        for base in vars(cls).get("__orig_bases__", ()):  # a request's base class names the type of its reply
            _collect(typing.get_args(base)[0], records)
    subclasses: list[type] = cls.__subclasses__()
    for subclass in subclasses:
        _collect(subclass, records)


def record_types() -> dict[str, type]:
    """Return the dataclasses that may cross the channel, by name. They follow from the requests' annotations."""
    records: dict[str, type] = {}
    for envelope in (Call, Response, LogLine, Heartbeat):
        _collect(envelope, records)
    return records
