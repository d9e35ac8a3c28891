"""A block's labels as fragments, and how those of two neighbours overlap.

A fragment is an object as one block saw it. A block numbers its own from 1. Some lie only in the halo:
they hold no voxels, but an object that crosses an edge or a corner is linked through them.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from volproc.algorithms.labels import Runs, components

Table = dict[str, NDArray[Any]]  # columns of equal length


@dataclass(frozen=True)
class Fragments:
    """What one block found.

    The table has a row for each fragment: its `size`, `box` and `first` voxel (raveled) in the core,
    and the voxels `seen` of it in core and halo.
    """

    core: Runs
    labels: NDArray[np.uint32]  # core and halo, on which neighbours are compared
    table: Table
    extents: NDArray[np.int64]  # the box of all that was seen of each


def fragments(
    labels: NDArray[Any],
    core: tuple[slice, ...],
    rimmed: tuple[slice, ...],
    inside: NDArray[np.bool_] | None = None,
) -> Fragments | None:
    """The objects in the `rimmed` part of `labels`, or None if there are none.

    Voxels that are not `inside` belong to no object, but they stay in `labels`: an object that a mask
    divides along a face is still one.
    """
    whole = Runs.of(labels)
    ids = np.unique(whole.within(rimmed).labels)
    if not (count := len(ids)):
        return None
    whole = whole.numbered(ids)
    painted = whole.paint()
    seen = whole if inside is None else Runs.of(_attached(painted * inside, core))
    own = seen.within(core)
    columns = {"size": own.sizes, "seen": seen.sizes, "first": own.firsts, "box": own.boxes}
    table = {name: compact(column(count)[1:]) for name, column in columns.items()}
    return Fragments(own, painted, table, seen.boxes(count)[1:])


def adjacencies(ours: NDArray[Any], theirs: NDArray[Any], face: tuple[slice, ...] | None) -> Table:
    """The pairs of fragments that overlap, on a slab that two neighbours have both labelled.

    `face` is the part of the slab within one voxel of both blocks. For fragments `a` and `b`, the table
    has their `overlap` and `union` in voxels, whether they `touch` (share a voxel of `face`), and whether
    they `match`: each is the other's best, and one of them reaches the face.

    With no `face`, the labels are known to be pieces of the same objects, and each pair is a perfect match.
    """
    width = int(theirs.max()) + 1
    keys, overlap = _pairs(ours, theirs, width)
    a, b = np.divmod(keys, width)
    union, touch, match = overlap, np.ones(len(keys), bool), np.ones(len(keys), bool)
    if face is not None:
        union = np.bincount(ours.ravel())[a] + np.bincount(theirs.ravel())[b] - overlap
        match = _best(a, overlap / union) & _best(b, overlap / union)
    if face is not None and ours[face].shape != ours.shape:
        touch = np.isin(keys, _pairs(ours[face], theirs[face], width)[0])
        # At the slab's outer limits there are only tips, and those of two touching cells can coincide.
        match &= _reaches(ours, face)[a] | _reaches(theirs, face)[b]
    return {"a": a, "b": b, "overlap": overlap, "union": union, "touch": touch, "match": match}


def compact(column: NDArray[Any]) -> NDArray[Any]:
    """Flags as they are, and counts in the smallest type that holds them."""
    return column if column.dtype == bool else column.astype(np.min_scalar_type(int(column.max(initial=0))))


def _attached(labels: NDArray[Any], core: tuple[slice, ...]) -> NDArray[Any]:
    """Only what connects to the core. A part that the mask cuts off is no sliver of the rest."""
    pieces = components(labels, labels.ndim)
    attached = np.zeros(int(pieces.max()) + 1, bool)
    attached[pieces[core]] = True
    return labels * attached[pieces]


def _pairs(ours: NDArray[Any], theirs: NDArray[Any], width: int) -> tuple[NDArray[Any], NDArray[Any]]:
    both = (ours != 0) & (theirs != 0)
    return np.unique(ours[both].astype(np.int64) * width + theirs[both], return_counts=True)


def _best(owner: NDArray[Any], score: NDArray[Any]) -> NDArray[np.bool_]:
    """For each pair, whether it scores highest among those of its owner; the first wins a tie."""
    order = np.lexsort((-score, owner))
    best = np.zeros(len(owner), bool)
    best[order[np.unique(owner[order], return_index=True)[1]]] = True
    return best


def _reaches(slab: NDArray[Any], face: tuple[slice, ...]) -> NDArray[np.bool_]:
    """For each id, whether its box meets the face. A box, since a thin tip can have gaps."""
    boxes = Runs.of(slab).boxes(int(slab.max()))
    low, high = [part.start for part in face], [part.stop for part in face]
    return ((boxes[:, 0] < high) & (boxes[:, 1] > low)).all(axis=1)
