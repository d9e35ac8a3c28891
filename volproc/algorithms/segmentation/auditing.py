"""Finding errors at block faces in a stored segmentation, without ground truth.

An audit runs the model again in windows that straddle the faces. No face cuts these fresh labels, so they
serve as the reference. `Zones` says where the windows are, and `verdicts` compares the labels in one window.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from volproc.algorithms.labels import bounding_boxes, renumber

Boxes = NDArray[np.int64]  # (n, 2, ndim): the begin and end of n bounding boxes

KINDS = ("split", "merged", "lost", "invented")  # the ways in which a stored object can be wrong
SPLIT, MERGED, LOST, INVENTED = range(len(KINDS))
CORRECT = -1

_OBJECTS_PER_ZONE = 3  # along each axis, at most
_CHANCE_OF_FACE = 0.7  # that a random zone is put on a face, for each axis


class Zones:
    """A division of the volume into zones, such that each block corner is the centre of a zone.

    A zone is about three objects wide, and is named by its integer index along each axis. An object belongs
    to the zone that holds its centre, so it is counted only once even where windows overlap.

    `shape` is the shape of the volume, `block` that of a block, and `size` that of a large object.
    """

    def __init__(self, shape: Sequence[int], block: Sequence[int], size: Sequence[int]) -> None:
        self.shape = np.array(shape)
        self.block = np.array(block)
        self._object_size = np.array(size)
        self._block_counts = np.ceil(self.shape / block).astype(np.int64)
        self._zones_per_block = np.ceil(block / (_OBJECTS_PER_ZONE * self._object_size)).astype(np.int64)
        self._zone_size = self.block / self._zones_per_block

    def of(self, boxes: Boxes) -> NDArray[np.int64]:
        """Return the zone of each object, given the objects' bounding boxes."""
        centres = (boxes[:, 0] + boxes[:, 1] - 1) / 2
        return self._zone_at(centres)

    def faces(self, zones: NDArray[np.int64]) -> NDArray[np.int64]:
        """Return, for each zone, the number of axes along which a face between two blocks runs through it."""
        block, zone_in_block = np.divmod(zones, self._zones_per_block)
        is_between_blocks = (zone_in_block == 0) & (block > 0) & (block < self._block_counts)
        return is_between_blocks.sum(axis=1)

    def random(self, count: int, rng: np.random.Generator) -> NDArray[np.int64]:
        """Return `count` random zones, most of them on corners, edges and faces. Some may be the same."""
        size = (count, len(self.shape))
        anywhere = self._zone_at(rng.integers(self.shape, size=size))
        on_a_face = rng.integers(1, np.maximum(self._block_counts, 2), size) * self._zones_per_block
        use_face = (self._block_counts > 1) & (rng.random(size) < _CHANCE_OF_FACE)
        return np.where(use_face, on_a_face, anywhere)

    def window(self, zone: NDArray[np.int64], margin: Sequence[int]) -> Boxes:
        """Return the begin and end of a box that shows a zone's objects with `margin` voxels around them."""
        centre = zone * self._zone_size
        radius = (self._zone_size + self._object_size) / 2 + margin
        begin = np.floor(centre - radius)
        end = np.ceil(centre + radius)
        return np.clip([begin, end], 0, self.shape).astype(np.int64)

    def _zone_at(self, points: NDArray[Any]) -> NDArray[np.int64]:
        return np.floor(points / self._zone_size + 0.5).astype(np.int64)


def verdicts(fresh: NDArray[Any], stored: NDArray[Any]) -> tuple[NDArray[np.int64], Boxes, NDArray[np.int64]]:
    """Compare stored labels with fresh labels of the same voxels.

    The partner of an object is whatever it overlaps most in the other labels, which may be the background.

    - A fresh object is split if it is the partner of several stored objects.
    - Otherwise it is merged if its partner has another partner, and lost if its partner is the background.
    - A stored object is invented if its partner is the background.

    The three results have a row for each fresh object, and then a row for each invented object.

    Returns
    -------
    kinds
        What is wrong with the object, as an index into `KINDS`, or else `CORRECT`.
    boxes
        The object's bounding box.
    voxels
        The coordinates of one of the object's voxels.
    """
    fresh, fresh_count = renumber(fresh)
    stored, stored_count = renumber(stored)

    # One number stands for each pair of a fresh and a stored id.
    stride = stored_count + 1
    pair_of_voxel = fresh.astype(np.int64).ravel() * stride + stored.ravel()
    pairs, first_voxels, overlaps = np.unique(pair_of_voxel, return_index=True, return_counts=True)
    by_overlap = np.argsort(overlaps, kind="stable")
    fresh_ids, stored_ids = np.divmod(pairs[by_overlap], stride)
    first_voxels = first_voxels[by_overlap]

    partner_of_fresh = _last_value_by_id(fresh_ids, stored_ids, fresh_count)
    partner_of_stored = _last_value_by_id(stored_ids, fresh_ids, stored_count)
    is_split = np.bincount(partner_of_stored[1:], minlength=fresh_count + 1) > 1
    is_lost = partner_of_fresh == 0
    is_mutual = partner_of_stored[partner_of_fresh] == np.arange(fresh_count + 1)
    is_merged = ~is_lost & ~is_mutual
    fresh_kinds = np.select([is_split, is_merged, is_lost], [SPLIT, MERGED, LOST], CORRECT)[1:]
    invented = np.flatnonzero(partner_of_stored[1:] == 0) + 1

    fresh_boxes = bounding_boxes(fresh, fresh_count)[1:]
    invented_boxes = bounding_boxes(stored, stored_count)[invented]
    fresh_voxels = _last_value_by_id(fresh_ids, first_voxels, fresh_count)[1:]
    invented_voxels = _last_value_by_id(stored_ids, first_voxels, stored_count)[invented]

    kinds = np.append(fresh_kinds, np.full(len(invented), INVENTED))
    boxes = np.concatenate([fresh_boxes, invented_boxes])
    voxels = np.transpose(np.unravel_index(np.append(fresh_voxels, invented_voxels), fresh.shape))
    return kinds, boxes, voxels


def _last_value_by_id(ids: NDArray[Any], values: NDArray[Any], count: int) -> NDArray[np.int64]:
    """Return, for each id from 0 to `count`, the value in the last row with that id.

    When the rows are pairs in order of rising overlap, that is the row of the id's largest overlap.
    """
    result = np.zeros(count + 1, np.int64)
    result[ids] = values
    return result
