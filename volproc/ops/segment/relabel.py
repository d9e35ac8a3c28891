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
from volproc.ops.segment.predict import Predict


class Relabel(Stage):
    """Replaces each block's own ids with those of the objects."""

    reuses_arrays = False

    def __init__(self, predict: Predict, agglomerate: Agglomerate, output: Volume) -> None:
        super().__init__(name="relabel", outputs=[output], grid=predict.grid)
        self._predict, self._agglomerate = predict, agglomerate

    def recipe(self) -> dict[str, Any]:
        return {}

    def memory(self) -> int:
        return 24 * math.prod(self.grid.block)

    def wanted(self) -> NDArray[np.bool_]:
        offsets, lookup = self._agglomerate.load("offsets"), self._agglomerate.load("lookup")
        filled = np.flatnonzero(np.diff(offsets))
        wanted = np.zeros(self.grid.count, bool)
        wanted[filled] = np.maximum.reduceat(lookup, offsets[filled]) > 0
        return wanted

    def setup(self) -> Iterator[BlockFunction]:
        offsets, lookup = self._agglomerate.load("offsets"), self._agglomerate.load("lookup")
        fragments = self._predict.fragments()

        def relabel(block: Block) -> None:
            ids = np.append(np.uint32(0), lookup[offsets[block.index] : offsets[block.index + 1]])
            values, repeats = fragments.read(block.index, "values", "repeats")
            block.write(self.outputs[0], ids[values].repeat(repeats).reshape(block.write_roi.shape))

        yield relabel
