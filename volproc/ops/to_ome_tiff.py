"""`vp.convert` to OME-TIFF. Only one process can write a TIFF, so the workers do all but that.

1. A `TileStage` for each level compresses the tiles of its blocks into the work folder. It also halves the
   blocks along y and x, as an intermediate from which the next stage reads.
2. `ConvertToTiff.finish` copies the compressed tiles into the file, in the order of the planes.
"""

from __future__ import annotations

import itertools
import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from funlib.geometry import Roi
from numpy.typing import NDArray

from volproc.algorithms.casting import cast_exactly
from volproc.errors import InputError, VolprocError
from volproc.graph.block import Block
from volproc.graph.grid import Grid
from volproc.graph.operation import Operation
from volproc.graph.origin import OutputOrigin
from volproc.graph.stage import BlockFunction, Stage
from volproc.graph.volume import Volume
from volproc.ledger import BlockRecord
from volproc.ops.pyramid.levels import LevelChunking, describe_levels, downsampling_step
from volproc.storage import ome_tiff
from volproc.storage.fs.atomic import write_bytes
from volproc.storage.meta import Meta
from volproc.storage.ome_tiff import TILE, OmeTiffOutput
from volproc.storage.options import Storage

Shape = tuple[int, ...]

_BLOCK_STEP = 2 * TILE  # so that half a block is made of whole tiles too
_SHORTEST_DEFAULT_SIDE = 2 * _BLOCK_STEP
_BLOCK_BYTES = 2**27  # of a default block, unless one plane of the source's chunks is larger
_PLANES_PER_BLOCK = 8  # by default, unless the source's chunks are thicker


class ConvertToTiff(Operation):
    """The operation behind `vp.convert`, if the output is an OME-TIFF."""

    name = "convert"

    def __init__(
        self, source: Volume, out: str | os.PathLike[str], storage: Storage | None, block: Shape | None
    ) -> None:
        self.output = OmeTiffOutput(out)
        if storage not in (None, Storage()):
            raise InputError(
                f"{self.output.path} is an OME-TIFF, which takes no format, chunks, shards or codec"
            )
        super().__init__([self.output], {"source": source})
        self.source = source
        self.block = block

    def result(self) -> Volume:
        return Volume(OutputOrigin(self.output, self.levels, self))

    def levels(self) -> list[Meta]:
        """Return the levels, which halve y and x until a plane fits in a tile."""
        meta = self.source.meta
        leading = (1,) * (len(meta.spatial_axes) - 2)
        chunking = LevelChunking((*leading, TILE, TILE), None, user_chosen=True)
        levels = [
            chunking.apply(replace(meta, dtype=ome_tiff.stored_dtype(meta.dtype), labels=meta.is_labels))
        ]
        while max(levels[-1].shape[-2:]) > TILE:
            levels.append(downsampling_step(levels[-1], (*leading, 2, 2), chunking).coarser)
        return levels

    def stages(self) -> list[Stage]:
        levels = self.levels()
        stages: list[Stage] = []
        for number in range(len(levels)):
            block = self._block(levels[number] if stages else self.source.meta)
            stages.append(TileStage(levels, number, block, stages[-1] if stages else self.source))
        return stages

    def notes(self) -> list[str]:
        dtype = self.source.dtype
        stored = ome_tiff.stored_dtype(dtype)
        if stored == dtype:
            return []
        return [
            f"OME-TIFF has no {dtype}, so {self.path} holds {stored}; a value that does not fit is an error"
        ]

    def finish(self, stages: Sequence[Stage]) -> list[str]:
        levels = self.levels()
        with self.output.writing(self.workdir) as file:
            ome_tiff.write_levels(
                file, levels, (each.tiles() for each in stages if isinstance(each, TileStage))
            )
        return [describe_levels(levels)]

    def _block(self, meta: Meta) -> Shape:
        """Return the user's block, or one that covers the chunks of `meta`, rounded up to whole tiles."""
        *thickness, height, width = self.block or meta.chunks or (1,) * len(meta.spatial_axes)
        shortest = 1 if self.block else _SHORTEST_DEFAULT_SIDE
        plane = [math.ceil(max(side, shortest) / _BLOCK_STEP) * _BLOCK_STEP for side in (height, width)]
        if thickness and not self.block:
            pixels = math.prod(map(min, plane, meta.shape[-2:]))
            affordable = max(_BLOCK_BYTES // (pixels * meta.n_channels * meta.dtype.itemsize), 1)
            thickness = [min(max(thickness[0], _PLANES_PER_BLOCK), affordable)]
        return (*thickness, *plane)


class TileStage(Stage):
    """Stores the tiles of each block of one level in a file. The block's record has their sizes."""

    reuses_arrays = False

    def __init__(self, levels: list[Meta], number: int, block: Shape, source: Volume | Stage) -> None:
        self.meta = levels[number]
        self._source = source
        self._coarser = levels[number + 1] if number + 1 < len(levels) else None
        super().__init__(
            name=f"level{number}",
            grid=Grid.over(self.meta, block),
            inputs=[source] if isinstance(source, Volume) else [],
            intermediates={"halved": self._coarser} if self._coarser else None,
            intermediate_chunks=_halved_chunks(block),
        )

    def recipe(self) -> dict[str, Any]:
        # The file's header holds these, but the identity of the source does not.
        names = [channel.get("label") for channel in self.meta.channels or ()]
        return {"tile": TILE, "labels": self.meta.labels, "channels": names}

    def memory(self) -> int:
        return 3 * math.prod(self.grid.block) * self.meta.n_channels * self.meta.dtype.itemsize

    def disk(self) -> int:
        return math.prod(self.meta.shape) * self.meta.dtype.itemsize * 5 // 4

    def setup(self) -> Iterator[BlockFunction]:
        source = self._source if isinstance(self._source, Volume) else self._source.intermediate("halved")

        def compress(block: Block) -> BlockRecord:
            voxels = self._in_stored_type(block.read(source))
            tiles = list(ome_tiff.encode_tiles(voxels))
            block.defer(partial(write_bytes, self._file(block.index), b"".join(tiles)))
            if self._coarser is not None:
                self._write_halved(block, voxels)
            *thickness, height, width = block.write_roi.shape
            shape = (
                self.meta.n_channels,
                math.prod(thickness),
                math.ceil(height / TILE),
                math.ceil(width / TILE),
            )
            return {"sizes": np.array([len(tile) for tile in tiles], np.uint32).reshape(shape)}

        yield compress

    def tiles(self) -> Iterator[bytes]:
        """Yield the tiles of the finished stage in the order of the file."""
        times, *slabs, rows, columns = self.grid.counts
        for time, channel, slab in np.ndindex(times, self.meta.n_channels, math.prod(slabs)):
            first = (time * math.prod(slabs) + slab) * rows * columns
            indices = np.arange(first, first + rows * columns).reshape(rows, columns).tolist()
            sizes = {index: self._sizes(index) for index in itertools.chain(*indices)}
            ends = {index: each.cumsum().reshape(each.shape) for index, each in sizes.items()}
            for plane, row_of_blocks in itertools.product(range(sizes[first].shape[1]), indices):
                for row, index in itertools.product(range(sizes[row_of_blocks[0]].shape[2]), row_of_blocks):
                    yield from self._read(
                        index, sizes[index][channel, plane, row], ends[index][channel, plane, row]
                    )

    def _file(self, index: int) -> Path:
        return self.folder / f"{index}.tiles"

    def _sizes(self, index: int) -> NDArray[np.int64]:
        record = self.record(index)
        assert record is not None
        sizes = record["sizes"].astype(np.int64)
        file = self._file(index)
        if not file.exists() or file.stat().st_size != sizes.sum():
            raise VolprocError(f"{file} is gone or damaged; start over with overwrite=True (--overwrite)")
        return sizes

    def _read(self, index: int, sizes: NDArray[np.int64], ends: NDArray[np.int64]) -> list[bytes]:
        """Return tiles that lie side by side in the file of a block."""
        with open(self._file(index), "rb") as file:
            file.seek(ends[0] - sizes[0])
            return [file.read(size) for size in sizes.tolist()]

    def _in_stored_type(self, voxels: NDArray[Any]) -> NDArray[Any]:
        try:
            return cast_exactly(voxels, self.meta.dtype, copy=False)
        except VolprocError:
            raise VolprocError(
                f"OME-TIFF has no integers wider than 32 bits, and the values reach from {voxels.min()} to "
                f"{voxels.max()}; write OME-Zarr"
            ) from None

    def _write_halved(self, block: Block, voxels: NDArray[Any]) -> None:
        import tensorstore

        factors = [1] * (voxels.ndim - 2) + [2, 2]
        method: Any = "mode" if self.meta.labels else "mean"
        halved = (
            tensorstore.downsample(tensorstore.array(voxels, copy=False), factors, method).read().result()
        )
        *depth, y, x = block.write_roi.begin
        roi = Roi((*depth, y // 2, x // 2), halved.shape[-len(self.grid.shape) :])
        block.write(self.intermediate("halved"), halved, roi)


def _halved_chunks(block: Shape) -> Shape:
    """Return chunks that divide a halved block. They hold several tiles if they can, for fewer files."""
    *thickness, height, width = block
    planes = [math.gcd(side, _PLANES_PER_BLOCK) for side in thickness]
    return (*planes, math.gcd(height // 2, _BLOCK_STEP), math.gcd(width // 2, _BLOCK_STEP))
