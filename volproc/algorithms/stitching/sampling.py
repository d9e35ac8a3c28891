"""Binning and linear interpolation."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

Array = NDArray[Any]
MAX_OVERLAP_VOXELS = 2**22  # a larger overlap is binned as it is read
MIN_BINNED_LENGTH = 24  # binning avoids making an axis shorter than this


def along(values: Array, axis: int, ndim: int) -> Array:
    """Return a vector reshaped so that it broadcasts along one of `ndim` axes."""
    return values.reshape([-1 if other == axis else 1 for other in range(ndim)])


def bin_means(data: Array, bins: ArrayLike) -> Array:
    """Return the float32 means over bins of the shape `bins`. Partial bins at the far ends are dropped."""
    sizes = np.asarray(bins)
    for axis, size in enumerate(sizes.tolist()):
        if size > 1:
            stop = data.shape[axis] // size * size
            total = _slice_axis(data, axis, slice(0, stop, size)).astype(np.float32)
            for first in range(1, size):
                total += _slice_axis(data, axis, slice(first, stop, size))
            data = total
    return np.divide(data, int(sizes.prod()), dtype=np.float32)


def choose_bins(
    shape: Array, voxel_size: Array, max_voxels: int = MAX_OVERLAP_VOXELS, max_length: float = np.inf
) -> Array:
    """Return a bin shape that leaves at most `max_voxels`, and no axis longer than `max_length`.

    The bins are as close to physical cubes as the thin axes of `shape` allow.
    """
    bins = np.ones(len(shape), int)
    while True:
        binned_shape = shape // bins
        if binned_shape.prod() <= max_voxels and binned_shape.max() <= max_length:
            return bins
        is_thick = shape // (bins + 1) >= MIN_BINNED_LENGTH
        if is_thick.any():
            finest_axis = np.where(is_thick, bins * voxel_size, np.inf).argmin()
            bins[finest_axis] += 1
        else:
            bins[binned_shape.argmax()] += 1


def sample_lattice(data: Array, coordinates: Sequence[Array], begin: ArrayLike = 0) -> Array:
    """Interpolate the last axes of `data` linearly, at all combinations of `coordinates`.

    `coordinates` has one vector for each of those axes, and `begin` is the coordinate of the first voxel.
    Beyond the edge of `data`, the value at the edge is repeated.
    """
    leading_axes = data.ndim - len(coordinates)
    firsts = np.broadcast_to(begin, len(coordinates))
    for axis, (wanted, first) in enumerate(zip(coordinates, firsts, strict=True), leading_axes):
        wanted = np.clip(wanted, first, first + data.shape[axis] - 1)
        floor = np.floor(wanted)
        fraction = (wanted - floor).astype(data.dtype)
        index = floor.astype(np.intp) - first
        below = _take(data, index, axis)
        if fraction.any():
            data = _take(data, index + (fraction > 0), axis) - below
            data *= along(fraction, axis, data.ndim)
            data += below
        else:
            data = below
    return data


def _take(data: Array, index: Array, axis: int) -> Array:
    """Return `data.take(index, axis)`, without a copy if the indices are consecutive."""
    if (np.diff(index) == 1).all():
        return _slice_axis(data, axis, slice(index[0], index[-1] + 1))
    return data.take(index, axis)


def _slice_axis(data: Array, axis: int, part: slice) -> Array:
    earlier_axes = (slice(None),) * axis
    return data[(*earlier_axes, part)]
