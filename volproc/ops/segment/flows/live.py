"""Computing the flows of a small part of a volume in the calling process, for a preview or an audit."""

from __future__ import annotations

import math
from time import perf_counter

import numpy as np
from numpy.typing import NDArray

from volproc.algorithms.boxes import Box, box_within, grown, intersection, shape_of
from volproc.algorithms.flows.tiling import TileBlock
from volproc.ops.segment.flows.blending import blend_tiles
from volproc.ops.segment.flows.job import NetworkJob, TileChoice
from volproc.ops.segment.flows.shares import add_skipped_cellprob, precision_for
from volproc.ops.segment.models.cellpose.model import LoadedCellpose

_KEPT_DIAMETERS = 2  # flows are kept this far around a box, since a wider box is often asked for next


class LiveFlows:
    """Computes those of a run's tiles that reach into the boxes that are asked for, and keeps their flows.

    It is a `FlowReader`.
    """

    def __init__(self, job: NetworkJob, loaded: LoadedCellpose) -> None:
        self._job = job
        self._network = loaded.network
        self._read_image = job.image_reader(loaded.context.statistics)
        self._mask = job.segmenter.open_mask()
        self._time: int | None = None
        self._region: Box = ()  # that `_sums` covers
        self._sums = np.empty(0, np.float32)
        self._finished: list[Box] = []  # all tiles that reach into these boxes are in `_sums`
        self._seconds = 0.0
        self._pixels = 0

    def seconds_for_volume(self) -> float:
        """Return how long all tiles of one time point would take, at the speed seen so far."""
        return self._seconds * self._job.layout.pixels / max(self._pixels, 1)

    def __call__(self, time: int, box: Box) -> NDArray[np.float32]:
        """Return the flows of a box of the source."""
        self._compute(time, self._job.to_source.source_box(box))
        return self._job.to_source.read(self._read_sums, box)

    def _read_sums(self, box: Box) -> NDArray[np.float32]:
        return add_skipped_cellprob(
            self._sums[(..., *box_within(box, self._region))].copy(), self._job.layout
        )

    def _compute(self, time: int, box: Box) -> None:
        """Add all tiles that reach into a box at the network's scale."""
        layout = self._job.layout
        if time != self._time or intersection(box, self._region) != box:
            margin = math.ceil(_KEPT_DIAMETERS * self._job.model.weights.facts.network_diameter)
            self._time = time
            self._region = grown(box, (margin if len(layout.views) > 1 else 0, margin, margin), layout.shape)
            self._sums = np.zeros((self._job.channels, *shape_of(self._region)), np.float32)
            self._finished = []
        for block in map(layout.block, layout.cells_touching(box)):
            choice = self._job.choose_tiles(block, self._mask, time)
            for view, chosen in choice.items():
                chosen &= block.touching(view, box)
                for finished in self._finished:
                    chosen &= ~block.touching(view, finished)
            if any(chosen.any() for chosen in choice.values()):
                self._add_share(time, block, choice)
        self._finished.append(box)

    def _add_share(self, time: int, block: TileBlock, choice: TileChoice) -> None:
        started = perf_counter()
        image = self._read_image(time, block.box)
        shape = (self._job.channels, *shape_of(block.box))
        share = blend_tiles(
            self._network, image, block, choice, shape, flips=self._job.settings.tiles.augment
        )
        self._seconds += perf_counter() - started
        self._pixels += sum(
            int(chosen.sum()) * self._job.layout.tile_pixels(view) for view, chosen in choice.items()
        )

        common = intersection(block.box, self._region)
        step = precision_for(self._job).step  # rounded as a run stores it
        rounded = np.rint(share[(..., *box_within(common, block.box))] / step) * step
        self._sums[(..., *box_within(common, self._region))] += rounded
