"""The stages that read the source: its statistics, if the model wants any, and the model itself."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from volproc.algorithms.histogram import Histogram
from volproc.algorithms.segmentation.fragments import fragments
from volproc.errors import VolprocError
from volproc.graph.block import Block
from volproc.graph.grid import Grid
from volproc.graph.stage import BlockFunction, Stage
from volproc.ledger import BlockRecord
from volproc.ops.mask import surveyed
from volproc.ops.segment.models.base import Patch, Statistics
from volproc.ops.segment.packing import BlockFiles
from volproc.ops.segment.segmenter import Segmenter
from volproc.ops.segment.slabs import Slabs
from volproc.storage.fs.atomic import read_json, write_json
from volproc.storage.manifest import require_format

FORMAT = 1  # of the intermediates and block records of all the stages of a segmentation


class _Reading(Stage):
    """A stage that shows the model's view of each block inside the mask."""

    def __init__(self, name: str, segmenter: Segmenter, grid: Grid, halo: Any, needs: str = "cpu") -> None:
        super().__init__(name=name, inputs=[segmenter.source], grid=grid, halo=halo, needs=needs)
        self.segmenter, self.mask = segmenter, segmenter.open_mask()
        self.reads_ahead = self.mask is None

    def prepare(self) -> None:
        if self.mask:
            self.mask.survey(self.grid, self.folder)

    def wanted(self) -> NDArray[np.bool_] | None:
        return surveyed(self.folder)

    def patch(self, block: Block) -> Patch | None:
        read = partial(block.read, self.inputs[0])
        return self.segmenter.patch(read, self.mask, block.time, block.read_roi, block.write_roi)


class GatherStatistics(_Reading):
    """Each block's record is its histogram, for each channel."""

    def __init__(self, segmenter: Segmenter, grid: Grid) -> None:
        super().__init__("statistics", segmenter, grid, segmenter.halo if segmenter.preprocess else 0)

    def recipe(self) -> dict[str, Any]:
        return self.segmenter.patch_recipe()

    def setup(self) -> Iterator[BlockFunction]:
        def count(block: Block) -> BlockRecord | None:
            if (patch := self.patch(block)) is None:
                return None
            return {f"channel {i}": each.packed() for i, each in enumerate(patch.histograms())}

        yield count

    def histograms(self) -> list[Histogram]:
        """Of the whole volume."""
        total: list[Histogram] = []
        for _, record in self.records():
            part = [Histogram.unpacked(packed) for packed in record.values()]
            if total and len(part) != len(total):
                raise VolprocError(
                    f"preprocess gave {len(total)} channels in one block, {len(part)} in another"
                )
            total = [ours + theirs for ours, theirs in zip(total, part, strict=True)] if total else part
        return total or [Histogram.of(np.empty(0))]  # the mask may cover nothing


class Predict(_Reading):
    """Runs the model, and stores each block's fragments and slabs.

    A block's record is the table of its fragments. A block with no record has none, and stores nothing.
    """

    def __init__(
        self, segmenter: Segmenter, grid: Grid, gathering: GatherStatistics | None, needs: str | None
    ) -> None:
        model = segmenter.model
        super().__init__("predict", segmenter, grid, segmenter.halo, needs or model.needs)
        self.prefers_gpu = model.prefers_gpu and needs is None
        self._gathering = gathering
        # Even a halo of 1 would have a block decode the 26 chunks around its own.
        self.repeats_faces = model.joins_by_faces and not segmenter.preprocess
        self.reads_ahead &= not self.repeats_faces
        self.exact = model.exact(segmenter.setting)

    def recipe(self) -> dict[str, Any]:
        return self.segmenter.model.recipe() | self.segmenter.patch_recipe()

    def detail(self) -> str:
        return repr(self.segmenter.model)

    def memory(self) -> int:
        grid, meta = self.grid, self.segmenter.source.meta
        shape = tuple(min(b + 2 * h, n) for b, h, n in zip(grid.block, self.halo, grid.shape, strict=True))
        per_voxel = meta.n_channels * (meta.dtype.itemsize + 8 * bool(self.segmenter.preprocess)) + 12
        return per_voxel * math.prod(shape) + self.segmenter.model.memory(shape, meta.n_channels)

    def prepare(self) -> None:
        super().prepare()
        model = self.segmenter.model
        statistics = model.statistics(self._gathering.histograms()) if self._gathering else Statistics()
        write_json(self.folder / "statistics.json", {"format": FORMAT, **asdict(statistics)})

    def statistics(self) -> Statistics:
        return stored_statistics(self.folder)

    def fragments(self) -> BlockFiles:
        """Each block's core with the block's own ids: raveled, as `values` and their `repeats`."""
        return BlockFiles(self.folder / "fragments")

    def slabs(self) -> Slabs:
        rim = self.segmenter.model.rim(self.segmenter.setting)
        return Slabs(BlockFiles(self.folder / "slabs"), self.grid, rim, rim if self.exact else self.halo)

    def patch(self, block: Block) -> Patch | None:
        if not self.repeats_faces:
            return super().patch(block)
        roi = block.write_roi
        patch = self.segmenter.patch(
            partial(block.read, self.inputs[0], roi), self.mask, block.time, roi, roi
        )
        return None if patch is None else patch.extended(block.crop)

    def setup(self) -> Iterator[BlockFunction]:
        store, slabs = self.fragments(), self.slabs()
        with self.segmenter.loaded(self.statistics()) as model:

            def predict(block: Block) -> BlockRecord | None:
                if (patch := self.patch(block)) is None:
                    return None
                found = fragments(model(patch), block.core, patch.around(slabs.rim), patch.inside)
                if found is None:
                    return None
                if found.table["size"].any():
                    values, repeats = found.core.stretches()
                    block.defer(partial(store.write, block.index, {"values": values, "repeats": repeats}))
                # Copies of a block's outer voxels say nothing of its diagonal neighbours.
                inside = None if self.repeats_faces else patch.inside
                sides = slabs.cut(block.index, patch.crop, found.labels, inside)
                if sides:
                    block.defer(partial(slabs.files.write, block.index, sides))
                return {"sides": list(sides), "cut": self._cut_off(block, found.extents), **found.table}

            yield predict

    def _cut_off(self, block: Block, extents: NDArray[np.int64]) -> NDArray[np.bool_]:
        """Which fragments meet the end of the halo, where the volume goes on."""
        begin, end = np.array(block.read_roi.begin), np.array(block.read_roi.end)
        low = (extents[:, 0] == 0) & (begin > 0)
        high = (extents[:, 1] == end - begin) & (end < self.grid.shape)
        return (low | high).any(axis=1)


def stored_statistics(folder: Path) -> Statistics:
    """What the predict stage with this folder knew of the whole volume."""
    stored = read_json(folder / "statistics.json") or {}
    require_format(stored.pop("format", None), FORMAT, f"the work folder {folder}")
    return Statistics(**stored)
