"""Numbering and measuring the objects of a label array."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Runs:
    """A label array's unbroken stretches of one object along its last axis, in raster order.

    There are far fewer of them than voxels, so measuring them is quick.
    """

    shape: tuple[int, ...]
    labels: NDArray[Any]
    starts: NDArray[np.intp]  # raveled
    lengths: NDArray[np.intp]

    @classmethod
    def of(cls, labels: NDArray[Any]) -> Runs:
        new = np.ones(labels.shape, bool)
        np.not_equal(labels[..., 1:], labels[..., :-1], out=new[..., 1:])
        starts = np.flatnonzero(new)
        values, lengths = labels[np.unravel_index(starts, labels.shape)], np.diff(starts, append=labels.size)
        real = values != 0
        return cls(labels.shape, values[real], starts[real], lengths[real])

    def sizes(self, count: int) -> NDArray[np.int64]:
        """The voxels of the ids up to `count`; row 0 is unused."""
        return np.bincount(self.labels, self.lengths, count + 1).astype(np.int64)

    def boxes(self, count: int) -> NDArray[np.int64]:
        """Begin and end of the ids up to `count`, as (count + 1, 2, ndim); row 0 is unused."""
        boxes = np.zeros((2, len(self.shape), count + 1), np.int64)
        boxes[0] = max(self.shape)
        for axis, at in enumerate(np.unravel_index(self.starts, self.shape)):
            np.minimum.at(boxes[0, axis], self.labels, at)
            np.maximum.at(
                boxes[1, axis], self.labels, at + (self.lengths if axis == len(self.shape) - 1 else 1)
            )
        return np.moveaxis(boxes, -1, 0)


def bounding_boxes(labels: NDArray[Any], count: int) -> NDArray[np.int64]:
    """Begin and end of the ids up to `count`, as (count + 1, 2, ndim); row 0 is unused."""
    return Runs.of(labels).boxes(count)


def renumber(labels: NDArray[Any]) -> tuple[NDArray[np.uint32], int]:
    """A copy with ids 1..N in the raster order of each object's first voxel, and N."""
    import fastremap

    native = np.array(labels, labels.dtype.newbyteorder("="), order="C")
    flat = fastremap.renumber(native.view(f"u{native.itemsize}").ravel(), in_place=True)[0]
    return flat.astype(np.uint32, copy=False).reshape(labels.shape), int(flat.max(initial=0))
