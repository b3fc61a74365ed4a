"""A run's attention settings, as one value."""

from dataclasses import dataclass

from .pattern import DENSE, Pattern
from .sparse.rainfusion import RainFusion
from .sparse.training_free import SolFamily
from .sparse.vsa import VSA

# The sparse patterns. Each must be imported here, so that the workers can receive it.
PATTERNS = (VSA, SolFamily, RainFusion)


@dataclass(frozen=True)
class AttentionConfig:
    kernel: str = "auto"  # the backend for dense attention, which a sparse pattern also uses for its dense parts
    pattern: Pattern = DENSE
