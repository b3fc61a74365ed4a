"""Seeds, given one by one or as ranges."""

import re

from ...errors import H3Error, whole_number
from ...sampling.noise import MAX_SEED

MOST_SEEDS = 100_000  # for one prompt; a range that is longer is a slip of the keyboard
RANGE = re.compile(r"\s*([0-9]{1,20})\s*(?:[-–]\s*([0-9]{1,20})\s*)?")


def read_seeds(given: object) -> list[int]:
    """Return the seeds in a number, a list of numbers, or a text like "1-4, 9". A range includes both its ends."""
    if not isinstance(given, str):
        listed = given if isinstance(given, list) and given else [given]
        return [whole_number("seed", seed, 0, MAX_SEED) for seed in listed]
    seeds: list[int] = []
    for part in given.split(","):
        match = RANGE.fullmatch(part)
        if match is None or int(match[1]) > int(match[2] or match[1]):
            raise H3Error(f'The seeds are {given!r:.60}. Give numbers and rising ranges, like "1-4, 9".')
        if re.match(r"0[0-9]", part) and seeds:
            raise H3Error(f"The seeds are {given!r:.60}. A comma separates seeds, so write each without one.")
        seeds += consecutive_seeds(int(match[1]), int(match[2] or match[1]) - int(match[1]) + 1)
    return seeds


def consecutive_seeds(first: int, count: int) -> list[int]:
    if count > MOST_SEEDS:
        raise H3Error(f"That is {count:,} seeds for one prompt, and the limit is {MOST_SEEDS:,}. Give fewer.")
    whole_number("seed", first + count - 1, 0, MAX_SEED)
    return list(range(first, first + count))
