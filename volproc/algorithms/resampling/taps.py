"""Which source voxels make each target voxel along one axis, and with what weights.

As in a digital filter, a tap is one source voxel with its weight. Positions are measured in source voxels:
voxel `i` has its centre at `i`, and reaches half a voxel to either side.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

TOLERANCE = 1e-6  # positions closer than this fraction of a voxel are equal; 0.3 / 0.1 is not 3 in floats
_GAUSSIAN_SIGMA = 1 / 3  # in target voxels
_GAUSSIAN_CUTOFF = 4  # in sigmas
_WEIGHT_SCALE = 2.0**52  # multiples of its inverse add up to 1 without any rounding


@dataclass(frozen=True)
class Taps:
    """The taps of a row of target voxels. Slice it to get the taps of a part of the row.

    Target voxel `i` is made from the source voxels `first[i]:stop[i]`. Neither bound ever decreases with `i`.
    """

    first: NDArray[np.int64]
    stop: NDArray[np.int64]
    weights: NDArray[np.float64]  # a row for each target voxel, padded with zeros
    first_new: NDArray[np.int64]  # each one's first source voxel that no earlier target voxel uses

    def __len__(self) -> int:
        return len(self.first)

    def __getitem__(self, part: slice) -> Taps:
        return Taps(self.first[part], self.stop[part], self.weights[part], self.first_new[part])

    @property
    def span(self) -> slice:
        """The source voxels from the first one that is used to the last."""
        return slice(int(self.first[0]), int(self.stop[-1]))

    @property
    def span_length(self) -> int:
        return int(self.stop[-1] - self.first[0])

    def relative_to_span(self) -> Taps:
        """Return the same taps as indices into an array that holds only their span."""
        origin = self.first[0]
        return Taps(self.first - origin, self.stop - origin, self.weights, self.first_new - origin)

    def halves(self) -> tuple[Taps, Taps]:
        """Split the taps of a single target voxel into a lower and an upper half."""
        cut = self.span_length // 2
        middle = self.first + cut
        return (
            Taps(self.first, middle, self.weights[:, :cut], np.minimum(self.first_new, middle)),
            Taps(middle, self.stop, self.weights[:, cut:], np.maximum(self.first_new, middle)),
        )

    def new_voxels(self) -> NDArray[np.int64]:
        """Return the source voxels that these target voxels are the first to use.

        Two parts of a row never return the same voxel, so a count over these voxels counts each one once.
        """
        lengths = self.stop - self.first_new
        # All the ranges first_new[i]:stop[i], one after another.
        return np.repeat(self.stop - np.cumsum(lengths), lengths) + np.arange(lengths.sum())


def snap(positions: NDArray[np.float64]) -> NDArray[np.float64]:
    """Move each position that is within `TOLERANCE` of a voxel's centre or face exactly onto it."""
    nearest_half = np.rint(positions * 2) / 2
    return np.where(np.abs(positions - nearest_half) < TOLERANCE, nearest_half, positions)


def inside_source(centres: NDArray[np.float64], length: int, width: float = 0) -> slice:
    """Return the target voxels whose centres lie in a source of `length` voxels.

    If the `width` of the target voxels is given, it is enough that any part of a voxel lies in the source.
    """
    if width:
        inside = (snap(centres + width / 2) > -0.5) & (snap(centres - width / 2) < length - 0.5)
    else:
        inside = (snap(centres) >= -0.5) & (snap(centres) < length - 0.5)
    found = np.flatnonzero(inside)
    return slice(int(found[0]), int(found[-1]) + 1) if len(found) else slice(0, 0)


def taps_for(method: str, centres: NDArray[np.float64], width: float, length: int) -> Taps:
    """Return the taps of target voxels that are `width` wide, over a source of `length` voxels.

    `centres` must rise. What lies beyond the source gets no weight, so edges do not darken.
    """
    if method == "nearest":
        low = np.floor(snap(centres) + 0.5) - 0.5
        return _interval_taps(low, low + 1, length)
    if method == "linear":  # which is the same as the mean over an interval of one source voxel
        return _interval_taps(snap(centres) - 0.5, snap(centres) + 0.5, length)
    if method == "gaussian" and width != 1:
        return _gaussian_taps(centres, _GAUSSIAN_SIGMA * width, length)
    return _interval_taps(snap(centres - width / 2), snap(centres + width / 2), length)


def _interval_taps(low: NDArray[np.float64], high: NDArray[np.float64], length: int) -> Taps:
    """Return taps that weigh each source voxel by how much of it lies between `low` and `high`."""
    first, stop, voxels = _source_voxels(np.floor(low + 0.5), np.ceil(high + 0.5), length)
    overlap = np.minimum(high[:, None], voxels + 0.5) - np.maximum(low[:, None], voxels - 0.5)
    # A target voxel that lies wholly beyond the edge overlaps nothing, and takes the edge voxel.
    has_one_tap = (stop - first)[:, None] == 1
    return _normalised_taps(first, stop, voxels, np.where(has_one_tap, 1.0, overlap))


def _gaussian_taps(centres: NDArray[np.float64], sigma: float, length: int) -> Taps:
    low = np.ceil(snap(centres - _GAUSSIAN_CUTOFF * sigma))
    high = np.floor(snap(centres + _GAUSSIAN_CUTOFF * sigma)) + 1
    first, stop, voxels = _source_voxels(low, high, length)
    weights = np.exp(-0.5 * ((voxels - centres[:, None]) / sigma) ** 2)
    return _normalised_taps(first, stop, voxels, weights)


def _source_voxels(
    low: NDArray[np.float64], high: NDArray[np.float64], length: int
) -> tuple[NDArray[np.int64], NDArray[np.int64], NDArray[np.int64]]:
    """Clip the ranges `low:high` to the source, and leave at least one voxel in each.

    Return their starts, their stops, and a row of voxel indices for each, as long as the longest range.
    """
    first = np.clip(low, 0, length - 1).astype(np.int64)
    stop = np.clip(high, first + 1, length).astype(np.int64)
    voxels = first[:, None] + np.arange((stop - first).max())
    return first, stop, voxels


def _normalised_taps(
    first: NDArray[np.int64], stop: NDArray[np.int64], voxels: NDArray[np.int64], weights: NDArray[np.float64]
) -> Taps:
    """Return taps whose weights add up to exactly 1, so that an image of ones stays exactly ones."""
    running_sum = np.cumsum(np.where(voxels < stop[:, None], weights, 0), axis=1)
    running_sum = np.rint(running_sum / running_sum[:, -1:] * _WEIGHT_SCALE) / _WEIGHT_SCALE
    previous_stop = np.concatenate([[0], stop[:-1]])
    return Taps(first, stop, np.diff(running_sum, axis=1, prepend=0), np.maximum(first, previous_stop))
