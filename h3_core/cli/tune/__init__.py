"""`h3-pool tune` times kernels, exchanges, layouts and transports on this machine, and prints the settings to use."""

from .command import SUMMARY, add_flags, run

__all__ = ["SUMMARY", "add_flags", "run"]
