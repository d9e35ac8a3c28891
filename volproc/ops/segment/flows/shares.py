"""Storing each network block's share of the flows, and adding the shares up again.

The shares lie side by side in one array, in *slots* of equal shape. So that array is a little larger than
the volume at the network's scale, and its grid of slots is the network stage's grid of blocks.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from funlib.geometry import Coordinate, Roi
from numpy.typing import NDArray

from volproc.algorithms.boxes import Box, box_within, intersection, roi_of, shape_of, whole_box
from volproc.algorithms.flows.tiling import TileBlock, TileLayout
from volproc.graph.grid import Grid
from volproc.ops.segment.flows.blending import SKIPPED_CELLPROB
from volproc.ops.segment.flows.job import NetworkJob
from volproc.storage.meta import Meta

FORMAT = 1  # the version of the array of shares

_CHUNK_VOXELS = 2**20

# In 3D, the step is as fine as this many bytes for each voxel of the volume allow, within these limits.
_WANTED_BYTES = 8.5
_FINEST_BITS = 12
_COARSEST_BITS = 8
# A stored value of dense tissue takes about this many bits, besides those after the binary point.
_OTHER_BITS = 2.2
_SPARE_BITS = 0.6  # in the estimate for the disk


@dataclass(frozen=True)
class Precision:
    """How exactly flows are stored. The steps are in Cellpose's units, in which a view's flow is 5 long."""

    bits: int  # after the binary point
    # Where cellprob is below the cutoff, a coarse step does, unless the threshold is below the lowest.
    coarse_step: float
    cutoff: float
    lowest_threshold: float

    @property
    def step(self) -> float:
        return 2.0**-self.bits


def precision_for(job: NetworkJob) -> Precision:
    """Return the precision of a job's flows. Like its blocks, it depends on the volume alone."""
    if not job.settings.masks.do_3D:
        return Precision(bits=13, coarse_step=1 / 8, cutoff=-3, lowest_threshold=-2)
    values_per_voxel = job.channels * job.layout.stored_voxels / math.prod(job.layout.shape)
    affordable = math.floor(8 * _WANTED_BYTES / values_per_voxel - _OTHER_BITS)
    bits = min(max(affordable, _COARSEST_BITS), _FINEST_BITS)
    return Precision(bits, coarse_step=1 / 4, cutoff=-7, lowest_threshold=-6)


def add_skipped_cellprob(sums: NDArray[np.float32], layout: TileLayout) -> NDArray[np.float32]:
    """Turn the sum of all shares into flows, in place."""
    sums[-1] += SKIPPED_CELLPROB * len(layout.views)
    return sums


class ShareStore:
    """The array of a job's shares. Unless it `keeps_background`, it serves no threshold that is very low."""

    def __init__(self, job: NetworkJob, keeps_background: bool) -> None:
        self._job = job
        self._layout = job.layout
        self._precision = precision_for(job)
        self._cutoff = None if keeps_background else self._precision.cutoff

        block_shape = self._layout.block_shape
        pieces = [1, 1, 1]
        self._chunk = block_shape
        while math.prod(self._chunk) > _CHUNK_VOXELS:
            pieces[int(np.argmax(self._chunk))] += 1
            self._chunk = tuple(
                math.ceil(side / count) for side, count in zip(block_shape, pieces, strict=True)
            )
        self._slot = tuple(np.multiply(self._chunk, pieces).tolist())

    @property
    def share_shape(self) -> tuple[int, ...]:
        """The shape of the array that `pack` takes."""
        return (self._job.channels, *self._slot)

    @property
    def chunks(self) -> tuple[int, ...]:
        return self._chunk[-self._job.ndim :]

    def grid(self) -> Grid:
        """Return the grid of the slots, with the source's axes."""
        ndim = self._job.ndim
        shape = tuple(np.multiply(self._slot, self._layout.counts).tolist())
        return Grid(shape[-ndim:], self._slot[-ndim:], self._job.segmenter.source.meta.n_times)

    def meta(self) -> Meta:
        """Return the shape and type of the array."""
        source = self._job.segmenter.source.meta
        like_source = source.with_channels(self._job.channels).with_spatial_shape(self.grid().shape)
        origin = (0.0,) * self._job.ndim
        return Meta(
            like_source.shape,
            np.dtype(np.uint32),
            like_source.axes,
            (1.0,) * len(origin),
            origin,
            labels=False,
        )

    def recipe(self) -> dict[str, Any]:
        """Return all that decides what a stored number means."""
        stored = {
            "format": FORMAT,
            "chunks": self.chunks,
            "step": self._precision.step,
            "cutoff": self._cutoff,
        }
        return self._job.layout_recipe() | stored

    def disk(self) -> int:
        """Return about how many bytes the array takes at most."""
        values = self._job.channels * self._layout.stored_voxels * self.grid().times
        return int(values * (self._precision.bits + _OTHER_BITS + _SPARE_BITS) / 8)

    def pack(self, share: NDArray[np.float32], block: TileBlock) -> NDArray[np.uint32]:
        """Return the content of a block's slot, which takes the place of `share` in memory."""
        from volproc.algorithms.flows import packing

        is_coarse = np.zeros(self._slot, bool)
        if self._cutoff is not None:
            covered = whole_box(shape_of(block.box))
            is_coarse[covered] = self._flatten_background(share[-1][covered], block)
        step = self._precision.step
        packed = share.view(np.uint32)
        packing.pack(share, is_coarse, step, round(self._precision.coarse_step / step), self._chunk, packed)
        return packed.reshape(self._job.channels, *self.grid().block)

    def read(self, read_slots: Callable[[Roi], NDArray[np.uint32]], box: Box) -> NDArray[np.float32]:
        """Return the flows of a box at the network's scale. `read_slots` reads a region of the array."""
        from volproc.algorithms.flows import packing

        sums = np.zeros((self._job.channels, *shape_of(box)), np.float32)
        for cell in self._layout.cells_touching(box):
            block_box = self._layout.block(cell).box
            common = intersection(box, block_box)
            planes, rows, columns = box_within(common, block_box)
            rows = slice(rows.start - rows.start % self._chunk[1], rows.stop)
            columns = slice(columns.start - columns.start % self._chunk[2], columns.stop)
            roi = roi_of((planes, rows, columns)) + Coordinate(np.multiply(cell, self._slot))
            packed = read_slots(Roi(roi.begin[-self._job.ndim :], roi.shape[-self._job.ndim :]))
            packed = np.ascontiguousarray(packed).reshape(-1, *roi.shape)
            packing.add_unpacked(
                packed, self._precision.step, self._chunk, sums[(..., *box_within(common, box))]
            )
        return add_skipped_cellprob(sums, self._layout)

    def _flatten_background(self, cellprob: NDArray[np.float32], block: TileBlock) -> NDArray[np.bool_]:
        """Return where a share's tiles, on their weighted average, put cellprob below the cutoff.

        The neighbours of what may be foreground are left out, since resizing mixes them with it. Where no
        other block adds to the share, the cellprob of this background is set to that of a skipped tile.
        """
        along = [part.tile_weights() for part in block.parts]
        across = [part.plane_weights() for part in block.parts]
        views = len(block.views)
        # In the units of a share, for a weight of 1.
        cutoff = self._precision.cutoff / views - SKIPPED_CELLPROB
        lowest_threshold = self._precision.lowest_threshold / views - SKIPPED_CELLPROB
        is_background = np.empty(cellprob.shape, bool)
        may_be_foreground = np.empty(cellprob.shape, bool)
        for z, plane in enumerate(cellprob):
            weights = across[0][z] * np.outer(along[1], along[2])
            if views > 1:
                weights += along[0][z] * (np.outer(across[1], along[2]) + np.outer(along[1], across[2]))
            is_background[z] = plane <= weights * cutoff
            may_be_foreground[z] = plane > weights * lowest_threshold
        for axis in range(0 if views > 1 else 1, 3):  # several times as quick as scipy's dilation
            rows = np.moveaxis(may_be_foreground, axis, 0)
            rows[1:] |= rows[:-1]
            rows[:-1] |= rows[1:]
        is_background &= ~may_be_foreground

        z_exclusive, y_exclusive, x_exclusive = (part.is_exclusive() for part in block.parts)
        exclusive_in_plane = np.outer(y_exclusive, x_exclusive)
        for z in np.flatnonzero(z_exclusive):
            cellprob[z][is_background[z] & exclusive_in_plane] = 0
        return is_background
