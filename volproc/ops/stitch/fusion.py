"""Join tiles into one volume."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from volproc import checks
from volproc.algorithms.stitching.blending import BLENDS, blend_tiles
from volproc.errors import InputError
from volproc.graph.block import Block
from volproc.graph.grid import Grid, default_block
from volproc.graph.stage import BlockFunction, Stage
from volproc.graph.volume import Volume
from volproc.ops.stitch.arrangement import Arrangement
from volproc.ops.stitch.layout import Layout, TilePlacement
from volproc.ops.stitch.opening import as_tiles
from volproc.ops.stitch.reading import TileReader
from volproc.ops.stitch.registration import Registration
from volproc.ops.stitch.tiles import Tiles
from volproc.ops.volume_operation import VolumeOperation
from volproc.storage.meta import Meta
from volproc.storage.options import Storage

_MOST_BLOCKS = 10**7
_BLOCK_VOXELS, _LARGEST_BLOCK = 2**21, 2**23


def fuse(
    tiles: Any,
    out: str | os.PathLike[str],
    *,
    layout: Layout | str | os.PathLike[str] | None = None,
    level: int = 0,
    blend: str = "feather",
    storage: Storage | None = None,
) -> Volume:
    """Join tiles into one volume that holds them all, with every channel and time point.

    Parameters
    ----------
    tiles
        From `vp.open_tiles`, or what that takes.
    layout
        From `vp.register`, or the path of its file. Without it, the stage positions are used.
    level
        The level of the tiles that is fused, whichever was registered.
    blend
        Where tiles overlap: "feather" fades from one to the next, "max" takes the brightest, and
        "nearest" the tile in which the voxel lies deepest. Labels are never feathered or interpolated.
    """
    checks.one_of("blend", blend, BLENDS)
    if layout is not None and not isinstance(layout, Layout):
        layout = Layout(layout)
    tiles = as_tiles(tiles, placed=layout is None)
    if layout is None and tiles.stage is None:
        raise InputError(
            "the overlap of these tiles is not known: give overlap=, or a layout= from vp.register"
        )
    return _Fusion(tiles, out, layout, level, blend, storage).result()


class _Fusion(VolumeOperation):
    name = "fuse"

    def __init__(
        self,
        tiles: Tiles,
        out: str | os.PathLike[str],
        layout: Layout | None,
        level: int,
        blend: str,
        storage: Storage | None,
    ) -> None:
        super().__init__(out, storage, {**tiles.inputs(), "layout": layout})
        self.tiles, self.layout, self.level, self._asked = tiles, layout, tiles.level(level), blend
        self.blend = "nearest" if tiles.meta.is_labels and blend == "feather" else blend
        self._planned: TilePlacement | None = None
        self._arranged: tuple[TilePlacement | None, Arrangement] | None = None
        if layout is not None and isinstance(layout.operation, Registration):
            self._planned = layout.operation.estimate()

    def shape_is_known(self) -> bool:
        return super().shape_is_known() and (self.layout is None or self.layout.ready())

    def arrangement(self) -> Arrangement:
        placement = self.layout.placement() if self.layout and self.layout.ready() else self._planned
        if self._arranged is None or self._arranged[0] is not placement:
            self._arranged = placement, Arrangement(self.tiles, self.level, placement)
        return self._arranged[1]

    def grid(self) -> Grid:
        meta = self.arrangement().meta
        step = self.output.step(meta) or _step_for(meta)
        grid = Grid.over(meta, default_block(meta, None, step, _BLOCK_VOXELS // meta.n_channels))
        if grid.count > _MOST_BLOCKS:
            raise InputError(
                f"the tiles span {meta.spatial_shape} voxels, over the limit of {_MOST_BLOCKS:,} blocks; "
                "check the positions' unit and the voxel size"
            )
        return grid

    def levels(self) -> list[Meta]:
        return [self.output.fit(self.arrangement().meta, self.grid().block)]

    def stages(self) -> list[Stage]:
        return [_Fuse(self)]

    def notes(self) -> list[str]:
        notes, meta = super().notes(), self.tiles.meta
        if meta.is_labels and meta.labels is None and self._asked != "nearest":
            notes.append(
                f"the tiles are {meta.dtype}, so they are taken for labels, which get blend {self.blend} and "
                "no interpolation; open them with labels=False if they are images"
            )
        elif self.blend != self._asked:
            notes.append("the tiles are labels, so they get blend nearest: feathering would invent ids")
        return notes

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_arranged": None}


def _step_for(meta: Meta) -> tuple[int, ...]:
    """Blocks shaped like the tiles' chunks, which they cut anywhere, so that few are decoded many times."""
    chunks = np.array(meta.chunks or (32,) * len(meta.spatial_shape))
    step = np.clip(2 ** np.ceil(np.log2(chunks)).astype(int), 8, 2048)
    while step.prod() * meta.n_channels > _LARGEST_BLOCK and step.max() > 32:
        step[step.argmax()] //= 2
    return tuple(step.tolist())


class _Fuse(Stage):
    reads_anywhere = True

    def __init__(self, operation: _Fusion) -> None:
        self.arrangement, self.level = operation.arrangement(), operation.level
        self.tiles, self.layout, self.blend = operation.tiles, operation.layout, operation.blend
        super().__init__(name="fuse", outputs=[operation.volume()], grid=operation.grid())

    def recipe(self) -> dict[str, Any]:
        meta = self.arrangement.meta
        return {
            "tiles": self.level.volumes,
            "level": self.level.number,
            "layout": self.layout,
            "positions": [tile.position.tolist() for tile in self.arrangement.placed],
            "voxel_size": meta.voxel_size,
            "translation": meta.translation,
            "unit": meta.unit,
            "blend": self.blend,
        }

    def detail(self) -> str:
        return f"{len(self.tiles):,} tiles, {self.blend}" + ", at stage positions" * (self.layout is None)

    def memory(self) -> int:
        return math.prod(self.grid.block) * (48 + 24 * self.tiles.meta.n_channels)

    def wanted(self) -> NDArray[np.bool_]:
        wanted, block = np.zeros(self.grid.counts, bool), self.grid.block
        for first, last in zip(
            self.arrangement.begin // block, -(-self.arrangement.end // block), strict=True
        ):
            wanted[(..., *map(slice, first, last))] = True
        return wanted.ravel()

    def setup(self) -> Iterator[BlockFunction]:
        arrangement, meta, reader = self.arrangement, self.arrangement.meta, TileReader(self.level.volumes)

        def blend(block: Block) -> None:
            roi = block.write_roi
            touching = np.flatnonzero(((arrangement.begin < roi.end) & (arrangement.end > roi.begin)).all(1))
            parts = ((arrangement.placed[i], partial(reader.read, i, block.time)) for i in touching.tolist())
            out = np.zeros((meta.n_channels, *roi.shape), meta.dtype)
            blend_tiles(parts, np.array(roi.begin), out, self.blend, labels=meta.is_labels)
            block.write(self.outputs[0], out)

        yield blend
