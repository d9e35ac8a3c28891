"""Merging fragments by the affinities between them."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from volproc.algorithms.segmentation.agglomeration import Adjacencies, agglomerate
from volproc.algorithms.segmentation.fragments import Columns
from volproc.algorithms.segmentation.mutex import cluster, strongest_rows
from volproc.graph.block import Block
from volproc.ops.segment.fragment_store import FragmentStore
from volproc.ops.segment.merging import MergeRules, concatenate


@dataclass(frozen=True)
class MutexRules(MergeRules):
    """Two fragments have an edge if an affinity links them, and the mutex watershed solves the graph."""

    reads_only_neighbours: ClassVar[bool] = False  # an offset may be longer than a block
    compares_overlaps: ClassVar[bool] = False

    def edges(self, store: FragmentStore, block: Block) -> list[Columns]:
        if store.stage.record(block.index) is None:
            return []
        grid = store.grid
        edges = store.read_edges(block.index)
        ends = np.array(np.unravel_index(edges["end"], grid.shape))
        cells = ends // np.array(grid.block)[:, None]
        blocks = np.ravel_multi_index((block.time, *cells), grid.counts)
        tables = []
        for other in np.unique(blocks).tolist():
            if store.stage.record(other) is None:  # it has no fragments
                continue
            rows = np.flatnonzero(blocks == other)
            fragments = store.fragments_at(other, ends[:, rows])
            rows = rows[fragments != 0]
            table = {"a": edges["a"][rows], "b": fragments[fragments != 0], "weight": edges["weight"][rows]}
            strongest = strongest_rows(**table)
            table = {name: column[strongest] for name, column in table.items()}
            tables.append(table | {"block": np.full(len(strongest), other)})
        return tables

    def solve(
        self, fragments: Columns, edges: Iterable[Columns]
    ) -> tuple[NDArray[np.uint32], NDArray[np.int64]]:
        count = len(fragments["size"])
        graph = concatenate(edges, {"a": np.int32, "b": np.int32, "weight": np.float64})
        leaders = cluster(count, **graph)
        always = np.ones(count, bool)
        links = Adjacencies(np.arange(count, dtype=np.int32), leaders, overlap=always, joins=always)
        return agglomerate(fragments["size"], fragments["first"], links, seen=None, min_size=self.min_size)

    def solve_recipe(self) -> dict[str, Any]:
        return {"merge": "mutex watershed", "min_size": self.min_size}

    def detail(self) -> str:
        return "mutex watershed on the strongest affinities"
