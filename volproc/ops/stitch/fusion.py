"""`fuse`: joining tiles into one volume."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from volproc import checks
from volproc.algorithms.stitching.blending import BLENDS, ReadBox, blend_tiles
from volproc.errors import InputError
from volproc.graph.block import Block
from volproc.graph.grid import MAX_BLOCKS, Grid, default_block
from volproc.graph.replay import as_begun
from volproc.graph.stage import BlockFunction, Stage
from volproc.graph.volume import Volume
from volproc.ops.stitch.layout import Layout
from volproc.ops.stitch.layout_file import LayoutFile
from volproc.ops.stitch.mosaic import Mosaic, build_mosaic
from volproc.ops.stitch.opening import as_tiles
from volproc.ops.stitch.registration import Registration
from volproc.ops.stitch.shading.correction import AUTO, Corrector, Shading
from volproc.ops.stitch.shading.stages import CompareOverlaps, FitFields, publish, sampled_pairs
from volproc.ops.stitch.tiles import TileLevel, TileReader, Tiles
from volproc.ops.volume_operation import VolumeOperation
from volproc.storage.meta import Meta
from volproc.storage.options import Storage

# The size of a default block, over all its channels.
_BLOCK_VOXELS = 2**21
_MAX_BLOCK_VOXELS = 2**23

# An estimate of the memory for each voxel of a block.
_BYTES_PER_VOXEL = 48
_BYTES_PER_CHANNEL = 24


@as_begun
def fuse(
    tiles: Any,
    out: str | os.PathLike[str],
    *,
    layout: Layout | str | os.PathLike[str] | None = None,
    level: int = 0,
    blend: str = "feather",
    flat: Any = None,
    dark: Any = None,
    block: checks.PerAxis | None = None,
    storage: Storage | None = None,
) -> Volume:
    """Join tiles into one volume that holds them all, with every channel and time point.

    Parameters
    ----------
    tiles : Tiles, str, path or list
        The result of `vp.open_tiles`, or any source that it takes.
    out : str or path
        Where the fused volume is written.
    layout : Layout, str or path, optional
        The result of `vp.register`, or the path of its file. Without it, the stage positions are used.
    level : int
        The level of the tiles that is fused. It need not be the level that was registered.
    blend : {"feather", "max", "nearest"}
        What happens where tiles overlap. "feather" fades from one tile to the next, "max" takes the
        brightest value, and "nearest" takes the tile in which the voxel lies deepest. Labels are never
        feathered or interpolated.
    flat : path, array, Volume or "auto", optional
        The shading of the optics: an image of a tile's plane, or one for each channel. It is scaled to a mean
        of 1, and each tile becomes ``(tile - dark) / flat`` as it is read, within the range of its type.
        "auto" estimates it for each channel from the overlaps.
    dark : path, array, Volume or float, optional
        What the camera gives without light: an image like `flat`, or a number.
    block : int or sequence of int, optional
        The spatial voxels of the output that a worker computes at a time. It must be a multiple of any
        chunks or shards in `storage`, and changes no voxel. The default suits the chunks of the tiles.
    storage : Storage, optional
        The format, chunks, shards and codec of the output.

    Returns
    -------
    Volume
        The lazy fused volume, which is 0 where no tile lies. Pass it to `vp.run`. Its shape is known only
        once the layout is finished.

    Notes
    -----
    Tiles at whole-voxel positions are copied exactly, and others are interpolated linearly. A layout also
    serves for other files of the same shapes, such as those of another channel. They are matched to it by
    path, or else by name, by stage position, or by order.

    Examples
    --------
    >>> import numpy as np
    >>> import volproc as vp
    >>> arrays = [np.full((2, 4), 10, np.uint8), np.full((2, 4), 50, np.uint8)]
    >>> tiles = vp.open_tiles(arrays, grid=(1, 2), overlap=0.5)
    >>> fused = vp.fuse(tiles, "fused.ome.zarr")
    >>> _ = vp.run(fused, workers=0, progress=False)
    >>> fused.read()[0].tolist()
    [10, 10, 20, 40, 50, 50]
    """
    checks.one_of("blend", blend, BLENDS)
    if layout is not None and not isinstance(layout, Layout):
        layout = Layout(layout)
    tiles = as_tiles(tiles, need_positions=layout is None)
    if layout is None and tiles.stage_positions is None:
        raise InputError(
            "the overlap of these tiles is not known: give overlap=, or a layout= from vp.register"
        )
    if block is not None:
        block = checks.per_axis("block", block, tiles.meta.spatial_axes, "a tile", minimum=1)
    tile_level = tiles.level(level)
    shading = Shading.checked(tiles, tile_level, flat, dark)
    return Fusion(tiles, out, layout, tile_level, blend, shading, block, storage).result()


class Fusion(VolumeOperation):
    """The operation behind `fuse`. Until its layout is finished, it is planned from an estimate of that."""

    name = "fuse"

    def __init__(
        self,
        tiles: Tiles,
        out: str | os.PathLike[str],
        layout: Layout | None,
        level: TileLevel,
        blend: str,
        shading: Shading | None,
        block: tuple[int, ...] | None,
        storage: Storage | None,
    ) -> None:
        images = {} if shading is None else shading.images()
        super().__init__(out, storage, {**tiles.as_inputs(), "layout": layout, **images})
        self.tiles = tiles
        self.layout = layout
        self.level = level
        self.shading = shading
        self.blend = "nearest" if tiles.meta.is_labels and blend == "feather" else blend
        self._requested_blend = blend
        self._block = block
        self._estimated_layout: LayoutFile | None = None
        if layout is not None and isinstance(layout.operation, Registration):
            self._estimated_layout = layout.operation.estimate()
        self._mosaic: Mosaic | None = None
        self._mosaic_layout: LayoutFile | None = None  # the layout from which `_mosaic` was built

    def shape_is_known(self) -> bool:
        return super().shape_is_known() and (self.layout is None or self.layout.is_finished())

    def mosaic(self) -> Mosaic:
        """Return the placed tiles. They are placed again whenever the layout has changed."""
        layout = self._estimated_layout
        if self.layout is not None and self.layout.is_finished():
            layout = self.layout.read_file()
        if self._mosaic is None or layout is not self._mosaic_layout:
            self._mosaic = build_mosaic(self.tiles, self.level, layout)
            self._mosaic_layout = layout
        return self._mosaic

    def grid(self) -> Grid:
        """Return the blocks of the fused volume."""
        meta = self.mosaic().meta
        block = self._block
        if block is None:
            multiple_of = self.output.block_multiple(meta) or _shape_like_chunks(meta)
            block = default_block(meta, None, multiple_of, _BLOCK_VOXELS // meta.n_channels)
        grid = Grid.over(meta, block)
        # The engine has this limit too, but here the likely cause is positions in the wrong unit.
        if grid.count > MAX_BLOCKS:
            raise InputError(
                f"the tiles span {meta.spatial_shape} voxels, over the limit of {MAX_BLOCKS:,} blocks of "
                f"{grid.block}; check the positions' unit and the voxel size, or give a larger block="
            )
        return grid

    def levels(self) -> list[Meta]:
        return [self.output.fit(self.mosaic().meta, self.grid().block)]

    def stages(self) -> list[Stage]:
        shading = self.shading
        if shading is None or shading.flat is None:
            return [BlendTiles(self, None)]
        pairs = sampled_pairs(self.mosaic())
        if len(pairs) == 0:
            if shading.flat == AUTO and self.shape_is_known():
                raise InputError(
                    'flat="auto" needs tiles that overlap, and these do not; give an image as flat='
                )
            return [BlendTiles(self, None)]
        overlaps = CompareOverlaps(
            shading, self.mosaic(), pairs, self.placement_recipe() | {"dark": shading.dark}
        )
        if shading.flat != AUTO:
            return [overlaps, BlendTiles(self, None)]
        fields = FitFields(shading, overlaps)
        return [overlaps, fields, BlendTiles(self, fields)]

    def placement_recipe(self) -> dict[str, Any]:
        """Return the part of a recipe that says which tiles lie where."""
        mosaic = self.mosaic()
        return {
            "tiles": self.level.volumes,
            "level": self.level.number,
            "layout": self.layout,
            "positions": [tile.position.tolist() for tile in mosaic.tiles],
            "voxel_size": mosaic.meta.voxel_size,
            "translation": mosaic.meta.translation,
            "unit": mosaic.meta.unit,
        }

    def preflight(self) -> None:
        if self.shading is not None:
            for name, image in self.shading.images().items():
                if image.operation is None:
                    self.shading.load(name)  # which refuses values that cannot be applied

    def finish(self, stages: Sequence[Stage]) -> list[str]:
        findings = []
        if self.shading is not None and self.shading.flat is not None:
            overlaps = next((stage for stage in stages if isinstance(stage, CompareOverlaps)), None)
            fields = next((stage for stage in stages if isinstance(stage, FitFields)), None)
            findings = publish(self.shading, overlaps, fields, self.output)
        return super().finish(stages) + findings

    def notes(self) -> list[str]:
        notes = super().notes()
        meta = self.tiles.meta
        guessed_labels = meta.is_labels and meta.labels is None
        if guessed_labels and self._requested_blend != "nearest":
            notes.append(
                f"the tiles are {meta.dtype}, so they are taken for labels, which get blend {self.blend} and "
                "no interpolation; open them with labels=False if they are images"
            )
        elif self.blend != self._requested_blend:
            notes.append("the tiles are labels, so they get blend nearest: feathering would invent ids")
        return notes

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_mosaic": None, "_mosaic_layout": None}


def _shape_like_chunks(meta: Meta) -> tuple[int, ...]:
    """Return a shape in powers of two that is like the tiles' chunks, for the default block to grow from.

    Blocks cut those chunks anywhere. If they have the same proportions, few chunks are decoded many times.
    """
    chunks = np.array(meta.chunks or (32,) * len(meta.spatial_shape))
    shape = np.clip(2 ** np.ceil(np.log2(chunks)).astype(int), 8, 2048)
    while shape.prod() * meta.n_channels > _MAX_BLOCK_VOXELS and shape.max() > 32:
        shape[shape.argmax()] //= 2
    return tuple(shape.tolist())


class BlendTiles(Stage):
    """Computes each block of the fused volume from the tiles that touch it."""

    reads_anywhere = True

    def __init__(self, fusion: Fusion, fields: FitFields | None) -> None:
        super().__init__(name="fuse", outputs=[fusion.volume()], grid=fusion.grid())
        self._fusion = fusion
        self._fields = fields
        self._mosaic = fusion.mosaic()

    def recipe(self) -> dict[str, Any]:
        recipe = self._fusion.placement_recipe() | {"blend": self._fusion.blend}
        shading = self._fusion.shading
        return recipe if shading is None else recipe | {"flat": shading.flat, "dark": shading.dark}

    def detail(self) -> str:
        detail = f"{len(self._mosaic.tiles):,} tiles, {self._fusion.blend}"
        if self._fusion.layout is None:
            detail += ", at stage positions"
        return detail

    def memory(self) -> int:
        bytes_per_voxel = _BYTES_PER_VOXEL + _BYTES_PER_CHANNEL * self._mosaic.meta.n_channels
        return math.prod(self.grid.block) * bytes_per_voxel

    def wanted(self) -> NDArray[np.bool_]:
        """Return which blocks a tile touches."""
        first_blocks = self._mosaic.begin // self.grid.block
        last_blocks = (self._mosaic.end - 1) // self.grid.block
        wanted = np.zeros(self.grid.counts, bool)
        for first, last in zip(first_blocks, last_blocks, strict=True):
            wanted[(..., *map(slice, first, last + 1))] = True
        return wanted.ravel()

    def setup(self) -> Iterator[BlockFunction]:
        mosaic = self._mosaic
        meta = mosaic.meta
        reader = TileReader(self._fusion.level.volumes)
        corrector = None
        if self._fusion.shading is not None:
            coefficients = None if self._fields is None else self._fields.result()["coefficients"]
            corrector = Corrector(self._fusion.shading, coefficients)

        def reading(tile: int, time: int) -> ReadBox:
            read = partial(reader.read, tile, time)
            return read if corrector is None else partial(corrector.read, read)

        def blend(block: Block) -> None:
            roi = block.write_roi
            tiles = [
                (mosaic.tiles[index], reading(index, block.time))
                for index in mosaic.tiles_touching(roi.begin, roi.end)
            ]
            fused = np.zeros(
                (meta.n_channels, *roi.shape), meta.dtype if corrector is None else corrector.float_type
            )
            blend_tiles(tiles, np.array(roi.begin), fused, self._fusion.blend, labels=meta.is_labels)
            block.write(self.outputs[0], _within_range(fused, meta.dtype))

        yield blend


def _within_range(values: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    """Return corrected values in the type of the tiles. Integers are rounded, and clipped to their range."""
    if values.dtype == dtype or dtype.kind == "f":
        return values.astype(dtype, copy=False)
    limits = np.iinfo(dtype)
    # A float cannot hold the largest 64-bit integer, and would round it up beyond the range.
    highest = limits.max if dtype.itemsize < 8 else np.nextafter(float(limits.max), 0)
    return np.rint(values, out=values).clip(limits.min, highest, out=values).astype(dtype)
