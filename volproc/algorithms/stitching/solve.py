"""Tile positions from the shifts measured between pairs."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph, linalg

from volproc.algorithms.stitching.overlaps import offsets, shared_extents
from volproc.algorithms.stitching.sampling import Array
from volproc.algorithms.stitching.verdicts import (
    AMBIGUOUS,
    EMPTY,
    INCONSISTENT,
    KEPT,
    certainty,
    is_empty,
    is_plausible,
)

_THINNEST = 8  # voxels of overlap; a pair that turns out to share less had nothing to match


@dataclass(frozen=True)
class Links:
    """For each pair of tiles, the fields of its `Match`. Where nothing was found, the score is 0."""

    pairs: Array
    shifts: Array
    scores: Array
    rivalries: Array
    precisions: Array


def solve_positions(stage: Array, shapes: Array, links: Links, tolerance: Array) -> tuple[Array, Array]:
    """Each tile's position, and each link's index in `STATUSES`.

    A group of linked tiles stays, as a whole, where the stage put it. A link is inconsistent
    if the others disagree with it by more than `tolerance`.
    """
    count, pairs, surprise = len(stage), links.pairs, links.shifts - offsets(stage, links.pairs)
    distinct = certainty(links.scores, links.rivalries) > 0
    # Two unrelated corners with one nucleus each match well, so a corner alone moves no tile.
    sure = distinct & ~_corners(count, pairs, shared_extents(stage, shapes, pairs).prod(1))
    doubtful = is_plausible(links.scores, links.rivalries) & ~sure
    joining = sure | _borne_out(count, pairs, surprise, sure, doubtful, tolerance)
    groups = connected(count, pairs[joining])
    used = np.flatnonzero(joining | (doubtful & (groups[pairs[:, 0]] == groups[pairs[:, 1]])))
    # Among links that contradict each other, the one that is least distinct and furthest from the stage goes.
    distance = np.linalg.norm(surprise, axis=1)
    usual = np.median(distance[joining]) if joining.any() else 0
    trust = (1.2 - links.rivalries) * np.where(joining, 1, 0.4) / np.sqrt(1 + distance / (usual + 1))
    misfit = _misfits(count, pairs[used], surprise[used], trust[used], tolerance)
    kept, weights = used[misfit <= 1], _precise(links.precisions[used][misfit <= 1], misfit[misfit <= 1])
    moves, groups = _fit(count, pairs[kept], surprise[kept], weights), connected(count, pairs[kept])
    means = np.stack([np.bincount(groups, move) for move in moves.T], 1) / np.bincount(groups)[:, None]
    # By whole voxels, so that tiles a whole number of voxels apart are fused without interpolation.
    positions = stage + moves - np.round(means)[groups]
    thin = (shared_extents(positions, shapes, pairs) < np.minimum(_THINNEST, shapes.min(0) / 4)).any(1)
    status = np.where(distinct & np.isin(np.arange(len(pairs)), used), INCONSISTENT, AMBIGUOUS)
    status[is_empty(links.scores, links.rivalries) | (thin & ~sure)] = EMPTY
    status[kept] = KEPT
    return positions, status


def connected(count: int, pairs: Array) -> Array:
    """For each tile, the number of its group."""
    graph = sparse.coo_array((np.ones(len(pairs)), tuple(pairs.T)), shape=(count, count))
    return csgraph.connected_components(graph, directed=False)[1]


def _corners(count: int, pairs: Array, sizes: Array) -> Array:
    """The pairs with a third tile that shares far more with each of them."""
    shared: list[dict[int, float]] = [{} for _ in range(count)]
    rows = list(zip(pairs.tolist(), sizes.tolist(), strict=True))
    for (i, j), size in rows:
        shared[i][j] = shared[j][i] = size
    third = [max(min(s, shared[j].get(k, 0)) for k, s in shared[i].items()) for (i, j), _ in rows]
    return np.greater(third, 2.5 * sizes)


def _misfits(count: int, pairs: Array, wanted: Array, trust: Array, tolerance: Array) -> Array:
    """In tolerances, after a fit of least absolute residuals, which leaves a wrong link's error on it."""
    weights = trust
    for _ in range(25):
        misfit = np.abs((offsets(_fit(count, pairs, wanted, weights), pairs) - wanted) / tolerance).max(1)
        if misfit.max(initial=0) < 0.1:
            break
        weights = trust / np.maximum(misfit, 0.05)
    return misfit


def _precise(precisions: Array, misfit: Array) -> Array:
    """Weights for the last fit, in which no link outweighs all others, and a stray one counts for little."""
    scale = 3 * np.median(misfit) + 0.01 if len(misfit) else 1
    return 1 / (1 / precisions + 0.005**2) / (1 + (misfit[:, None] / scale) ** 2)


def _borne_out(
    count: int, pairs: Array, wanted: Array, sure: Array, doubtful: Array, tolerance: Array
) -> Array:
    """The doubtful links that join two groups and agree with another that joins the same two."""
    groups = connected(count, pairs[sure])[pairs]
    moves = _fit(count, pairs[sure], wanted[sure], np.ones(sure.sum()))
    between = (wanted - offsets(moves, pairs)) * np.sign(groups[:, 1] - groups[:, 0])[:, None]
    joining: dict[tuple[int, ...], list[int]] = {}
    for link in np.flatnonzero(doubtful & (groups[:, 0] != groups[:, 1])):
        joining.setdefault(tuple(sorted(groups[link])), []).append(link)
    agreed = np.zeros(len(pairs), bool)
    for same in joining.values():
        apart = np.abs(between[same, None] - between[same])
        agreed[same] = (apart <= tolerance / 3).all(2).sum(1) > 1
    return agreed


def _fit(count: int, pairs: Array, wanted: Array, weights: Array) -> Array:
    """Least-squares moves, with weights for each link or each link and axis. A group's first tile stays."""
    if not len(pairs):
        return np.zeros((count, wanted.shape[1]))
    rows = np.repeat(np.arange(len(pairs)), 2)
    difference = sparse.csr_array(
        (np.tile([-1.0, 1.0], len(pairs)), (rows, pairs.ravel())), (len(pairs), count)
    )
    pinned = np.zeros(count)
    pinned[np.unique(connected(count, pairs), return_index=True)[1]] = 1

    def fit(weight: Array, target: Array) -> Array:
        weighted = difference.T * weight
        return linalg.splu((weighted @ difference + sparse.diags_array(pinned)).tocsc()).solve(
            weighted @ target
        )

    if weights.ndim == 1:
        return fit(weights, wanted)
    return np.stack([fit(weight, target) for weight, target in zip(weights.T, wanted.T, strict=True)], 1)
