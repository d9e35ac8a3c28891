"""The base of the operations that write one new volume."""

from __future__ import annotations

import os
from abc import abstractmethod
from collections.abc import Mapping
from typing import Any

from volproc import checks
from volproc.graph.grid import Grid, default_block
from volproc.graph.operation import Operation
from volproc.graph.origin import OutputOrigin
from volproc.graph.result import Result
from volproc.graph.volume import Volume
from volproc.ops.pyramid.label_levels import levels_for_labels
from volproc.storage.meta import Meta
from volproc.storage.options import Storage
from volproc.storage.zarr_n5.image_output import ImageOutput


class VolumeOperation(Operation):
    """An operation whose only output is a new volume. A subclass writes `levels` and `stages`."""

    # A volume that is written among the labels of an image must get the levels of that image.
    extra_operations = staticmethod(levels_for_labels)

    def __init__(
        self, out: str | os.PathLike[str], storage: Storage | None, inputs: Mapping[str, Result | None]
    ) -> None:
        self.output = ImageOutput(out, storage)
        super().__init__([self.output], inputs)

    @abstractmethod
    def levels(self) -> list[Meta]:
        """Return the levels that the stages write, each with the chunks that `ImageOutput.fit` gave it."""

    def volume(self) -> Volume:
        """Return the output as a volume, for a stage to list among its outputs."""
        return Volume(OutputOrigin(self.output, self.levels, self))

    def result(self) -> Volume:
        """Return the lazy volume for the user. Planning once here finds what is wrong with the arguments."""
        self.levels()
        self.stages()
        return self.volume()


def grid_for(source: Volume, output: ImageOutput, block: Any, halo: tuple[int, ...] | None = None) -> Grid:
    """Return a grid over `source` with the user's `block`, or with a default that suits both volumes."""
    meta = source.meta
    if block is None:
        return Grid.over(meta, default_block(meta, halo, output.block_multiple(meta)))
    return Grid.over(meta, checks.per_axis("block", block, meta.spatial_axes, source, minimum=1))
