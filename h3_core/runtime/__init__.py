"""Devices, memory, sockets and temporary files. Both the caller and the workers use it."""
