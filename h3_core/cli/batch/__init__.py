"""`h3-pool batch` makes many clips from one file of jobs."""

from .command import SUMMARY, add_flags, run

__all__ = ["SUMMARY", "add_flags", "run"]
