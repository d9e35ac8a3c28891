"""The stage that turns a block's affinities into fragments."""

from __future__ import annotations

import itertools
import math
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from volproc.algorithms.boxes import box_of, box_within, roi_of
from volproc.algorithms.labels import Runs, components, renumber
from volproc.algorithms.segmentation.mutex import Neighbourhood
from volproc.graph.block import Block
from volproc.ledger import BlockRecord
from volproc.ops.segment.models.patch import Patch
from volproc.ops.segment.mutex.model import MutexWatershed
from volproc.ops.segment.predict import Predict

_BYTES_PER_EDGE = 14
_SHORTEST_READ = 64  # voxels along each axis


class MutexFragments(Predict):
    """Stores the fragments of each block's core with their edges, and no slabs."""

    def read_voxels(self, block: Block) -> NDArray[Any]:
        """Read a few chunks at a time. All those under the halo take more memory than the watershed."""
        source = self.inputs[0]
        meta = self.reader(source).meta
        if meta.chunks is None:
            return super().read_voxels(block)
        pieces = []
        for part, chunk in zip(block.crop, meta.chunks, strict=True):
            step = chunk * math.ceil(_SHORTEST_READ / chunk)
            cuts = range(part.start - part.start % step + step, part.stop, step)
            pieces.append([slice(*ends) for ends in itertools.pairwise([part.start, *cuts, part.stop])])
        voxels = np.empty((meta.n_channels, *block.read_roi.shape), meta.dtype)
        for box in itertools.product(*pieces):
            voxels[(..., *box_within(box, block.crop))] = block.read(source, roi_of(box))
        return voxels if meta.n_channels > 1 else voxels[0]

    def store_labels(self, block: Block, patch: Patch, labels: NDArray[Any]) -> BlockRecord | None:
        # Parts that meet only in the halo were joined with the least context, so the graph decides on them.
        fragments, count = renumber(components(labels[block.core], connectivity=1))
        if count == 0:
            return None
        affinities = patch.by_channel()[(..., *block.core)]
        edges = self._neighbourhood.edges(affinities, fragments, box_of(block.write_roi), self.grid.shape)
        block.defer(partial(self.store.write_edges, block.index, edges))
        return self.store.write_without_slabs(block, Runs.of(fragments), count)

    def disk(self) -> int:
        """Most of it is taken by the edges that leave a block."""
        staying = np.clip(1 - np.abs(self._neighbourhood.offsets) / self.grid.block, 0, 1).prod(axis=1)
        edges_per_voxel = ((1 - staying) / np.prod(self._neighbourhood.strides, axis=1)).sum()
        return int(_BYTES_PER_EDGE * edges_per_voxel * math.prod(self.grid.shape) * self.grid.times)

    @property
    def _neighbourhood(self) -> Neighbourhood:
        assert isinstance(self.segmenter.model, MutexWatershed)
        return self.segmenter.model.neighbourhood
