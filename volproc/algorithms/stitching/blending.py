"""Placed tiles, and their blend on the voxels of the fused volume.

Each voxel is computed from its own index alone, so that no block size changes a bit of it.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from volproc.algorithms.casting import cast_exactly
from volproc.algorithms.stitching.mesh import displacement, in_nodes, node_points
from volproc.algorithms.stitching.sampling import Array, along, sample_lattice
from volproc.algorithms.stitching.warping import Lookup

BLENDS = ("feather", "max", "nearest")
_WHOLE = 2e-3  # a position this near to a whole voxel is taken as whole
Reader = Callable[[Array, Array], Array]  # from a tile's `begin` and `end` to its voxels, channels first


@dataclass(frozen=True, eq=False)
class Warp:
    """A mesh over a tile of `shape`, for a level whose voxel p is that tile's `p * factor + offset`."""

    mesh: Array
    shape: Array
    factor: Array
    offset: Array

    def reach(self) -> tuple[Array, Array]:
        """How far the level's near faces move at least, and its far faces at most."""
        near = [part.take(0, axis).min() for axis, part in enumerate(self.mesh)]
        far = [part.take(-1, axis).max() for axis, part in enumerate(self.mesh)]
        return near / self.factor, far / self.factor

    def undo(self, placed: list[Array], box: Array) -> Lookup:
        """The way back into the tile from a lattice of warped coordinates."""
        inverse, margin, steps = _inverse(self)
        spans = zip(placed, self.factor, self.offset + margin, steps, strict=True)
        return Lookup(
            inverse, [(at * factor + offset) * step for at, factor, offset, step in spans], placed, box
        )


@functools.lru_cache(64)
def _inverse(warp: Warp) -> tuple[Array, Array, Array]:
    """The inverse mesh, twice as fine and wider by a margin; that margin; and its nodes per voxel."""
    margin = np.ceil(np.abs(warp.mesh).reshape(len(warp.mesh), -1).max(1))
    shape, counts = warp.shape + 2 * margin, 2 * np.array(warp.mesh.shape[1:]) + 1
    points = node_points(shape, counts) - margin
    back = np.zeros_like(points)
    for _ in range(20):
        before, back = back, -displacement(warp.mesh, warp.shape, points + back)
        if np.abs(back - before).max() < 0.01:
            break
    inverse = (back / warp.factor).T.reshape(-1, *counts).astype(np.float32, order="C")
    return inverse, margin, in_nodes(shape, counts)


@dataclass(frozen=True)
class Placed:
    """A tile of `shape` whose first voxel, before any warp, lies at `position` in the fused volume."""

    shape: Array
    position: Array
    warp: Warp | None = None

    def box(self) -> tuple[Array, Array]:
        """The fused voxels whose centres may lie in the tile."""
        near, far = self.warp.reach() if self.warp else (0, 0)
        ends = np.ceil([self.position + near - 0.5, self.position + self.shape + far - 0.5]).astype(int)
        return ends[0], ends[1]


def on_common_grid(positions: Array) -> tuple[Array, Array]:
    """An origin from which as many tiles as possible lie at whole voxels, and the positions from there."""
    origin = np.zeros(positions.shape[1])
    for axis, along_axis in enumerate(positions.T):
        phases = np.round((along_axis - along_axis[0]) / _WHOLE) % round(1 / _WHOLE)
        _, firsts, counts = np.unique(phases, return_index=True, return_counts=True)
        origin[axis] = along_axis[firsts[counts.argmax()]]
    moved = positions - origin
    return origin, np.where(np.abs(moved - np.round(moved)) < _WHOLE, np.round(moved), moved)


def blend_tiles(
    tiles: Iterable[tuple[Placed, Reader]], begin: Array, out: Array, blend: str, *, labels: bool
) -> None:
    """Fill `out`, zeros with the channels first, with the fused voxels from `begin` on.

    A tile's weight falls linearly from its middle to each face. `feather` gives the weighted mean,
    and `nearest` the heaviest tile's nearest voxel. Labels are never interpolated.
    """
    exact = labels or blend == "nearest" or out.dtype.kind == "b"
    working = np.result_type(out.dtype, np.float32)
    fused = out if exact and blend != "feather" else np.zeros(out.shape, working)
    total = np.zeros(out.shape[1:], np.float32)
    for tile, read in tiles:
        first, last = tile.box()
        first, last = np.maximum(first, begin), np.minimum(last, begin + total.shape)
        values, weight = _sample(tile, read, first, last, None if exact else working)
        region = tuple(map(slice, first - begin, last - begin))
        so_far, seen = fused[(slice(None), *region)], total[region]
        if blend == "feather":
            _average(so_far, seen, values, weight)
        else:
            better = weight > seen if blend == "nearest" else (weight > 0) & ((seen == 0) | (values > so_far))
            np.copyto(so_far, values, where=better)
            np.maximum(seen, weight, out=seen)
    if fused is not out:
        out[...] = fused if out.dtype.kind == "f" else np.rint(fused, out=fused)


def _sample(
    tile: Placed, read: Reader, first: Array, last: Array, dtype: np.dtype[Any] | None
) -> tuple[Array, Array]:
    """The tile's values and weights on a box of fused voxels: interpolated as `dtype`, else the nearest."""
    at = [np.arange(b, e) - p for b, e, p in zip(first, last, tile.position, strict=True)]
    # The nudge gives a voxel exactly on a face to the tile that begins there.
    box = np.array([np.full(len(at), -0.5 - 1e-6), tile.shape - 0.5])
    if tile.warp is not None:
        lookup = tile.warp.undo(at, box)
        data, begin = _read(tile, read, *lookup.bounds(), dtype)
        return lookup.nearest(data, begin) if dtype is None else lookup.linear(data, begin)
    ramps = [
        np.minimum(own - low, high - own).astype(np.float32) for own, low, high in zip(at, *box, strict=True)
    ]
    weight = functools.reduce(np.multiply, [along(ramp, axis, len(at)) for axis, ramp in enumerate(ramps)])
    if dtype is None:
        begin = np.floor(first - tile.position + 0.5).astype(int).clip(0, tile.shape - (last - first))
        return read(begin, begin + last - first), weight
    data, begin = _read(tile, read, first - tile.position, last - 1 - tile.position, dtype)
    return sample_lattice(data, at, begin), weight


def _read(
    tile: Placed, read: Reader, low: Array, high: Array, dtype: np.dtype[Any] | None
) -> tuple[Array, Array]:
    """The tile's voxels around the coordinates from `low` to `high`, and where they begin."""
    begin, last = np.array([np.floor(low), np.ceil(high)], int).clip(0, tile.shape - 1)
    data = read(begin, last + 1)
    if dtype is not None:
        data = cast_exactly(data, dtype) if data.itemsize == 8 else data.astype(dtype)
    return data, begin


def _average(mean: Array, total: Array, values: Array, weight: Array) -> None:
    """A running mean, which unlike a sum gives back exactly the value on which all tiles agree."""
    alone = total == 0
    total += weight
    if (shared := ~alone & (weight > 0)).any():
        spans = (np.flatnonzero(shared.any(tuple({*range(total.ndim)} - {a}))) for a in range(total.ndim))
        box = (..., *(slice(span[0], span[-1] + 1) for span in spans))
        with np.errstate(invalid="ignore"):
            step = (values[box] - mean[box]) * (weight[box] / total[box])
        np.add(mean[box], step, out=mean[box], where=shared[box] & (values[box] != mean[box]))
    np.copyto(mean, values, where=alone & (weight > 0))
