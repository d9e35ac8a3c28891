"""The stage that computes the voxels of a resampled volume."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from volproc.algorithms.boxes import Box, box_of, shape_of
from volproc.algorithms.resampling.resampler import AVERAGING, MAX_READ_VOXELS, Resampler
from volproc.graph.block import Block
from volproc.graph.grid import Grid
from volproc.graph.stage import BlockFunction, Stage
from volproc.graph.survey import Spans
from volproc.graph.volume import Volume
from volproc.ledger import BlockRecord
from volproc.ops.resample.target_grid import GridMapping
from volproc.ops.resampling_methods import box_reader

# Blocks cut the source's chunks anywhere, so a block often needs some that the one before it has decoded.
_CACHE_BYTES = 2**26


class ResampleStage(Stage):
    """Computes each block of the target from the part of the source that lies under it.

    If a block meets NaNs, its record counts them: "met" in the source, and "left" in the output.
    """

    reads_anywhere = True
    reuses_arrays = False

    def __init__(
        self, mapping: GridMapping, output: Volume, grid: Grid, threshold: float | None, fill: np.generic
    ) -> None:
        super().__init__(name="resample", inputs=[mapping.source_level], outputs=[output], grid=grid)
        self.mapping = mapping
        self.method = mapping.method
        self.centred = mapping.target_grid.centred
        self.threshold = threshold
        self.fill = fill

    def recipe(self) -> dict[str, Any]:
        target = self.mapping.target
        return {
            "voxel_size": target.voxel_size,
            "translation": target.translation,
            "unit": target.unit,
            "level": self.mapping.source_level.level,
            "inside": [(part.start, part.stop) for part in self.mapping.inside],
            "align": "center" if self.centred else "physical",
            "method": self.method,
            "threshold": self.threshold,
            "fill": str(self.fill),
        }

    def detail(self) -> str:
        words = ["padded or cropped" if self.centred else self.method]
        if self.mapping.source_level.level:
            words.append(f"from level {self.mapping.source_level.level}")
        if self.threshold is not None:
            words.append(f"above {self.threshold}")
        return ", ".join(words)

    def memory(self) -> int:
        source = self.mapping.source_level.meta
        written = math.prod(self.grid.block) * source.n_channels
        read = min(written * math.prod(self.mapping.widths(source)), MAX_READ_VOXELS)
        cached = min(math.prod(source.shape) * source.dtype.itemsize, _CACHE_BYTES)
        return int(3 * (read + written) * source.dtype.itemsize) + cached

    def wanted(self) -> NDArray[np.bool_] | None:
        """Skip the blocks outside the source, unless they must be filled with something other than 0."""
        surveyed = super().wanted()
        if self.fill != 0 or surveyed is not None:
            return surveyed
        blocks_inside = [
            slice(part.start // side, math.ceil(part.stop / side))
            for part, side in zip(self.mapping.inside, self.grid.block, strict=True)
        ]
        wanted = np.zeros(self.grid.counts, bool)
        wanted[(..., *blocks_inside)] = True
        return wanted.ravel()

    def sparse_source(self) -> Volume | None:
        zeros_stay_zero = self.threshold is None or self.threshold >= 0
        return self.inputs[0] if zeros_stay_zero and self.fill == 0 else None

    def source_spans(self) -> Spans:
        spans = []
        for blocks, inside, taps in zip(
            self.grid.spans(), self.mapping.inside, self.mapping.taps(), strict=True
        ):
            block_taps = [taps[_part_within((block,), (inside,))[0]] for block in blocks]
            spans.append([each.span if len(each) else slice(0, 0) for each in block_taps])
        return spans

    def setup(self) -> Iterator[BlockFunction]:
        source = self.inputs[0]
        self._readers[source] = self.reader(source).with_cache(_CACHE_BYTES)
        meta = source.meta
        inside = self.mapping.inside
        taps = self.mapping.taps()  # of the voxels that are `inside`
        # A threshold applies to the average itself, and not to the integer that it would be rounded to.
        keep_unrounded = self.threshold is not None and self.method in AVERAGING and meta.dtype.kind != "f"
        dtype = np.dtype(float) if keep_unrounded else meta.dtype

        def resample_block(block: Block) -> BlockRecord | None:
            box = box_of(block.write_roi)
            shape = (meta.n_channels, *shape_of(box))
            block_taps = [along[part] for along, part in zip(taps, _part_within(box, inside), strict=True)]
            if any(len(along) == 0 for along in block_taps):  # the block lies outside the source
                block.write(self.outputs[0], np.full(shape, self.fill))
                return None

            read = box_reader(block, source)
            resampler = Resampler(read, self.method, dtype, channels=meta.n_channels, chunks=meta.chunks)
            values = resampler(block_taps)
            output_nans = int(np.count_nonzero(np.isnan(values))) if meta.dtype.kind == "f" else 0
            if self.threshold is not None:
                values = (values > self.threshold).view(np.uint8)
            if values.shape != shape:  # the block lies partly outside the source
                padded = np.full(shape, self.fill)
                padded[(..., *_part_within(inside, box))] = values
                values = padded
            block.write(self.outputs[0], values)
            if resampler.nans or output_nans:
                return {"met": resampler.nans, "left": output_nans}
            return None

        yield resample_block


def _part_within(box: Box, frame: Box) -> Box:
    """Return the part of `box` that lies in `frame`, counted from the corner of `frame`. It may be empty."""
    return tuple(
        slice(max(part.start - bounds.start, 0), max(min(part.stop, bounds.stop) - bounds.start, 0))
        for part, bounds in zip(box, frame, strict=True)
    )
