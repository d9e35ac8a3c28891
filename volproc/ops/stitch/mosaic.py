"""Placing tiles on the voxels of the fused volume."""

from __future__ import annotations

import os
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from volproc.algorithms.stitching.blending import PlacedTile, Warp, align_to_voxels
from volproc.algorithms.stitching.sampling import Array
from volproc.errors import InputError
from volproc.ops.stitch.layout_file import LayoutFile
from volproc.ops.stitch.tiles import TileLevel, Tiles
from volproc.storage.meta import Meta


@dataclass(frozen=True)
class Mosaic:
    """One level of the tiles, placed in the smallest volume that holds them all."""

    meta: Meta  # of the fused volume
    tiles: list[PlacedTile]
    begin: Array  # (tiles, ndim): the first fused voxel that each tile may touch
    end: Array  # (tiles, ndim): one past the last

    def tiles_touching(self, begin: Sequence[int], end: Sequence[int]) -> list[int]:
        """Return the indices of the tiles that touch a box of the fused volume."""
        touches = ((self.begin < end) & (self.end > begin)).all(1)
        return np.flatnonzero(touches).tolist()


def build_mosaic(tiles: Tiles, level: TileLevel, layout: LayoutFile | None) -> Mosaic:
    """Place one level of the tiles as `layout` says, or at their stage positions if it is None."""
    meta = level.volumes[0].meta
    voxel_size = np.array(tiles.voxel_size)
    warps: list[Warp | None] = [None] * len(tiles)
    if layout is None:
        assert tiles.stage_positions is not None
        positions = tiles.stage_positions
    else:
        rows = _rows_in_layout(tiles, layout)
        positions = layout.positions[rows] / layout.voxel_size
        for index, row in enumerate(rows):
            mesh = layout.meshes[row]
            if mesh is not None:
                warps[index] = Warp(mesh, tiles.shapes[index], level.factor, level.offsets[index])
        if not tiles.meta.calibrated:  # tiles with no voxel size of their own take the layout's
            voxel_size = layout.voxel_size
            calibrated = bool(layout.unit or (voxel_size != 1).any())
            meta = replace(meta, unit=layout.unit, calibrated=calibrated)

    origin, positions = align_to_voxels((positions + level.offsets) / level.factor)
    placed = list(map(PlacedTile, level.shapes, positions, warps))
    bounds = np.array([tile.bounds() for tile in placed])

    # Move the origin to the first voxel that any tile touches.
    corner = bounds[:, 0].min(0)
    placed = [replace(tile, position=tile.position - corner) for tile in placed]
    begin = bounds[:, 0] - corner
    end = bounds[:, 1] - corner
    meta = replace(
        meta.with_spatial_shape(end.max(0)),
        voxel_size=tuple((voxel_size * level.factor).tolist()),
        translation=tuple(((origin + corner) * level.factor * voxel_size).tolist()),
        shards=None,
    )
    return Mosaic(meta, placed, begin, end)


def _rows_in_layout(tiles: Tiles, layout: LayoutFile) -> list[int]:
    """Return each tile's row in the layout. Refuse tiles whose number or shapes are not the layout's."""
    if layout.shapes.shape != tiles.shapes.shape:
        raise InputError(
            f"the layout has {len(layout.paths)} tiles with the axes {layout.axes}, "
            f"but here are {len(tiles)} with {tiles.meta.spatial_axes}; register these tiles to another file"
        )
    rows = _match_rows(tiles, layout)
    differs = (layout.shapes[rows] != tiles.shapes).any(1)
    if differs.any():
        index = int(differs.argmax())
        raise InputError(
            f"{tiles.name(index)} has shape {tuple(tiles.shapes[index].tolist())}, but in the layout "
            f"{tuple(layout.shapes[rows[index]].tolist())}; to fuse a coarser level, give level="
        )
    return rows


def _match_rows(tiles: Tiles, layout: LayoutFile) -> list[int]:
    """Match the tiles to the layout's rows by path, else by name, else by stage position, else by order."""
    tile_paths = [volume.path or "" for volume in tiles]
    row_paths = [path or "" for path in layout.paths]
    rows = _permutation(tile_paths, row_paths)
    if rows is None:
        rows = _permutation(list(map(os.path.basename, tile_paths)), list(map(os.path.basename, row_paths)))
    if rows is None and tiles.stage_positions is not None:
        # Another channel's files may be listed in another order, with the same stage positions.
        row_positions = layout.stage_positions / layout.voxel_size
        rows = _permutation(_position_keys(tiles.stage_positions), _position_keys(row_positions))
    if rows is None:
        rows = list(range(len(tiles)))
    return rows


def _position_keys(positions: Array) -> list[tuple[float, ...]]:
    """Return positions in a form that can be compared: without their common offset, and rounded."""
    relative = positions - positions.min(0)
    return [tuple(position) for position in relative.round(2).tolist()]


def _permutation(tile_keys: Sequence[Hashable], row_keys: Sequence[Hashable]) -> list[int] | None:
    """Return the row that has each tile's key, or None unless the keys match one to one."""
    row_of_key = {key: row for row, key in enumerate(row_keys)}
    if len(row_of_key) != len(tile_keys) or row_of_key.keys() != set(tile_keys):
        return None
    return [row_of_key[key] for key in tile_keys]
