"""Blurring the overlaps that are compared."""

from __future__ import annotations

import math

import numpy as np

from volproc.algorithms.stitching.sampling import Array

_FILTERED_AT_ONCE = 1024  # voxels, whose sums stay in the processor's fastest cache


def gaussian_weights(sigma: float, radius: int) -> Array:
    """Return the weights for `blur` that make it a Gaussian filter."""
    weights = np.exp(-0.5 / sigma**2 * np.arange(-radius, radius + 1) ** 2)
    return weights / weights.sum()


def blur(data: Array, weights: Array) -> Array:
    """Return float32 `data` filtered along each axis with an odd number of `weights`. Edges are mirrored.

    `scipy.ndimage.correlate1d` gives the same, but takes several times as long.
    """
    from volproc.algorithms.stitching.kernels import filter_in_place

    padded = np.pad(np.ascontiguousarray(data), len(weights) // 2, "symmetric")
    scratch = np.empty(_FILTERED_AT_ONCE)
    for axis in range(data.ndim):
        filter_in_place(padded.reshape(-1), math.prod(padded.shape[axis + 1 :]), weights, scratch)
    return padded[tuple(map(slice, data.shape))].copy()
