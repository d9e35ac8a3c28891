"""Joining the fragments of all blocks into objects."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

MAX_FRAGMENTS = 2**31 - 1  # scipy's graphs count in 32 bits
SLIVER = 0.25  # the share of what was seen of an object, below which its voxels are not an object


@dataclass(frozen=True)
class Links:
    """Pairs of overlapping fragments, by their index among all fragments."""

    a: NDArray[np.int32]
    b: NDArray[np.int32]
    overlap: NDArray[Any]
    joins: NDArray[np.bool_]  # whether the two are one object


def agglomerate(
    size: NDArray[Any], first: NDArray[np.int64], links: Links, *, seen: NDArray[Any] | None, min_size: int
) -> tuple[NDArray[np.uint32], NDArray[np.int64]]:
    """The object of each fragment (0 for none), and the size of each object.

    Fragments have `size` voxels, of which `first` is the first in raster order. Objects count from 1 in
    that order, so that their ids do not depend on the blocks. Given the voxels `seen` of each fragment
    in core and halo, slivers join the object that they overlap most, or are dropped.
    """
    group = groups(len(size), links.a[links.joins], links.b[links.joins])
    if seen is not None:
        group = _without_slivers(group, size, seen, links)
    sizes = _sums(group, size)
    sizes[0] = 0
    starts = np.full(len(sizes), np.iinfo(np.int64).max)
    np.minimum.at(starts, group * (size > 0), first)
    kept = np.flatnonzero(sizes >= max(min_size, 1))
    kept = kept[np.argsort(starts[kept])]
    ids = np.zeros(len(sizes), np.uint32)
    ids[kept] = np.arange(1, len(kept) + 1, dtype=np.uint32)
    return ids[group], sizes[kept]


def groups(count: int, a: NDArray[Any], b: NDArray[Any]) -> NDArray[np.int32]:
    """The connected group of each of `count` nodes, from 1, given the edges from `a` to `b`."""
    if not len(a):
        return np.arange(1, count + 1, dtype=np.int32)
    from scipy.sparse import coo_array, csgraph

    graph = coo_array((np.ones(len(a), bool), (a, b)), shape=(count, count))
    return csgraph.connected_components(graph, directed=False)[1] + 1


def _without_slivers(
    group: NDArray[np.int32], size: NDArray[Any], seen: NDArray[Any], links: Links
) -> NDArray[np.int32]:
    """Judged on groups, since a sliver can match other slivers, or fragments that hold no voxels."""
    sizes = _sums(group, size)
    most = np.zeros(len(sizes), seen.dtype)
    np.maximum.at(most, group, seen)
    sliver = sizes < SLIVER * most
    real = ~sliver & (sizes > 0)
    a, b = group[links.a], group[links.b]
    offers = np.flatnonzero((sliver[a] & real[b]) | (real[a] & sliver[b]))
    a, b = a[offers].astype(np.int64), b[offers].astype(np.int64)
    keys = np.where(sliver[a], a * len(sizes) + b, b * len(sizes) + a)
    keys, pair = np.unique(keys, return_inverse=True)
    slivers, hosts = np.divmod(keys, len(sizes))
    order = np.lexsort((-np.bincount(pair, links.overlap[offers]), slivers))
    best = order[np.unique(slivers[order], return_index=True)[1]]
    moved = np.arange(len(sizes), dtype=np.int32) * real
    moved[slivers[best]] = hosts[best]
    return moved[group]


def _sums(group: NDArray[np.int32], size: NDArray[Any]) -> NDArray[np.int64]:
    return np.bincount(group, size, 1).astype(np.int64)
