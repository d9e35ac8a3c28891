"""The stage that finds the edges between the fragments of neighbouring blocks."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from volproc.algorithms.segmentation.fragments import compact
from volproc.graph.block import Block
from volproc.graph.stage import BlockFunction, Stage
from volproc.ledger import BlockRecord
from volproc.ops.segment.fragment_store import FragmentStore
from volproc.ops.segment.merging import MergeRules

_BYTES_PER_SLAB_VOXEL = 64


class Faces(Stage):
    """Runs `MergeRules.edges` on each block. A block's record is the table of its edges, if it has any."""

    def __init__(self, store: FragmentStore, rules: MergeRules) -> None:
        # The halo makes a block start as soon as it and its neighbours have their fragments.
        super().__init__(name="faces", grid=store.grid, halo=1)
        self.follows = store.stage if rules.reads_only_neighbours else None
        self._store = store
        self._rules = rules

    def recipe(self) -> dict[str, Any]:
        return self._rules.edges_recipe()

    def wanted(self) -> NDArray[np.bool_] | None:
        return self._store.stage.wanted()

    def memory(self) -> int:
        block = self.grid.block
        slab_sizes = [
            math.prod(block) // length * width
            for length, width in zip(block, self._store.overlap_width, strict=True)
        ]
        return _BYTES_PER_SLAB_VOXEL * max(slab_sizes)

    def setup(self) -> Iterator[BlockFunction]:
        yield self._find_edges

    def _find_edges(self, block: Block) -> BlockRecord | None:
        tables = self._rules.edges(self._store, block)
        if not any(len(table["a"]) for table in tables):
            return None
        return {name: _narrowed(np.concatenate([table[name] for table in tables])) for name in tables[0]}


def _narrowed(column: NDArray[Any]) -> NDArray[Any]:
    """Return a column of counts in the smallest type that holds them, and any other column as it is."""
    holds_counts = column.dtype.kind in "iu" and column.min() >= 0
    return compact(column) if holds_counts else column
