"""`preview`: segment one block in the calling process, to try a model before a run."""

from __future__ import annotations

import inspect
import logging
import math
import sys
import tempfile
import time
import uuid
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from volproc import checks
from volproc.algorithms.boxes import box_of
from volproc.algorithms.flows.following import BYTES_PER_VOXEL
from volproc.algorithms.labels import bounding_boxes, renumber
from volproc.errors import InputError
from volproc.graph.opening import open
from volproc.graph.volume import Volume
from volproc.memory import call_with_peak_memory, resident_memory
from volproc.ops.segment.models.base import LabelFunction, Model
from volproc.ops.segment.models.function import FunctionModel
from volproc.ops.segment.models.patch import Patch
from volproc.ops.segment.operation import MAX_OVERSIZED_FRACTION, Segmentation, segment
from volproc.ops.segment.preview.result import Preview
from volproc.ops.segment.preview.sampling import Sample, sample_blocks
from volproc.ops.segment.preview.sweep import Sweep, changed, combinations, described
from volproc.ops.segment.routes import Route

_WARM_UP_SECONDS = 10.0  # a block that takes less than this may have spent most of its time warming up
_HALO_LEEWAY = 1.25  # the widths of objects scatter around their diameter, which is the usual halo


def preview(
    source: Any,
    *,
    model: Model | Callable[..., Any],
    at: Sequence[int] | None = None,
    sweep: Mapping[str, Sequence[Any]] | None = None,
    **options: Any,
) -> Preview | Sweep:
    """Segment one block now, as `segment` would with the same options. Nothing is written.

    Parameters
    ----------
    source : Volume, path or array
        The image to segment. If it is the result of an operation, it must have been computed.
    model : Cellpose, FollowFlows, Watershed, Threshold or callable
        What labels the block.
    at : sequence of int, optional
        A voxel of the block to show, as (z,) y, x. Put a time point first to choose one. By default, volproc
        looks for a block with signal.
    sweep : dict, optional
        Lists of values for options of the model, such as ``{"cellprob_threshold": [-2, 0, 2]}``. The block is
        segmented with each combination. Cellpose's network runs once for all that share its flows.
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
    statistics : {"all", "image", "time"}, default "all"
        As in `segment`. A preview sees one image, so only "time" makes a difference.

    Returns
    -------
    Preview
        The block's `image` and `labels`, with estimates of the time and memory of the whole run. Print it for
        a summary, or call its method `save` for a picture.
    Sweep
        With `sweep`, the `options`, `counts` and `previews` of the combinations. Print it for a table, or
        call its method `save` for a contact sheet.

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
    >>> vp.preview(image, model=vp.Threshold(), sweep={"threshold": [100, 250]}).counts
    [1, 0]
    """
    source = open(source)
    if sweep is None:
        [seen] = _previews([_unstarted_segmentation(source, model, options)], at)
        _log_warnings(seen.warnings)
        return seen

    swept = combinations(sweep)
    models = [changed(model, each) for each in swept]
    # The default block depends on the model's halo, but all combinations must see the same block.
    options["block"] = _unstarted_segmentation(source, models[0], options).grid().block
    previews = _previews([_unstarted_segmentation(source, each, options) for each in models], at)
    common = [
        warning for warning in previews[0].warnings if all(warning in seen.warnings for seen in previews)
    ]
    _log_warnings(common)
    for each, seen in zip(swept, previews, strict=True):
        _log_warnings(
            [f"with {', '.join(described(each))}: {own}" for own in seen.warnings if own not in common]
        )
    return Sweep(swept, previews)


def _log_warnings(warnings: Sequence[str]) -> None:
    for warning in warnings:
        logging.getLogger("volproc").warning("warning: %s", warning)


def _previews(operations: list[Segmentation], at: Sequence[int] | None) -> list[Preview]:
    """Return a preview of the same block for each operation. They differ only in their model's options."""
    grid = operations[0].grid()
    point = None if at is None else _check_point(at, operations[0].segmenter.source)
    for operation in operations:
        operation.preflight()

    asked_index = None
    if point is not None:
        asked_index = grid.index(tuple(np.floor_divide(point, (1, *grid.block)).tolist()))
    segmenters = [operation.segmenter for operation in operations]
    with_statistics = [segmenter for segmenter in segmenters if segmenter.model.statistics()]
    sample = sample_blocks((with_statistics or segmenters)[0], grid, asked_index)

    routes = {operation: operation.route() for operation in operations}
    sharing: dict[str, list[Segmentation]] = {}  # the operations that can share what one of them loads
    for operation, route in routes.items():
        key = repr(route.load_recipe()) if len(operations) > 1 else ""
        sharing.setdefault(key, []).append(operation)
    previews = {}
    for group in sharing.values():
        statistics = partial(sample.statistics, group[0].segmenter.model)
        with routes[group[0]].load(statistics, folders={}) as loaded:
            for operation in group:
                previews[operation] = _preview(operation, routes[operation], loaded, sample, point)
    return [previews[operation] for operation in operations]


def _preview(
    operation: Segmentation, route: Route, loaded: Any, sample: Sample, point: tuple[int, ...] | None
) -> Preview:
    """Segment the sample's block with what the route has `loaded`. `point` is the voxel asked for."""
    segmenter = operation.segmenter
    grid = operation.grid()
    time_point = grid.cell(sample.index)[0]
    core = grid.roi(sample.index)
    read_patch = segmenter.patch_reader()

    def read() -> Patch:
        patch = read_patch(time_point, grid.roi(sample.index, segmenter.halo), core)
        if patch is None:
            raise InputError("the block at that voxel lies outside the mask; choose another with at=")
        return patch

    label = route.label_function(loaded, folders={})
    memory_before = resident_memory()
    (patch, found, seconds), peak = call_with_peak_memory(_timed_labels, read, label, route)
    labels, block_warnings = _objects_in_core(operation, route, sample.index, patch, found)

    # This block may lie at the volume's border, where blocks and halos are smaller.
    patch_voxels = math.prod(patch.shape)
    full_patch_voxels = math.prod(grid.shape_with_halo(segmenter.halo))
    memory_for_more_voxels = int((peak - memory_before) * (full_patch_voxels / patch_voxels - 1))
    unmasked_run_voxels = grid.overhead(segmenter.halo) * math.prod(grid.shape) * grid.times
    run_voxels = unmasked_run_voxels * sample.blocks / grid.count
    memory = peak + memory_for_more_voxels
    network_seconds, network_memory = route.network_cost(loaded)
    if network_memory:  # the peak was the network's, which does not grow with the block
        memory = max(peak, network_memory, memory_before + BYTES_PER_VOXEL * full_patch_voxels)
    network_seconds_per_block = network_seconds / grid.count
    labelling_seconds = seconds * run_voxels / patch_voxels
    return Preview(
        image=patch.data[(..., *patch.core_box())],
        labels=labels,
        crop=box_of(core),
        time=time_point if "t" in segmenter.source.axes else None,
        at=None if point is None else point[1:],
        voxel_size=segmenter.source.meta.voxel_size,
        halo=segmenter.halo,
        blocks=sample.blocks,
        seconds=seconds + network_seconds_per_block,
        total_seconds=sample.statistics_seconds
        + network_seconds_per_block * sample.blocks
        + labelling_seconds,
        memory=memory,
        gpu_memory=_gpu_memory(),
        notes=sample.notes,
        warnings=operation.notes() + block_warnings,
    )


def _signature_with_segment_options() -> inspect.Signature:
    """Return the signature of `preview`, with the options of `segment` in place of `**options`."""
    signature = inspect.signature(preview)
    parameters = dict(inspect.signature(segment).parameters)
    del parameters["out"]
    own = [signature.parameters[name] for name in ("source", "model", "at", "sweep")]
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
    read: Callable[[], Patch], label: LabelFunction, route: Route
) -> tuple[Patch, NDArray[Any], float]:
    """Read a patch and label it. Return the patch, its labels, and the seconds that this takes in a run."""
    started = time.perf_counter()
    patch = read()
    reading_seconds = time.perf_counter() - started
    # With no core, the halo is labelled in full. Otherwise Watershed leaves objects at the faces in pieces.
    labels = label(patch if route.finds_whole_objects else replace(patch, core=None))
    seconds = time.perf_counter() - started

    # A second call is timed without the warm-up, and without the network if its flows are kept.
    # A user's function is only ever called once.
    may_repeat = seconds < _WARM_UP_SECONDS and not isinstance(route.segmenter.model, FunctionModel)
    if may_repeat or route.finds_whole_objects:
        started = time.perf_counter()
        label(patch)
        seconds = reading_seconds + time.perf_counter() - started
    return patch, labels, seconds


def _objects_in_core(
    operation: Segmentation, route: Route, index: int, patch: Patch, found: NDArray[Any]
) -> tuple[NDArray[np.uint32], list[str]]:
    """Return the labels that a run would keep in the block's core, as 1..N, and warnings about them."""
    grid = operation.grid()
    halo = operation.segmenter.halo
    labels, count = renumber(patch.clear_outside_mask(found))
    boxes = bounding_boxes(labels, count) + [part.start for part in patch.crop]

    # A model that need not see objects whole labels little beyond the block, unless it follows flows.
    joins_any_size = operation.joins_any_size()
    labels_halo = route.finds_whole_objects or not joins_any_size
    labelled = grid.roi(index, route.labelled_halo()) if labels_halo else grid.roi(index)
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
    if torch is None:
        return None
    if torch.cuda.is_initialized():
        return torch.cuda.max_memory_reserved()
    if torch.backends.mps.is_available():
        return torch.mps.driver_allocated_memory() or None
    return None
