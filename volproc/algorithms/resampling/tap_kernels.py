"""Compiled loops over the taps of three axes. Importing this module loads numba.

Each axis is `(first, stop, weights)`, with unsigned indices: those spare numba its check for negative ones.
A voxel's terms are always added in the same order, so no result depends on the block that holds it.
"""

from __future__ import annotations

from typing import Any

import numba
import numpy as np
from numpy.typing import NDArray

Axis = tuple[NDArray[np.uint32], NDArray[np.uint32], NDArray[np.float64]]
TIE = 1 - 1e-9  # shares of a voxel that differ only by rounding are equal


@numba.njit(cache=True, nogil=True)
def weigh(data: NDArray[Any], z: Axis, y: Axis, x: Axis, rounded: bool, out: NDArray[Any]) -> None:
    """Weighted sums, one axis after another, in float64."""
    planes = data.reshape(data.shape[0], -1)
    plane, row, sums = np.empty(planes.shape[1]), np.empty(data.shape[2]), np.empty(out.shape[2])
    rows = plane.reshape(data.shape[1], data.shape[2])
    for k in range(out.shape[0]):
        _mix_rows(planes, z[0][k], z[1][k], z[2][k], plane)
        for j in range(out.shape[1]):
            _mix_rows(rows, y[0][j], y[1][j], y[2][j], row)
            _mix_along(row, x[0], x[1], x[2], sums)
            line = out[k, j]
            for i in range(len(line)):
                line[i] = np.rint(sums[i]) if rounded else sums[i]


@numba.njit(cache=True, nogil=True)
def _mix_rows(rows: NDArray[Any], first: int, stop: int, weights: NDArray[Any], out: NDArray[Any]) -> None:
    row, weight = rows[first], weights[0]
    for i in range(len(out)):
        out[i] = weight * row[i]
    for tap in range(1, np.int64(stop - first)):
        row, weight = rows[first + tap], weights[tap]
        for i in range(len(out)):
            out[i] += weight * row[i]


@numba.njit(cache=True, nogil=True)
def _mix_along(
    row: NDArray[Any], first: NDArray[Any], stop: NDArray[Any], weights: NDArray[Any], out: NDArray[Any]
) -> None:
    if weights.shape[1] == 2:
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
def vote(ranks: NDArray[np.int32], count: int, z: Axis, y: Axis, x: Axis, out: NDArray[np.int32]) -> None:
    """The rank with the most weight, and of several the lowest. Rank `count` wins only if it is alone."""
    tally, seen = np.zeros(count + 1), np.empty(count + 1, np.int32)
    for k in range(out.shape[0]):
        for j in range(out.shape[1]):
            for i in range(out.shape[2]):
                found = 0
                for c in range(z[0][k], z[1][k]):
                    for b in range(y[0][j], y[1][j]):
                        weight = z[2][k, c - z[0][k]] * y[2][j, b - y[0][j]]
                        for a in range(x[0][i], x[1][i]):
                            rank, share = ranks[c, b, a], weight * x[2][i, a - x[0][i]]
                            if rank < count and share > 0:
                                if tally[rank] == 0:
                                    seen[found] = rank
                                    found += 1
                                tally[rank] += share
                most, best = 0.0, count
                for n in range(found):
                    most = max(most, tally[seen[n]])
                for n in range(found):
                    if tally[seen[n]] >= most * TIE and seen[n] < best:
                        best = seen[n]
                    tally[seen[n]] = 0
                out[k, j, i] = best
