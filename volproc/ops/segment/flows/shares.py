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
_DENSE_BYTES = 6.2  # that a stored voxel takes at most, in tissue that is all foreground


@dataclass(frozen=True)
class Precision:
    """How exactly flows are stored. The steps are in Cellpose's units, in which a view's flow is 5 long."""

    step: float
    # Where cellprob is below the cutoff, a coarse step does, as long as the threshold is not below this too.
    coarse_step: float
    cutoff: float
    lowest_threshold: float


# In planes, the step is finer, since the check of flows can tip over by a single pixel.
_IN_PLANES = Precision(step=2**-13, coarse_step=2**-3, cutoff=-3, lowest_threshold=-2)
_IN_3D = Precision(step=2**-9, coarse_step=2**-2, cutoff=-7, lowest_threshold=-6)


def precision_for(job: NetworkJob) -> Precision:
    return _IN_3D if job.settings.masks.do_3D else _IN_PLANES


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
        return int(_DENSE_BYTES * self._layout.stored_voxels * self.grid().times)

    def pack(self, share: NDArray[np.float32], block: TileBlock) -> NDArray[np.uint32]:
        """Return the content of a block's slot, which takes the place of `share` in memory."""
        from volproc.algorithms.flows import packing

        is_coarse = np.zeros(self._slot, bool)
        if self._cutoff is not None:
            covered = whole_box(shape_of(block.box))
            is_coarse[covered] = self._flatten_background(share[-1][covered], block, self._cutoff)
        step = self._precision.step
        packed = share.view(np.uint32)
        packing.pack(
            share, is_coarse, step, round(self._precision.coarse_step / step), self._chunk[2], packed
        )
        return packed.reshape(self._job.channels, *self.grid().block)

    def read(self, read_slots: Callable[[Roi], NDArray[np.uint32]], box: Box) -> NDArray[np.float32]:
        """Return the flows of a box at the network's scale. `read_slots` reads a region of the array."""
        from volproc.algorithms.flows import packing

        sums = np.zeros((self._job.channels, *shape_of(box)), np.float32)
        for cell in self._layout.cells_touching(box):
            block_box = self._layout.block(cell).box
            common = intersection(box, block_box)
            planes, rows, columns = box_within(common, block_box)
            from_chunk_start = slice(columns.start - columns.start % self._chunk[2], columns.stop)
            roi = roi_of((planes, rows, from_chunk_start)) + Coordinate(np.multiply(cell, self._slot))
            packed = read_slots(Roi(roi.begin[-self._job.ndim :], roi.shape[-self._job.ndim :]))
            packed = np.ascontiguousarray(packed).reshape(-1, *roi.shape)
            packing.add_unpacked(
                packed, self._precision.step, self._chunk[2], sums[(..., *box_within(common, box))]
            )
        return add_skipped_cellprob(sums, self._layout)

    def _flatten_background(
        self, cellprob: NDArray[np.float32], block: TileBlock, cutoff: float
    ) -> NDArray[np.bool_]:
        """Return where a share's tiles, on their weighted average, put cellprob below the cutoff.

        Voxels next to others are left out, since resizing mixes them. Where no other block adds to the share,
        the cellprob of this background does not matter, and is set to that of a skipped tile.
        """
        from scipy import ndimage

        along = [part.tile_weights() for part in block.parts]
        across = [part.plane_weights() for part in block.parts]
        limit = cutoff / len(block.views) - SKIPPED_CELLPROB
        is_background = np.empty(cellprob.shape, bool)
        for z, plane in enumerate(cellprob):
            weights = across[0][z] * np.outer(along[1], along[2])
            if len(block.views) > 1:
                weights += along[0][z] * (np.outer(across[1], along[2]) + np.outer(along[1], across[2]))
            is_background[z] = plane <= limit * weights
        neighbourhood = (3 if len(block.views) > 1 else 1, 3, 3)
        is_background = ndimage.minimum_filter(is_background, neighbourhood)

        z_exclusive, y_exclusive, x_exclusive = (part.is_exclusive() for part in block.parts)
        exclusive_in_plane = np.outer(y_exclusive, x_exclusive)
        for z in np.flatnonzero(z_exclusive):
            cellprob[z][is_background[z] & exclusive_in_plane] = 0
        return is_background
