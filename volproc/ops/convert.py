"""`vp.convert`: copy a volume into another format, and decode each of its chunks or slices only once.

Usually one stage does this: `CopyStage`, in blocks that are made of whole chunks of the source.

That is impossible if the source is stored in slices so large that a slab of them does not fit in a block.
`SplitStage` then runs first. It reads a few whole slices at a time, and stores them in the work folder, cut
to the width of a block. `CopyStage` reads from this intermediate store.

`to_ome_tiff` has the stages for an OME-TIFF.
"""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from volproc import checks
from volproc.graph.block import Block
from volproc.graph.grid import Grid, default_block
from volproc.graph.opening import open
from volproc.graph.replay import as_begun
from volproc.graph.stage import BlockFunction, Stage
from volproc.graph.volume import Volume
from volproc.ops.each_image import for_each_image
from volproc.ops.to_ome_tiff import ConvertToTiff
from volproc.ops.volume_operation import VolumeOperation
from volproc.storage.meta import Meta
from volproc.storage.ome_tiff import is_ome_tiff
from volproc.storage.options import Storage

Shape = tuple[int, ...]

_MAX_BLOCK_BYTES = 2**28  # of a default block; a worker holds a few copies of it
_SPLIT_BLOCK_BYTES = _MAX_BLOCK_BYTES // 4
_BLOCK_VOXELS_AFTER_SPLIT = 2**24
# The shortest side of a default block, and so of a chunk, for 2 and for 3 spatial axes. The best comes first.
_SHORTEST_SIDES = {2: (512, 256), 3: (64, 32, 16)}


@for_each_image
@as_begun
def convert(
    source: Any,
    out: str | os.PathLike[str],
    *,
    block: checks.PerAxis | None = None,
    storage: Storage | None = None,
) -> Volume:
    """Copy a volume, with its calibration and channels, to OME-Zarr, Zarr, N5 or OME-TIFF.

    Only one level is copied. Use `vp.pyramid` to make coarser ones. An OME-TIFF gets them by itself.

    Parameters
    ----------
    source : path, array or Volume
        The volume to copy: anything that `vp.open` takes.
    out : path
        Where to write the copy. A name that ends in .ome.tif gives a tiled, pyramidal OME-TIFF.
    block : int or sequence of int, optional
        The spatial voxels that a worker copies at a time. It must be a multiple of any chunks or shards in
        `storage`. By default it is made of whole chunks or slices of the source. If it is smaller than
        those, they are first cut up into an intermediate store, so that each is decoded only once.
        For an OME-TIFF, it is rounded up to a multiple of 512 along y and x.
    storage : Storage, optional
        The format, chunks, shards and codec of the copy, unless it is an OME-TIFF.

    Returns
    -------
    Volume
        The copy. Nothing is written until it is passed to `vp.run`.

    Examples
    --------
    >>> import numpy as np
    >>> import volproc as vp
    >>> image = vp.open(np.ones((4, 6, 6), np.uint8), voxel_size=(2, 0.5, 0.5), unit="um")
    >>> copy = vp.convert(image, "copy.ome.zarr", storage=vp.Storage(chunks=2))
    >>> report = vp.run(copy, workers=0, progress=False)
    >>> vp.open("copy.ome.zarr").voxel_size
    (2.0, 0.5, 0.5)
    """
    source = open(source)
    if block is not None:
        block = checks.per_axis("block", block, source.meta.spatial_axes, source, minimum=1)
    if is_ome_tiff(out):
        return ConvertToTiff(source, out, storage, block).result()
    return Convert(source, out, storage, block).result()


class Convert(VolumeOperation):
    """The operation behind `vp.convert`."""

    name = "convert"

    def __init__(
        self, source: Volume, out: str | os.PathLike[str], storage: Storage | None, block: Shape | None
    ) -> None:
        super().__init__(out, storage, {"source": source})
        self.source = calibrate_like_image(source, self.output.image_levels() or [])
        self.inputs["source"] = self.source
        self.block = block

    def levels(self) -> list[Meta]:
        copy_block, _ = self._blocks()
        return [self.output.fit(self.source.meta, copy_block)]

    def stages(self) -> list[Stage]:
        copy_block, split_block = self._blocks()
        if split_block is None:
            return [CopyStage(self, copy_block, None)]
        split = SplitStage(self.source, split_block, copy_block)
        return [split, CopyStage(self, copy_block, split)]

    def notes(self) -> list[str]:
        notes = super().notes()
        _, split_block = self._blocks()
        if split_block is not None:
            too_large = "slab" if self.block is None else "chunk or slice"
            notes.append(
                f"a {too_large} of {self.source} is too large for a block, so it goes through a second copy "
                f"in the work folder; `volproc clean {self.path}` removes that afterwards"
            )
        if len(self.source.levels()) > len(self.levels()):
            notes.append(f"one level of {self.source} is copied; `volproc pyramid` makes coarser ones")
        return notes

    def _blocks(self) -> tuple[Shape, Shape | None]:
        """Return the block of the copy stage, and that of the split stage, or None if none is needed."""
        meta = self.source.meta
        if self.block is None:
            return _default_blocks(meta, self.output.block_multiple(meta))
        split_block = _split_block(meta, _size_in_bytes(meta, self.block))
        intermediate_chunks = _intermediate_chunks(meta, split_block, self.block)
        source_chunks = np.minimum(meta.chunks or 1, meta.spatial_shape)
        splitting_helps = np.less(intermediate_chunks, source_chunks).any()
        return self.block, split_block if splitting_helps else None


class SplitStage(Stage):
    """Decodes whole chunks or slices of the source, and stores them cut to the width of `copy_block`."""

    reuses_arrays = False

    def __init__(self, source: Volume, block: Shape, copy_block: Shape) -> None:
        meta = source.meta
        self.chunks = _intermediate_chunks(meta, block, copy_block)
        super().__init__(
            name="split",
            inputs=[source],
            intermediates={"split": meta},
            intermediate_chunks=self.chunks,
            grid=Grid.over(meta, block),
        )

    def recipe(self) -> dict[str, Any]:
        return {"chunks": self.chunks}

    def sparse_source(self) -> Volume:
        return self.inputs[0]

    def setup(self) -> Iterator[BlockFunction]:
        def split(block: Block) -> None:
            block.write(self.intermediate("split"), block.read(self.inputs[0]))

        yield split


class CopyStage(Stage):
    """Copies blocks to the output: from the intermediate of `split`, or without one from the source."""

    reuses_arrays = False

    def __init__(self, operation: Convert, block: Shape, split: SplitStage | None) -> None:
        self.split = split
        super().__init__(
            name="copy",
            inputs=[] if split else [operation.source],
            outputs=[operation.volume()],
            grid=Grid.over(operation.source.meta, block),
        )

    def recipe(self) -> dict[str, Any]:
        return {}

    def sparse_source(self) -> Volume:
        return self.split.intermediate("split") if self.split else self.inputs[0]

    def setup(self) -> Iterator[BlockFunction]:
        source = self.sparse_source()

        def copy(block: Block) -> None:
            block.write(self.outputs[0], block.read(source))

        yield copy


def calibrate_like_image(source: Volume, image: list[Meta]) -> Volume:
    """Give labels that have no calibration that of the level of their `image` with the same shape.

    Labels from a plain file or an array would otherwise lie beside their image, and not on it.
    """
    meta = source.meta
    if meta.calibrated or any(meta.translation):
        return source
    for level in image:
        if level.spatial_shape == meta.spatial_shape:
            return open(source, voxel_size=level.voxel_size, translation=level.translation, unit=level.unit)
    return source


def _default_blocks(meta: Meta, output_chunks: Shape | None) -> tuple[Shape, Shape | None]:
    """Return the default of `Convert._blocks`. `output_chunks` are the user's shards or chunks, if any."""
    shape = meta.spatial_shape
    source_chunks = meta.chunks or (1,) * len(shape)
    block_side: Callable[[int, int], int]
    if output_chunks:
        candidates = [output_chunks]
        block_side = _side_for_output_chunk
    else:
        candidates = [(side,) * len(shape) for side in _SHORTEST_SIDES[len(shape)]]
        block_side = _side_of_at_least
    for wanted in candidates:
        block = default_block(meta, step=tuple(map(block_side, source_chunks, wanted)))
        # An intermediate store saves nothing if the chunks of the source or the output are that large too.
        largest_chunk = max(_size_in_bytes(meta, source_chunks), _size_in_bytes(meta, wanted))
        if _size_in_bytes(meta, block) <= max(_MAX_BLOCK_BYTES, 2 * largest_chunk):
            return block, None
    voxels = min(_BLOCK_VOXELS_AFTER_SPLIT, _MAX_BLOCK_BYTES // _voxel_bytes(meta))
    return default_block(meta, step=candidates[0], voxels=voxels), _split_block(meta, _SPLIT_BLOCK_BYTES)


def _side_of_at_least(source_chunk: int, length: int) -> int:
    """Return the smallest multiple of `source_chunk` that is at least `length`."""
    return math.ceil(length / source_chunk) * source_chunk


def _side_for_output_chunk(source_chunk: int, output_chunk: int) -> int:
    """Return a multiple of `output_chunk`, and of `source_chunk` too unless that would be very long.

    Otherwise the side is at least twice `source_chunk`, so that few chunks of the source are decoded twice.
    """
    multiple_of_both = math.lcm(source_chunk, output_chunk)
    if multiple_of_both <= 4 * max(source_chunk, output_chunk):
        return multiple_of_both
    return math.ceil(2 * source_chunk / output_chunk) * output_chunk


def _split_block(meta: Meta, size_in_bytes: int) -> Shape:
    """Return a block of about the given size, made of whole chunks of the source."""
    voxels = min(size_in_bytes, _SPLIT_BLOCK_BYTES) // _voxel_bytes(meta)
    return default_block(meta, step=meta.chunks, voxels=voxels)


def _intermediate_chunks(meta: Meta, split_block: Shape, copy_block: Shape) -> Shape:
    """Return chunks no wider than `copy_block`, along each axis where no two split blocks would share one."""
    chunks = []
    for split_side, copy_side, length in zip(split_block, copy_block, meta.spatial_shape, strict=True):
        can_cut = split_side == length or split_side % copy_side == 0
        chunks.append(min(split_side, copy_side) if can_cut else split_side)
    return tuple(chunks)


def _size_in_bytes(meta: Meta, block: Shape) -> int:
    return math.prod(map(min, block, meta.spatial_shape)) * _voxel_bytes(meta)


def _voxel_bytes(meta: Meta) -> int:
    return meta.n_channels * meta.dtype.itemsize
