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

LISTEN_VARIABLE = "H3_POOL_LISTEN"
SECRET_VARIABLE = "H3_POOL_SECRET"
MIN_SECRET = 16  # characters
GREETING = b"h3-pool3"  # the digit is the protocol's version
HANDSHAKE_SECONDS = 10.0
NONCE_BYTES = 32
PROOF_BYTES = 32  # an HMAC-SHA256


class RefusedError(ConnectionError):
    """The other end answered, but it is not a pool or it has another secret."""


@dataclass(frozen=True)
class Rendezvous:
    """The address that workers connect to, and the secret that both ends must know."""

    host: str
    port: int
    secret: str = field(repr=False)

    def __str__(self) -> str:
        return f"{self.host}:{self.port}"

    @staticmethod
    def private() -> "Rendezvous":
        """Make one for a single machine: any free port on loopback, and a random secret."""
        return Rendezvous("127.0.0.1", 0, secrets.token_hex(32))

    @staticmethod
    def shared(address: str | None, secret: str | None) -> "Rendezvous":
        """Make one for several machines. Defaults come from the environment, which a saved workflow cannot leak."""
        address = address or os.environ.get(LISTEN_VARIABLE, "")
        secret = secret or os.environ.get(SECRET_VARIABLE, "")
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
    """Return the name of the network interface that has this address."""
    address = "127.0.0.1" if ipaddress.ip_address(address).is_loopback else address
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address == address for entry in entries):
            return str(name)
    raise H3Error(f"No network interface has the address {address}. Use an address of this machine.")


def _proof(secret: str, role: bytes, nonces: bytes) -> bytes:
    """Sign both ends' nonces. The `role` keeps one end's proof from being sent back as the other's."""
    return hmac.digest(secret.encode(errors="surrogateescape"), role + nonces, "sha256")


def admit(connection: socket.socket, secret: str) -> Channel:
    """Run the pool's side of the handshake.

    Until the worker has proved that it knows the secret, only a fixed number of bytes is read, and none is parsed.
    """
    connection.settimeout(HANDSHAKE_SECONDS)
    pool_nonce = secrets.token_bytes(NONCE_BYTES)
    connection.sendall(GREETING + pool_nonce)
    nonces = pool_nonce + read(connection, NONCE_BYTES)
    authentic = hmac.compare_digest(read(connection, PROOF_BYTES), _proof(secret, b"worker", nonces))
    connection.sendall(_proof(secret, b"pool", nonces) if authentic else bytes(PROOF_BYTES))
    if not authentic:
        raise RefusedError("wrong secret")
    return Channel(connection)


def connect(rendezvous: Rendezvous) -> Channel:
    """Connect to the pool, and run the worker's side of the handshake."""
    connection = socket.create_connection((rendezvous.host, rendezvous.port), HANDSHAKE_SECONDS)
    try:
        if read(connection, len(GREETING)) != GREETING:
            raise RefusedError("not a pool of this version")
        worker_nonce = secrets.token_bytes(NONCE_BYTES)
        nonces = read(connection, NONCE_BYTES) + worker_nonce
        connection.sendall(worker_nonce + _proof(rendezvous.secret, b"worker", nonces))
        if not hmac.compare_digest(read(connection, PROOF_BYTES), _proof(rendezvous.secret, b"pool", nonces)):
            raise RefusedError("wrong secret")
    except OSError:
        connection.close()
        raise
    connection.settimeout(None)
    return Channel(connection)
