"""The `h3-pool` command. It runs in the caller."""

from .app import main

__all__ = ["main"]
