"""`h3-pool remake` reads the recipe in a file that we saved, and makes its clip, still or film again."""

from .command import SUMMARY, add_flags, run

__all__ = ["SUMMARY", "add_flags", "run"]
