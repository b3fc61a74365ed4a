"""Reading an exact number of bytes from a socket."""

import socket

MAX_BYTES_PER_CALL = 2**30


def fill(connection: socket.socket, buffer: memoryview) -> None:
    """Receive until `buffer` is full. Raise ConnectionError if the connection closes first."""
    filled = 0
    while filled < len(buffer):
        received = connection.recv_into(buffer[filled : filled + MAX_BYTES_PER_CALL])
        if not received:
            raise ConnectionError("the other side closed the connection")
        filled += received


def read(connection: socket.socket, count: int) -> bytes:
    data = bytearray(count)
    fill(connection, memoryview(data))
    return bytes(data)
