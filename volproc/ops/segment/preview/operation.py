"""Segment one block in the calling process, to try a model before a run."""

from __future__ import annotations

import logging
import math
import sys
import tempfile
import time
import uuid
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from funlib.geometry import Roi
from numpy.typing import NDArray

from volproc import checks
from volproc.algorithms.boxes import box_of
from volproc.algorithms.labels import bounding_boxes, renumber
from volproc.errors import InputError
from volproc.graph.grid import Grid
from volproc.graph.volume import Volume
from volproc.ops.segment.models.base import Model
from volproc.ops.segment.operation import segment
from volproc.ops.segment.preview.memory import PeakMemory
from volproc.ops.segment.preview.result import Preview
from volproc.ops.segment.preview.sampling import Sampler
from volproc.ops.segment.segmenter import Step
from volproc.storage.options import Storage

_QUICK = 10.0  # seconds; a block that takes less may have spent most of them warming up
_LEEWAY = 1.25  # objects scatter around their diameter, which is the usual halo


def preview(
    source: Any,
    *,
    model: Model | Callable[..., Any],
    at: Sequence[int] | None = None,
    block: checks.PerAxis | None = None,
    halo: checks.PerAxis | None = None,
    mask: Any = None,
    preprocess: Sequence[Step] = (),
    merge: str | None = None,
    min_iou: float = 0.25,
    min_size: int = 0,
    needs: str | None = None,
    version: object = None,
    storage: Storage | None = None,
) -> Preview:
    """Segment one block now, as `vp.segment` would with the same options. Nothing is written.

    Parameters
    ----------
    at
        A voxel of the block, (z,) y, x, with a time point first if need be. By default, a block with signal.
    """
    options: dict[str, Any] = {"block": block, "halo": halo, "mask": mask, "preprocess": preprocess}
    options |= {"merge": merge, "min_iou": min_iou, "min_size": min_size, "needs": needs, "version": version}
    # The operation of a run that never starts has the same checks and the same default block.
    nowhere = Path(tempfile.gettempdir(), f"{uuid.uuid4().hex}.ome.zarr")
    operation: Any = segment(source, nowhere, model=model, storage=storage, **options).operation
    for volume in operation.inputs.values():
        volume.require_finished()
    segmenter, grid = operation.segmenter, operation.grid()
    point = None if at is None else _point(at, segmenter.source)
    operation.preflight()

    sampler = Sampler(segmenter, grid)
    sample = sampler.sample(None if point is None else _index(grid, point))
    with segmenter.loaded(sample.statistics) as predict, PeakMemory() as peak:
        started = time.perf_counter()
        patch = sampler.patch(sample.index)
        if patch is None:
            raise InputError(f"the block at {at} lies outside the mask; choose another voxel")
        reading = time.perf_counter() - started
        found = predict(replace(patch, core=None))  # or Watershed leaves objects at the faces in pieces
        seconds = time.perf_counter() - started
        if seconds < _QUICK and isinstance(model, Model):
            started = time.perf_counter()
            predict(patch)
            seconds = reading + time.perf_counter() - started

    assert patch.core is not None
    seen, count = renumber(found if patch.inside is None else found * patch.inside)
    boxes = bounding_boxes(seen, count) + [part.start for part in patch.crop]
    own, roi = np.setdiff1d(seen[patch.core], [0]), grid.roi(sample.index)
    # These models need not see an object whole, so they label little beyond the block.
    exact = operation.joins_any_size()
    sight = roi if exact else grid.roi(sample.index, segmenter.halo)
    small = (np.bincount(seen.ravel()) < operation.merging.min_size) & ~_runs_on(boxes, sight, grid)
    warnings = operation.notes()
    if not len(own := own[~small[own]]):
        warnings.append("the model found no object in this block; choose another with at=, or other options")
    elif not exact:
        warnings += _too_large(boxes[own, 1] - boxes[own, 0], segmenter.halo)
    for warning in warnings:
        logging.getLogger("volproc").warning("warning: %s", warning)

    voxels = grid.overhead(segmenter.halo) * math.prod(grid.shape) * grid.times * sampler.share
    return Preview(
        image=patch.data[(..., *patch.core)],
        labels=renumber(np.where(small[seen], 0, seen)[patch.core])[0],
        crop=box_of(roi),
        time=grid.cell(sample.index)[0] if "t" in segmenter.source.axes else None,
        at=None if point is None else point[1:],
        voxel_size=segmenter.source.meta.voxel_size,
        halo=segmenter.halo,
        blocks=len(sampler.wanted),
        seconds=seconds,
        total_seconds=seconds * voxels / seen.size + sample.pass_seconds,
        memory=peak.bytes + _for_a_full_block(peak.growth, seen.size, grid, segmenter.halo),
        gpu_memory=_gpu_memory(),
        notes=sample.notes,
        warnings=warnings,
    )


def _point(at: Any, source: Volume) -> tuple[int, ...]:
    """The time point, then the voxel."""
    meta = source.meta
    timed = "t" in meta.axes and hasattr(at, "__len__") and len(at) == len(meta.spatial_axes) + 1
    point = (0,) * (not timed) + checks.per_axis("at", at, "t" * timed + meta.spatial_axes, source)
    if np.greater_equal(point, (meta.n_times, *meta.spatial_shape)).any():
        raise InputError(f"at {at} is outside {source}, which has axes {meta.axes} and shape {meta.shape}")
    return point


def _index(grid: Grid, point: tuple[int, ...]) -> int:
    return grid.index(tuple(np.floor_divide(point, (1, *grid.block)).tolist()))


def _runs_on(boxes: NDArray[np.int64], sight: Roi, grid: Grid) -> NDArray[np.bool_]:
    """Which boxes reach the end of `sight` where the volume goes on, so that their objects may be larger."""
    begin, end = np.array(sight.begin), np.array(sight.end)
    low, high = (boxes[:, 0] <= begin) & (begin > 0), (boxes[:, 1] >= end) & (end < grid.shape)
    return (low | high).any(axis=1)


def _too_large(extents: NDArray[np.int64], halo: tuple[int, ...]) -> list[str]:
    large = (extents > _LEEWAY * np.array(halo) + 1).any(axis=1)
    if large.mean() <= 0.05:
        return []
    enough = np.maximum(np.percentile(extents, 95, axis=0, method="higher"), halo)
    return [
        f"{large.sum()} of {len(large)} objects are larger than the halo {halo}, and may come out wrong "
        f"where a face cuts them; use halo={','.join(map(str, enough))}"
    ]


def _for_a_full_block(growth: int, voxels: int, grid: Grid, halo: tuple[int, ...]) -> int:
    """The bytes that a block far from the volume's border takes beyond those of this one."""
    full = math.prod(min(b + 2 * h, n) for b, h, n in zip(grid.block, halo, grid.shape, strict=True))
    return int(growth * (full / voxels - 1))


def _gpu_memory() -> int | None:
    torch = sys.modules.get("torch")
    return torch.cuda.max_memory_reserved() if torch and torch.cuda.is_initialized() else None
