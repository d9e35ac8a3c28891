"""Tile positions from the shifts measured between pairs."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph, linalg

from volproc.algorithms.stitching.overlaps import MIN_SCORE, SURE
from volproc.algorithms.stitching.sampling import Array

STATUSES = ("kept", "empty", "ambiguous", "inconsistent")
KEPT, EMPTY, AMBIGUOUS, INCONSISTENT = range(4)
_DOUBTFUL = 0.95


@dataclass(frozen=True)
class Links:
    """For each pair of tiles, the fields of its `Match`. Where nothing was found, the score is 0."""

    pairs: Array
    shifts: Array
    scores: Array
    rivalries: Array
    precisions: Array


def solve_positions(stage: Array, links: Links, tolerance: Array) -> tuple[Array, Array]:
    """Each tile's position, and each link's index in `STATUSES`.

    A group of linked tiles stays, as a whole, where the stage put it. A link is inconsistent
    if the others disagree with it by more than `tolerance`.
    """
    status = np.where(links.scores < MIN_SCORE, EMPTY, np.where(links.rivalries > SURE, AMBIGUOUS, KEPT))
    surprise = links.shifts - offsets(stage, links.pairs)
    # Among links that contradict each other, the one that is least distinct and furthest from the stage goes.
    distance = np.linalg.norm(surprise, axis=1)
    usual = np.median(distance[status == KEPT]) if (status == KEPT).any() else 0
    trust = (1.2 - links.rivalries) / np.sqrt(1 + distance / (usual + 1))
    doubtful = (status == AMBIGUOUS) & (links.rivalries <= _DOUBTFUL)
    status[_borne_out(len(stage), links.pairs, surprise, status == KEPT, doubtful, tolerance)] = KEPT
    used = np.flatnonzero(status == KEPT)
    weights = trust[used]
    for _ in range(25):  # least absolute residuals, which leave a wrong link's error on that link
        moves = _fit(len(stage), links.pairs[used], surprise[used], weights)
        misfit = np.abs((offsets(moves, links.pairs[used]) - surprise[used]) / tolerance).max(1)
        if misfit.max(initial=0) < 0.1:
            break
        weights = trust[used] / np.maximum(misfit, 0.05)
    status[used[misfit > 1]] = INCONSISTENT
    kept = status == KEPT
    moves = _fit(
        len(stage), links.pairs[kept], surprise[kept], _precise(links.precisions[kept], misfit[misfit <= 1])
    )
    groups = connected(len(stage), links.pairs[kept])
    means = np.stack([np.bincount(groups, move) for move in moves.T], 1) / np.bincount(groups)[:, None]
    # By whole voxels, so that tiles a whole number of voxels apart are fused without interpolation.
    return stage + moves - np.round(means)[groups], status


def is_worth_refining(score: float, rivalry: float) -> bool:
    """Whether a link may be kept."""
    return score >= MIN_SCORE and rivalry <= _DOUBTFUL


def offsets(positions: Array, pairs: Array) -> Array:
    """From the first tile of each pair to the second."""
    return positions[pairs[:, 1]] - positions[pairs[:, 0]]


def connected(count: int, pairs: Array) -> Array:
    """For each tile, the number of its group."""
    graph = sparse.coo_array((np.ones(len(pairs)), tuple(pairs.T)), shape=(count, count))
    return csgraph.connected_components(graph, directed=False)[1]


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
