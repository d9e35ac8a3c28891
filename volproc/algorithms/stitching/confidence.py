"""The match between two tiles, and how far it can be believed.

The functions take the `score` and `peak_ratio` of one match, or arrays with those of many.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from volproc.algorithms.stitching.sampling import Array

# The status of a measured pair of tiles. Block records hold the number, and layout files the word.
STATUSES = ("kept", "empty", "ambiguous", "inconsistent")
KEPT, EMPTY, AMBIGUOUS, INCONSISTENT = range(4)

_MIN_SCORE = 0.1  # a match with a lower score is never distinct
_EMPTY_SCORE = 0.3  # empty overlaps mostly score below this
# The peak ratio that a distinct match may have rises with its score along this line, up to a limit.
_RATIO_AT_SCORE_0 = 0.3
_RATIO_PER_SCORE = 0.55
_MAX_DISTINCT_RATIO = 0.7
_MAX_PEAK_RATIO = 0.95  # a match with a higher ratio is not believed, even if others confirm it


@dataclass(frozen=True)
class Match:
    """The shift between two tiles, and how sure it is."""

    shift: Array  # where the second tile's first voxel lies in the first tile
    score: float  # Pearson's correlation of the overlap at that shift
    # The evidence for the next best shift, as a fraction of the evidence for this one.
    # It is near 1 for noise and for periodic patterns.
    peak_ratio: float
    precision: Array  # for each axis, 1 / the variance of the shift


def certainty(score: Any, peak_ratio: Any) -> Any:
    """Return a number that is positive if a match is distinct enough to be believed on its own.

    The lower the score, the lower the peak ratio must be.
    """
    allowed_ratio = np.minimum(_RATIO_AT_SCORE_0 + _RATIO_PER_SCORE * score, _MAX_DISTINCT_RATIO)
    allowed_ratio = np.where(score < _MIN_SCORE, 0, allowed_ratio)
    return allowed_ratio - peak_ratio


def is_empty(score: Any, peak_ratio: Any) -> Any:
    """Return whether the overlap seems to hold nothing that could be matched."""
    return (score < _EMPTY_SCORE) & (certainty(score, peak_ratio) <= 0)


def is_plausible(score: Any, peak_ratio: Any) -> Any:
    """Return whether a match can be believed if other matches confirm it."""
    return ~is_empty(score, peak_ratio) & (peak_ratio <= _MAX_PEAK_RATIO)
