"""Reading an exact number of bytes from a socket."""

import socket


def fill(connection: socket.socket, buffer: memoryview) -> None:
    done = 0
    while done < len(buffer):
        if not (count := connection.recv_into(buffer[done : done + 2**30])):
            raise ConnectionError("the other side closed the connection")
        done += count


def read(connection: socket.socket, count: int) -> bytes:
    data = bytearray(count)
    fill(connection, memoryview(data))
    return bytes(data)
