"""Turning a share of the flows into integers that compress well, and back. Importing this loads numba.

A value is rounded to a multiple of a step, and stored as a difference of differences: from the voxel before
it along x, and then from the row before. Each byte of that is a signed digit, so a small difference has high
bytes of 0, whatever its sign. The differences start anew with each chunk, so that a chunk can be read alone.
"""

from __future__ import annotations

import numba
import numpy as np
from numpy.typing import NDArray

_SIGNED_DIGITS = 0x80808080


@numba.njit(cache=True, nogil=True)
def pack(
    share: NDArray[np.float32],
    is_coarse: NDArray[np.bool_],
    step: float,
    coarse_steps: int,
    chunk: tuple[int, ...],
    out: NDArray[np.uint32],
) -> None:
    """Fill `out`, which may be a view of `share`. Where `is_coarse`, round to multiples of `coarse_steps`."""
    channels, depth, height, width = share.shape
    per_step = 1 / step
    per_coarse_step = per_step / coarse_steps
    slopes_above = np.zeros(width, np.int64)
    for channel, z, y in np.ndindex(channels, depth, height):
        if y % chunk[1] == 0:
            slopes_above[:] = 0
        row = share[channel, z, y]
        row_is_coarse = is_coarse[z, y]
        out_row = out[channel, z, y]
        for start in range(0, width, chunk[2]):
            before = np.int64(0)
            for x in range(start, min(start + chunk[2], width)):
                if row_is_coarse[x]:
                    steps = np.int64(np.rint(row[x] * per_coarse_step)) * coarse_steps
                else:
                    steps = np.int64(np.rint(row[x] * per_step))
                slope = steps - before
                out_row[x] = (slope - slopes_above[x] + _SIGNED_DIGITS) ^ _SIGNED_DIGITS
                slopes_above[x] = slope
                before = steps


@numba.njit(cache=True, nogil=True)
def add_unpacked(
    packed: NDArray[np.uint32], step: float, chunk: tuple[int, ...], total: NDArray[np.float32]
) -> None:
    """Add packed values to `total`. Along y and x, they begin with a chunk, and end where `total` does."""
    channels, depth, height, width = packed.shape
    skipped_rows = height - total.shape[2]
    skipped_columns = width - total.shape[3]
    slopes = np.zeros(width, np.int64)
    values = np.empty(width, np.float32)
    for channel, z, y in np.ndindex(channels, depth, height):
        if y % chunk[1] == 0:
            slopes[:] = 0
        row = packed[channel, z, y]
        for x in range(width):
            slopes[x] += np.int32((np.int64(row[x]) ^ _SIGNED_DIGITS) - _SIGNED_DIGITS)
        if y < skipped_rows:
            continue
        for start in range(0, width, chunk[2]):
            steps = np.int64(0)
            for x in range(start, min(start + chunk[2], width)):
                steps += slopes[x]
                values[x] = steps * step
        total_row = total[channel, z, y - skipped_rows]
        for x in range(len(total_row)):
            total_row[x] += values[skipped_columns + x]
