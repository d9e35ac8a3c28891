"""Blending placed tiles into the voxels of the fused volume.

Each voxel is computed from its own index alone, so that the result is the same, bit for bit, for any block.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from volproc.algorithms.casting import cast_exactly
from volproc.algorithms.stitching.sampling import Array, along, sample_lattice
from volproc.algorithms.stitching.warping import (
    FieldSampler,
    as_3d,
    displacements_at,
    node_points,
    nodes_per_voxel,
)

BLENDS = ("feather", "max", "nearest")
_SNAP_DISTANCE = 2e-3  # a position this near to a whole voxel is taken as whole
_INVERSION_STEPS = 20
_INVERSION_TOLERANCE = 0.01  # voxels

ReadBox = Callable[[Array, Array], Array]  # (begin, end) in a tile -> its voxels, with the channels first


@dataclass(frozen=True, eq=False)  # hashed by identity, for the cache of inverse meshes
class Warp:
    """A tile's mesh, applied to the level that is fused.

    The mesh and `shape` count voxels of level 0. Voxel p of the level lies at `p * factor + offset` there.
    """

    mesh: Array
    shape: Array
    factor: Array
    offset: Array

    def face_displacements(self) -> tuple[Array, Array]:
        """Return the level's lowest displacement on each low face, and its highest on each high face."""
        low = [component.take(0, axis).min() for axis, component in enumerate(self.mesh)]
        high = [component.take(-1, axis).max() for axis, component in enumerate(self.mesh)]
        return low / self.factor, high / self.factor

    def sampler(self, coordinates: list[Array], faces: Array) -> FieldSampler:
        """Return a sampler that leads back into the tile from a lattice of warped `coordinates`."""
        inverse, margin, scale = _invert(self)
        origin = self.offset + margin
        node_coordinates = [
            (vector * self.factor[axis] + origin[axis]) * scale[axis]
            for axis, vector in enumerate(coordinates)
        ]
        return FieldSampler(inverse, node_coordinates, coordinates, faces)


@functools.lru_cache(64)
def _invert(warp: Warp) -> tuple[Array, Array, Array]:
    """Return the inverse mesh, the margin by which it is wider than the tile, and its nodes per voxel.

    The inverse is twice as fine as the mesh, and is found by fixed-point iteration.
    """
    margin = np.ceil(np.abs(warp.mesh).reshape(len(warp.mesh), -1).max(1))
    shape = warp.shape + 2 * margin
    counts = 2 * np.array(warp.mesh.shape[1:]) + 1
    points = node_points(shape, counts) - margin
    way_back = np.zeros_like(points)
    for _ in range(_INVERSION_STEPS):
        previous = way_back
        way_back = -displacements_at(warp.mesh, warp.shape, points + previous)
        if np.abs(way_back - previous).max() < _INVERSION_TOLERANCE:
            break
    inverse = (way_back / warp.factor).T.reshape(-1, *counts).astype(np.float32, order="C")
    return inverse, margin, nodes_per_voxel(shape, counts)


@dataclass(frozen=True)
class PlacedTile:
    """A tile whose first voxel, before any warp, lies at `position` in the fused volume."""

    shape: Array
    position: Array
    warp: Warp | None = None

    def bounds(self) -> tuple[Array, Array]:
        """Return the begin and the end of the fused voxels whose centres may lie in the tile."""
        low = self.position
        high = self.position + self.shape
        if self.warp is not None:
            low_displacement, high_displacement = self.warp.face_displacements()
            low = low + low_displacement
            high = high + high_displacement
        return np.ceil(low - 0.5).astype(int), np.ceil(high - 0.5).astype(int)


def align_to_voxels(positions: Array) -> tuple[Array, Array]:
    """Return the origin from which the most tiles lie at whole voxels, and the positions from there."""
    origin = np.zeros(positions.shape[1])
    for axis, coordinates in enumerate(positions.T):
        # Each coordinate's fraction of a voxel, counted in snap distances.
        fractions = np.round((coordinates - coordinates[0]) / _SNAP_DISTANCE) % round(1 / _SNAP_DISTANCE)
        _, first_tiles, counts = np.unique(fractions, return_index=True, return_counts=True)
        origin[axis] = coordinates[first_tiles[counts.argmax()]]
    relative = positions - origin
    rounded = np.round(relative)
    return origin, np.where(np.abs(relative - rounded) < _SNAP_DISTANCE, rounded, relative)


def blend_tiles(
    tiles: Iterable[tuple[PlacedTile, ReadBox]], begin: Array, out: Array, blend: str, *, labels: bool
) -> None:
    """Fill `out` with the fused voxels from `begin` on. It must hold zeros, and have the channels first.

    A tile's weight falls linearly from its middle to each face. The blend "feather" gives the weighted mean,
    "max" the highest value, and "nearest" the nearest voxel of the tile with the highest weight. Labels are
    never interpolated.
    """
    interpolate = not (labels or blend == "nearest" or out.dtype.kind == "b")
    float_type = np.result_type(out.dtype, np.float32)
    needs_floats = interpolate or blend == "feather"
    fused = np.zeros(out.shape, float_type) if needs_floats else out
    fused_weights = np.zeros(out.shape[1:], np.float32)  # the sum so far for "feather", and else the highest
    end = begin + fused_weights.shape

    for tile, read in tiles:
        tile_begin, tile_end = tile.bounds()
        part_begin = np.maximum(tile_begin, begin)
        part_end = np.minimum(tile_end, end)
        values, weights = _sample_tile(tile, read, part_begin, part_end, float_type if interpolate else None)
        if blend == "feather":
            _add_to_mean(fused, fused_weights, part_begin - begin, values, weights)
            continue
        box = tuple(map(slice, part_begin - begin, part_end - begin))
        old_values = fused[(slice(None), *box)]
        old_weights = fused_weights[box]
        if blend == "nearest":
            wins = weights > old_weights
        else:
            wins = (weights > 0) & ((old_weights == 0) | (values > old_values))
        np.copyto(old_values, values, where=wins)
        np.maximum(old_weights, weights, out=old_weights)

    if needs_floats:
        if out.dtype.kind != "f":
            np.rint(fused, out=fused)
        out[...] = fused


def _sample_tile(
    tile: PlacedTile, read: ReadBox, begin: Array, end: Array, float_type: np.dtype[Any] | None
) -> tuple[Array, Array]:
    """Return a tile's values and weights at the fused voxels from `begin` to `end`.

    The values are interpolated as `float_type`. If that is None, they are those of the nearest voxels.
    """
    ndim = len(begin)
    coordinates = [np.arange(begin[axis], end[axis]) - tile.position[axis] for axis in range(ndim)]
    # The nudge gives a voxel that lies exactly on a face to the tile that begins there.
    faces = np.array([np.full(ndim, -0.5 - 1e-6), tile.shape - 0.5])

    if tile.warp is not None:
        sampler = tile.warp.sampler(coordinates, faces)
        data, data_begin = _read_around(tile, read, *sampler.bounds(), float_type)
        if float_type is None:
            return sampler.nearest(data, data_begin)
        return sampler.linear(data, data_begin)

    weights = _depths(coordinates, faces)
    if float_type is None:
        shape = end - begin
        data_begin = np.floor(begin - tile.position + 0.5).astype(int).clip(0, tile.shape - shape)
        return read(data_begin, data_begin + shape), weights
    data, data_begin = _read_around(tile, read, begin - tile.position, end - 1 - tile.position, float_type)
    return sample_lattice(data, coordinates, data_begin), weights


def _depths(coordinates: list[Array], faces: Array) -> Array:
    """Return, for each point of a lattice, the product over the axes of its distance to the nearer face."""
    low, high = faces
    ramps = []
    for axis, vector in enumerate(coordinates):
        ramp = np.minimum(vector - low[axis], high[axis] - vector).astype(np.float32)
        ramps.append(along(ramp, axis, len(coordinates)))
    return functools.reduce(np.multiply, ramps)


def _read_around(
    tile: PlacedTile, read: ReadBox, low: Array, high: Array, float_type: np.dtype[Any] | None
) -> tuple[Array, Array]:
    """Return the tile's voxels around the coordinates from `low` to `high`, and where those voxels begin."""
    begin = np.floor(low).astype(int).clip(0, tile.shape - 1)
    last = np.ceil(high).astype(int).clip(0, tile.shape - 1)
    data = read(begin, last + 1)
    if float_type is None:
        return data, begin
    if data.itemsize == 8:  # a float may be unable to hold a 64-bit integer
        return cast_exactly(data, float_type), begin
    return data.astype(float_type), begin


def _add_to_mean(means: Array, total_weights: Array, begin: Array, values: Array, weights: Array) -> None:
    """Add one tile to a weighted running mean, in place. The tile's voxels lie from `begin` on."""
    from volproc.algorithms.stitching.kernels import add_to_mean

    begin_3d = np.array([0, *begin][-3:])
    values = np.ascontiguousarray(values, means.dtype)
    add_to_mean(as_3d(means, 1), as_3d(total_weights), begin_3d, as_3d(values, 1), as_3d(weights))
