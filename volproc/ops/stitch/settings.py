"""What the stages of a registration share: the checked options, the level that is read, and the pairs."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from volproc import checks
from volproc.algorithms.stitching.overlaps import overlap_shapes, overlapping_pairs
from volproc.algorithms.stitching.sampling import MAX_OVERLAP_VOXELS, Array, choose_bins
from volproc.algorithms.stitching.warping import node_counts
from volproc.errors import InputError
from volproc.graph.opening import open
from volproc.graph.volume import Volume
from volproc.ops.stitch.tiles import MAX_READ_VOXELS, TileLevel, TileReader, Tiles

if TYPE_CHECKING:
    from volproc.algorithms.stitching.pairs import LazyTile

_MAX_PARTNERS = 200  # tiles that the average tile overlaps
_PATCHES_PER_TILE = 2**13  # at most about this many would cover a whole tile, with the default stride

# Estimates of memory.
_BYTES_PER_OVERLAP_VOXEL = 80
_BYTES_PER_READ_VOXEL = 12


@dataclass(frozen=True)
class RegistrationSettings:
    """The tiles and the options of one registration. Lengths are voxels of level 0, one for each axis."""

    tiles: Tiles
    pairs: Array  # (k, 2): the tiles that overlap, or would if the stage's axes turn out to be swapped
    level: TileLevel  # the level that is read
    volumes: list[Volume]  # each tile at that level, with only the channel and time point that are compared
    max_shift: Array  # how far two neighbours may be from their stage positions
    stride: Array  # the distance between patches
    tolerance: Array  # how far a link may disagree with the others

    @property
    def node_spacing(self) -> Array:
        """The distance between the nodes of a mesh."""
        return 2 * self.stride

    def count_nodes(self) -> int:
        """Return the number of nodes in the meshes of all tiles."""
        return int(node_counts(self.tiles.shapes, self.node_spacing).prod(1).sum())

    def memory_for_a_pair(self) -> int:
        """Return an estimate of the bytes that a worker needs to measure one pair of tiles."""
        largest_tile = int(self.level.shapes.prod(1).max())
        for_matching = _BYTES_PER_OVERLAP_VOXEL * min(largest_tile, MAX_OVERLAP_VOXELS)
        for_reading = _BYTES_PER_READ_VOXEL * min(largest_tile, MAX_READ_VOXELS)
        return for_matching + for_reading

    def lazy_tiles(self) -> list[LazyTile]:
        """Return the tiles for one worker to measure, at the level that is read."""
        from volproc.algorithms.stitching.pairs import LazyTile

        reader = TileReader(self.volumes)
        voxel_size = self.level.factor * self.tiles.voxel_size
        time = 0  # `volumes` have only one time point
        return [
            LazyTile(shape, voxel_size, functools.partial(reader.read_binned, index, time))
            for index, shape in enumerate(self.level.shapes)
        ]

    def recipe(self) -> dict[str, Any]:
        """Return the recipe of whichever stage comes first. The later stages are redone whenever it is."""
        tiles = self.tiles
        positions = tiles.positions if tiles.grid_indices is None else tiles.grid_indices
        return {
            "tiles": self.volumes,
            "paths": [volume.path.rpartition("/")[2] if volume.path else None for volume in tiles],
            "stage positions": positions.tolist(),
            "level": self.level.number,
            "max_shift": self.max_shift.tolist(),
        }


def choose_settings(
    tiles: Tiles, level: int | None, channel: int | str, time: int, max_shift: Any, stride: Any
) -> RegistrationSettings:
    """Check the options of `register`, and fill in the defaults of those that are None."""
    axes = tiles.meta.spatial_axes
    usual_shape = np.median(tiles.shapes, axis=0).astype(int)
    pairs = _find_pairs(tiles)
    read_level = _default_level(tiles, pairs) if level is None else tiles.level(level)
    if max_shift is None:
        max_shift = _default_max_shift(usual_shape)
    if stride is None:
        stride = _default_stride(usual_shape, np.array(tiles.voxel_size), read_level.factor)
    # Distortion and a rotated camera keep a loop of large tiles from closing to better than 1% of a tile.
    tolerance = np.maximum(np.maximum(3, 1.5 * read_level.factor), 0.01 * usual_shape)
    return RegistrationSettings(
        tiles=tiles,
        pairs=pairs,
        level=read_level,
        volumes=[open(volume, channel=channel, time=time) for volume in read_level.volumes],
        max_shift=np.array(checks.per_axis("max_shift", max_shift, axes, "a tile")),
        stride=np.array(checks.per_axis("stride", stride, axes, "a tile", minimum=4)),
        tolerance=tolerance,
    )


def _find_pairs(tiles: Tiles) -> Array:
    """Return the pairs of tiles that overlap, or that touch on a grid whose overlap is not known."""
    if tiles.grid_indices is not None:
        # Boxes that are 2 apart and 3 wide overlap exactly their neighbours on the grid.
        begin = 2 * tiles.grid_indices
        end = begin + 3
    else:
        assert tiles.stage_positions is not None
        begin = tiles.stage_positions
        end = begin + tiles.shapes
    pairs = overlapping_pairs(begin, end, _MAX_PARTNERS * len(tiles) // 2)
    if pairs is None:
        raise InputError(
            f"each tile overlaps more than {_MAX_PARTNERS} others, which is the limit; "
            "check the positions' unit and voxel_size="
        )
    if tiles.orientation_is_unsure:  # a flip leaves the same tiles overlapping, but a swap may not
        swapped = tiles.reoriented("", swap=True)
        more = overlapping_pairs(swapped, swapped + tiles.shapes, _MAX_PARTNERS * len(tiles) // 2)
        if more is not None:
            pairs = np.unique(np.concatenate([pairs, more]), axis=0)
    return pairs


def _default_level(tiles: Tiles, pairs: Array) -> TileLevel:
    """Return the coarsest level that loses nothing, given that a large overlap is binned anyway."""
    bins = choose_bins(_largest_overlap(tiles, pairs), np.array(tiles.voxel_size))
    level = tiles.level(0)
    if bins.max() == 1:
        return level
    while True:
        try:
            coarser = tiles.level(level.number + 1)
        except InputError:  # the tiles have no such level in common
            return level
        if (coarser.factor > bins + 0.1).any():
            return level
        level = coarser


def _largest_overlap(tiles: Tiles, pairs: Array) -> Array:
    """Return the shape of the largest overlap. If none is known, guess a tenth of a tile along x."""
    if tiles.stage_positions is None or len(pairs) == 0:
        shape = tiles.shapes[0].copy()
        shape[-1] = max(shape[-1] // 10, 1)
        return shape
    shapes = np.ceil(overlap_shapes(tiles.stage_positions, tiles.shapes, pairs)).astype(int)
    return shapes[shapes.prod(1).argmax()]


def _default_max_shift(shape: Array) -> Array:
    """Return 15% of a tile. A small tile gets 32 voxels, as long as that is at most 40% of it."""
    for_small_tiles = np.minimum(0.4 * shape, 32)
    return np.ceil(np.maximum(0.15 * shape, for_small_tiles))


def _default_stride(shape: Array, voxel_size: Array, level_factor: Array) -> Array:
    """Return 8 voxels in 3D and 12 in 2D, and a multiple of that for a large tile or a coarse level."""
    ndim = (shape > 1).sum()
    base_stride = 8 if ndim == 3 else 12
    bins = choose_bins(shape, voxel_size, _PATCHES_PER_TILE * base_stride**ndim)
    return np.round(base_stride * np.maximum(bins, level_factor))
