"""Numbering the objects of a label array, and finding their sizes and bounding boxes."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from volproc.algorithms.boxes import Box
from volproc.algorithms.runs import row_runs

# For 2 and 3 dimensions: how many neighbours a voxel has with a connectivity of 1, 2 and 3.
_NEIGHBOUR_COUNTS = {2: (4, 8), 3: (6, 18, 26)}


@dataclass(frozen=True)
class Runs:
    """A label array in run-length encoding.

    A run is an unbroken row of voxels of one object along the last axis. The runs are in raster order,
    and the background has none. There are far fewer runs than voxels, so working on them is quick.

    The methods that take a `count` return one row for each id from 0 to `count`. Row 0 is unused.
    """

    shape: tuple[int, ...]  # of the label array
    labels: NDArray[Any]  # the object that each run belongs to
    begins: NDArray[np.intp]  # (ndim, n): the first voxel of each run
    lengths: NDArray[np.intp]

    @classmethod
    def of(cls, labels: NDArray[Any]) -> Runs:
        """Return the runs of a label array."""
        starts, lengths, values = row_runs(labels)
        foreground = np.flatnonzero(values != 0)
        begins = np.array(np.unravel_index(starts[foreground], labels.shape))
        return cls(labels.shape, values[foreground], begins, lengths[foreground])

    def cropped(self, box: Box) -> Runs:
        """Return the runs of the part of the label array that `box` selects."""
        bounds = np.array([part.indices(size)[:2] for part, size in zip(box, self.shape, strict=True)])
        origin = bounds[:, 0]
        shape = bounds[:, 1] - origin
        if tuple(shape) == self.shape:
            return self

        begins = self.begins - origin[:, None]
        ends = np.minimum(begins[-1] + self.lengths, shape[-1])
        begins[-1] = np.maximum(begins[-1], 0)
        lengths = ends - begins[-1]

        is_inside = lengths > 0
        for along, length in zip(begins[:-1], shape[:-1], strict=True):
            is_inside &= (along >= 0) & (along < length)
        keep = np.flatnonzero(is_inside)
        return Runs(tuple(shape.tolist()), self.labels[keep], begins.take(keep, axis=1), lengths[keep])

    def renumbered(self, ids: NDArray[Any]) -> Runs:
        """Return only the objects with the given sorted `ids`, numbered 1, 2 and so on."""
        positions = np.searchsorted(ids, self.labels)
        in_range = np.flatnonzero(positions < len(ids))
        is_listed = ids[positions[in_range]] == self.labels[in_range]
        keep = in_range[is_listed]
        return Runs(self.shape, positions[keep] + 1, self.begins.take(keep, axis=1), self.lengths[keep])

    def stretches(self) -> tuple[NDArray[np.uint32], NDArray[np.intp]]:
        """Return the values and the repeats from which `numpy.repeat` makes the raveled label array."""
        starts = self._raveled_begins()
        edges = np.column_stack([starts, starts + self.lengths]).ravel()
        # Background and runs take turns. Between two runs that touch, the background repeats 0 times.
        values = np.zeros(len(edges) + 1, np.uint32)
        values[1::2] = self.labels
        repeats = np.diff(edges, prepend=0, append=math.prod(self.shape))
        return values, repeats

    def to_array(self) -> NDArray[np.uint32]:
        """Return the label array."""
        values, repeats = self.stretches()
        return np.repeat(values, repeats).reshape(self.shape)

    def sizes(self, count: int) -> NDArray[np.int64]:
        """Return the number of voxels of each object."""
        sizes = np.bincount(self.labels.astype(np.intp), weights=self.lengths, minlength=count + 1)
        return sizes.astype(np.int64)

    def boxes(self, count: int) -> NDArray[np.int64]:
        """Return the begin and end of each object, as (count + 1, 2, ndim). An absent id ends at 0."""
        ndim = len(self.shape)
        boxes = np.zeros((2, ndim, count + 1), np.int64)
        boxes[0] = max(self.shape)
        for axis, begins in enumerate(self.begins):
            lengths = self.lengths if axis == ndim - 1 else 1
            np.minimum.at(boxes[0, axis], self.labels, begins)
            np.maximum.at(boxes[1, axis], self.labels, begins + lengths)
        return np.moveaxis(boxes, -1, 0)

    def first_voxels(self, count: int) -> NDArray[np.int64]:
        """Return the raveled index of each object's first voxel, or 0 for an absent id."""
        past_the_end = math.prod(self.shape)
        firsts = np.full(count + 1, past_the_end)
        np.minimum.at(firsts, self.labels, self._raveled_begins())
        firsts[firsts == past_the_end] = 0
        return firsts

    def _raveled_begins(self) -> NDArray[np.intp]:
        return np.ravel_multi_index(tuple(self.begins), self.shape)


def components(values: NDArray[Any], connectivity: int) -> NDArray[Any]:
    """Label the connected regions of equal value in a 2D or 3D array. Zeros are background.

    Two voxels are neighbours if they differ by one along at most `connectivity` axes.
    """
    import cc3d

    neighbours: Any = _NEIGHBOUR_COUNTS[values.ndim][connectivity - 1]
    if values.dtype == bool:
        # For bool arrays, cc3d 4.1 labels some background with 8 neighbours, and can fail with 26.
        values = values.view(np.uint8)
    return cc3d.connected_components(np.ascontiguousarray(values), connectivity=neighbours)


def bounding_boxes(labels: NDArray[Any], count: int) -> NDArray[np.int64]:
    """Return the begin and end of each id up to `count`, as (count + 1, 2, ndim). Row 0 is unused."""
    return Runs.of(labels).boxes(count)


def renumber(labels: NDArray[Any], min_size: int = 0) -> tuple[NDArray[np.uint32], int]:
    """Number the objects 1 to N, in the raster order of their first voxels. Return the new labels and N.

    Objects of fewer than `min_size` voxels become background.
    """
    runs = Runs.of(labels)
    _, first_runs, object_of_run = np.unique(runs.labels, return_index=True, return_inverse=True)
    sizes = np.bincount(object_of_run, weights=runs.lengths)
    kept = np.flatnonzero(sizes >= min_size)
    kept = kept[np.argsort(first_runs[kept])]
    new_ids = np.zeros(len(first_runs), np.uint32)
    new_ids[kept] = np.arange(1, len(kept) + 1)
    return replace(runs, labels=new_ids[object_of_run]).to_array(), len(kept)


def ids_of_type(ids: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    """Return the distinct `ids` that labels of `dtype` can hold, sorted and in that type."""
    with np.errstate(over="ignore", invalid="ignore"):
        cast = ids.astype(dtype)
        fits = (cast.astype(ids.dtype) == ids) & ((cast < 0) == (ids < 0))
    return np.unique(cast[fits & (ids != 0)])


def keep_ids(labels: NDArray[Any], ids: NDArray[Any]) -> NDArray[Any]:
    """Return `labels` with only the objects that are among the sorted `ids`, which have the same type."""
    if len(ids) == 0:
        return np.zeros_like(labels)
    _, lengths, values = row_runs(labels)
    nearest = np.minimum(np.searchsorted(ids, values), len(ids) - 1)
    values[ids[nearest] != values] = 0
    return np.repeat(values, lengths).reshape(labels.shape)
