"""A run's attention settings, as one value."""

from dataclasses import dataclass

from .pattern import DENSE, Pattern
from .sparse.vsa import VSA

PATTERNS = (VSA,)  # the sparse ones. A pattern must be imported here, so that the workers can receive it.


@dataclass(frozen=True)
class AttentionConfig:
    kernel: str = "auto"  # the backend for dense attention, which a sparse pattern also uses for its dense parts
    pattern: Pattern = DENSE
