"""Which source voxels make each target voxel along one axis, and with what weights.

Positions count source voxels: voxel `i` has its centre at `i` and reaches half a voxel to either side.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

TOLERANCE = 1e-6  # of a voxel; 0.3 / 0.1 is not 3 in floats
_SIGMA, _REACH = 1 / 3, 4  # of a Gaussian: in target voxels, and in sigmas


@dataclass(frozen=True)
class Taps:
    """Target voxel `i` takes the source voxels from `first[i]` up to `stop[i]`. Neither ever decreases."""

    first: NDArray[np.int64]
    stop: NDArray[np.int64]
    weights: NDArray[np.float64]  # a row for each target voxel, padded with zeros
    fresh: NDArray[np.int64]  # the first of its source voxels that no target voxel before it takes

    def __len__(self) -> int:
        return len(self.first)

    def __getitem__(self, part: slice) -> Taps:
        return Taps(self.first[part], self.stop[part], self.weights[part], self.fresh[part])

    @property
    def span(self) -> slice:
        """The source voxels from the first that is taken to the last."""
        return slice(int(self.first[0]), int(self.stop[-1]))

    def local(self) -> Taps:
        """The same taps, for an array that holds just their span."""
        origin = self.first[0]
        return Taps(self.first - origin, self.stop - origin, self.weights, self.fresh - origin)

    def halves(self) -> tuple[Taps, Taps]:
        """The taps of a single target voxel, shared out between two."""
        cut = int(self.stop[0] - self.first[0]) // 2
        middle = self.first + cut
        return (
            Taps(self.first, middle, self.weights[:, :cut], np.minimum(self.fresh, middle)),
            Taps(middle, self.stop, self.weights[:, cut:], np.maximum(self.fresh, middle)),
        )

    def owned(self) -> NDArray[np.int64]:
        """The source voxels taken here first. Parts of an axis never own the same one."""
        lengths = self.stop - self.fresh
        return np.repeat(self.stop - np.cumsum(lengths), lengths) + np.arange(lengths.sum())


def snapped(positions: NDArray[np.float64]) -> NDArray[np.float64]:
    """Positions that all but lie on a voxel's centre or face, moved there."""
    halves = np.rint(positions * 2) / 2
    return np.where(np.abs(positions - halves) < TOLERANCE, halves, positions)


def inside(centres: NDArray[np.float64], length: int, width: float = 0) -> slice:
    """The target voxels whose centre, or given their `width` any part, lies in the source."""
    if width:
        within = (snapped(centres + width / 2) > -0.5) & (snapped(centres - width / 2) < length - 0.5)
    else:
        within = (snapped(centres) >= -0.5) & (snapped(centres) < length - 0.5)
    found = np.flatnonzero(within)
    return slice(int(found[0]), int(found[-1]) + 1) if len(found) else slice(0, 0)


def taps_for(method: str, centres: NDArray[np.float64], width: float, length: int) -> Taps:
    """Taps for target voxels of `width` at rising `centres`, over `length` source voxels.

    What lies beyond the source has no weight, so edges do not darken.
    """
    if method == "nearest":
        low = np.floor(snapped(centres) + 0.5) - 0.5
        return _overlaps(low, low + 1, length)
    if method == "linear":
        return _overlaps(snapped(centres) - 0.5, snapped(centres) + 0.5, length)
    if method != "gaussian" or width == 1:
        return _overlaps(snapped(centres - width / 2), snapped(centres + width / 2), length)
    sigma = _SIGMA * width
    first, stop, voxels = _ranges(
        np.ceil(snapped(centres - _REACH * sigma)), np.floor(snapped(centres + _REACH * sigma)) + 1, length
    )
    return _normalised(first, stop, voxels, np.exp(-0.5 * ((voxels - centres[:, None]) / sigma) ** 2))


def _overlaps(low: NDArray[np.float64], high: NDArray[np.float64], length: int) -> Taps:
    first, stop, voxels = _ranges(np.floor(low + 0.5), np.ceil(high + 0.5), length)
    shared = np.minimum(high[:, None], voxels + 0.5) - np.maximum(low[:, None], voxels - 0.5)
    # A target voxel wholly beyond the edge takes the edge voxel.
    return _normalised(first, stop, voxels, np.where((stop - first)[:, None] == 1, 1.0, shared))


def _ranges(
    low: NDArray[np.float64], high: NDArray[np.float64], length: int
) -> tuple[NDArray[np.int64], NDArray[np.int64], NDArray[np.int64]]:
    first = np.clip(low, 0, length - 1).astype(np.int64)
    stop = np.clip(high, first + 1, length).astype(np.int64)
    return first, stop, first[:, None] + np.arange((stop - first).max())


def _normalised(
    first: NDArray[np.int64], stop: NDArray[np.int64], voxels: NDArray[np.int64], weights: NDArray[np.float64]
) -> Taps:
    running = np.cumsum(np.where(voxels < stop[:, None], weights, 0), axis=1)
    # Multiples of 2**-52 add up without rounding, so that ones stay exactly ones.
    running = np.rint(running / running[:, -1:] * 2.0**52) / 2.0**52
    fresh = np.maximum(first, np.concatenate([[0], stop[:-1]]))
    return Taps(first, stop, np.diff(running, axis=1, prepend=0), fresh)
