"""Runs of equal values. Labels have few runs, so sorting the runs is far quicker than sorting the voxels."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray


def row_runs(data: NDArray[Any]) -> tuple[NDArray[np.intp], NDArray[np.intp], NDArray[Any]]:
    """Find the runs along the last axis. Return their starts in `data.ravel()`, their lengths and values."""
    voxels = data.ravel()
    starts_a_run = np.empty(data.size, bool)
    np.not_equal(voxels[1:], voxels[:-1], out=starts_a_run[1:])  # far quicker than comparing row by row
    starts_a_run[:: max(data.shape[-1], 1)] = True
    starts = np.flatnonzero(starts_a_run)
    lengths = np.diff(starts, append=data.size)
    return starts, lengths, voxels[starts]


def rank_values(data: NDArray[Any]) -> tuple[NDArray[Any], NDArray[np.int32]]:
    """Return the distinct values in rising order with NaN last, and each voxel's index among them."""
    _, lengths, values = row_runs(data)
    distinct, ranks = np.unique(values, return_inverse=True)
    return distinct, np.repeat(ranks.astype(np.int32), lengths).reshape(data.shape)
