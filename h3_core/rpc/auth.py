"""Where the pool listens, and how each end proves that it knows the secret without sending it."""

import hmac
import ipaddress
import os
import secrets
import socket
from dataclasses import dataclass, field

import psutil

from ..errors import H3Error
from ..runtime.sockets import read
from .channel import Channel

LISTEN_VARIABLE, SECRET_VARIABLE = "H3_POOL_LISTEN", "H3_POOL_SECRET"
MIN_SECRET = 16
GREETING = b"h3-pool2"  # the digit is the protocol's version
HANDSHAKE_SECONDS = 10.0


class RefusedError(ConnectionError):
    """The other end answered, but is no pool or has another secret."""


@dataclass(frozen=True)
class Rendezvous:
    host: str
    port: int
    secret: str = field(repr=False)

    def __str__(self) -> str:
        return f"{self.host}:{self.port}"

    @staticmethod
    def private() -> "Rendezvous":
        return Rendezvous("127.0.0.1", 0, secrets.token_hex(32))

    @staticmethod
    def shared(address: str | None, secret: str | None) -> "Rendezvous":
        """For several machines. What is not given comes from the environment, which no saved workflow can leak."""
        address, secret = address or os.environ.get(LISTEN_VARIABLE, ""), secret or os.environ.get(SECRET_VARIABLE, "")
        host, _, port = address.rpartition(":")
        if not (host and port.isdecimal() and 0 < int(port) < 2**16) or host == "0.0.0.0":
            raise H3Error(
                f"The pool's address is {address!r}. Remote devices need the calling machine's own IPv4 address and a "
                f"port, like 192.168.1.10:29600: set {LISTEN_VARIABLE} there, and give the same to --join."
            )
        if len(secret) < MIN_SECRET:
            raise H3Error(
                f"Several machines need a shared secret of at least {MIN_SECRET} characters. Set {SECRET_VARIABLE} on "
                "each."
            )
        return Rendezvous(host, int(port), secret)


def interface_of(address: str) -> str:
    """The network interface that has this address."""
    address = "127.0.0.1" if ipaddress.ip_address(address).is_loopback else address
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address == address for entry in entries):
            return str(name)
    raise H3Error(f"No network interface has the address {address}. Use an address of this machine.")


def _proof(secret: str, role: bytes, nonces: bytes) -> bytes:
    return hmac.digest(secret.encode(errors="surrogateescape"), role + nonces, "sha256")


def admit(connection: socket.socket, secret: str) -> Channel:
    """The pool's side. Until the proof holds, only a fixed number of bytes is read and none is parsed."""
    connection.settimeout(HANDSHAKE_SECONDS)
    own = secrets.token_bytes(32)
    connection.sendall(GREETING + own)
    nonces = own + read(connection, 32)
    known = hmac.compare_digest(read(connection, 32), _proof(secret, b"worker", nonces))
    connection.sendall(_proof(secret, b"pool", nonces) if known else bytes(32))
    if not known:
        raise RefusedError("wrong secret")
    return Channel(connection)


def connect(rendezvous: Rendezvous) -> Channel:
    """The worker's side."""
    connection = socket.create_connection((rendezvous.host, rendezvous.port), HANDSHAKE_SECONDS)
    try:
        if read(connection, len(GREETING)) != GREETING:
            raise RefusedError("not a pool of this version")
        own = secrets.token_bytes(32)
        nonces = read(connection, 32) + own
        connection.sendall(own + _proof(rendezvous.secret, b"worker", nonces))
        if not hmac.compare_digest(read(connection, 32), _proof(rendezvous.secret, b"pool", nonces)):
            raise RefusedError("wrong secret")
    except OSError:
        connection.close()
        raise
    connection.settimeout(None)
    return Channel(connection)
