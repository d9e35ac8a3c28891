"""Copy a volume into another format, decoding each piece of it once."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from volproc.graph.block import Block
from volproc.graph.grid import Grid, default_block
from volproc.graph.stage import BlockFunction, Stage
from volproc.graph.volume import Volume, open
from volproc.ops.volume_operation import VolumeOperation
from volproc.storage.meta import Meta
from volproc.storage.options import Storage

SLAB_BYTES = 2**28  # of one block; a worker holds a few copies
_SIDES = {2: (512, 256), 3: (64, 32, 16)}  # the least thickness of a block, and so of a chunk: best first
_STAGED_VOXELS = 2**24


def convert(source: Any, out: str | os.PathLike[str], *, storage: Storage | None = None) -> Volume:
    """Copy a volume, with its calibration and channels, to OME-Zarr, Zarr or N5.

    Parameters
    ----------
    storage
        The format, chunks, shards and codec of the copy.
    """
    return _Convert(open(source), out, storage).result()


class _Convert(VolumeOperation):
    name = "convert"

    def __init__(self, source: Volume, out: str | os.PathLike[str], storage: Storage | None) -> None:
        super().__init__(out, storage, {"source": source})
        self.source = self.inputs["source"] = _placed(source, self.output.image_levels() or [])

    def blocks(self) -> tuple[tuple[int, ...], bool]:
        """The block that is written, and whether it is read from an intermediate store."""
        meta = self.source.meta
        shape, step = meta.spatial_shape, self.output.step(meta)
        piece = meta.chunks or (1,) * len(shape)
        for wanted in [step] if step else [(side,) * len(shape) for side in _SIDES[len(shape)]]:
            cover = partial(_covering, exactly=step is not None)
            block = default_block(meta, step=tuple(map(cover, piece, wanted, shape)))
            # An intermediate store saves nothing if the pieces of either end are that large themselves.
            if _size(meta, block) <= max(SLAB_BYTES, 2 * _size(meta, piece), 2 * _size(meta, wanted)):
                return block, False
        voxels = min(_STAGED_VOXELS, SLAB_BYTES // _size(meta, (1,) * len(shape)))
        return default_block(meta, step=step or (_SIDES[len(shape)][0],) * len(shape), voxels=voxels), True

    def levels(self) -> list[Meta]:
        return [self.output.fit(self.source.meta, self.blocks()[0])]

    def stages(self) -> list[Stage]:
        block, staged = self.blocks()
        split = _Split(self.source, block) if staged else None
        return [*([split] if split else []), _Copy(self, block, split)]

    def notes(self) -> list[str]:
        notes = super().notes()
        if self.blocks()[1]:
            notes.append(
                f"a slab of {self.source} is too large for a block, so it goes through a second copy in the "
                f"work folder; `volproc clean {self.path}` removes that afterwards"
            )
        if len(self.source.levels()) > len(self.levels()):
            notes.append(f"one level of {self.source} is copied; `volproc pyramid` makes coarser ones")
        return notes


class _Split(Stage):
    """Decodes whole pieces of the source, such as slices, and stores them cut to the width of a block."""

    reuses_arrays = False

    def __init__(self, source: Volume, width: tuple[int, ...]) -> None:
        meta = source.meta
        voxels = SLAB_BYTES // 4 // _size(meta, (1,) * len(width))
        grid = Grid.over(meta, default_block(meta, step=meta.chunks, voxels=voxels))
        spans = zip(grid.block, width, grid.shape, strict=True)
        self.chunks = tuple(min(b, w) if b == n or b % w == 0 else b for b, w, n in spans)
        intermediates = {"split": replace(meta, chunks=self.chunks)}
        super().__init__(name="split", inputs=[source], grid=grid, intermediates=intermediates)

    def recipe(self) -> dict[str, Any]:
        return {"chunks": self.chunks}

    def setup(self) -> Iterator[BlockFunction]:
        def split(block: Block) -> None:
            block.write(self.intermediate("split"), block.read(self.inputs[0]))

        yield split


class _Copy(Stage):
    reuses_arrays = False

    def __init__(self, operation: _Convert, block: tuple[int, ...], split: _Split | None) -> None:
        self.split = split
        inputs, grid = [] if split else [operation.source], Grid.over(operation.source.meta, block)
        super().__init__(name="copy", inputs=inputs, outputs=[operation.volume()], grid=grid)

    def recipe(self) -> dict[str, Any]:
        return {}

    def setup(self) -> Iterator[BlockFunction]:
        source = self.split.intermediate("split") if self.split else self.inputs[0]

        def copy(block: Block) -> None:
            block.write(self.outputs[0], block.read(source))

        yield copy


def _placed(source: Volume, image: list[Meta]) -> Volume:
    """Labels from a plain file or an array would otherwise lie beside their image, and not on it."""
    meta = source.meta
    twin = next((level for level in image if level.spatial_shape == meta.spatial_shape), None)
    if twin is None or meta.calibrated or any(meta.translation):
        return source
    return open(source, voxel_size=twin.voxel_size, translation=twin.translation, unit=twin.unit)


def _covering(piece: int, wanted: int, length: int, *, exactly: bool) -> int:
    """A length of whole pieces, at least `wanted`. If `exactly`, it must be a multiple of that instead."""
    if not exactly:
        return min(-(-wanted // piece) * piece, length)
    both = math.lcm(piece, wanted)
    return min(both if both <= 4 * max(piece, wanted) else -(-2 * piece // wanted) * wanted, length)


def _size(meta: Meta, block: tuple[int, ...]) -> int:
    """In bytes, with all channels."""
    return math.prod(map(min, block, meta.spatial_shape)) * meta.n_channels * meta.dtype.itemsize
