"""Runs of equal values. Labels have few, so sorting runs is far quicker than sorting voxels."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray


def row_runs(data: NDArray[Any]) -> tuple[NDArray[np.intp], NDArray[np.intp], NDArray[Any]]:
    """The raveled start, the length and the value of each run along the last axis."""
    begins = np.ones(data.shape, bool)
    np.not_equal(data[..., 1:], data[..., :-1], out=begins[..., 1:])
    starts = np.flatnonzero(begins)
    return starts, np.diff(starts, append=data.size), data.ravel()[starts]


def ranked(data: NDArray[Any]) -> tuple[NDArray[Any], NDArray[np.int32]]:
    """The distinct values in rising order, NaN last, and each voxel's place among them."""
    _, lengths, values = row_runs(data)
    distinct, ranks = np.unique(values, return_inverse=True)
    return distinct, np.repeat(ranks.astype(np.int32), lengths).reshape(data.shape)
