"""`preview`: segment one block in the calling process, to try a model before a run."""

from __future__ import annotations

import inspect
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
from numpy.typing import NDArray

from volproc import checks
from volproc.algorithms.boxes import box_of
from volproc.algorithms.labels import bounding_boxes, renumber
from volproc.errors import InputError
from volproc.graph.volume import Volume
from volproc.memory import call_with_peak_memory, resident_memory
from volproc.ops.segment.models.base import LabelFunction, Model
from volproc.ops.segment.models.function import FunctionModel
from volproc.ops.segment.models.patch import Patch
from volproc.ops.segment.operation import MAX_OVERSIZED_FRACTION, Segmentation, segment
from volproc.ops.segment.preview.result import Preview
from volproc.ops.segment.preview.sampling import sample_blocks

_WARM_UP_SECONDS = 10.0  # a block that takes less than this may have spent most of its time warming up
_HALO_LEEWAY = 1.25  # the widths of objects scatter around their diameter, which is the usual halo


def preview(
    source: Any, *, model: Model | Callable[..., Any], at: Sequence[int] | None = None, **options: Any
) -> Preview:
    """Segment one block now, as `segment` would with the same options. Nothing is written.

    Parameters
    ----------
    source : Volume, path or array
        The image to segment. If it is the result of an operation, it must have been computed.
    model : Cellpose, Watershed, Threshold or callable
        What labels the block.
    at : sequence of int, optional
        A voxel of the block to show, as (z,) y, x. Put a time point first to choose one. By default, volproc
        looks for a block with signal.
    block, halo : int or sequence of int, optional
        The shape of a block and the context around it, as in `segment`.
    mask : Volume, path or array, optional
        As in `segment`. The block is chosen inside the mask.
    preprocess : list, optional
        As in `segment`.
    merge : {"best", "any"}, optional
        As in `segment`.
    min_iou : float, default 0.25
        As in `segment`.
    min_size : int, default 0
        As in `segment`. An object that continues beyond what the block sees is kept, whatever its size.
    needs : {"cpu", "gpu"}, optional
        As in `segment`. The preview itself always runs in the calling process.
    version : object, optional
        As in `segment`.
    storage : Storage, optional
        As in `segment`. Its chunks decide the default block.

    Returns
    -------
    Preview
        The block's `image` and `labels`, with estimates of the time and memory of the whole run. Print it for
        a summary, or call its method `save` for a picture.

    Examples
    --------
    >>> import numpy as np
    >>> import volproc as vp
    >>> image = np.zeros((32, 32), np.uint8)
    >>> image[20:24, 4:10] = 200
    >>> seen = vp.preview(image, model=vp.Threshold(), block=16)
    >>> print(seen)
    block 16:32,0:16, halo 1,1: 1 object in ...
    whole run: 4 blocks, about ...
    >>> seen.save("preview.png")
    """
    operation = _unstarted_segmentation(source, model, options)
    segmenter = operation.segmenter
    grid = operation.grid()
    point = None if at is None else _check_point(at, segmenter.source)
    operation.preflight()

    asked_index = None
    if point is not None:
        asked_index = grid.index(tuple(np.floor_divide(point, (1, *grid.block)).tolist()))
    sample = sample_blocks(segmenter, grid, asked_index)
    time_point = grid.cell(sample.index)[0]
    core = grid.roi(sample.index)
    read_patch = segmenter.patch_reader()

    def read() -> Patch:
        patch = read_patch(time_point, grid.roi(sample.index, segmenter.halo), core)
        if patch is None:
            raise InputError(f"the block at {at} lies outside the mask; choose another voxel")
        return patch

    with segmenter.load_model(sample.statistics) as label:
        memory_before = resident_memory()
        (patch, found, seconds), peak = call_with_peak_memory(_timed_labels, read, label, segmenter.model)

    labels, block_warnings = _objects_in_core(operation, sample.index, patch, found)
    warnings = operation.notes() + block_warnings
    for warning in warnings:
        logging.getLogger("volproc").warning("warning: %s", warning)

    # This block may lie at the volume's border, where blocks and halos are smaller.
    patch_voxels = math.prod(patch.shape)
    full_patch_voxels = math.prod(grid.shape_with_halo(segmenter.halo))
    memory_for_more_voxels = int((peak - memory_before) * (full_patch_voxels / patch_voxels - 1))
    unmasked_run_voxels = grid.overhead(segmenter.halo) * math.prod(grid.shape) * grid.times
    run_voxels = unmasked_run_voxels * sample.blocks / grid.count
    return Preview(
        image=patch.data[(..., *patch.core_box())],
        labels=labels,
        crop=box_of(core),
        time=time_point if "t" in segmenter.source.axes else None,
        at=None if point is None else point[1:],
        voxel_size=segmenter.source.meta.voxel_size,
        halo=segmenter.halo,
        blocks=sample.blocks,
        seconds=seconds,
        total_seconds=seconds * run_voxels / patch_voxels + sample.statistics_seconds,
        memory=peak + memory_for_more_voxels,
        gpu_memory=_gpu_memory(),
        notes=sample.notes,
        warnings=warnings,
    )


def _signature_with_segment_options() -> inspect.Signature:
    """Return the signature of `preview`, with the options of `segment` in place of `**options`."""
    signature = inspect.signature(preview)
    parameters = dict(inspect.signature(segment).parameters)
    del parameters["out"]
    own = [signature.parameters[name] for name in ("source", "model", "at")]
    forwarded = [parameter for name, parameter in parameters.items() if name not in signature.parameters]
    return signature.replace(parameters=own + forwarded)


preview.__signature__ = _signature_with_segment_options()  # type: ignore[attr-defined]


def _unstarted_segmentation(source: Any, model: Any, options: dict[str, Any]) -> Segmentation:
    """Return the operation of a run that never starts. It has a real run's checks and default block."""
    unused_path = Path(tempfile.gettempdir(), f"{uuid.uuid4().hex}.ome.zarr")
    operation = segment(source, unused_path, model=model, **options).operation
    assert isinstance(operation, Segmentation)
    for volume in operation.inputs.values():
        volume.require_finished()
    return operation


def _check_point(at: Any, source: Volume) -> tuple[int, ...]:
    """Return `at` as a time point followed by a voxel."""
    meta = source.meta
    names_time = "t" in meta.axes and hasattr(at, "__len__") and len(at) == len(meta.spatial_axes) + 1
    if names_time:
        point = checks.per_axis("at", at, f"t{meta.spatial_axes}", source)
    else:
        point = (0, *checks.per_axis("at", at, meta.spatial_axes, source))
    if np.greater_equal(point, (meta.n_times, *meta.spatial_shape)).any():
        raise InputError(f"at {at} is outside {source}, which has axes {meta.axes} and shape {meta.shape}")
    return point


def _timed_labels(
    read: Callable[[], Patch], label: LabelFunction, model: Model
) -> tuple[Patch, NDArray[Any], float]:
    """Read a patch and label it. Return the patch, its labels, and the seconds that this takes in a run."""
    started = time.perf_counter()
    patch = read()
    reading_seconds = time.perf_counter() - started
    # With no core, the halo is labelled in full. Otherwise Watershed leaves objects at the faces in pieces.
    labels = label(replace(patch, core=None))
    seconds = time.perf_counter() - started

    # A second call is timed without the warm-up. A user's function is only ever called once.
    if seconds < _WARM_UP_SECONDS and not isinstance(model, FunctionModel):
        started = time.perf_counter()
        label(patch)
        seconds = reading_seconds + time.perf_counter() - started
    return patch, labels, seconds


def _objects_in_core(
    operation: Segmentation, index: int, patch: Patch, found: NDArray[Any]
) -> tuple[NDArray[np.uint32], list[str]]:
    """Return the labels that a run would keep in the block's core, as 1..N, and warnings about them."""
    grid = operation.grid()
    halo = operation.segmenter.halo
    labels, count = renumber(patch.clear_outside_mask(found))
    boxes = bounding_boxes(labels, count) + [part.start for part in patch.crop]

    # A model that need not see objects whole labels little beyond the block.
    joins_any_size = operation.joins_any_size()
    labelled = grid.roi(index) if joins_any_size else grid.roi(index, halo)
    begin = np.array(labelled.begin)
    end = np.array(labelled.end)
    # An object that reaches the end of what was labelled may be larger than it looks, unless the volume ends.
    continues_before = (boxes[:, 0] <= begin) & (begin > 0)
    continues_after = (boxes[:, 1] >= end) & (end < grid.shape)
    may_be_larger = (continues_before | continues_after).any(axis=1)
    too_small = (np.bincount(labels.ravel()) < operation.merge_rules().min_size) & ~may_be_larger

    core = labels[patch.core_box()]
    kept = np.where(too_small[core], 0, core)
    ids = np.setdiff1d(kept, [0])
    if not len(ids):
        warnings = ["the model found no object in this block; choose another with at=, or other options"]
    elif joins_any_size:
        warnings = []
    else:
        warnings = _halo_warnings(boxes[ids, 1] - boxes[ids, 0], halo)
    return renumber(kept)[0], warnings


def _halo_warnings(extents: NDArray[np.int64], halo: tuple[int, ...]) -> list[str]:
    """Return a warning if too many of the objects with these extents are clearly larger than the halo."""
    oversized = (extents > _HALO_LEEWAY * np.array(halo) + 1).any(axis=1)
    if oversized.mean() <= MAX_OVERSIZED_FRACTION:
        return []
    enough = np.maximum(np.percentile(extents, 95, axis=0, method="higher"), halo)
    return [
        f"{oversized.sum()} of {len(oversized)} objects are larger than the halo {halo}, and may come out "
        f"wrong where a face cuts them; use halo={','.join(map(str, enough))}"
    ]


def _gpu_memory() -> int | None:
    """Return the most bytes that torch has reserved on the GPU, or None if it has used none."""
    torch = sys.modules.get("torch")
    if torch is None or not torch.cuda.is_initialized():
        return None
    return torch.cuda.max_memory_reserved()
