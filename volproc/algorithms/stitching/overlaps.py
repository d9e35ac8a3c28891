"""Which tiles overlap, and where the tiles of a grid lie.

Positions and shapes have a row for each tile. `pairs` has a row of two tile numbers for each pair.
"""

from __future__ import annotations

import numpy as np

from volproc.algorithms.stitching.confidence import certainty, is_plausible
from volproc.algorithms.stitching.sampling import Array

_ONE_VOXEL = 1 - 1e-6  # allows for rounding


def overlapping_pairs(begin: Array, end: Array, max_pairs: float = np.inf) -> Array | None:
    """Return the pairs of boxes that share a voxel, or None if there are more than `max_pairs`.

    The pairs are sorted, and each has its lower number first.
    """
    # A sweep along the axis on which the boxes are most spread out compares each box with few others.
    axis = np.argmax(np.ptp(begin, axis=0) / (end - begin).max(0))
    order = np.argsort(begin[:, axis], kind="stable")
    begin, end = begin[order], end[order]
    pairs = [np.empty((0, 2), np.intp)]
    count = 0
    for box, stop in enumerate(np.searchsorted(begin[:, axis], end[:, axis])):
        candidates = slice(box + 1, stop)
        shared = np.minimum(end[box], end[candidates]) - np.maximum(begin[box], begin[candidates])
        partners = order[candidates][(shared > _ONE_VOXEL).all(1)]
        count += len(partners)
        if count > max_pairs:
            return None
        pairs.append(np.stack([np.minimum(partners, order[box]), np.maximum(partners, order[box])], 1))
    return np.unique(np.concatenate(pairs), axis=0)


def pair_shifts(positions: Array, pairs: Array) -> Array:
    """Return the shift from the first tile of each pair to the second."""
    return positions[pairs[:, 1]] - positions[pairs[:, 0]]


def overlap_shapes(positions: Array, shapes: Array, pairs: Array) -> Array:
    """Return the shape of the overlap of each pair."""
    begin = positions[pairs].max(1)
    end = (positions + shapes)[pairs].min(1)
    return (end - begin).clip(0)


def grid_positions(grid_indices: Array, shapes: Array, overlap: Array) -> Array:
    """Return the positions, in whole voxels, of tiles on a grid.

    `overlap` is a fraction of the median tile for each axis. A row or column is as wide as its widest tile.
    """
    positions = np.zeros(grid_indices.shape)
    for axis in range(grid_indices.shape[1]):
        indices = grid_indices[:, axis]
        lengths = shapes[:, axis]
        widths = np.zeros(indices.max() + 1)
        np.maximum.at(widths, indices, lengths)
        widths[widths == 0] = lengths.max()  # rows or columns with no tile
        steps = widths - overlap[axis] * np.median(lengths)
        positions[:, axis] = np.round(steps.cumsum() - steps)[indices]
    return positions


def common_step(steps: Array, scores: Array, peak_ratios: Array, tolerance: Array) -> Array | None:
    """Return the step between a grid's neighbours on which the measured `steps` agree.

    Return None unless the agreement includes a distinct match, or most of the matches and at least two.
    """
    if len(steps) == 0:
        return None
    weights = is_plausible(scores, peak_ratios) * (1 - peak_ratios)
    # supports[i, j] says whether match j is plausible and agrees with match i.
    supports = (np.abs(steps[:, None] - steps) <= tolerance).all(2) & (weights > 0)
    agreeing = supports[(supports @ weights).argmax()]
    has_distinct_match = (certainty(scores, peak_ratios)[agreeing] > 0).any()
    is_majority = agreeing.sum() > max(len(steps) / 2, 1)
    if has_distinct_match or is_majority:
        return np.median(steps[agreeing], axis=0)
    return None
