"""`h3-pool plan` estimates a job's time and memory, on this machine or on one that is only described."""

from .command import SUMMARY, add_flags, run

__all__ = ["SUMMARY", "add_flags", "run"]
