"""Tiles on the grid of the fused volume."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from volproc.algorithms.stitching.blending import Placed, Warp, on_common_grid
from volproc.errors import InputError
from volproc.ops.stitch.layout import TilePlacement
from volproc.ops.stitch.tiles import TileLevel, Tiles


class Arrangement:
    """One level of the tiles, placed by a layout or else by the stage, and the volume that holds them all."""

    def __init__(self, tiles: Tiles, level: TileLevel, placement: TilePlacement | None) -> None:
        meta, size = level.volumes[0].meta, np.array(tiles.voxel_size)
        meshes = [None] * len(tiles) if placement is None else placement.meshes
        if placement is not None:
            order = _rows_for(tiles, placement)
            positions, meshes = placement.positions[order] / placement.voxel_size, [meshes[i] for i in order]
            if not tiles.meta.calibrated:
                size = placement.voxel_size
                meta = replace(
                    meta, unit=placement.unit, calibrated=bool(placement.unit or (size != 1).any())
                )
        else:
            assert tiles.stage is not None
            positions = tiles.stage
        origin, positions = on_common_grid((positions + level.offsets) / level.factor)
        columns = zip(meshes, tiles.shapes, level.offsets, strict=True)
        warps = [None if mesh is None else Warp(mesh, n, level.factor, offset) for mesh, n, offset in columns]
        placed = list(map(Placed, level.shapes, positions, warps))
        boxes = np.array([tile.box() for tile in placed])
        first = boxes[:, 0].min(0)
        self.placed = [replace(tile, position=tile.position - first) for tile in placed]
        self.begin, self.end = boxes[:, 0] - first, boxes[:, 1] - first
        self.meta = replace(
            meta.with_spatial_shape(self.end.max(0)),
            voxel_size=tuple((size * level.factor).tolist()),
            translation=tuple(((origin + first) * level.factor * size).tolist()),
            shards=None,
        )


def _rows_for(tiles: Tiles, placement: TilePlacement) -> list[int]:
    """For each tile, its row in the layout: by path or name if those are the layout's, and else by order."""
    if placement.shapes.shape != tiles.shapes.shape:
        raise InputError(
            f"the layout has {len(placement.paths)} tiles with the axes {placement.axes}, "
            f"but here are {len(tiles)} with {tiles.meta.spatial_axes}"
        )
    ours, theirs = [volume.path or "" for volume in tiles], [path or "" for path in placement.paths]
    order = (
        _permutation(ours, theirs)
        or _permutation([*map(os.path.basename, ours)], [*map(os.path.basename, theirs)])
        or _by_stage(tiles, placement)
        or list(range(len(tiles)))
    )
    for index in np.flatnonzero((placement.shapes[order] != tiles.shapes).any(1))[:1]:
        raise InputError(
            f"{tiles.name(index)} has shape {tuple(tiles.shapes[index].tolist())}, but in the layout "
            f"{tuple(placement.shapes[order[index]].tolist())}; to fuse a coarser level, give level="
        )
    return order


def _by_stage(tiles: Tiles, placement: TilePlacement) -> list[int] | None:
    """Another channel's files may be listed in another order, with the same stage positions."""
    if tiles.stage is None:
        return None
    both = tiles.stage, placement.stage / placement.voxel_size
    return _permutation(*([*map(tuple, (stage - stage.min(0)).round(2).tolist())] for stage in both))


def _permutation(ours: Sequence[object], theirs: Sequence[object]) -> list[int] | None:
    rows = {key: row for row, key in enumerate(theirs)}
    return [rows[key] for key in ours] if len(rows) == len(ours) and rows.keys() == set(ours) else None
