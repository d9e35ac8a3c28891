"""Segmenting with the arguments and return values of Cellpose's distributed functions."""

from __future__ import annotations

import logging
import os
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from funlib.geometry import Roi
from numpy.typing import NDArray

import volproc as vp
from volproc import checks
from volproc.algorithms.boxes import Box, box_of
from volproc.algorithms.casting import cast_exactly
from volproc.algorithms.labels import bounding_boxes, renumber
from volproc.compat.arguments import (
    Keywords,
    PreprocessingSteps,
    block_mask,
    make_model,
    make_preprocess,
    open_input,
    warn_no_effect,
    workers_for,
)
from volproc.engine.workfolder.clean import clean
from volproc.errors import InputError, StaleOutput
from volproc.graph.grid import Grid
from volproc.ops.segment.preview.sampling import sample_blocks
from volproc.ops.segment.routes import choose_route
from volproc.ops.segment.segmenter import Segmenter
from volproc.storage.zarr_n5.image_output import ImageOutput

_DEFAULT_DIAMETER = 30  # as in Cellpose's `distributed_eval`
_IDS_PER_BLOCK = 100_000


def distributed_eval(
    input_zarr: Any,
    blocksize: Sequence[int],
    write_path: str | os.PathLike[str],
    mask: Any = None,
    preprocessing_steps: PreprocessingSteps = None,
    model_kwargs: Keywords = None,
    eval_kwargs: Keywords = None,
    cluster: Any = None,
    cluster_kwargs: Keywords = None,
    temporary_directory: str | os.PathLike[str] | None = None,
) -> tuple[Any, list[Box]]:
    """Segment an array with Cellpose, block by block.

    An earlier result at `write_path` is replaced. An interrupted call is continued if it is repeated with the
    same arguments.

    Parameters
    ----------
    input_zarr : zarr.Array or array_like
        The image, in 2D or 3D and without channels.
    blocksize : sequence of int
        The shape of a block, in voxels.
    write_path : str or path
        Where to write the labels, as a bare Zarr array.
    mask : array_like, optional
        A mask of any resolution. It chooses whole blocks, and clips no cell within them.
    preprocessing_steps : list of (callable, dict), optional
        Functions with their keyword arguments, applied in turn to each block with its halo. Each also gets
        the keyword `crop`, the slices that the block covers.
    model_kwargs : dict, optional
        Arguments of `CellposeModel`, such as `pretrained_model` and `gpu`.
    eval_kwargs : dict, optional
        Arguments of `CellposeModel.eval`. The `diameter` is 30 by default.
    cluster : None
        A dask cluster is refused, since volproc starts its own workers.
    cluster_kwargs : dict, optional
        `n_workers` and `ncpus` start workers on this machine. `ncpus`, `min_workers` and `max_workers`
        together start LSF jobs.
    temporary_directory : str or path, optional
        Where to keep intermediates, which are removed on success. By default, beside the output.

    Returns
    -------
    labels : zarr.Array
        The labels at `write_path`, open for reading.
    boxes : list of tuple of slice
        The bounding box of each object, in id order.

    Examples
    --------
    >>> import numpy as np
    >>> from volproc.compat import distributed_eval, numpy_array_to_zarr
    >>> raw = numpy_array_to_zarr("raw.zarr", np.zeros((128, 128), np.uint8), chunks=(64, 64))

    This call downloads Cellpose's default weights:

    >>> labels, boxes = distributed_eval(
    ...     raw, (64, 64), "cells.zarr", eval_kwargs={"diameter": 20}, cluster_kwargs={"n_workers": 1}
    ... )  # doctest: +SKIP
    """
    import zarr

    if cluster is not None:
        raise InputError(
            "volproc starts its own workers and cannot use a dask cluster=. Pass cluster_kwargs="
            "{'n_workers': 4} for this machine, or {'ncpus': 2, 'min_workers': 1, 'max_workers': 8} for "
            "LSF; for Slurm and others, call vp.segment and vp.run(workers=)"
        )
    source = open_input(input_zarr)
    block = checks.per_axis("blocksize", blocksize, source.axes, source, minimum=1)
    preprocess = make_preprocess(preprocessing_steps, eval_kwargs)
    eval_kwargs = {"diameter": _DEFAULT_DIAMETER, **(eval_kwargs or {})}
    model = make_model(model_kwargs, eval_kwargs, has_preprocess=bool(preprocess))
    workers = workers_for(cluster_kwargs, gpu=bool(model.gpu))
    # Users wrote their steps for Cellpose's halo of two diameters. The model alone needs only one.
    diameters = 2 if preprocess else 1
    cells = vp.segment(
        source,
        write_path,
        model=model,
        block=block,
        halo=[diameters * width for width in model.halo(source.voxel_size)],
        mask=None if mask is None else block_mask(mask, source, block),
        preprocess=preprocess,
        storage=vp.Storage(format="zarr"),
    )

    earlier = ImageOutput.at(os.fspath(write_path)).read_manifest()
    was_interrupted = earlier is not None and not earlier.complete
    run = partial(vp.run, cells, workers=workers, workdir=temporary_directory)
    try:
        run(overwrite=not was_interrupted)
    except StaleOutput:  # the interrupted call had other arguments
        run(overwrite=True)
    boxes = cells.boxes()
    clean(write_path, whole=True)
    return zarr.open_array(cells.path, mode="r"), boxes


def process_block(
    block_index: Sequence[int],
    crop: Box,
    input_zarr: Any,
    model_kwargs: Keywords,
    eval_kwargs: Keywords,
    blocksize: Sequence[int],
    overlap: int,
    output_zarr: Any,
    preprocessing_steps: PreprocessingSteps = None,
    worker_logs_directory: Any = None,
    test_mode: bool = False,
) -> tuple[Any, list[Box], list[Any]]:
    """Segment one block with Cellpose, in the calling process.

    Intensities are scaled by a sample of the whole array, so the block looks as in `distributed_eval`.

    Parameters
    ----------
    block_index : sequence of int
        The block's position in the grid of blocks. It decides the range of the block's ids.
    crop : tuple of slice
        The block with its overlap, in voxels of the array.
    input_zarr : zarr.Array or array_like
        The whole image, in 2D or 3D and without channels.
    model_kwargs : dict or None
        Arguments of `CellposeModel`, such as `pretrained_model` and `gpu`.
    eval_kwargs : dict or None
        Arguments of `CellposeModel.eval`.
    blocksize : sequence of int
        The shape of a block without its overlap, in voxels.
    overlap : int
        The voxels by which `crop` extends beyond the block.
    output_zarr : zarr.Array or None
        The array to which the block's labels are written, unless `test_mode` is set.
    preprocessing_steps : list of (callable, dict), optional
        As in `distributed_eval`.
    worker_logs_directory : path, optional
        Has no effect.
    test_mode : bool, default False
        Return the labels instead of writing them.

    Returns
    -------
    labels_or_faces : numpy.ndarray or list of numpy.ndarray
        In `test_mode`, the labels without the overlap. Otherwise, their first and last plane along each axis.
    boxes : list of tuple of slice
        The bounding box of each object, in voxels of the array.
    ids : list of int
        The id of each object.

    Examples
    --------
    >>> import numpy as np
    >>> from volproc.compat import process_block
    >>> raw = np.zeros((128, 128), np.uint8)
    >>> crop = np.s_[44:128, 0:84]  # the block (1, 0), with an overlap of 20

    This call downloads Cellpose's default weights:

    >>> labels, boxes, ids = process_block(
    ...     (1, 0), crop, raw, {}, {"diameter": 20}, (64, 64), 20, None, test_mode=True
    ... )  # doctest: +SKIP
    """
    source = open_input(input_zarr)
    grid = Grid(source.shape, checks.per_axis("blocksize", blocksize, source.axes, source, minimum=1))
    cell = checks.per_axis("block_index", block_index, source.axes, source)
    if np.greater_equal(cell, grid.counts[1:]).any():
        raise InputError(f"block_index {cell} is outside the grid of {grid.counts[1:]} blocks")
    read_roi, core = _crop_and_core(source, grid, crop, overlap)
    if worker_logs_directory is not None:
        warn_no_effect("process_block", ["worker_logs_directory"])

    preprocess = make_preprocess(preprocessing_steps, eval_kwargs)
    model = make_model(model_kwargs, eval_kwargs, has_preprocess=bool(preprocess))
    labels, count = _label_core(Segmenter(source, model, preprocess=preprocess), grid, read_roi, core)

    corners = bounding_boxes(labels, count)[1:] + core.begin
    boxes = [tuple(map(slice, begin, end)) for begin, end in corners.tolist()]
    ids = _block_ids(grid.index((0, *cell)), count)
    labels = ids[labels]
    if test_mode:
        return labels, boxes, list(ids[1:])
    output_zarr[box_of(core)] = cast_exactly(labels, output_zarr.dtype)
    faces = [labels.take([end], axis) for axis in range(labels.ndim) for end in (0, -1)]
    return faces, boxes, list(ids[1:])


def _crop_and_core(source: vp.Volume, grid: Grid, crop: Box, overlap: int) -> tuple[Roi, Roi]:
    """Return a block with its overlap, and without it. A crop has no overlap where it starts at 0."""
    cropped = vp.open(source, roi=tuple(crop))  # this checks the slices
    read_roi = Roi(np.array(cropped.translation, int), cropped.shape)
    core_begin = [start + checks.whole("overlap", overlap) if start else 0 for start in read_roi.begin]
    core = Roi(core_begin, grid.block).intersect(read_roi)
    if core.empty:
        raise InputError(f"an overlap of {overlap} leaves nothing of the crop {crop}")
    return read_roi, core


def _label_core(segmenter: Segmenter, grid: Grid, read_roi: Roi, core: Roi) -> tuple[NDArray[np.uint32], int]:
    """Run the model on `read_roi`. Return the objects in `core` as 1..N, and N."""
    segmenter.model.preflight()
    cell = np.floor_divide(core.begin, grid.block).tolist()
    sample = sample_blocks(segmenter, grid, grid.index((0, *cell)))
    read_patch = segmenter.patch_reader()
    patch = read_patch(0, read_roi, core)
    assert patch is not None  # there is no mask
    route = choose_route(segmenter, earlier={})
    for note in route.notes:
        logging.getLogger("volproc").warning("%s", note)
    with route.load(partial(sample.statistics, segmenter.model), folders={}) as loaded:
        label = route.label_function(loaded, folders={})
        labels, _ = renumber(label(patch), route.merge_rules().min_size)
    return renumber(labels[patch.core_box()])


def _block_ids(index: int, count: int) -> NDArray[Any]:
    """Return the lookup table from a block's labels 0..`count` to ids that no other block uses."""
    if index > 0 and count >= _IDS_PER_BLOCK:
        raise InputError(
            f"a block has ids for {_IDS_PER_BLOCK - 1:,} objects, not {count:,}; make it smaller"
        )
    first = index * _IDS_PER_BLOCK
    dtype = np.uint32 if first + count < 2**32 else np.uint64
    ids = np.arange(first, first + count + 1).astype(dtype)
    ids[0] = 0
    return ids
