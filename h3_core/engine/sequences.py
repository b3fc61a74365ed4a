"""The packed sequences of one run, and which of them are set up on the workers."""

from collections.abc import Hashable
from dataclasses import dataclass, field, is_dataclass
from typing import Any

from torch import Tensor

from ..geometry import ClipShape
from ..model.conditioning import Conditioning

SLOTS = 8  # sequences that stay set up on the workers at once


@dataclass(eq=False)
class PackedSequence:
    """One packed sequence of a run: a prompt, its negative, one clip of a batch, or a context window."""

    conditioning: Conditioning
    shape: ClipShape
    cache_owner: Hashable  # the batch item whose cache the slot holds; None where there is no cache
    slot: int
    last_steps: dict[Hashable, int] = field(default_factory=dict)  # the last step predicted, by batch item

    @property
    def tokens(self) -> int:
        return self.conditioning.tokens(self.shape)

    @property
    def last_step(self) -> int:
        return max(self.last_steps.values(), default=-1)


class SequenceSlots:
    """The sequences that have a slot on the workers."""

    def __init__(self) -> None:
        self._sequences: list[PackedSequence] = []  # the latest used is last
        self.overflowed = False  # a step has had more sequences than there are slots

    def __len__(self) -> int:
        return len(self._sequences)

    @property
    def longest(self) -> PackedSequence:
        return max(self._sequences, key=lambda sequence: sequence.tokens)

    def find(self, conditioning: Conditioning, shape: ClipShape, cache_owner: Hashable) -> PackedSequence | None:
        for sequence in self._sequences:
            same_clip = sequence.shape == shape and sequence.cache_owner == cache_owner
            if same_clip and _same(sequence.conditioning, conditioning):
                self._sequences.remove(sequence)
                self._sequences.append(sequence)
                return sequence
        return None

    def add(self, conditioning: Conditioning, shape: ClipShape, cache_owner: Hashable, step: int) -> PackedSequence:
        """Give a new sequence a free slot, or else another sequence's."""
        slot = len(self) if len(self) < SLOTS else self._evict(step).slot
        self._sequences.append(PackedSequence(conditioning, shape, cache_owner, slot))
        return self._sequences[-1]

    def _evict(self, step: int) -> PackedSequence:
        """Remove a sequence that the run has left behind, or else the one in the last slot.

        A sampler goes through its sequences in the same order at every step. If the least recently used gave way, each
        would be gone just before its turn. This way the surplus ones share a slot, and the others keep theirs.
        """
        if self._sequences[0].last_step < step - 1:
            return self._sequences.pop(0)
        self.overflowed = True
        slots = [sequence.slot for sequence in self._sequences]
        return self._sequences.pop(slots.index(SLOTS - 1))


def _same(one: Any, other: Any) -> bool:
    """Compare by value, because ComfyUI's samplers copy the conditioning for every call."""
    if one is other or type(one) is not type(other):
        return one is other
    if isinstance(one, Tensor):
        return bool(one.equal(other))
    if is_dataclass(one):
        return _same(tuple(vars(one).values()), tuple(vars(other).values()))
    if isinstance(one, tuple):
        return len(one) == len(other) and all(map(_same, one, other))
    return bool(one == other)
