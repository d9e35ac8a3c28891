"""Where to look for seams, and which stored objects a fresh look disagrees with."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from volproc.algorithms.labels import bounding_boxes, renumber

Boxes = NDArray[np.int64]  # (n, 2, ndim): begin and end
KINDS = ("split", "merged", "lost", "invented")


class Zones:
    """Tiles a volume with zones about three objects wide, so that each block corner is the centre of one.

    An object belongs to the zone that holds its centre, so windows can overlap and still count it once.
    """

    def __init__(self, shape: Sequence[int], block: Sequence[int], size: Sequence[int]) -> None:
        self._shape, self._size = np.array(shape), np.array(size)
        self._per_block = -(-np.array(block) // (3 * self._size))
        self._pitch = np.array(block) / self._per_block
        self._blocks = -(-self._shape // block)

    def of(self, boxes: Boxes) -> NDArray[np.int64]:
        return np.floor((boxes.sum(axis=1) - 1) / 2 / self._pitch + 0.5).astype(np.int64)

    def faces(self, zones: NDArray[np.int64]) -> NDArray[np.int64]:
        """Along how many axes a face between two blocks runs through each zone."""
        block, rest = np.divmod(zones, self._per_block)
        return ((rest == 0) & (block > 0) & (block < self._blocks)).sum(axis=1)

    def random(self, count: int, rng: np.random.Generator) -> NDArray[np.int64]:
        """Zones with repeats, most of them on corners, edges and faces."""
        size = (count, len(self._shape))
        anywhere = np.floor(rng.integers(self._shape, size=size) / self._pitch + 0.5).astype(np.int64)
        on_faces = rng.integers(1, np.maximum(self._blocks, 2), size) * self._per_block
        return np.where((self._blocks > 1) & (rng.random(size) < 0.7), on_faces, anywhere)

    def window(self, zone: NDArray[np.int64], margin: Sequence[int]) -> Boxes:
        """The begin and end of what shows a zone's objects with `margin` voxels around them."""
        reach = (self._pitch + self._size) / 2 + margin
        ends = [np.floor(zone * self._pitch - reach), np.ceil(zone * self._pitch + reach)]
        return np.clip(ends, 0, self._shape).astype(np.int64)


@dataclass(frozen=True)
class Verdicts:
    """A row for each object of the fresh labels, then one for each stored object that they lack."""

    boxes: Boxes
    kinds: NDArray[np.int64]  # a position in KINDS, or -1 if the stored labels agree
    voxels: NDArray[np.int64]  # (n, ndim): one of each object's
    fresh: NDArray[np.bool_]


def verdicts(fresh: NDArray[Any], stored: NDArray[Any]) -> Verdicts:
    """Each stored object stands for the fresh object that it overlaps most.

    A fresh object is split if several stand for it, merged if most of it lies in one that stands for
    another, and lost if most of it is stored as background. One that stands for background is invented.
    """
    (ours, n_ours), (theirs, n_theirs) = renumber(fresh), renumber(stored)
    keys = ours.astype(np.int64).ravel() * (n_theirs + 1) + theirs.ravel()
    pairs, firsts, overlaps = np.unique(keys, return_index=True, return_counts=True)
    stands_for, home = np.zeros(n_theirs + 1, np.int64), np.zeros(n_ours + 1, np.int64)
    voxel_ours, voxel_theirs = np.zeros_like(home), np.zeros_like(stands_for)
    order = np.argsort(overlaps, kind="stable")  # the largest overlap is written last
    a, b = np.divmod(pairs[order], n_theirs + 1)
    stands_for[b], voxel_theirs[b], home[a], voxel_ours[a] = a, firsts[order], b, firsts[order]
    split = np.bincount(stands_for[1:], minlength=n_ours + 1) > 1
    merged = (home > 0) & (stands_for[home] != np.arange(n_ours + 1))
    kinds = np.select([split, merged, home == 0], [0, 1, 2], -1)[1:]
    invented = np.flatnonzero(stands_for[1:] == 0) + 1
    voxels = np.append(voxel_ours[1:], voxel_theirs[invented])
    return Verdicts(
        boxes=np.concatenate([bounding_boxes(ours, n_ours)[1:], bounding_boxes(theirs, n_theirs)[invented]]),
        kinds=np.append(kinds, np.full(len(invented), 3)),
        voxels=np.transpose(np.unravel_index(voxels, ours.shape)),
        fresh=np.arange(len(voxels)) < n_ours,
    )
