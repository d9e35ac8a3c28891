"""The stage that writes the final labels."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from volproc.graph.block import Block
from volproc.graph.stage import BlockFunction, Stage
from volproc.graph.volume import Volume
from volproc.ops.segment.agglomerate import Agglomerate
from volproc.ops.segment.fragment_store import FragmentStore

_BYTES_PER_VOXEL = 24


class Relabel(Stage):
    """Writes each block's fragments to the output, with the ids of their objects in place of their own."""

    reuses_arrays = False

    def __init__(self, store: FragmentStore, agglomerate: Agglomerate, output: Volume) -> None:
        super().__init__(name="relabel", outputs=[output], grid=store.grid)
        self._store = store
        self._agglomerate = agglomerate

    def recipe(self) -> dict[str, Any]:
        return {}

    def memory(self) -> int:
        return _BYTES_PER_VOXEL * math.prod(self.grid.block)

    def wanted(self) -> NDArray[np.bool_]:
        """Return, for each block, whether any of its fragments belongs to an object."""
        offsets = self._agglomerate.load("offsets")
        lookup = self._agglomerate.load("lookup")
        with_fragments = np.flatnonzero(np.diff(offsets))
        wanted = np.zeros(self.grid.count, bool)
        wanted[with_fragments] = np.maximum.reduceat(lookup, offsets[with_fragments]) > 0
        return wanted

    def setup(self) -> Iterator[BlockFunction]:
        offsets = self._agglomerate.load("offsets")
        lookup = self._agglomerate.load("lookup")

        def relabel(block: Block) -> None:
            block_lookup = lookup[offsets[block.index] : offsets[block.index + 1]]
            object_ids = np.append(np.uint32(0), block_lookup)  # fragments count from 1
            values, repeats = self._store.read_core(block.index)
            labels = object_ids[values].repeat(repeats).reshape(block.write_roi.shape)
            block.write(self.outputs[0], labels)

        yield relabel
