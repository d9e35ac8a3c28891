"""Numbering and measuring the objects of a label array."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from volproc.algorithms.runs import row_runs


@dataclass(frozen=True)
class Runs:
    """A label array's unbroken stretches of one object along its last axis, in raster order.

    There are far fewer of them than voxels, so working on them is quick.
    """

    shape: tuple[int, ...]
    labels: NDArray[Any]
    begins: NDArray[np.intp]  # (ndim, n)
    lengths: NDArray[np.intp]

    @classmethod
    def of(cls, labels: NDArray[Any]) -> Runs:
        starts, lengths, values = row_runs(labels)
        real = np.flatnonzero(values)
        return cls(
            labels.shape, values[real], np.array(np.unravel_index(starts[real], labels.shape)), lengths[real]
        )

    def within(self, box: tuple[slice, ...]) -> Runs:
        """Those of `labels[box]`."""
        low, high = np.array([part.indices(n)[:2] for part, n in zip(box, self.shape, strict=True)]).T
        begins = self.begins - low[:, None]
        ends = np.minimum(begins[-1] + self.lengths, high[-1] - low[-1])
        begins[-1] = np.maximum(begins[-1], 0)
        keep = (ends > begins[-1]) & ((begins >= 0) & (begins < (high - low)[:, None])).all(axis=0)
        shape = tuple((high - low).tolist())
        return Runs(shape, self.labels[keep], begins[:, keep], (ends - begins[-1])[keep])

    def numbered(self, ids: NDArray[Any]) -> Runs:
        """With the sorted `ids` as 1, 2 and so on, and without other objects."""
        at = np.searchsorted(ids, self.labels)
        keep = np.flatnonzero(at < len(ids))
        keep = keep[ids[at[keep]] == self.labels[keep]]
        return Runs(self.shape, at[keep] + 1, self.begins[:, keep], self.lengths[keep])

    def stretches(self) -> tuple[NDArray[np.uint32], NDArray[np.intp]]:
        """The values, background included, and how often each repeats in the raveled array."""
        starts = np.ravel_multi_index(tuple(self.begins), self.shape)
        edges = np.column_stack([starts, starts + self.lengths]).ravel()
        values = np.zeros(len(edges) + 1, np.uint32)
        values[1::2] = self.labels
        return values, np.diff(edges, prepend=0, append=math.prod(self.shape))

    def paint(self) -> NDArray[np.uint32]:
        """The label array."""
        return np.repeat(*self.stretches()).reshape(self.shape)

    def sizes(self, count: int) -> NDArray[np.int64]:
        """The voxels of the ids up to `count`; row 0 is unused."""
        return np.bincount(self.labels.astype(np.intp), self.lengths, count + 1).astype(np.int64)

    def boxes(self, count: int) -> NDArray[np.int64]:
        """Begin and end of the ids up to `count`, as (count + 1, 2, ndim). An absent id ends at 0."""
        boxes = np.zeros((2, len(self.shape), count + 1), np.int64)
        boxes[0] = max(self.shape)
        for axis, at in enumerate(self.begins):
            length = self.lengths if axis == len(self.shape) - 1 else 1
            np.minimum.at(boxes[0, axis], self.labels, at)
            np.maximum.at(boxes[1, axis], self.labels, at + length)
        return np.moveaxis(boxes, -1, 0)

    def firsts(self, count: int) -> NDArray[np.int64]:
        """The raveled index of the first voxel of the ids up to `count`; 0 for an absent id."""
        firsts = np.full(count + 1, math.prod(self.shape))
        np.minimum.at(firsts, self.labels, np.ravel_multi_index(tuple(self.begins), self.shape))
        return firsts % math.prod(self.shape)


def components(values: NDArray[Any], connectivity: int) -> NDArray[Any]:
    """Label the connected sets of equal values other than 0. Neighbours lie off along `connectivity` axes."""
    import cc3d

    neighbours: Any = {2: (4, 8), 3: (6, 18, 26)}[values.ndim][connectivity - 1]
    # As bytes: cc3d 4.1's code for bool labels some background with 8 neighbours, and can fail with 26.
    values = values.view(np.uint8) if values.dtype == bool else values
    return cc3d.connected_components(np.ascontiguousarray(values), connectivity=neighbours)


def bounding_boxes(labels: NDArray[Any], count: int) -> NDArray[np.int64]:
    """Begin and end of the ids up to `count`, as (count + 1, 2, ndim); row 0 is unused."""
    return Runs.of(labels).boxes(count)


def renumber(labels: NDArray[Any], min_size: int = 0) -> tuple[NDArray[np.uint32], int]:
    """The objects of at least `min_size` voxels, as 1..N in the raster order of their first voxels, and N."""
    runs = Runs.of(labels)
    _, firsts, objects = np.unique(runs.labels, return_index=True, return_inverse=True)
    kept = np.flatnonzero(np.bincount(objects, runs.lengths) >= min_size)
    ids = np.zeros(len(firsts), np.uint32)
    ids[kept[np.argsort(firsts[kept])]] = np.arange(1, len(kept) + 1)
    return replace(runs, labels=ids[objects]).paint(), len(kept)
