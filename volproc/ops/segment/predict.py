"""The two stages that read the source: one counts its intensities, and one runs the model on it."""

from __future__ import annotations

import itertools
import logging
import math
from collections.abc import Iterator
from dataclasses import asdict, replace
from functools import partial, reduce
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from volproc.algorithms.histogram import Histogram
from volproc.graph.block import Block
from volproc.graph.grid import Grid, default_block
from volproc.graph.stage import BlockFunction, Stage
from volproc.graph.volume import Volume
from volproc.ledger import BlockRecord
from volproc.ops.segment.fragment_store import FragmentStore
from volproc.ops.segment.models.base import Model
from volproc.ops.segment.models.patch import Patch
from volproc.ops.segment.models.statistics import Statistics, add_histograms
from volproc.ops.segment.segmenter import Segmenter
from volproc.storage.fs.atomic import read_json, write_json
from volproc.storage.manifest import require_format

FORMAT = 1  # the version of the intermediates and block records of all stages of a segmentation

log = logging.getLogger("volproc")

_FAINT = 0.5  # a time point with less of the brightest one's contrast gives a warning
_PREPROCESSED_BYTES = 8  # for each voxel and channel
_LABEL_BYTES = 12  # for each voxel


class PatchStage(Stage):
    """Base of the stages that see each block as the model does. They skip blocks outside the mask."""

    def __init__(self, name: str, segmenter: Segmenter, grid: Grid, halo: Any, needs: str = "cpu") -> None:
        super().__init__(name=name, inputs=[segmenter.source], grid=grid, halo=halo, needs=needs)
        self.segmenter = segmenter
        self.mask = segmenter.open_mask()
        self.reads_ahead = self.mask is None  # a block may turn out to be outside the mask

    def prepare(self) -> None:
        if self.mask:
            self.mask.survey(self.grid, self.folder)

    def read_patch(self, block: Block) -> Patch | None:
        """Return the preprocessed block with its halo, or None if the block is outside the mask."""
        read = partial(self.read_voxels, block)
        return self.segmenter.make_patch(read, self.mask, block.time, block.read_roi, block.write_roi)

    def read_voxels(self, block: Block) -> NDArray[Any]:
        """Return the block with its halo, as the source has it."""
        return block.read(self.inputs[0])


class GatherStatistics(PatchStage):
    """Counts intensities. A block's record holds its histogram for each channel."""

    def __init__(self, segmenter: Segmenter, grid: Grid) -> None:
        halo = segmenter.halo if segmenter.preprocess else 0  # only preprocessing looks beyond the block
        super().__init__("statistics", segmenter, grid, halo)

    @classmethod
    def on_default_grid(cls, segmenter: Segmenter) -> GatherStatistics:
        """Return the stage with blocks that do not depend on the user's."""
        meta = segmenter.source.meta
        halo = segmenter.halo if segmenter.preprocess else None
        return cls(segmenter, Grid.over(meta, default_block(meta, halo)))

    def recipe(self) -> dict[str, Any]:
        return self.segmenter.patch_recipe()

    def sparse_source(self) -> Volume | None:
        """The zeros of skipped blocks are added up unread, unless preprocessing or a mask is in play."""
        return None if self.segmenter.preprocess or self.mask else self.inputs[0]

    def setup(self) -> Iterator[BlockFunction]:
        def count(block: Block) -> BlockRecord | None:
            patch = self.read_patch(block)
            if patch is None:
                return None
            return {f"channel {i}": histogram.packed() for i, histogram in enumerate(patch.histograms())}

        yield count

    def statistics(self) -> Statistics:
        """Return what the model makes of the histograms: those of the whole volume, or of each time point."""
        model = self.segmenter.model
        if self.segmenter.counts_each_time:
            by_time = {time: model.summarized(histograms) for time, histograms in self._histograms_by_time()}
            unused = model.summarized([])  # for a time point that is all outside the mask
            return Statistics(by_time=[by_time.get(time, unused) for time in range(self.grid.times)])
        histograms, warning = self.pooled_histograms()
        if warning is not None:
            log.warning("%s", warning)
        return replace(model.summarized(histograms), warning=warning)

    def pooled_histograms(self) -> tuple[list[Histogram], str | None]:
        """Return the histogram of each channel over all time points, and a warning if those differ much."""
        total: list[Histogram] = []
        contrasts = {}
        for time, histograms in self._histograms_by_time():
            total = add_histograms(total, histograms)
            if self.grid.times > 1:
                contrasts[time] = max(histogram.contrast() for histogram in histograms)
        faintest = min(contrasts, key=contrasts.__getitem__, default=None)
        if faintest is None or contrasts[faintest] >= _FAINT * max(contrasts.values()):
            return total, None
        share = contrasts[faintest] / max(contrasts.values())
        return total, (
            f"time point {faintest} of {self.segmenter.source} has {share:.0%} of the contrast of the "
            'brightest, so its objects may be lost; if the sample bleaches, give statistics="time"'
        )

    def _histograms_by_time(self) -> Iterator[tuple[int, list[Histogram]]]:
        meta = self.segmenter.source.meta
        blocks_per_time = self.grid.count // self.grid.times
        skipped_zeros = self._skipped_zeros()
        recorded = itertools.groupby(self.records(), key=lambda each: each[0] // blocks_per_time)
        for time, records in recorded:
            total: list[Histogram] = []
            for _, record in records:
                total = add_histograms(total, [Histogram.unpacked(packed) for packed in record.values()])
            if time in skipped_zeros:
                zeros = Histogram.of_zeros(skipped_zeros.pop(time), meta.dtype)
                total = [histogram + zeros for histogram in total]
            yield time, total
        for time, count in skipped_zeros.items():  # these have no stored chunk at all
            yield time, [Histogram.of_zeros(count, meta.dtype)] * meta.n_channels

    def _skipped_zeros(self) -> dict[int, int]:
        """Return, by time point, how many voxels lie in blocks that were skipped as all zeros."""
        wanted = None if self.sparse_source() is None else self.wanted()
        if wanted is None:
            return {}
        lengths = [np.array([span.stop - span.start for span in spans]) for spans in self.grid.spans()]
        sizes = reduce(np.multiply.outer, lengths).ravel()
        skipped_by_time = ~wanted.reshape(self.grid.times, -1)
        return {
            time: int(sizes[skipped].sum()) for time, skipped in enumerate(skipped_by_time) if skipped.any()
        }


class Predict(PatchStage):
    """Runs the model on each block, and puts the fragments into `store`."""

    def __init__(
        self, segmenter: Segmenter, grid: Grid, gather: GatherStatistics | None, needs: str | None
    ) -> None:
        super().__init__("predict", segmenter, grid, segmenter.halo)
        choose_workers(self, segmenter.model, needs)
        self._gather = gather

        rules = segmenter.merge_rules()
        diagonal_width = rules.overlap_width if rules.exact else self.halo
        self.store = FragmentStore(self, rules.overlap_width, diagonal_width)
        # Even a halo of 1 would make a block decode the 26 chunks around its own. So where the rules allow
        # it, copies of the block's outer voxels serve as its halo.
        self._repeats_border = rules.joins_by_faces and not segmenter.preprocess
        if self._repeats_border:
            self.reads_ahead = False
            self.reads_halo = False

    def recipe(self) -> dict[str, Any]:
        segmenter = self.segmenter
        return segmenter.model.recipe() | segmenter.patch_recipe() | segmenter.statistics_recipe()

    def detail(self) -> str:
        return repr(self.segmenter.model)

    def memory(self) -> int:
        meta = self.segmenter.source.meta
        shape = self.grid.shape_with_halo(self.halo)
        per_channel = meta.dtype.itemsize + (_PREPROCESSED_BYTES if self.segmenter.preprocess else 0)
        per_voxel = meta.n_channels * per_channel + _LABEL_BYTES
        return per_voxel * math.prod(shape) + self.segmenter.model.memory(shape, meta.n_channels)

    def prepare(self) -> None:
        super().prepare()
        store_statistics(self.folder, self.segmenter, self._gather)

    def sparse_source(self) -> Volume | None:
        segmenter = self.segmenter
        finds_nothing = segmenter.model.finds_nothing_in_zeros(read_statistics(self.folder))
        return self.inputs[0] if finds_nothing and not segmenter.preprocess else None

    def read_patch(self, block: Block) -> Patch | None:
        if not self._repeats_border:
            return super().read_patch(block)
        core = block.write_roi
        read = partial(block.read, self.inputs[0], core)
        patch = self.segmenter.make_patch(read, self.mask, block.time, core, core)
        return None if patch is None else patch.with_repeated_border(block.crop)

    def setup(self) -> Iterator[BlockFunction]:
        with self.segmenter.load_model(read_statistics(self.folder), self.may_use_gpu) as label:

            def predict(block: Block) -> BlockRecord | None:
                patch = self.read_patch(block)
                return None if patch is None else self.store_labels(block, patch, label(patch))

            yield predict

    def store_labels(self, block: Block, patch: Patch, labels: NDArray[Any]) -> BlockRecord | None:
        """Put the labels of a patch into the store, and return the block's record."""
        # Copies of a block's outer voxels say nothing about its diagonal neighbours.
        return self.store.write(block, labels, patch.inside, diagonals=not self._repeats_border)


def choose_workers(stage: Stage, model: Model, needs: str | None) -> None:
    """Give the stage that runs `model` the class of worker that the user `needs`, or else the model's."""
    gpu = model.gpu if needs is None else needs == "gpu"
    stage.needs = "gpu" if gpu else "cpu"
    stage.prefers_gpu = gpu is None
    stage.may_use_gpu = needs != "cpu"


def needs_own_count(segmenter: Segmenter) -> bool:
    """Return whether a segmentation needs a stage that counts its intensities."""
    return segmenter.model.statistics() is not None and segmenter.shared is None


def store_statistics(folder: Path, segmenter: Segmenter, gather: GatherStatistics | None) -> None:
    """Store the statistics with the stage that runs the model, so that no worker has to add up histograms."""
    statistics = Statistics() if gather is None else gather.statistics()
    if segmenter.shared is not None:
        statistics = segmenter.shared.for_model(segmenter.model)
    write_json(folder / "statistics.json", {"format": FORMAT, **asdict(statistics)})


def read_statistics(folder: Path) -> Statistics:
    """Return what `store_statistics` stored in a stage's folder."""
    stored = read_json(folder / "statistics.json") or {}
    require_format(stored.pop("format", None), FORMAT, f"the work folder {folder}")
    return Statistics(**stored | {"by_time": [Statistics(**each) for each in stored.get("by_time", ())]})
