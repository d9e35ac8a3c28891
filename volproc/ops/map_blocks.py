"""Apply a function to every block."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from volproc import checks
from volproc.graph.block import Block
from volproc.graph.grid import Grid
from volproc.graph.stage import BlockFunction, Stage
from volproc.graph.volume import Volume, derived_meta, open
from volproc.ops.mask import Mask, mask_notes, surveyed
from volproc.ops.user_function import UserFunction
from volproc.ops.volume_operation import VolumeOperation, grid_for
from volproc.storage.meta import Meta
from volproc.storage.options import Storage


def map_blocks(
    source: Any,
    out: str | os.PathLike[str],
    *,
    fn: Callable[..., Any],
    kwargs: Mapping[str, Any] | None = None,
    halo: checks.PerAxis = 0,
    block: checks.PerAxis | None = None,
    dtype: DTypeLike | None = None,
    channels: int | None = None,
    mask: Any = None,
    needs: str = "cpu",
    version: object = None,
    storage: Storage | None = None,
) -> Volume:
    """Apply `fn` to each block with its halo, and store the results without the halos.

    Parameters
    ----------
    fn, kwargs
        `fn(array, **kwargs)` returns an array of the same spatial shape. If it has a parameter
        `crop`, it gets the spatial slices that the array covers.
    halo, block
        Spatial voxels. Blocks do not show if `halo` is at least as far as `fn` looks.
    dtype, channels
        Of the output; by default, the source's. A lossy cast raises.
    mask
        A volume of any resolution. The output is 0 wherever it is.
    needs
        The class of worker: "cpu" or "gpu".
    version
        Stands in the recipe for the code of `fn` and the values that it captures.
    """
    options = _Options(UserFunction("fn", fn, kwargs), halo, block, dtype, channels, needs, version)
    return _MapBlocks(open(source), None if mask is None else open(mask), out, storage, options).result()


@dataclass(frozen=True)
class _Options:
    fn: UserFunction
    halo: checks.PerAxis
    block: checks.PerAxis | None
    dtype: DTypeLike | None
    channels: int | None
    needs: str
    version: object


class _MapBlocks(VolumeOperation):
    name = "map_blocks"

    def __init__(
        self,
        source: Volume,
        mask: Volume | None,
        out: str | os.PathLike[str],
        storage: Storage | None,
        options: _Options,
    ) -> None:
        super().__init__(out, storage, {"source": source, "mask": mask})
        self.source, self.mask, self.options = source, mask, options
        self.halo = checks.per_axis("halo", options.halo, source.meta.spatial_axes, source)

    def grid(self) -> Grid:
        return grid_for(self.source, self.output, self.options.block, self.halo)

    def levels(self) -> list[Meta]:
        meta = derived_meta(self.source.meta, self.options.dtype, self.options.channels, None)
        return [self.output.fit(meta, self.grid().block)]

    def stages(self) -> list[Stage]:
        return [_Map(self)]

    def notes(self) -> list[str]:
        return mask_notes(self.mask, self.source)


class _Map(Stage):
    def __init__(self, operation: _MapBlocks) -> None:
        self.options = operation.options
        self.mask = None if operation.mask is None else Mask(operation.mask, operation.source)
        self.reads_ahead = self.mask is None
        super().__init__(
            name="map",
            inputs=[operation.source],
            outputs=[operation.volume()],
            grid=operation.grid(),
            halo=operation.halo,
            needs=self.options.needs,
        )

    def recipe(self) -> dict[str, Any]:
        return self.options.fn.recipe(self.options.version) | {"mask": self.mask and self.mask.volume}

    def prepare(self) -> None:
        super().prepare()
        if self.mask:
            self.mask.survey(self.grid, self.folder)

    def wanted(self) -> NDArray[np.bool_] | None:
        return surveyed(self.folder)

    def setup(self) -> Iterator[BlockFunction]:
        def apply(block: Block) -> None:
            inside = self.mask.read(block.time, block.write_roi) if self.mask else None
            if inside is not None and not inside.any():
                return
            result = block.trim(self.options.fn(block.read(self.inputs[0]), block.crop))
            if inside is not None:
                result = np.where(inside, result, result.dtype.type(0))
            block.write(self.outputs[0], result)

        yield apply
