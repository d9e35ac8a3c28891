"""Coarser levels of a volume: in a new image, or added in place."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from volproc import checks
from volproc.errors import InputError
from volproc.graph.grid import default_block
from volproc.graph.operation import Operation
from volproc.graph.origin import OutputOrigin
from volproc.graph.stage import Stage
from volproc.graph.volume import Volume, open
from volproc.ops.pyramid.add_levels import AddLevels
from volproc.ops.pyramid.label_levels import levels_for_labels
from volproc.ops.pyramid.levels import Chunking, Factors, Scaling, given_steps
from volproc.ops.pyramid.passes import PyramidPasses
from volproc.ops.resample.methods import guess_notes, levels_found, refuse_averaged_labels
from volproc.storage.meta import Meta
from volproc.storage.options import Storage
from volproc.storage.zarr_n5.image_output import ImageOutput

METHODS = ("mean", "gaussian", "mode", "nearest", "max", "min")
_MOST_STEPS, _LARGEST_FACTOR = 40, 2**16
_THINNEST, _SLAB_BYTES = 16, 2**27
_FEW_DECODES = 4


def pyramid(
    source: Any,
    out: str | os.PathLike[str] | None = None,
    *,
    factors: Sequence[checks.PerAxis] | None = None,
    method: str | None = None,
    min_length: int | None = None,
    align: str | None = None,
    storage: Storage | None = None,
) -> Volume:
    """Write `source` and its coarser levels to `out`, or without `out` add the levels to `source`.

    Parameters
    ----------
    factors
        A list of steps, each relative to the level before, and each a number or one for each axis.
        By default the finest axes are halved, until a level fits one chunk.
    method
        "mean" (default for images), "gaussian", "mode" (default for labels), "nearest", "max" or "min".
    min_length
        The default steps end before one would leave an axis with fewer voxels.
    align
        "corner" (default): all levels begin at the same corner. "world": each is grown to the grid of
        its own voxel size, as funlib expects.
    """
    source = open(source)
    if factors is not None and min_length is not None:
        raise InputError("min_length= ends the default steps; give it or factors=, not both")
    if storage is not None and not isinstance(storage, Storage):
        raise InputError(f"storage must be a vp.Storage, not {storage!r}")
    scaling = Scaling(
        None if factors is None else _checked_factors(factors, source),
        None if method is None else checks.one_of("method", method, METHODS),
        None if min_length is None else checks.whole("min_length", min_length, 1),
        align is not None and checks.one_of("align", align, ("corner", "world")) == "world",
    )
    if out is None:
        return _AddLevelsInPlace(source, scaling, storage).result()
    return _Pyramid(source, out, storage, scaling).result()


def _checked_factors(factors: Any, source: Volume) -> tuple[Factors, ...]:
    if isinstance(factors, str) or not hasattr(factors, "__len__") or not 0 < len(factors) <= _MOST_STEPS:
        raise InputError(
            f"factors must be a list of 1 to {_MOST_STEPS} steps, such as [2, 2] or [(1, 2, 2), 2], "
            f"not {factors!r}"
        )
    steps = tuple(
        checks.per_axis("factors", step, source.meta.spatial_axes, source, minimum=1) for step in factors
    )
    for step in steps:
        if not 1 < max(step) <= _LARGEST_FACTOR:
            raise InputError(
                f"each of the factors is a step to a new level, and must reduce some axis by "
                f"2 to {_LARGEST_FACTOR}, not {step}; for one step with a factor for each axis, "
                "write [(1, 2, 2)]"
            )
    return steps


class _AddLevelsInPlace(AddLevels):
    """Levels that the user asks for. The image's labels then get the same levels."""

    extra_operations = staticmethod(levels_for_labels)


class _Pyramid(Operation):
    name = "pyramid"
    extra_operations = staticmethod(levels_for_labels)

    def __init__(
        self, source: Volume, out: str | os.PathLike[str], storage: Storage | None, scaling: Scaling
    ) -> None:
        self.output = ImageOutput(out, storage)
        super().__init__([self.output], {"source": source})
        self.origin = OutputOrigin(self.output, self.levels, self)
        self.output.require_levels()
        self.source, self.scaling = source, scaling

    def result(self) -> Volume:
        self.stages()
        return Volume(self.origin)

    def cascade(self) -> PyramidPasses:
        meta, storage = self.source.meta, self.output.storage
        # Slices are gathered into slabs, since flat chunks serve later operations badly.
        step = meta.chunks and (_covering(meta, _THINNEST, meta.chunks) or _covering(meta, 1, meta.chunks))
        base = self.output.fit(meta, default_block(meta, step=self.output.step(meta) or step))
        piece = base.shards or base.chunks or base.spatial_shape
        block = _covering(meta, meta.chunks or piece, piece) or tuple(map(min, piece, meta.spatial_shape))
        method = self.scaling.method_for(base)
        refuse_averaged_labels(self.source, method)
        chunking = Chunking.like(base, fixed=bool(storage.chunks or storage.shards))
        factors = self.scaling.factors_after([base], chunking, self.source)
        steps = given_steps([base], chunking, factors, self.scaling.world)
        return PyramidPasses(base, steps, method, copying=block, fixed=chunking.fixed)

    def levels(self) -> list[Meta]:
        return self.cascade().levels

    def stages(self) -> list[Stage]:
        return self.cascade().stages(self.origin, self.source)

    def notes(self) -> list[str]:
        cascade = self.cascade()
        if not cascade.steps:
            return [f"{self.source} is too small for a coarser level; give factors= or smaller chunks"]
        notes = guess_notes(self.source, cascade.method, given=self.scaling.method is not None)
        meta, block = self.source.meta, self.stages()[0].grid.block
        decodes = np.maximum(np.minimum(meta.chunks or 1, meta.spatial_shape) / block, 1).prod()
        if decodes > _FEW_DECODES:
            notes.append(
                f"each chunk or slice of {self.source} is decoded about {decodes:.0f} times; "
                "it is quicker to `volproc convert` it, and then add the levels in place"
            )
        return notes

    def finish(self, stages: Sequence[Stage]) -> list[str]:
        return [*super().finish(stages), levels_found(self.levels())]


def _covering(meta: Meta, least: Any, unit: tuple[int, ...]) -> tuple[int, ...] | None:
    """The smallest block of whole `unit`s that is as large as `least`, unless that takes too much memory."""
    block = np.minimum(-(-np.array(least) // unit) * unit, meta.spatial_shape).tolist()
    voxel = meta.n_channels * meta.dtype.itemsize
    # Reading any part of a chunk takes the memory for all of it.
    room = min(max(_SLAB_BYTES, 2 * math.prod(meta.chunks or ()) * voxel), 4 * _SLAB_BYTES)
    return tuple(block) if math.prod(block) * voxel <= room else None
