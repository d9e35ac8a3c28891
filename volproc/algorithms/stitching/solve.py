"""Placing all tiles at once, from the shifts that were measured between pairs.

A tile's *move* is its distance from its stage position. A link's *correction* is its measured shift minus
the shift between the stage positions: the difference that it asks for between the moves of its two tiles.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph, linalg

from volproc.algorithms.stitching.confidence import (
    AMBIGUOUS,
    EMPTY,
    INCONSISTENT,
    KEPT,
    Match,
    certainty,
    is_empty,
    is_plausible,
)
from volproc.algorithms.stitching.overlaps import overlap_shapes, pair_shifts
from volproc.algorithms.stitching.sampling import Array

_MIN_OVERLAP_WIDTH = 8  # voxels; a pair that turns out to share less had nothing to match
_CORNER_RATIO = 2.5  # a pair is a corner if a third tile shares this many times more with both of its tiles
_UNCONFIRMED_TRUST = 0.4  # the weight of a doubtful link that no other has confirmed
_REWEIGHTING_STEPS = 25
_MIN_ERROR = 0.005  # voxels; no link is trusted more than this, so that none outweighs all others


def solve_positions(
    stage_positions: Array, shapes: Array, pairs: Array, matches: Sequence[Match], tolerance: Array
) -> tuple[Array, Array]:
    """Return each tile's position, and each link's status as an index into `STATUSES`.

    `matches` has an entry for each of `pairs`, with a score of 0 where nothing was found. A link is
    inconsistent if the others disagree with it by more than `tolerance`. Each group of linked tiles stays,
    as a whole, where the stage put it.
    """
    n_tiles, ndim = stage_positions.shape
    shifts = np.array([match.shift for match in matches], float).reshape(-1, ndim)
    precisions = np.array([match.precision for match in matches], float).reshape(-1, ndim)
    scores = np.array([match.score for match in matches], float)
    peak_ratios = np.array([match.peak_ratio for match in matches], float)
    corrections = shifts - pair_shifts(stage_positions, pairs)

    # 1. Choose the links to use. Two unrelated corners with one nucleus each match well, so a corner
    # alone moves no tile. A doubtful link is used if another confirms it, or if its tiles are joined anyway.
    distinct = certainty(scores, peak_ratios) > 0
    sure = distinct & ~_is_corner(n_tiles, pairs, overlap_shapes(stage_positions, shapes, pairs).prod(1))
    doubtful = is_plausible(scores, peak_ratios) & ~sure
    joining = sure | _is_confirmed(n_tiles, pairs, corrections, sure, doubtful, tolerance)
    groups = connected_groups(n_tiles, pairs[joining])
    used = joining | (doubtful & (groups[pairs[:, 0]] == groups[pairs[:, 1]]))

    # 2. Drop the links that the others contradict.
    trust = _trust(corrections, peak_ratios, joining)
    misfits = _robust_misfits(n_tiles, pairs[used], corrections[used], trust[used], tolerance)
    consistent = misfits <= 1
    kept = np.flatnonzero(used)[consistent]

    # 3. Place the tiles by the links that are left.
    weights = _final_weights(precisions[kept], misfits[consistent])
    moves = fit_moves(n_tiles, pairs[kept], corrections[kept], weights)
    mean_moves = group_means(moves, connected_groups(n_tiles, pairs[kept]))
    # A group goes back by whole voxels, so that tiles a whole number of voxels apart need no interpolation.
    positions = stage_positions + moves - np.round(mean_moves)

    # 4. Say what became of each link.
    min_width = np.minimum(_MIN_OVERLAP_WIDTH, shapes.min(0) / 4)
    too_thin = (overlap_shapes(positions, shapes, pairs) < min_width).any(1)
    status = np.where(distinct & used, INCONSISTENT, AMBIGUOUS)
    status[is_empty(scores, peak_ratios) | (too_thin & ~sure)] = EMPTY
    status[kept] = KEPT
    return positions, status


def connected_groups(n_tiles: int, pairs: Array) -> Array:
    """Return the number of each tile's group. A group is a set of tiles that `pairs` connect."""
    graph = sparse.coo_array((np.ones(len(pairs)), tuple(pairs.T)), shape=(n_tiles, n_tiles))
    _, groups = csgraph.connected_components(graph, directed=False)
    return groups


def _is_corner(n_tiles: int, pairs: Array, overlap_voxels: Array) -> Array:
    """Return which pairs have a third tile that shares far more with each of their two tiles."""
    shared: list[dict[int, float]] = [{} for _ in range(n_tiles)]
    for (i, j), voxels in zip(pairs.tolist(), overlap_voxels.tolist(), strict=True):
        shared[i][j] = shared[j][i] = voxels
    shared_with_both = [
        max(min(voxels, shared[j].get(third, 0)) for third, voxels in shared[i].items())
        for i, j in pairs.tolist()
    ]
    return np.greater(shared_with_both, _CORNER_RATIO * overlap_voxels)


def _is_confirmed(
    n_tiles: int, pairs: Array, corrections: Array, sure: Array, doubtful: Array, tolerance: Array
) -> Array:
    """Return which doubtful links join two groups, and agree with another link between the same two.

    The groups are those that the `sure` links make.
    """
    groups = connected_groups(n_tiles, pairs[sure])[pairs]  # the two groups of each link
    moves = fit_moves(n_tiles, pairs[sure], corrections[sure], np.ones(sure.sum()))
    # How each link would move its group with the higher number against the other.
    direction = np.sign(groups[:, 1] - groups[:, 0])[:, None]
    group_moves = (corrections - pair_shifts(moves, pairs)) * direction

    links_between: dict[tuple[int, ...], list[int]] = {}
    for link in np.flatnonzero(doubtful & (groups[:, 0] != groups[:, 1])):
        links_between.setdefault(tuple(sorted(groups[link])), []).append(link)
    confirmed = np.zeros(len(pairs), bool)
    for links in links_between.values():
        differences = np.abs(group_moves[links, None] - group_moves[links])
        agree = (differences <= tolerance / 3).all(2)
        confirmed[links] = agree.sum(1) > 1  # each link agrees with itself
    return confirmed


def _trust(corrections: Array, peak_ratios: Array, joining: Array) -> Array:
    """Return each link's weight against links that contradict it.

    The link that loses is the one that is least distinct, and furthest from the stage positions.
    """
    distances = np.linalg.norm(corrections, axis=1)
    usual_distance = np.median(distances[joining]) if joining.any() else 0
    distinctness = (1.2 - peak_ratios) * np.where(joining, 1, _UNCONFIRMED_TRUST)
    return distinctness / np.sqrt(1 + distances / (usual_distance + 1))


def _robust_misfits(n_tiles: int, pairs: Array, corrections: Array, trust: Array, tolerance: Array) -> Array:
    """Return each link's residual, as a multiple of `tolerance`, after a fit of least absolute residuals.

    Unlike least squares, such a fit leaves the error of a wrong link on that link.
    """
    weights = trust
    for _ in range(_REWEIGHTING_STEPS):
        moves = fit_moves(n_tiles, pairs, corrections, weights)
        misfits = np.abs((pair_shifts(moves, pairs) - corrections) / tolerance).max(1)
        if misfits.max(initial=0) < 0.1:
            break
        weights = trust / np.maximum(misfits, 0.05)
    return misfits


def _final_weights(precisions: Array, misfits: Array) -> Array:
    """Return a weight for each link and axis: its precision, but far less if it has an unusual misfit."""
    scale = 3 * np.median(misfits) + 0.01 if len(misfits) else 1
    limited_precisions = 1 / (1 / precisions + _MIN_ERROR**2)
    return limited_precisions / (1 + (misfits[:, None] / scale) ** 2)


def group_means(moves: Array, groups: Array) -> Array:
    """Return, for each tile, the mean move of its group."""
    sums = np.stack([np.bincount(groups, along_axis) for along_axis in moves.T], 1)
    means = sums / np.bincount(groups)[:, None]
    return means[groups]


def fit_moves(n_tiles: int, pairs: Array, corrections: Array, weights: Array) -> Array:
    """Return the moves that fit the corrections by least squares. The first tile of each group stays.

    `weights` has an entry for each link, or for each link and axis.
    """
    ndim = corrections.shape[1]
    if len(pairs) == 0:
        return np.zeros((n_tiles, ndim))
    # Each row of this matrix subtracts the move of a link's first tile from that of its second.
    rows = np.repeat(np.arange(len(pairs)), 2)
    signs = np.tile([-1.0, 1.0], len(pairs))
    incidence = sparse.csr_array((signs, (rows, pairs.ravel())), (len(pairs), n_tiles))
    _, first_tiles = np.unique(connected_groups(n_tiles, pairs), return_index=True)
    pinned = np.zeros(n_tiles)
    pinned[first_tiles] = 1

    def solve(link_weights: Array, targets: Array) -> Array:
        weighted = incidence.T * link_weights
        normal_matrix = weighted @ incidence + sparse.diags_array(pinned)
        return linalg.splu(normal_matrix.tocsc()).solve(weighted @ targets)

    if weights.ndim == 1:
        return solve(weights, corrections)
    return np.stack([solve(weights[:, axis], corrections[:, axis]) for axis in range(ndim)], 1)
