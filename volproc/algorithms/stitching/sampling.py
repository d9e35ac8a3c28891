"""Binning and linear interpolation."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

Array = NDArray[Any]
OVERLAP_VOXELS = 2**22  # an overlap with more is binned


def along(values: Array, axis: int, ndim: int) -> Array:
    """A vector, shaped to broadcast along one of `ndim` axes."""
    return values.reshape([-1 if other == axis else 1 for other in range(ndim)])


def binned(data: Array, bins: ArrayLike) -> Array:
    """Means over whole bins, as float32. What is left over at the far ends is dropped."""
    sizes = np.asarray(bins)
    for axis, size in enumerate(sizes.tolist()):
        if size > 1:
            stop, before = data.shape[axis] // size * size, (slice(None),) * axis
            total = data[(*before, slice(0, stop, size))].astype(np.float32)
            for first in range(1, size):
                total += data[(*before, slice(first, stop, size))]
            data = total
    return np.divide(data, int(sizes.prod()), dtype=np.float32)


def bins_for(shape: Array, voxel_size: Array, voxels: int = OVERLAP_VOXELS, length: float = np.inf) -> Array:
    """Bins that leave at most `voxels`, and no axis above `length`, as near to cubes as thin axes allow."""
    bins = np.ones(len(shape), int)
    while (left := shape // bins).prod() > voxels or left.max() > length:
        thick = shape // (bins + 1) >= 24
        bins[np.where(thick, bins * voxel_size, np.inf).argmin() if thick.any() else left.argmax()] += 1
    return bins


def sample_lattice(data: Array, coordinates: Sequence[Array], begin: ArrayLike = 0) -> Array:
    """Interpolate the last axes of `data` at all combinations of `coordinates`, one vector for each axis.

    The first voxel is at `begin`. Beyond the edge, the edge's value holds.
    """
    firsts = np.broadcast_to(begin, len(coordinates))
    for axis, (at, first) in enumerate(zip(coordinates, firsts, strict=True), data.ndim - len(coordinates)):
        at = np.clip(at, first, first + data.shape[axis] - 1)
        below = np.floor(at)
        fraction, index = (at - below).astype(data.dtype), below.astype(np.intp) - first
        low = _take(data, index, axis)
        if fraction.any():
            data = _take(data, index + (fraction > 0), axis) - low
            data *= along(fraction, axis, data.ndim)
            data += low
        else:
            data = low
    return data


def _take(data: Array, index: Array, axis: int) -> Array:
    if (np.diff(index) == 1).all():
        return data[(*(slice(None),) * axis, slice(index[0], index[-1] + 1))]
    return data.take(index, axis)
