"""`h3-pool doctor`: runs tiny models on the user's own devices, and compares each result with a reference."""

from .examination import examine

__all__ = ["examine"]
