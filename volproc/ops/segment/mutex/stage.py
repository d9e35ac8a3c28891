"""The stage that turns a block's affinities into fragments."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from volproc.algorithms.boxes import box_of
from volproc.algorithms.labels import Runs, components, renumber
from volproc.algorithms.segmentation.mutex import Neighbourhood
from volproc.graph.block import Block
from volproc.ledger import BlockRecord
from volproc.ops.segment.models.patch import Patch
from volproc.ops.segment.mutex.model import MutexWatershed
from volproc.ops.segment.predict import Predict

_BYTES_PER_EDGE = 14


class MutexFragments(Predict):
    """Stores the fragments of each block's core with their edges, and no slabs."""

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
