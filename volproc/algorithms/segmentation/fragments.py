"""Turning a block's labels into fragments, and finding how the fragments of two blocks overlap.

A fragment is an object as one block saw it. Each block numbers its own fragments from 1. Some lie only in
the halo. They hold no voxels of the result, but they link the parts of an object that crosses an edge or a
corner of the block.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from volproc.algorithms.boxes import Box
from volproc.algorithms.labels import Runs, bounding_boxes, components
from volproc.algorithms.segmentation.agglomeration import best_rows

Columns = dict[str, NDArray[Any]]  # named columns of equal length


def fragments(
    labels: NDArray[Any], core: Box, compared: Box, inside: NDArray[np.bool_] | None = None
) -> tuple[Runs, Runs, int] | None:
    """Return the fragments of a block, or None if it has none.

    Parameters
    ----------
    labels
        What the model found in the block's core and halo.
    core
        Where the core lies in `labels`.
    compared
        The core, grown by the overlap width within which neighbouring blocks are compared. Objects that
        do not reach into this box are left out.
    inside
        The mask, if there is one. Voxels outside it belong to no object.

    Returns
    -------
    unmasked
        The fragment ids in core and halo, before the mask is applied. Neighbouring blocks are compared on
        these, so that an object which the mask divides along a face remains one object.
    seen
        The fragment ids in core and halo, after the mask is applied.
    count
        The number of fragments.
    """
    runs = Runs.of(labels)
    ids = np.unique(runs.cropped(compared).labels)
    if len(ids) == 0:
        return None
    unmasked = runs.renumbered(ids)
    seen = unmasked if inside is None else Runs.of(_connected_to_core(unmasked.to_array() * inside, core))
    return unmasked, seen, len(ids)


def adjacencies(slab_a: NDArray[Any], slab_b: NDArray[Any], face: Box | None) -> Columns:
    """Return the pairs of fragments that overlap in a slab which two neighbouring blocks have both labelled.

    Parameters
    ----------
    slab_a, slab_b
        The same voxels, with the fragment ids of the one block and of the other.
    face
        The part of the slab that lies within one voxel of both blocks. Pass None if the fragments are known
        to be true parts of the whole volume's objects: every overlap is then a perfect match.

    Returns
    -------
    Columns
        One row for each pair, with these columns:

        - "a" and "b": the ids of the two fragments.
        - "overlap" and "union": the number of the slab's voxels in both of them, and in either.
        - "touch": whether they share a voxel of `face`.
        - "match": whether each is the other's best partner by intersection over union, and at least one
          of them reaches the face.
    """
    stride = int(slab_b.max()) + 1
    pairs, overlap = overlapping_pairs(slab_a, slab_b, stride)
    a, b = np.divmod(pairs, stride)
    touch = np.ones(len(pairs), bool)
    if face is None:
        union = overlap
        match = np.ones(len(pairs), bool)
    else:
        union = np.bincount(slab_a.ravel())[a] + np.bincount(slab_b.ravel())[b] - overlap
        iou = overlap / union
        match = _is_best_pair(a, iou) & _is_best_pair(b, iou)
        slab_is_wider_than_face = slab_a[face].shape != slab_a.shape
        if slab_is_wider_than_face:
            pairs_on_face, _ = overlapping_pairs(slab_a[face], slab_b[face], stride)
            touch = np.isin(pairs, pairs_on_face)
            # An object that only enters the slab's outer part shows just its tip there, and the tips of
            # two touching cells can coincide.
            match &= _reaches_face(slab_a, face)[a] | _reaches_face(slab_b, face)[b]
    return {"a": a, "b": b, "overlap": overlap, "union": union, "touch": touch, "match": match}


def compact(column: NDArray[Any]) -> NDArray[Any]:
    """Return a column of counts in the smallest type that holds them. A boolean column stays as it is."""
    if column.dtype == bool:
        return column
    largest = int(column.max(initial=0))
    return column.astype(np.min_scalar_type(largest))


def _connected_to_core(labels: NDArray[Any], core: Box) -> NDArray[Any]:
    """Return `labels` without the parts of objects that are not connected to the core.

    If the parts that a mask cuts off were counted as seen, the part in the core could pass for a sliver.
    """
    parts = components(labels, connectivity=labels.ndim)
    is_connected = np.zeros(int(parts.max()) + 1, bool)
    is_connected[parts[core]] = True
    return labels * is_connected[parts]


def overlapping_pairs(
    slab_a: NDArray[Any], slab_b: NDArray[Any], stride: int
) -> tuple[NDArray[Any], NDArray[Any]]:
    """Return each overlapping pair of ids as the number `a * stride + b`, and the voxels that it shares."""
    in_both = (slab_a != 0) & (slab_b != 0)
    pairs = slab_a[in_both].astype(np.int64) * stride + slab_b[in_both]
    return np.unique(pairs, return_counts=True)


def _is_best_pair(ids: NDArray[Any], scores: NDArray[Any]) -> NDArray[np.bool_]:
    """Return, for each pair, whether it scores highest among the pairs with the same fragment in `ids`."""
    is_best = np.zeros(len(ids), bool)
    is_best[best_rows(ids, scores)] = True
    return is_best


def _reaches_face(slab: NDArray[Any], face: Box) -> NDArray[np.bool_]:
    """Return, for each id, whether its bounding box meets the face.

    The box is tested instead of the voxels, because a thin tip can have gaps.
    """
    boxes = bounding_boxes(slab, int(slab.max()))
    face_begin = [part.start for part in face]
    face_end = [part.stop for part in face]
    return ((boxes[:, 0] < face_end) & (boxes[:, 1] > face_begin)).all(axis=1)
