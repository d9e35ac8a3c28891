"""Compiled loops over the taps of three axes. Importing this module loads numba.

The terms of a voxel are always added in the same order, so no result depends on the block that holds it.
"""

from __future__ import annotations

from typing import Any

import numba
import numpy as np
from numpy.typing import NDArray

# The `first`, `stop` and `weights` of one axis. Unsigned indices spare numba its check for negative ones.
AxisTaps = tuple[NDArray[np.uint32], NDArray[np.uint32], NDArray[np.float64]]
TIE = 1 - 1e-9  # a total weight of at least this fraction of the largest differs from it only by rounding


@numba.njit(cache=True, nogil=True)
def weigh(
    data: NDArray[Any], z: AxisTaps, y: AxisTaps, x: AxisTaps, rounded: bool, out: NDArray[Any]
) -> None:
    """Fill `out` with weighted sums of `data`. They are taken in float64: along z, then y, then x."""
    z_first, z_stop, z_weights = z
    y_first, y_stop, y_weights = y
    x_first, x_stop, x_weights = x
    planes = data.reshape(data.shape[0], -1)
    plane = np.empty(planes.shape[1])
    rows = plane.reshape(data.shape[1], data.shape[2])  # a view of `plane`
    row = np.empty(data.shape[2])
    sums = np.empty(out.shape[2])
    for k in range(out.shape[0]):
        _sum_rows(planes, z_first[k], z_stop[k], z_weights[k], plane)
        for j in range(out.shape[1]):
            _sum_rows(rows, y_first[j], y_stop[j], y_weights[j], row)
            _sum_along_row(row, x_first, x_stop, x_weights, sums)
            out_row = out[k, j]
            for i in range(len(out_row)):
                out_row[i] = np.rint(sums[i]) if rounded else sums[i]


@numba.njit(cache=True, nogil=True)
def _sum_rows(rows: NDArray[Any], first: int, stop: int, weights: NDArray[Any], out: NDArray[Any]) -> None:
    """Fill `out` with the weighted sum of `rows[first:stop]`."""
    row = rows[first]
    weight = weights[0]
    for i in range(len(out)):
        out[i] = weight * row[i]
    for tap in range(1, np.int64(stop - first)):
        row = rows[first + tap]
        weight = weights[tap]
        for i in range(len(out)):
            out[i] += weight * row[i]


@numba.njit(cache=True, nogil=True)
def _sum_along_row(
    row: NDArray[Any], first: NDArray[Any], stop: NDArray[Any], weights: NDArray[Any], out: NDArray[Any]
) -> None:
    """Set each `out[i]` to the weighted sum of `row[first[i]:stop[i]]`."""
    if weights.shape[1] == 2:  # as in linear interpolation, which is quicker without the inner loop
        for i in range(len(out)):
            last = np.uint32(stop[i] - 1)
            total = weights[i, 0] * row[first[i]]
            out[i] = total if last == first[i] else total + weights[i, 1] * row[last]
        return
    for i in range(len(out)):
        total = weights[i, 0] * row[first[i]]
        for tap in range(1, np.int64(stop[i] - first[i])):
            total += weights[i, tap] * row[np.uint32(first[i] + tap)]
        out[i] = total


@numba.njit(cache=True, nogil=True)
def vote(
    ranks: NDArray[np.int32], nan_rank: int, z: AxisTaps, y: AxisTaps, x: AxisTaps, out: NDArray[np.int32]
) -> None:
    """Set each voxel of `out` to the rank with the most weight among its taps. The lowest wins a tie.

    `nan_rank` is one more than the highest rank of a number. It wins only where there is no other rank.
    """
    z_first, z_stop, z_weights = z
    y_first, y_stop, y_weights = y
    x_first, x_stop, x_weights = x
    totals = np.zeros(nan_rank + 1)  # the weight of each rank in the current target voxel
    seen = np.empty(nan_rank + 1, np.int32)  # the ranks that have any, so that only their totals are visited
    for k in range(out.shape[0]):
        for j in range(out.shape[1]):
            for i in range(out.shape[2]):
                n_seen = 0
                for plane in range(z_first[k], z_stop[k]):
                    for row in range(y_first[j], y_stop[j]):
                        row_weight = z_weights[k, plane - z_first[k]] * y_weights[j, row - y_first[j]]
                        for column in range(x_first[i], x_stop[i]):
                            rank = ranks[plane, row, column]
                            weight = row_weight * x_weights[i, column - x_first[i]]
                            if rank < nan_rank and weight > 0:
                                if totals[rank] == 0:
                                    seen[n_seen] = rank
                                    n_seen += 1
                                totals[rank] += weight
                largest = 0.0
                for n in range(n_seen):
                    largest = max(largest, totals[seen[n]])
                winner = nan_rank
                for n in range(n_seen):
                    if totals[seen[n]] >= largest * TIE and seen[n] < winner:
                        winner = seen[n]
                    totals[seen[n]] = 0
                out[k, j, i] = winner
