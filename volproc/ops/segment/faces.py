"""The stage that compares neighbouring blocks."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from volproc.algorithms.segmentation.fragments import Table, adjacencies, compact
from volproc.graph.block import Block
from volproc.graph.stage import BlockFunction, Stage
from volproc.ledger import BlockRecord
from volproc.ops.segment.predict import Predict
from volproc.ops.segment.slabs import Slabs, Step, side, steps


class Faces(Stage):
    """A block's record is its face adjacencies: a table of the overlaps with the blocks after it."""

    def __init__(self, predict: Predict) -> None:
        super().__init__(name="faces", grid=predict.grid, halo=1)
        self.follows = self._predict = predict

    def recipe(self) -> dict[str, Any]:
        return {}

    def wanted(self) -> NDArray[np.bool_] | None:
        return self._predict.wanted()

    def memory(self) -> int:
        block, segmenter = self.grid.block, self._predict.segmenter
        rim = segmenter.model.rim(segmenter.setting)
        return 64 * max(int(np.prod(block)) // n * r for n, r in zip(block, rim, strict=True))

    def setup(self) -> Iterator[BlockFunction]:
        slabs, exact = self._predict.slabs(), self._predict.exact

        def compare(block: Block) -> BlockRecord | None:
            tables = [_compared(slabs, block.index, step, exact) for step in self._steps(slabs, block.index)]
            if not any(len(table["a"]) for table in tables):
                return None
            return {name: compact(np.concatenate([table[name] for table in tables])) for name in tables[0]}

        yield compare

    def _steps(self, slabs: Slabs, index: int) -> Iterator[Step]:
        """The way to each later neighbour that may share an object with this block."""

        @cache
        def sides(step: Step) -> list[str] | None:
            other = slabs.neighbour(index, step)
            record = None if other is None else self._predict.record(other)
            return None if record is None else record["sides"]

        here = (0,) * len(self.grid.shape)
        for step, between in steps(len(here)).items():
            if step < here or side(step) not in (sides(here) or ()):
                continue
            # A block sees only a part of those between, and so may have cut a slab that is not needed.
            needed = not between or None in map(sides, between)
            if needed and side(_back(step)) in (sides(step) or ()):
                yield step


def _back(step: Step) -> Step:
    return tuple(-by for by in step)


def _compared(slabs: Slabs, index: int, step: Step, exact: bool) -> Table:
    other = slabs.neighbour(index, step)
    assert other is not None
    ours, theirs = slabs.read(index, step), slabs.read(other, _back(step))
    table = adjacencies(ours, theirs, None if exact else slabs.face(index, step))
    return table | {"block": np.full(len(table["a"]), other)}
