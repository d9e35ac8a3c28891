"""Joining the fragments of all blocks into objects.

Fragments are the nodes of a graph, and the pairs that belong together are its edges. Each connected group
of fragments becomes an object, unless it is too small or is a sliver.

A sliver is left where two blocks disagree about the outline of an object. It is a group that holds only a
small share of the voxels that its block saw of the object in core and halo.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

MAX_FRAGMENTS = 2**31 - 1  # scipy's graphs count in 32 bits
SLIVER_SHARE = 0.25  # a group that holds less than this share of what a block saw of it is a sliver


@dataclass(frozen=True)
class Adjacencies:
    """The adjacencies of all blocks: one row for each pair of fragments that overlap across a face."""

    a: NDArray[np.int32]  # the index of one fragment, among those of all blocks
    b: NDArray[np.int32]  # the index of the other fragment
    overlap: NDArray[Any]  # the number of voxels that they share
    joins: NDArray[np.bool_]  # whether they are parts of one object


def agglomerate(
    size: NDArray[Any],
    first: NDArray[np.int64],
    links: Adjacencies,
    *,
    seen: NDArray[Any] | None,
    min_size: int,
) -> tuple[NDArray[np.uint32], NDArray[np.int64]]:
    """Join fragments into objects.

    Parameters
    ----------
    size
        The number of voxels of each fragment in its block's core.
    first
        The first of those voxels, as a raveled index into the volume. Objects are numbered from 1 in the
        order of their first voxels, so that the ids do not depend on the blocks.
    links
        The pairs of fragments that overlap.
    seen
        The number of voxels of each fragment in core and halo. If it is given, each sliver joins the
        object that it overlaps most, or is dropped if there is none.
    min_size
        Objects of fewer voxels are dropped.

    Returns
    -------
    lookup
        The object id of each fragment, or 0 if the fragment is dropped.
    sizes
        The number of voxels of each object, starting with object 1.
    """
    # From here on, group 0 collects the fragments that belong to no object.
    group = connected_groups(len(size), links.a[links.joins], links.b[links.joins])
    if seen is not None:
        group = _absorb_slivers(group, size, seen, links)
    group_sizes = _group_sizes(group, size)
    group_sizes[0] = 0

    # A fragment that lies only in the halo has no first voxel, so it must not count for its group.
    first_voxels = np.full(len(group_sizes), np.iinfo(np.int64).max)
    np.minimum.at(first_voxels, group * (size > 0), first)

    kept = np.flatnonzero(group_sizes >= max(min_size, 1))
    kept = kept[np.argsort(first_voxels[kept])]
    object_ids = np.zeros(len(group_sizes), np.uint32)
    object_ids[kept] = np.arange(1, len(kept) + 1, dtype=np.uint32)
    return object_ids[group], group_sizes[kept]


def connected_groups(count: int, a: NDArray[Any], b: NDArray[Any]) -> NDArray[np.int32]:
    """Return the group, from 1, of each of `count` nodes in the graph whose edges join `a[i]` and `b[i]`."""
    if not len(a):
        return np.arange(1, count + 1, dtype=np.int32)
    from scipy.sparse import coo_array, csgraph

    graph = coo_array((np.ones(len(a), bool), (a, b)), shape=(count, count))
    _, group = csgraph.connected_components(graph, directed=False)
    return group + 1


def _absorb_slivers(
    group: NDArray[np.int32], size: NDArray[Any], seen: NDArray[Any], links: Adjacencies
) -> NDArray[np.int32]:
    """Return each fragment's group after every sliver has joined the object that it overlaps most.

    A sliver that overlaps no object goes to group 0. Whole groups are judged, not single fragments,
    because a sliver can match other slivers, or fragments that hold no voxels.
    """
    group_sizes = _group_sizes(group, size)
    group_count = len(group_sizes)
    most_seen = np.zeros(group_count, seen.dtype)
    np.maximum.at(most_seen, group, seen)
    is_sliver = group_sizes < SLIVER_SHARE * most_seen
    is_object = ~is_sliver & (group_sizes > 0)

    # Find the links between a sliver and an object, which could be the sliver's host.
    a = group[links.a]
    b = group[links.b]
    rows = np.flatnonzero((is_sliver[a] & is_object[b]) | (is_object[a] & is_sliver[b]))
    a = a[rows].astype(np.int64)
    b = b[rows].astype(np.int64)

    # Add up the overlap of each pair of a sliver and a host. One number stands for a pair.
    pairs = np.where(is_sliver[a], a * group_count + b, b * group_count + a)
    pairs, pair_of_link = np.unique(pairs, return_inverse=True)
    slivers, hosts = np.divmod(pairs, group_count)
    overlaps = np.bincount(pair_of_link, weights=links.overlap[rows])

    best = best_rows(slivers, overlaps)
    new_group = np.arange(group_count, dtype=np.int32) * is_object
    new_group[slivers[best]] = hosts[best]
    return new_group[group]


def best_rows(owners: NDArray[Any], scores: NDArray[Any]) -> NDArray[np.intp]:
    """Return, for each distinct value in `owners`, its row with the highest score. The first wins a tie."""
    order = np.lexsort((-scores, owners))
    _, first_of_each_owner = np.unique(owners[order], return_index=True)
    return order[first_of_each_owner]


def _group_sizes(group: NDArray[np.int32], size: NDArray[Any]) -> NDArray[np.int64]:
    return np.bincount(group, weights=size, minlength=1).astype(np.int64)
