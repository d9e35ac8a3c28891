"""`vp.resample` and its operation."""

from __future__ import annotations

import math
import numbers
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from volproc import checks
from volproc.algorithms.casting import cast_exactly
from volproc.algorithms.resampling.resampler import AVERAGING, MAX_READ_VOXELS
from volproc.errors import InputError, VolprocError
from volproc.graph.grid import Grid, default_block
from volproc.graph.opening import open
from volproc.graph.replay import as_begun
from volproc.graph.stage import Stage
from volproc.graph.volume import Volume
from volproc.ops.each_image import for_each_image
from volproc.ops.resample.stage import ResampleStage
from volproc.ops.resample.target_grid import GridMapping, TargetGrid
from volproc.ops.resampling_methods import method_notes, refuse_averaged_labels
from volproc.ops.volume_operation import VolumeOperation
from volproc.storage.meta import Meta
from volproc.storage.options import Storage

METHODS = ("nearest", "linear", "mean", "mode")
_MIN_BLOCK_VOXELS = 32**3  # of a default block


@for_each_image
@as_begun
def resample(
    source: Any,
    out: str | os.PathLike[str],
    *,
    like: Any = None,
    voxel_size: float | Sequence[float] | None = None,
    shape: checks.PerAxis | None = None,
    translation: float | Sequence[float] | None = None,
    method: str | None = None,
    threshold: float | None = None,
    fill: float = 0,
    align: str | None = None,
    block: checks.PerAxis | None = None,
    storage: Storage | None = None,
) -> Volume:
    """Put a volume onto another grid.

    Describe that grid, the target, either with `like`, or with any of `voxel_size`, `shape` and
    `translation`. If the source has several levels, the coarsest one that is fine enough is read.

    Parameters
    ----------
    source : path, array or Volume
        The input: anything that `vp.open` takes.
    out : path
        Where to write the result.
    like : path, array or Volume, optional
        A volume whose grid is the target. Its voxels are not read.
    voxel_size : float or sequence of float, optional
        The target's voxel size, in the source's unit. If it is given alone, the target covers the source.
    shape : int or sequence of int, optional
        The target's spatial shape. If it is given alone, the source is scaled to fit it.
    translation : float or sequence of float, optional
        The centre of the target's voxel 0, in the unit of the source.
    method : {"nearest", "linear", "mean", "mode"}, optional
        The default is "nearest" for labels and "linear" for images. "mean" and "mode" weigh each source
        voxel by the part of it that a target voxel covers.
    threshold : float, optional
        Store 1 where the interpolated value is above this, and 0 elsewhere, as uint8.
    fill : float, default 0
        The value of the target voxels that lie outside the source.
    align : {"physical", "center"}, optional
        "physical", the default, matches the grids by their voxel sizes and translations. "center" pads or
        crops the source about its centre, and does not scale it.
    block : int or sequence of int, optional
        The spatial voxels of the target that a worker computes at a time. It must be a multiple of any
        chunks or shards in `storage`.
    storage : Storage, optional
        The format, chunks, shards and codec of the output.

    Returns
    -------
    Volume
        The source on the target grid. Nothing is computed until it is passed to `vp.run`.

    Notes
    -----
    A target voxel is inside the source if its centre is, or for "mean" and "mode" if any part of it is. Edges
    do not fade towards `fill`, and NaN does not spread. A target that misses the source is refused, and so is
    a pair of volumes of which only one states a voxel size.

    Examples
    --------
    >>> import numpy as np
    >>> import volproc as vp
    >>> labels = vp.open(np.array([[1, 2], [3, 4]], np.uint8), voxel_size=8, labels=True)
    >>> finer = vp.resample(labels, "finer.ome.zarr", voxel_size=(8, 4))
    >>> report = vp.run(finer, workers=0, progress=False)
    >>> finer.read()
    array([[1, 1, 2, 2],
           [3, 3, 4, 4]], dtype=uint8)
    """
    source = open(source)
    if like is not None:
        like = open(like)
    grid = TargetGrid.from_arguments(source, like, voxel_size, shape, translation, align)
    if method is not None:
        checks.one_of("method", method, METHODS)
        if threshold is None and not grid.centred:  # with a threshold, no averaged id is ever stored
            refuse_averaged_labels(source, method)
    if threshold is not None:
        threshold = checks.real("threshold", threshold)
    if block is not None:
        block = checks.per_axis("block", block, source.meta.spatial_axes, source, minimum=1)
    fill_value = _check_fill(fill, source.dtype if threshold is None else np.dtype(np.uint8))
    operation = Resample(
        source, out, storage, grid=grid, method=method, threshold=threshold, fill=fill_value, block=block
    )
    return operation.result()


def _check_fill(fill: Any, dtype: np.dtype[Any]) -> np.generic:
    """Return `fill` as a scalar of `dtype`."""
    if isinstance(fill, numbers.Real | np.bool_):
        with suppress(VolprocError):
            return cast_exactly(np.array([fill]), dtype)[0]
    raise InputError(f"fill must be a number that the output's {dtype} can hold, not {fill!r}")


class Resample(VolumeOperation):
    """The operation behind `vp.resample`."""

    name = "resample"

    def __init__(
        self,
        source: Volume,
        out: str | os.PathLike[str],
        storage: Storage | None,
        *,
        grid: TargetGrid,
        method: str | None,
        threshold: float | None,
        fill: np.generic,
        block: tuple[int, ...] | None,
    ) -> None:
        super().__init__(out, storage, {"source": source, "like": grid.like})
        self.source = source
        self.target_grid = grid
        self.threshold = threshold
        self.fill = fill
        self.block = block
        self._user_chose_method = method is not None
        default_method = "nearest" if source.is_labels else "linear"
        self.method = "nearest" if grid.centred else (method or default_method)
        manifest = self.output.read_manifest()
        self._stored_recipe = manifest.recipe.get("resample", {}) if manifest and manifest.recipe else {}

    def mapping(self) -> GridMapping:
        """Return how the target lies over the source.

        An output that was begun earlier keeps reading the same level, so that it does not become stale when
        the source gains coarser ones.
        """
        mapping = GridMapping(self.source, self.target_grid, self.method)
        if self._stored_recipe.get("voxel_size") != list(mapping.target.voxel_size):
            return mapping
        return GridMapping(self.source, self.target_grid, self.method, max_level=self._stored_recipe["level"])

    def grid(self, mapping: GridMapping) -> Grid:
        """Return the blocks of the output."""
        return Grid.over(mapping.target, self.block or self._default_block(mapping))

    def levels(self) -> list[Meta]:
        mapping = self.mapping()
        meta = mapping.target
        if self.threshold is not None:
            meta = replace(meta, dtype=np.dtype(np.uint8), labels=True, channels=None)
        elif self.method in AVERAGING and meta.is_labels:
            meta = replace(meta, labels=False)
        return [self.output.fit(meta, self.grid(mapping).block)]

    def stages(self) -> list[Stage]:
        mapping = self.mapping()
        return [ResampleStage(mapping, self.volume(), self.grid(mapping), self.threshold, self.fill)]

    def notes(self) -> list[str]:
        notes = super().notes()
        if self.target_grid.centred:
            return [*notes, "align='center' pads or crops, and scales nothing, whatever the voxel sizes"]
        used = self.mapping().source_level.level
        best = GridMapping(self.source, self.target_grid, self.method).source_level.level
        if used != best:
            notes.append(
                f"{self.path} goes on reading level {used} of {self.source}; delete it to use level {best}"
            )
        if not self._user_chose_method or self.threshold is None:
            notes += method_notes(self.source, self.method, user_chosen=self._user_chose_method)
        return notes

    def finish(self, stages: Sequence[Stage]) -> list[str]:
        records = [record for _, record in stages[0].records()]  # only blocks with NaNs have one
        findings = super().finish(stages)
        if records:
            source_nans = sum(record["met"] for record in records)
            output_nans = sum(record["left"] for record in records)
            outcome = "are NaN" if self.threshold is None else "had no value, and are 0"
            findings.append(
                f"{source_nans} of the voxels taken from {self.source} are NaN, and were given no weight; "
                f"{output_nans} of the output's {outcome}"
            )
        return findings

    def _default_block(self, mapping: GridMapping) -> tuple[int, ...]:
        source = mapping.source_level.meta
        widths = mapping.widths(source)
        preferred_chunks = None
        # Cubic blocks would decode a source that is stored in planes many times.
        if source.chunks and 1 in source.chunks:
            preferred_chunks = tuple(map(int, np.ceil(source.chunks / widths)))
        target = replace(mapping.target, chunks=preferred_chunks, shards=None)
        # Blocks are large, because they are not aligned with the chunks that they read.
        voxels = int(MAX_READ_VOXELS / max(math.prod(widths), 1) / target.n_channels)
        return default_block(
            target, step=self.output.block_multiple(target), voxels=max(voxels, _MIN_BLOCK_VOXELS)
        )
