"""How far a match is believed, from its correlation score and its rivalry (see `best_shift`)."""

from __future__ import annotations

from typing import Any

import numpy as np

STATUSES = ("kept", "empty", "ambiguous", "inconsistent")
KEPT, EMPTY, AMBIGUOUS, INCONSISTENT = range(4)
_FAINTEST, _PLAIN = 0.1, 0.3  # scores; empty overlaps are mostly below the second
_HOPELESS = 0.95  # a rivalry


def certainty(score: Any, rivalry: Any) -> Any:
    """Positive if a match can stand alone. The fainter it is, the more distinct it must be."""
    return np.where(score < _FAINTEST, 0, np.minimum(0.3 + 0.55 * score, 0.7)) - rivalry


def is_empty(score: Any, rivalry: Any) -> Any:
    return (score < _PLAIN) & (certainty(score, rivalry) <= 0)


def is_plausible(score: Any, rivalry: Any) -> Any:
    """Whether a match is believed if others bear it out."""
    return ~is_empty(score, rivalry) & (rivalry <= _HOPELESS)
