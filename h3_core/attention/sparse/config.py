"""The settings of training-free sparse attention. Their meanings and defaults are those of ComfyUI's own node."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields

from ...errors import H3Error, finite_number, one_of, whole_number

SOL, SLA, VSA, RAINFUSION = "sol", "sla", "vsa", "rainfusion"
SINKS = ("exact_kv_and_rows", "exact_kv", "off")
TILE = 64  # tokens in a tile of sol, sla and vsa
MAX_EXTRA_TOKENS = 256
MAX_BLOCK = 999
MAX_TOKENS = 2**31 - 1

# The settings that only some methods use.
METHODS = {
    SOL: ("tau", "extra_tokens", "sinks"),
    SLA: ("keep", "extra_tokens", "sinks"),
    VSA: ("keep",),
    RAINFUSION: ("keep",),
}


@dataclass(frozen=True)
class SparseConfig:
    """Lets each tile of queries attend exactly to only the tiles of keys that matter most to it."""

    method: str = SOL
    tau: float = 1.3  # sol keeps the tiles that score this many standard deviations above the mean
    keep: float = 0.1  # the other methods keep this share of the tiles
    start: float = 0.2  # the share of the schedule after which attention turns sparse
    end: float = 1.0  # and after which it turns dense again
    dense_blocks: Sequence[int] | str = ()  # transformer blocks that stay dense, also as text like "0, 1, 47-49"
    min_tokens: int = 12288  # a shorter sequence stays dense
    extra_tokens: int = MAX_EXTRA_TOKENS  # single high-scoring keys that a tile attends to besides its tiles
    sinks: str = SINKS[0]  # exact_kv: all queries see all that precedes the video; and_rows: audio queries see all

    def __post_init__(self) -> None:
        checked = {
            "method": one_of("method", self.method, METHODS),
            "tau": finite_number("tau", self.tau),
            "keep": finite_number("keep", self.keep),
            "start": finite_number("start", self.start),
            "end": finite_number("end", self.end),
            "dense_blocks": _block_numbers(self.dense_blocks),
            "min_tokens": whole_number("min_tokens", self.min_tokens, 0, MAX_TOKENS),
            "extra_tokens": whole_number("extra_tokens", self.extra_tokens, 0, MAX_EXTRA_TOKENS),
            "sinks": one_of("sinks", self.sinks, SINKS),
        }
        vars(self).update(checked)
        if self.tau < 0:
            raise H3Error(f"tau is {self.tau}. Give 0 or more; useful values lie between 1 and 2.")
        if not 0 < self.keep < 1:
            raise H3Error(f"keep is {self.keep}. Give a share above 0 and below 1, like 0.1 for a tenth of the tiles.")
        if not 0 <= self.start <= self.end <= 1:
            raise H3Error(f"start is {self.start} and end is {self.end}. Give shares from 0 to 1, the smaller first.")
        if self.extra_tokens % TILE:
            raise H3Error(f"extra_tokens is {self.extra_tokens}. Choose 0, 64, 128, 192 or 256.")

    def check_blocks(self, blocks: int) -> None:
        """Refuse dense blocks that a transformer with this many blocks does not have."""
        if missing := [block for block in _block_numbers(self.dense_blocks) if block >= blocks]:
            raise H3Error(
                f"dense_blocks names block {missing[0]}, but the transformer has {blocks}. Give 0 to {blocks - 1}."
            )

    def uses(self, setting: str) -> bool:
        """Whether this method takes any notice of a setting."""
        return setting in METHODS[self.method] or not any(setting in settings for settings in METHODS.values())

    def idle_settings(self) -> list[str]:
        """The settings that were changed from their defaults although this method does not use them."""
        changed = [field.name for field in fields(self) if vars(self)[field.name] != field.default]
        return [setting for setting in changed if not self.uses(setting)]


def _block_numbers(blocks: object) -> tuple[int, ...]:
    if isinstance(blocks, str):
        blocks = _parse_blocks(blocks)
    if not isinstance(blocks, Iterable):
        raise H3Error(f'dense_blocks is {blocks!r:.60}. Give block numbers, like (0, 1) or "0, 1, 47-49".')
    return tuple(sorted({whole_number("An entry of dense_blocks", block, 0, MAX_BLOCK) for block in blocks}))


def _parse_blocks(text: str) -> list[int]:
    blocks = list[int]()
    for entry in re.sub(r"\s*-\s*", "-", text).replace(",", " ").split():
        if not re.fullmatch(r"[0-9]{1,3}(-[0-9]{1,3})?", entry):
            raise H3Error(f'dense_blocks is {text!r:.60}. Give block numbers and ranges, like "0, 1, 47-49".')
        ends = [int(number) for number in entry.split("-")]
        blocks += range(min(ends), max(ends) + 1)
    return blocks
