"""The stage that runs one pass of a pyramid: each block reads one level, and writes one or more."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import tensorstore as ts
from numpy.typing import NDArray

from volproc.algorithms.boxes import Box, roi_of
from volproc.algorithms.resampling.resampler import MAX_READ_VOXELS, ReadBox, Resampler
from volproc.algorithms.resampling.taps import Taps
from volproc.graph.block import Block
from volproc.graph.grid import Grid
from volproc.graph.origin import Origin
from volproc.graph.stage import BlockFunction, Stage
from volproc.graph.survey import Spans
from volproc.graph.volume import Volume
from volproc.ops.pyramid.passes import BlockInLevels, PyramidPasses
from volproc.ops.resampling_methods import box_reader


def pyramid_stages(passes: PyramidPasses, source: Volume, origin: Origin, base_level: int = 0) -> list[Stage]:
    """Return a stage for each pass. The first one reads `source`.

    The stages write levels of `origin`, whose level `base_level` is the level 0 of `passes`.
    """
    stages: list[Stage] = []
    for blocks in passes.blocks:
        outputs = [Volume(origin, base_level + level) for level in blocks]
        stages.append(LevelsStage(passes, blocks, source, outputs, is_first=not stages))
        source = outputs[-1]
    return stages


class LevelsStage(Stage):
    """Writes the levels `first` to `last` of `passes`. `source` is the level before, or the one to copy."""

    reuses_arrays = False

    def __init__(
        self,
        passes: PyramidPasses,
        blocks: BlockInLevels,
        source: Volume,
        outputs: list[Volume],
        *,
        is_first: bool,
    ) -> None:
        self.passes = passes
        self.blocks = blocks
        self.source = source
        self.first = min(blocks)
        self.last = max(blocks)
        # Only a block that copies level 0, and needs no halo for the levels after it, reads just its own box.
        self.reads_anywhere = self.first > 0 or passes.method == "gaussian"
        if len(outputs) == 1:
            name = f"level {outputs[0].level}"
        else:
            name = f"levels {outputs[0].level}-{outputs[-1].level}"
        super().__init__(
            name=name,
            inputs=[source] if is_first else [],  # a later stage reads what its own operation wrote
            outputs=outputs,
            grid=Grid.over(passes.levels[self.first], blocks[self.first]),
        )

    def recipe(self) -> dict[str, Any]:
        # Redoing any stage deletes all coarser levels, so the first stage's recipe describes all of them.
        if not self.inputs:
            return {}
        return {
            "method": self.passes.method,
            "factors": [list(map(_int_if_whole, step.factors)) for step in self.passes.steps],
            "levels": [
                {
                    "shape": level.shape,
                    "translation": level.translation,
                    "chunks": level.chunks,
                    "shards": level.shards,
                }
                for level in self.passes.levels[1:]
            ],
        }

    def detail(self) -> str:
        steps = self.passes.steps_making(self.first, self.last)
        if not steps:
            return "copy"
        factors = ["x".join(f"{factor:.4g}" for factor in step.factors) for step in steps]
        return f"{self.passes.method} by {', '.join(factors)}"

    def memory(self) -> int:
        block = self.blocks[self.first]
        held = self.passes.bytes_read(self.first, self.last, block)
        if self.first == self.last > 0:  # the resampler then reads the source a part at a time
            meta = self.source.meta
            written = math.prod(block) * meta.n_channels
            held = min(held, (MAX_READ_VOXELS + written) * meta.dtype.itemsize)
        return 3 * held

    def sparse_source(self) -> Volume:
        return self.source

    def source_spans(self) -> Spans:
        taps = self._taps()
        spans: list[list[slice]] = []
        for axis, count in enumerate(self.grid.counts[1:]):
            spans.append([])
            for number in range(count):
                # The first block along the other axes is in every level.
                position = [number if other == axis else 0 for other in range(len(self.grid.shape))]
                part = _with_halos(self._boxes_to_write(position), taps)[self.first][axis]
                spans[axis].append(part if self.first == 0 else taps[self.first][axis][part].span)
        return spans

    def setup(self) -> Iterator[BlockFunction]:
        taps = self._taps()
        source_chunks = self.source.meta.chunks

        def write_levels(block: Block) -> None:
            to_write = self._boxes_to_write(self.grid.cell(block.index)[1:])
            read = box_reader(block, self.source)
            for level, box in _with_halos(to_write, taps).items():
                if level == 0:
                    data = read(box)
                else:
                    resampler = self._resampler(level, read, source_chunks if level == self.first else None)
                    data = resampler([along[part] for along, part in zip(taps[level], box, strict=True)])
                read = partial(_crop, data, box)  # the next level is made from this array
                output = self.outputs[level - self.first]
                original = self.source if level == 0 else None
                block.write_copy(output, read(to_write[level]), roi_of(to_write[level]), original)

        yield write_levels

    def _taps(self) -> dict[int, list[Taps]]:
        """Return, for each level that the stage makes from a finer one, its taps along each axis."""
        steps = self.passes.steps
        return {level: steps[level - 1].taps(self.passes.method) for level in self.blocks if level > 0}

    def _boxes_to_write(self, position: Sequence[int]) -> dict[int, Box]:
        """Return a block's box in each level. It may have none in a level that drops an odd edge."""
        boxes = {}
        for level, sides in self.blocks.items():
            shape = self.passes.levels[level].spatial_shape
            box = tuple(
                slice(number * side, min((number + 1) * side, length))
                for number, side, length in zip(position, sides, shape, strict=True)
            )
            if all(part.start < part.stop for part in box):
                boxes[level] = box
        return boxes

    def _resampler(self, level: int, read: ReadBox, chunks: Sequence[int] | None) -> Resampler:
        """Return the resampler that makes `level`. `read` returns boxes of the level before it."""
        step = self.passes.steps[level - 1]
        method = self.passes.method
        meta = step.coarser
        shortcut = None
        # tensorstore spares each worker the loading of numba, but it would let NaNs spread.
        if meta.dtype.kind != "f" and method not in ("nearest", "gaussian") and step.has_aligned_windows:
            shortcut = partial(_reduce_windows, factors=list(map(int, step.factors)), method=method)
        return Resampler(read, method, meta.dtype, channels=meta.n_channels, chunks=chunks, shortcut=shortcut)


def _with_halos(boxes: dict[int, Box], taps: dict[int, list[Taps]]) -> dict[int, Box]:
    """Grow the box of each level until it holds all the voxels that the coarser boxes are made from."""
    grown = dict(boxes)
    for level in range(max(boxes), min(boxes), -1):
        finer_box = []
        for along, part, own in zip(taps[level], grown[level], boxes[level - 1], strict=True):
            needed = along[part].span
            finer_box.append(slice(min(needed.start, own.start), max(needed.stop, own.stop)))
        grown[level - 1] = tuple(finer_box)
    return grown


def _crop(data: NDArray[Any], data_box: Box, box: Box) -> NDArray[Any]:
    """Return `box` of a level, from an array that holds `data_box` of the same level."""
    index = [
        slice(part.start - held.start, part.stop - held.start)
        for part, held in zip(box, data_box, strict=True)
    ]
    return data[(..., *index)]


def _reduce_windows(data: NDArray[Any], factors: Sequence[int], method: Any) -> NDArray[Any]:
    """Return the mean, mode, max or min of each window of integers. Windows at the far edges may be short.

    Means are exact, and round halves to even. Of several modes, the smallest wins.
    """
    window = [1, *factors]  # channels stay apart
    return ts.downsample(ts.array(data, copy=False), window, method).read(order="C").result()


def _int_if_whole(number: float) -> float:
    return int(number) if number == int(number) else number
