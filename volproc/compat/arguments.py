"""From the arguments of Cellpose's distributed functions to volproc's."""

from __future__ import annotations

import logging
import shlex
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

import volproc as vp
from volproc import checks
from volproc.algorithms.boxes import Box
from volproc.engine.workfolder.ledgers import database
from volproc.errors import InputError
from volproc.graph.grid import Grid
from volproc.ops.mask import Mask
from volproc.ops.segment.models.cellpose.weights import major_version
from volproc.ops.segment.preview.sampling import wanted_blocks

Options = Mapping[str, Any] | None
Steps = Sequence[tuple[Callable[..., Any], Mapping[str, Any]]] | None
_GIGABYTES = 15  # for each core of an LSF job, as the original asks


def source_of(array: Any) -> vp.Volume:
    """Uncalibrated, since here anisotropy is an argument."""
    shape = np.shape(array) if hasattr(array, "shape") else None
    if shape is None or len(shape) not in (2, 3):
        raise InputError(
            f"input_zarr must be a 2D or 3D array, not {shape or type(array).__name__}; "
            "add channels in preprocessing_steps, or call vp.segment"
        )
    return vp.open(array, axes="zyx"[-len(shape) :], voxel_size=1, translation=0)


def whole_blocks(mask: Any, source: vp.Volume, block: tuple[int, ...]) -> vp.Volume:
    """A mask with one voxel for each block: here a mask chooses blocks, and clips no cell."""
    grid = Grid(source.shape, block)
    wanted = wanted_blocks(Mask(vp.open(np.asarray(mask) != 0), source), grid).reshape(grid.counts[1:])
    centre = [(n - 1) / 2 for n in grid.block]
    return vp.open(wanted, voxel_size=grid.block, translation=centre, unit=source.unit)


def model_and_steps(model_kwargs: Options, eval_kwargs: Options, steps: Steps) -> tuple[Any, list[Any]]:
    """The model, and the list for `preprocess=`."""
    building, options = dict(model_kwargs or {}), dict(eval_kwargs or {})
    for name, usual in {"pretrained_model_ortho": None, "backbone": "default"}.items():
        if building.pop(name, usual) != usual:
            raise InputError(f"volproc runs Cellpose's standard network, so it does not take {name}")
    # Version 3 prefers model_type, and version 4 ignores it.
    named = building.pop("model_type", None) if major_version() == 3 else None
    weights = building.pop("pretrained_model", None)
    gpu, device = bool(building.pop("gpu", False)), building.pop("device", None)
    if device is not None:
        if ":" in str(device):
            raise InputError(f"each worker gets a GPU of its own; for {device}, set CUDA_VISIBLE_DEVICES")
        gpu = str(device) != "cpu"
    options |= {name: building.pop(name) for name in ("use_bfloat16",) if name in building}
    warn_of("model_kwargs", list(building))

    idle = ["max_size_fraction", "progress"] + ["channels"] * (major_version() == 4)
    warn_of("eval_kwargs", [name for name in idle if options.pop(name, None) is not None])
    channel_axis = options.pop("channel_axis", None)
    if not steps:
        options.pop("channels", None)  # there is only one
    for step in steps or ():
        if not isinstance(step, list | tuple) or len(step) != 2 or not callable(step[0]):
            raise InputError(f"each of preprocessing_steps must be (function, kwargs), not {step!r}")
    chain = [(_preprocessed, {"steps": list(steps), "channel_axis": channel_axis})] if steps else []
    return vp.Cellpose(named or weights or None, gpu=gpu, **options), chain


def _preprocessed(image: NDArray[Any], steps: Steps, channel_axis: int | None, crop: Box) -> NDArray[Any]:
    """These steps may put channels on any axis, and volproc wants them first."""
    shape = image.shape
    for function, arguments in steps or ():
        image = function(image, **{**arguments, "crop": crop})
    if (image := np.asarray(image)).ndim != len(shape) + 1:
        return image
    axes = range(image.ndim) if channel_axis is None else [channel_axis]
    fitting = [axis for axis in axes if tuple(np.delete(image.shape, axis)) == shape]
    if len(fitting) != 1:
        raise InputError(
            f"cannot tell the channels in the shape {image.shape} that preprocessing_steps made of {shape}; "
            "give their axis as eval_kwargs['channel_axis']"
        )
    return np.moveaxis(image, fitting[0], 0)


def workers_for(cluster_kwargs: Options, *, gpu: bool) -> Any:
    given = dict(cluster_kwargs or {})
    if not {"ncpus", "min_workers", "max_workers"} <= given.keys():  # which mean LSF, as in the original
        count = given.pop("n_workers", None)
        workers = count and vp.Local(count, threads=given.pop("ncpus", None))
        warn_of("cluster_kwargs", list(given))
        return workers
    if not database(None).shared:
        raise InputError(
            "LSF jobs keep their progress in MongoDB: set the variable VOLPROC_DB to mongodb://HOST/volproc"
        )
    count, cpus = given.pop("max_workers"), checks.whole("ncpus", given.pop("ncpus"), 1)
    common = {"account": given.pop("project", None), "time": given.pop("walltime", None)}
    extra = [word for line in given.pop("job_extra_directives", None) or () for word in shlex.split(line)]
    queue = given.pop("queue", None)
    jobs = vp.LSF(count, cpus=cpus, memory=_GIGABYTES * cpus, partition=queue, extra=extra, **common)
    warn_of("cluster_kwargs", list(given))
    return {"gpu": jobs, "cpu": vp.LSF(count, cpus=1, memory=_GIGABYTES, **common)} if gpu else jobs


def warn_of(where: str, names: Sequence[str]) -> None:
    if names:
        verb = "has" if len(names) == 1 else "have"
        logging.getLogger("volproc").warning("%s: %s %s no effect in volproc", where, ", ".join(names), verb)
