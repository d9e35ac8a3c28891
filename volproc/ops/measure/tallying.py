"""The stage that takes the sums over each object in each block."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from volproc.algorithms import measuring, surfaces
from volproc.algorithms.boxes import box_of
from volproc.algorithms.measuring import Tally
from volproc.graph.block import Block
from volproc.graph.grid import Grid
from volproc.graph.stage import BlockFunction, Stage, numbered_key
from volproc.graph.volume import Volume
from volproc.ledger import BlockRecord
from volproc.ops.measure.request import Request
from volproc.ops.measure.sampling import Window, place, sample

OVERLAP = "overlap "  # in a record, how the keys of the overlaps with parents begin
_BYTES_PER_SAMPLE = 32


class MeasureStage(Stage):
    """Returns the tally of each block as the block's record, which the ledger keeps."""

    def __init__(self, request: Request, block: tuple[int, ...]) -> None:
        self.request = request
        self.meta = request.labels.meta
        self.intensities = request.placed_intensities()
        self.parents = None if request.parents is None else place(request.parents, request.labels, "parents")
        self._with_shape = "shape" in request.features
        self._others = [*self.intensities, *filter(None, [self.parents])]
        self.reads_anywhere = not all(placed.on_same_grid for placed in self._others)
        super().__init__(
            name="measure",
            inputs=list(request.inputs().values()),
            grid=Grid.over(self.meta, block),
            halo=surfaces.MARGIN[len(block)] if self._with_shape else 0,
        )

    def recipe(self) -> dict[str, Any]:
        # The names of the channels are in the table's header, but not in the identity of the intensity.
        recipe: dict[str, Any] = {"channels": self.request.suffixes()}
        if self.request.features:
            recipe["features"] = self.request.features
        return recipe

    def memory(self) -> int:
        finer = [each.samples_per_voxel for each in self._others if not each.on_same_grid]
        return super().memory() + int(_BYTES_PER_SAMPLE * math.prod(self.grid.block) * max(finer, default=0))

    def sparse_source(self) -> Volume:
        return self.request.labels

    def setup(self) -> Iterator[BlockFunction]:
        yield self._tally

    def empty_record(self) -> Tally:
        """Return a record of no objects, whose arrays have the types and widths that real ones will have."""
        one_voxel = (1,) * len(self.grid.shape)
        labels = np.zeros(one_voxel, self.meta.dtype)
        record = measuring.tally_block(labels, one_voxel, with_scatter=self._with_shape)
        if self._with_shape:
            record["surface"] = np.zeros(0)
        for position, placed in enumerate(self.intensities):
            meta = placed.volume.meta
            image = np.zeros((meta.n_channels, *one_voxel), meta.dtype)
            sums = measuring.intensity_sums(labels, image, record["label"])
            record |= _numbered(sums, position, with_count=not placed.on_same_grid)
        if self.parents is not None:
            parents = np.zeros(one_voxel, self.parents.volume.dtype)
            record |= _prefixed(measuring.overlaps(labels, parents, 0))
        return record

    def _tally(self, block: Block) -> BlockRecord | None:
        with_halo = block.read(self.request.labels)
        labels = block.trim(with_halo)
        if not labels.any():
            return None
        roi = block.write_roi
        box = box_of(roi)

        # The usual case, one intensity on the grid of the labels, needs just one pass over them.
        first = self.intensities[0] if self.intensities and self.intensities[0].on_same_grid else None
        image = None if first is None else block.read(first.volume, roi).reshape(-1, *roi.shape)
        record = measuring.tally_block(labels, roi.begin, block.time, image, with_scatter=self._with_shape)
        for position, placed in enumerate(self.intensities):
            if placed is not first:
                window = Window(block, box, labels, [placed])
                sums = measuring.intensity_sums(window.labels, window.images[0], record["label"])
                record |= _numbered(sums, position, with_count=not placed.on_same_grid)
        if self._with_shape:
            measure_surfaces = surfaces.surface_areas if labels.ndim == 3 else surfaces.perimeters
            padded = with_margin(block, with_halo, self.halo[0])
            record["surface"] = measure_surfaces(padded, record["label"], tuple(self.meta.voxel_size))
        if self.parents is not None:
            in_box, [in_parents] = sample(box, [self.parents], at_labels=True)
            covered = tuple(slice(along[0], along[-1] + 1) if len(along) else slice(0) for along in in_box)
            parents = self.parents.read(block, in_parents)[0]
            record |= _prefixed(measuring.overlaps(labels[covered], parents, block.time))
        return record


def with_margin(block: Block, voxels: NDArray[Any], margin: int) -> NDArray[Any]:
    """Return the `voxels` of a block and its halo, with zeros where the volume's border cuts the halo off."""
    before = margin - np.subtract(block.write_roi.begin, block.read_roi.begin)
    after = margin - np.subtract(block.read_roi.end, block.write_roi.end)
    return np.pad(voxels, np.column_stack([before, after]))


def split_record(record: Mapping[str, NDArray[Any]]) -> tuple[Tally, Tally]:
    """Return the tally in a record, and its overlaps with parents."""
    tally = {key: column for key, column in record.items() if not key.startswith(OVERLAP)}
    overlaps = {key.removeprefix(OVERLAP): column for key, column in record.items() if key not in tally}
    return tally, overlaps


def _numbered(sums: Tally, position: int, *, with_count: bool) -> Tally:
    """Give the sums of an intensity their keys in the tally. On the same grid, `voxels` is their count."""
    return {numbered_key(key, position): sums[key] for key in sums if with_count or key != "count"}


def _prefixed(overlaps: Tally) -> Tally:
    return {OVERLAP + key: column for key, column in overlaps.items()}
