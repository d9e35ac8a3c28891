"""Turn an array of source voxels into target voxels, given the taps of each spatial axis.

Arrays are `c, (z,) y, x`, and the taps index them directly. `tap_kernels` is imported only where it is
needed, because it loads numba.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from volproc.algorithms.resampling.taps import Taps, taps_for
from volproc.algorithms.runs import rank_values

EXTREMES: dict[str, Any] = {"max": np.fmax, "min": np.fmin}  # both ignore NaNs
_FLOAT64 = np.dtype(float)


def take_voxels(data: NDArray[Any], indices: Sequence[NDArray[np.int64]]) -> NDArray[Any]:
    """Return the voxels at the given indices along each spatial axis."""
    for axis, wanted in enumerate(indices, 1):
        if not np.array_equal(wanted, np.arange(data.shape[axis])):
            data = data.take(wanted, axis)
    return data


def extreme(data: NDArray[Any], taps: Sequence[Taps], method: str) -> NDArray[Any]:
    """Return the "max" or the "min" of the source voxels of each target voxel."""
    for axis, along in enumerate(taps, 1):
        result = data.take(along.first, axis)
        for tap in range(1, int((along.stop - along.first).max())):
            voxels = np.minimum(along.first + tap, along.stop - 1)  # a voxel with fewer taps repeats its last
            EXTREMES[method](result, data.take(voxels, axis), out=result)
        data = result
    return data


def weighted_sum(data: NDArray[Any], taps: Sequence[Taps], dtype: np.dtype[Any]) -> NDArray[Any]:
    """Return the weighted sum of the source voxels of each target voxel, rounded to `dtype`."""
    from volproc.algorithms.resampling.tap_kernels import weigh

    if dtype.name in ("bool", "float16", "int64", "uint64"):  # the kernel cannot store these, or not safely
        return round_to(weighted_sum(data, taps, _FLOAT64), dtype)
    if data.dtype.name in ("bool", "float16"):
        data = data.astype(np.float32)
    data = np.require(data, requirements=["C_CONTIGUOUS", "WRITEABLE"])
    out = np.empty((len(data), *map(len, taps)), dtype)
    z, y, x = _kernel_taps(taps)
    for channel, result in zip(data, out, strict=True):
        weigh(_as_3d(channel), z, y, x, dtype.kind != "f", _as_3d(result))
    return out


def sums_without_nans(
    data: NDArray[Any], taps: Sequence[Taps], is_nan: NDArray[np.bool_] | None
) -> tuple[NDArray[Any], NDArray[Any]]:
    """Return the weighted sum of the values that are not NaN, and the sum of their weights.

    If there is a single target voxel, `is_nan` may be None, which means that no value is NaN.
    """
    if is_nan is None:
        total = weighted_sum(data, taps, _FLOAT64)
        weight = math.prod(along.weights[0, : along.span_length].sum() for along in taps)
        return total, np.full_like(total, weight)
    is_number = (~is_nan).astype(data.dtype)
    total = weighted_sum(np.where(is_nan, 0, data), taps, _FLOAT64)
    return total, weighted_sum(is_number, taps, _FLOAT64)


def mean_or_nan(total: NDArray[Any], weight: NDArray[Any]) -> NDArray[Any]:
    """Return `total / weight`, with NaN where there is no weight."""
    return np.divide(total, weight, out=np.full_like(total, np.nan), where=weight > 0)


def round_to(values: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    """Return float64 `values` as the nearest values of `dtype`."""
    if dtype.kind == "f":
        return values.astype(dtype, copy=False)
    if dtype.kind != "b":
        # As a float, the largest 64-bit integer is one too large, and would overflow.
        values = np.minimum(values, np.nextafter(float(np.iinfo(dtype).max), 0))
    return np.rint(values).astype(dtype)


def mode(data: NDArray[Any], taps: Sequence[Taps]) -> NDArray[Any]:
    """Return the value with the most weight in each target voxel. The smallest wins a tie."""
    return np.stack([_mode_of_channel(channel, taps) for channel in data])


def _mode_of_channel(channel: NDArray[Any], taps: Sequence[Taps]) -> NDArray[Any]:
    from volproc.algorithms.resampling.tap_kernels import vote

    values, ranks = rank_values(channel)
    nan_rank = int(np.count_nonzero(~np.isnan(values)))
    winners = np.empty(tuple(map(len, taps)), np.int32)
    z, y, x = _kernel_taps(taps)
    vote(_as_3d(ranks), nan_rank, z, y, x, _as_3d(winners))
    return values[winners]


def mode_of_parts(parts: Iterable[tuple[NDArray[Any], Sequence[Taps]]]) -> NDArray[Any]:
    """Return each channel's mode in a single target voxel, whose source voxels come in several arrays."""
    from volproc.algorithms.resampling.tap_kernels import TIE

    # For each channel: the distinct values so far, and the total weight of each.
    votes: dict[int, tuple[NDArray[Any], NDArray[Any]]] = {}
    for data, taps in parts:
        weights = functools.reduce(np.multiply.outer, [along.weights[0, : along.stop[0]] for along in taps])
        for channel, voxels in enumerate(data):
            values, ranks = rank_values(voxels)
            totals: NDArray[Any] = np.bincount(ranks.ravel(), weights.ravel())
            if channel in votes:
                earlier_values, earlier_totals = votes[channel]
                values, positions = np.unique(np.append(earlier_values, values), return_inverse=True)
                totals = np.bincount(positions, np.append(earlier_totals, totals))
            votes[channel] = values, np.where(np.isnan(values), 0, totals)
    return np.array([values[np.argmax(totals >= totals.max() * TIE)] for values, totals in votes.values()])


def _kernel_taps(taps: Sequence[Taps]) -> list[Any]:
    """Return the taps of z, y and x as the kernels take them. A 2D image gets a z axis of one voxel."""
    if len(taps) == 2:
        taps = [taps_for("nearest", np.zeros(1), 1, 1), *taps]
    return [
        (along.first.astype(np.uint32), along.stop.astype(np.uint32), along.weights.copy()) for along in taps
    ]


def _as_3d(channel: NDArray[Any]) -> NDArray[Any]:
    return channel.reshape(-1, *channel.shape[-2:])
