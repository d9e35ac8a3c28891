"""Which tiles overlap, and where the tiles of a grid lie."""

from __future__ import annotations

import numpy as np

from volproc.algorithms.stitching.sampling import Array
from volproc.algorithms.stitching.verdicts import certainty, is_plausible


def overlapping_pairs(begin: Array, end: Array, limit: float = np.inf) -> Array | None:
    """The (k, 2) pairs of boxes that share a voxel, sorted, the lower index first. None if over `limit`."""
    axis = np.argmax(np.ptp(begin, axis=0) / (end - begin).max(0))
    order = np.argsort(begin[:, axis], kind="stable")
    begin, end = begin[order], end[order]
    pairs = [np.empty((0, 2), np.intp)]
    for first, stop in enumerate(np.searchsorted(begin[:, axis], end[:, axis])):
        later = slice(first + 1, stop)
        shared = np.minimum(end[first], end[later]) - np.maximum(begin[first], begin[later])
        others = order[later][(shared > 1 - 1e-6).all(1)]
        if (limit := limit - len(others)) < 0:
            return None
        pairs.append(np.stack([np.minimum(others, order[first]), np.maximum(others, order[first])], 1))
    return np.unique(np.concatenate(pairs), axis=0)


def grid_positions(cells: Array, shapes: Array, overlap: Array) -> Array:
    """Whole-voxel positions of tiles in (n, ndim) `cells`. A row or column is as wide as its widest."""
    positions = np.zeros(cells.shape)
    for axis, (cell, length) in enumerate(zip(cells.T, shapes.T, strict=True)):
        widths = np.zeros(cell.max() + 1)
        np.maximum.at(widths, cell, length)
        widths[widths == 0] = length.max()
        steps = widths - overlap[axis] * np.median(length)
        positions[:, axis] = np.round(steps.cumsum() - steps)[cell]
    return positions


def common_step(steps: Array, scores: Array, rivalries: Array, *, tolerance: Array) -> Array | None:
    """The step between neighbours on which the convincing matches agree, if there is one."""
    if not len(steps):
        return None
    weights = is_plausible(scores, rivalries) * (1 - rivalries)
    agree = (np.abs(steps[:, None] - steps) <= tolerance).all(2) & (weights > 0)
    best = agree[(agree @ weights).argmax()]
    convincing = (certainty(scores, rivalries)[best] > 0).any() or best.sum() > max(len(steps) / 2, 1)
    return np.median(steps[best], axis=0) if convincing else None


def offsets(positions: Array, pairs: Array) -> Array:
    """From the first tile of each pair to the second."""
    return positions[pairs[:, 1]] - positions[pairs[:, 0]]


def shared_extents(begin: Array, shapes: Array, pairs: Array) -> Array:
    """For each pair of boxes, the shape of their overlap."""
    return ((begin + shapes)[pairs].min(1) - begin[pairs].max(1)).clip(0)
