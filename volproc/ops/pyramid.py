"""Coarser levels of a volume: in a new image, or added in place."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from volproc.errors import InputError
from volproc.graph import checks
from volproc.graph.cascade import BLOCK_BYTES, Cascade
from volproc.graph.extension import Extension
from volproc.graph.levels import Chunking, Factors, Scaling, given_steps
from volproc.graph.operation import VolumeOperation, grid_for
from volproc.graph.sampling import guess_notes, levels_found, refuse_averaged_labels
from volproc.graph.stage import Stage
from volproc.graph.volume import Volume, open
from volproc.storage.meta import Meta
from volproc.storage.options import Storage

METHODS = ("mean", "gaussian", "mode", "nearest", "max", "min")
_MOST_STEPS, _LARGEST_FACTOR = 40, 2**16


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
        return Extension(source, scaling, storage).result()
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


class _Pyramid(VolumeOperation):
    name = "pyramid"

    def __init__(
        self, source: Volume, out: str | os.PathLike[str], storage: Storage | None, scaling: Scaling
    ) -> None:
        super().__init__(out, storage, {"source": source})
        self.output.require_levels()
        self.source, self.scaling = source, scaling

    def cascade(self) -> Cascade:
        meta, storage = self.source.meta, self.output.storage
        base = self.output.fit(meta, grid_for(self.source, self.output, None).block)
        method = self.scaling.method_for(base)
        refuse_averaged_labels(self.source, method)
        chunking = Chunking.like(base, fixed=bool(storage.chunks or storage.shards))
        factors = self.scaling.factors_after([base], chunking, self.source)
        steps = given_steps([base], chunking, factors, self.scaling.world)
        return Cascade(base, steps, method, copying=_whole_chunks(base, meta), fixed=chunking.fixed)

    def own_levels(self) -> list[Meta]:
        return self.cascade().levels

    def own_stages(self) -> list[Stage]:
        return self.cascade().stages(self, self.source)

    def notes(self) -> list[str]:
        cascade = self.cascade()
        if not cascade.steps:
            return [f"{self.source} is too small for a coarser level; give factors= or smaller chunks"]
        return guess_notes(self.source, cascade.method, given=self.scaling.method is not None)

    def finish(self, stages: Sequence[Stage]) -> list[str]:
        return [*super().finish(stages), levels_found(self.levels())]


def _whole_chunks(base: Meta, source: Meta) -> tuple[int, ...]:
    """The least block of whole files of `base` that is as large as a chunk of the source, within reason."""
    piece, shape = np.array(base.shards or base.chunks), base.spatial_shape
    block = np.minimum(-(-np.array(source.chunks or piece) // piece) * piece, shape)
    fits = math.prod(block.tolist()) * base.n_channels * base.dtype.itemsize <= BLOCK_BYTES
    return tuple((block if fits else np.minimum(piece, shape)).tolist())
