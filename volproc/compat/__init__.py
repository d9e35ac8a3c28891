"""The functions of `cellpose.contrib.distributed_segmentation`, with their arguments, on volproc."""

from __future__ import annotations

import os
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from funlib.geometry import Roi

import volproc as vp
from volproc import checks
from volproc.algorithms.boxes import box_of
from volproc.algorithms.casting import cast_exactly
from volproc.algorithms.labels import bounding_boxes, renumber
from volproc.compat.arguments import (
    Box,
    Options,
    Steps,
    model_and_steps,
    source_of,
    warn_of,
    whole_blocks,
    workers_for,
)
from volproc.compat.arrays import numpy_array_to_zarr, wrap_folder_of_tiffs
from volproc.engine.workfolder.clean import clean
from volproc.errors import InputError, StaleOutput
from volproc.graph.block import read_region
from volproc.graph.grid import Grid
from volproc.ops.segment.preview.sampling import Sampler
from volproc.ops.segment.segmenter import Segmenter
from volproc.storage.zarr_n5.image_output import ImageOutput

__all__ = ["distributed_eval", "numpy_array_to_zarr", "process_block", "wrap_folder_of_tiffs"]

_IDS_PER_BLOCK = 100_000


def distributed_eval(
    input_zarr: Any,
    blocksize: Sequence[int],
    write_path: str | os.PathLike[str],
    mask: Any = None,
    preprocessing_steps: Steps = None,
    model_kwargs: Options = None,
    eval_kwargs: Options = None,
    cluster: Any = None,
    cluster_kwargs: Options = None,
    temporary_directory: str | os.PathLike[str] | None = None,
) -> tuple[Any, list[Box]]:
    """Segment `input_zarr` in blocks. Returns the Zarr array at `write_path`, and each object's box.

    An earlier result is replaced, but an interrupted call with the same arguments is continued.
    """
    import zarr

    if cluster is not None:
        raise InputError(
            "volproc starts its own workers and cannot use a dask cluster=. Pass cluster_kwargs="
            "{'n_workers': 4} for this machine, or {'ncpus': 2, 'min_workers': 1, 'max_workers': 8} for "
            "LSF; for Slurm and others, call vp.segment and vp.run(workers=)"
        )
    source = source_of(input_zarr)
    block = checks.per_axis("blocksize", blocksize, source.axes, source, minimum=1)
    model, steps = model_and_steps(model_kwargs, {"diameter": 30, **(eval_kwargs or {})}, preprocessing_steps)
    workers = workers_for(cluster_kwargs, gpu=model.gpu)
    # Steps were written for a halo of two diameters; the model alone needs one.
    halo = [n * (2 if steps else 1) for n in model.halo(source.voxel_size)]
    mask = None if mask is None else whole_blocks(mask, source, block)
    options = {"block": block, "halo": halo, "mask": mask, "storage": vp.Storage(format="zarr")}
    cells = vp.segment(source, write_path, model=model, preprocess=steps, **options)

    earlier = ImageOutput.at(os.fspath(write_path)).read_manifest()
    run = partial(vp.run, cells, workers=workers, workdir=temporary_directory)
    try:
        run(overwrite=earlier is None or earlier.complete)
    except StaleOutput:
        run(overwrite=True)
    boxes = cells.boxes()
    clean(write_path, whole=True)
    return zarr.open_array(cells.path, mode="r"), boxes


def process_block(
    block_index: Sequence[int],
    crop: Box,
    input_zarr: Any,
    model_kwargs: Options,
    eval_kwargs: Options,
    blocksize: Sequence[int],
    overlap: int,
    output_zarr: Any,
    preprocessing_steps: Steps = None,
    worker_logs_directory: Any = None,
    test_mode: bool = False,
) -> tuple[Any, list[Box], list[Any]]:
    """Segment `crop`, a block with `overlap`, scaled as `distributed_eval` would scale it.

    Returns its labels without the overlap, their boxes and their ids. Unless `test_mode`, the labels
    go to `output_zarr`, and their two outer planes along each axis are returned in their place.
    """
    source = source_of(input_zarr)
    grid = Grid(source.shape, checks.per_axis("blocksize", blocksize, source.axes, source, minimum=1))
    cell = checks.per_axis("block_index", block_index, source.axes, source)
    if np.greater_equal(cell, grid.counts[1:]).any():
        raise InputError(f"block_index {cell} is outside the grid of {grid.counts[1:]} blocks")
    window = vp.open(source, roi=tuple(crop))
    read = Roi(np.array(window.translation, int), window.shape)
    trim = [checks.whole("overlap", overlap) if start else 0 for start in read.begin]
    if (core := Roi(np.add(read.begin, trim), grid.block).intersect(read)).empty:
        raise InputError(f"an overlap of {overlap} leaves nothing of the crop {crop}")
    if worker_logs_directory is not None:
        warn_of("process_block", ["worker_logs_directory"])

    model, steps = model_and_steps(model_kwargs, eval_kwargs, preprocessing_steps)
    segmenter = Segmenter(source, model, preprocess=steps)
    model.preflight()
    sample = Sampler(segmenter, grid).sample(
        grid.index((0, *np.floor_divide(core.begin, grid.block).tolist()))
    )
    patch = segmenter.patch(partial(read_region, source.source(), 0, read), None, 0, read, core)
    assert patch is not None
    with segmenter.loaded(sample.statistics) as predict:
        labels, count = renumber(renumber(predict(patch), model.min_size)[0][patch.core])

    boxes = [tuple(map(slice, *box)) for box in (bounding_boxes(labels, count)[1:] + core.begin).tolist()]
    if (first := grid.index((0, *cell)) * _IDS_PER_BLOCK) and count >= _IDS_PER_BLOCK:
        raise InputError(
            f"a block has ids for {_IDS_PER_BLOCK - 1:,} objects, not {count:,}; make it smaller"
        )
    ids = np.arange(first, first + count + 1).astype(np.uint32 if first + count < 2**32 else np.uint64)
    ids[0] = 0
    segments = ids[labels]
    if test_mode:
        return segments, boxes, list(ids[1:])
    output_zarr[box_of(core)] = cast_exactly(segments, output_zarr.dtype)
    faces = [segments.take([end], axis) for axis in range(segments.ndim) for end in (0, -1)]
    return faces, boxes, list(ids[1:])
