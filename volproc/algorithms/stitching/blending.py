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
from volproc.algorithms.stitching.sampling import Array, along, sample_lattice, sample_points

BLENDS = ("feather", "max", "nearest")
_WHOLE = 2e-3  # a position this near to a whole voxel is taken as whole
Reader = Callable[[Array, Array], Array]  # from a tile's `begin` and `end` to its voxels, channels first


@dataclass(frozen=True)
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

    def undo(self, placed: list[Array]) -> Array:
        """The (ndim, ...) displacements that lead back from a lattice of warped coordinates."""
        inverse, margin, steps = self._inverse
        spans = zip(placed, self.factor, self.offset + margin, steps, strict=True)
        return sample_lattice(inverse, [(at * factor + offset) * step for at, factor, offset, step in spans])

    @functools.cached_property
    def _inverse(self) -> tuple[Array, Array, Array]:
        """The inverse mesh, twice as fine and wider by a margin; that margin; and its nodes per voxel."""
        margin = np.ceil(np.abs(self.mesh).reshape(len(self.mesh), -1).max(1))
        shape, counts = self.shape + 2 * margin, 2 * np.array(self.mesh.shape[1:]) + 1
        points = node_points(shape, counts) - margin
        back = np.zeros_like(points)
        for _ in range(20):
            before, back = back, -displacement(self.mesh, self.shape, points + back)
            if np.abs(back - before).max() < 0.01:
                break
        inverse = (back / self.factor).T.reshape(-1, *counts).astype(np.float32, order="C")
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
        at = _coordinates(tile, first, last)
        weight = _weight(at, tile.shape)
        if not weight.any():
            continue
        values = _sample(tile, read, at, None if exact else working)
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


def _coordinates(tile: Placed, first: Array, last: Array) -> list[Array]:
    """For each axis, where in the tile the fused voxels lie, as an array that broadcasts over them."""
    vectors = [np.arange(b, e) - p for b, e, p in zip(first, last, tile.position, strict=True)]
    at = [along(vector, axis, len(vectors)) for axis, vector in enumerate(vectors)]
    if tile.warp is None:
        return at
    return [back + own.astype(np.float32) for back, own in zip(tile.warp.undo(vectors), at, strict=True)]


def _weight(at: list[Array], shape: Array) -> Array:
    ramps = []
    for coordinate, n in zip(at, shape.tolist(), strict=True):
        # The nudge gives a voxel exactly on a face to the tile that begins there.
        ramp = np.minimum(coordinate + 0.5 + 1e-6, n - 0.5 - coordinate).astype(np.float32, copy=False)
        ramps.append(np.maximum(ramp, 0, out=ramp))
    return functools.reduce(np.multiply, ramps)


def _sample(tile: Placed, read: Reader, at: list[Array], dtype: np.dtype[Any] | None) -> Array:
    """The tile's values at `at`: interpolated as `dtype`, or else those of the nearest voxels."""
    if dtype is None:
        at = [np.floor(coordinate + 0.5) for coordinate in at]
    at = [coordinate.clip(0, n - 1) for coordinate, n in zip(at, tile.shape.tolist(), strict=True)]
    begin = np.array([int(coordinate.min()) for coordinate in at])
    data = read(begin, np.array([int(np.ceil(coordinate.max())) + 1 for coordinate in at]))
    if dtype is not None:
        data = cast_exactly(data, dtype) if data.itemsize == 8 else data.astype(dtype)
    if tile.warp is None:
        return data if dtype is None else sample_lattice(data, [part.ravel() for part in at], begin)
    if dtype is None:
        return data[(slice(None), *(part.astype(np.intp) - b for part, b in zip(at, begin, strict=True)))]
    return np.stack([sample_points(channel, at, begin) for channel in data])


def _average(mean: Array, total: Array, values: Array, weight: Array) -> None:
    """A running mean, which unlike a sum gives back exactly the value on which all tiles agree."""
    alone = total == 0
    total += weight
    if not alone.all():
        shared = ~alone & (weight > 0) & (values != mean)
        share = np.divide(weight, total, out=np.zeros_like(weight), where=~alone)
        np.add(mean, (values - mean) * share, out=mean, where=shared)
    np.copyto(mean, values, where=alone & (weight > 0))
