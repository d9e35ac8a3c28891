"""Joining the objects of neighbouring planes, as Cellpose's `stitch_threshold` does.

The functions take labels in which no two planes share an id.
"""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from volproc.algorithms.segmentation.agglomeration import best_rows
from volproc.algorithms.segmentation.fragments import overlapping_pairs

Pairs = tuple[NDArray[np.int64], NDArray[np.int64]]


def rivals(labels: NDArray[np.uint32], count: int, threshold: float) -> Pairs:
    """Return pairs of an object and one in the next or previous plane that it could be joined to.

    This is generous, since the objects may be only partly known, and may yet have their holes filled.
    """
    sizes = np.bincount(labels.ravel(), minlength=count + 1)
    objects = [np.empty(0, np.int64)]
    others = [np.empty(0, np.int64)]
    for lower_plane, upper_plane in itertools.pairwise(labels):
        lower, upper, overlaps = _overlaps(lower_plane, upper_plane, count)
        for one, other in ((lower, upper), (upper, lower)):
            is_large = overlaps >= threshold / 2 * sizes[one]
            objects.append(one[is_large])
            others.append(other[is_large])
    return np.concatenate(objects), np.concatenate(others)


def links(labels: NDArray[np.uint32], ranks: NDArray[Any], threshold: float) -> Pairs:
    """Return the pairs of objects that are joined, with the one in the earlier plane first.

    Each object picks its best match in the next plane, by an intersection over union of at least `threshold`.
    An object that several have picked is joined to the best of them, and to the one of the lowest rank in a
    tie. One that has two equally good matches picks both, and they then count as one object.
    """
    count = len(ranks) - 1
    sizes = np.bincount(labels.ravel(), minlength=count + 1)
    leaders = np.arange(count + 1)  # the object that stands for those that count as one with it
    joined_lower = [np.empty(0, np.int64)]
    joined_upper = [np.empty(0, np.int64)]
    for lower_plane, upper_plane in itertools.pairwise(labels):
        old, new, overlaps = _overlaps(leaders[lower_plane], upper_plane, count)
        iou = overlaps / (sizes[old] + sizes[new] - overlaps)
        best_iou = np.zeros(count + 1)
        np.maximum.at(best_iou, old, iou)
        picks = np.flatnonzero((iou >= threshold) & (iou == best_iou[old]))
        picks = picks[np.lexsort((ranks[new[picks]], ranks[old[picks]]))]
        picks = picks[best_rows(new[picks], iou[picks])]

        partners = np.zeros(count + 1, np.int64)
        partners[new[picks]] = old[picks]
        lower, upper, _ = _overlaps(lower_plane, upper_plane, count)
        is_joined = partners[upper] == leaders[lower]
        joined_lower.append(lower[is_joined])
        joined_upper.append(upper[is_joined])

        picked_twice = np.flatnonzero(np.bincount(old[picks]) > 1)
        for twins in (np.flatnonzero(partners == each) for each in picked_twice):
            leader = twins[np.argmin(ranks[twins])]
            leaders[twins] = leader
            sizes[leader] = sizes[twins].sum()
    return np.concatenate(joined_lower), np.concatenate(joined_upper)


def _overlaps(
    a: NDArray[Any], b: NDArray[Any], count: int
) -> tuple[NDArray[Any], NDArray[Any], NDArray[Any]]:
    """Return the two ids of each pair of objects that overlap in two planes, and their common pixels."""
    pairs, overlaps = overlapping_pairs(a, b, count + 1)
    return *np.divmod(pairs, count + 1), overlaps
