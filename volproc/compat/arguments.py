"""Turning the arguments of Cellpose's distributed functions into those of volproc."""

from __future__ import annotations

import logging
import shlex
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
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
from volproc.ops.segment.models.cellpose.installed import adapter
from volproc.ops.segment.models.cellpose.options import CONSTRUCTOR_OPTIONS
from volproc.ops.segment.preview.sampling import wanted_blocks

Keywords = Mapping[str, Any] | None
PreprocessingSteps = Sequence[tuple[Callable[..., Any], Mapping[str, Any]]] | None

_LSF_KEYS = {"ncpus", "min_workers", "max_workers"}  # as in Cellpose, these keys together ask for LSF
_LSF_GIGABYTES_PER_CORE = 15  # what Cellpose asks for
_STANDARD_NETWORK = {"pretrained_model_ortho": None, "backbone": "default"}


def open_input(array: Any) -> vp.Volume:
    """Open `input_zarr` with a voxel size of 1, since these functions take the anisotropy as an argument."""
    shape = np.shape(array) if hasattr(array, "shape") else None
    if shape is None or len(shape) not in (2, 3):
        raise InputError(
            f"input_zarr must be a 2D or 3D array, not {shape or type(array).__name__}; "
            "add channels in preprocessing_steps, or call vp.segment"
        )
    return vp.open(array, axes="zyx"[-len(shape) :], voxel_size=1, translation=0)


def block_mask(mask: Any, source: vp.Volume, block: tuple[int, ...]) -> vp.Volume:
    """Return `mask` with one voxel for each block, so that it chooses whole blocks and clips no cell."""
    grid = Grid(source.shape, block)
    foreground = vp.open(np.asarray(mask) != 0)
    wanted = wanted_blocks(Mask(foreground, source), grid).reshape(grid.counts[1:])
    first_centre = [(length - 1) / 2 for length in grid.block]
    return vp.open(wanted, voxel_size=grid.block, translation=first_centre, unit=source.unit)


def make_model(model_kwargs: Keywords, eval_kwargs: Keywords, *, has_preprocess: bool) -> vp.Cellpose:
    """Return the model that `model_kwargs` and `eval_kwargs` describe. Warn of keys that have no effect."""
    unused = dict(model_kwargs or {})
    for name, standard in _STANDARD_NETWORK.items():
        if unused.pop(name, standard) != standard:
            raise InputError(f"volproc runs Cellpose's standard network, so it does not take {name}")
    model_type = unused.pop("model_type", None) if adapter().READS_MODEL_TYPE else None
    pretrained_model = unused.pop("pretrained_model", None)
    gpu = _wants_gpu(unused.pop("gpu", False), unused.pop("device", None))
    options = dict(eval_kwargs or {})
    options |= {name: unused.pop(name) for name in CONSTRUCTOR_OPTIONS if name in unused}
    warn_no_effect("model_kwargs", list(unused))

    ignored = ("max_size_fraction", "progress", *adapter().IGNORED_EVAL_OPTIONS)
    warn_no_effect("eval_kwargs", [name for name in ignored if options.pop(name, None) is not None])
    options.pop("channel_axis", None)  # `make_preprocess` applies it
    if not has_preprocess:
        options.pop("channels", None)  # the input has only one channel
    return vp.Cellpose(model_type or pretrained_model or None, gpu=gpu, **options)


def make_preprocess(steps: PreprocessingSteps, eval_kwargs: Keywords) -> list[Any]:
    """Return `preprocessing_steps` as a value for the `preprocess` of `vp.segment`."""
    if not steps:
        return []
    for step in steps:
        if not isinstance(step, list | tuple) or len(step) != 2 or not callable(step[0]):
            raise InputError(f"each of preprocessing_steps must be (function, kwargs), not {step!r}")
    channel_axis = (eval_kwargs or {}).get("channel_axis")
    return [(_preprocessed, {"steps": list(steps), "channel_axis": channel_axis})]


def workers_for(cluster_kwargs: Keywords, *, gpu: bool) -> Any:
    """Return `cluster_kwargs` as a value for the `workers` of `vp.run`. Warn of keys that have no effect."""
    unused = dict(cluster_kwargs or {})
    workers = _take_lsf_workers(unused, gpu) if unused.keys() >= _LSF_KEYS else _take_local_workers(unused)
    warn_no_effect("cluster_kwargs", list(unused))
    return workers


def warn_no_effect(argument: str, names: Sequence[str]) -> None:
    """Warn that the given names within `argument` are ignored, if there are any."""
    if names:
        verb = "has" if len(names) == 1 else "have"
        log = logging.getLogger("volproc")
        log.warning("%s: %s %s no effect in volproc", argument, ", ".join(names), verb)


def _wants_gpu(gpu: Any, device: Any) -> bool:
    """Return whether the model is to run on a GPU. As in Cellpose, `device` overrides `gpu`."""
    if device is None:
        return bool(gpu)
    if ":" in str(device):
        raise InputError(f"each worker gets a GPU of its own; for {device}, set CUDA_VISIBLE_DEVICES")
    return str(device) != "cpu"


# The names of this function and of its keyword arguments are stored in recipes.
def _preprocessed(
    image: NDArray[Any], steps: PreprocessingSteps, channel_axis: int | None, crop: Box
) -> NDArray[Any]:
    """Apply the steps to a block. They may put channels on any axis, and the result has them first."""
    shape = image.shape
    for function, arguments in steps or ():
        image = function(image, **{**arguments, "crop": crop})
    image = np.asarray(image)
    if image.ndim != len(shape) + 1:
        return image
    candidates = range(image.ndim) if channel_axis is None else [channel_axis]
    fitting = [axis for axis in candidates if tuple(np.delete(image.shape, axis)) == shape]
    if len(fitting) != 1:
        raise InputError(
            f"cannot tell the channels in the shape {image.shape} that preprocessing_steps made of {shape}; "
            "give their axis as eval_kwargs['channel_axis']"
        )
    return np.moveaxis(image, fitting[0], 0)


def _take_local_workers(given: dict[str, Any]) -> Any:
    """Return the workers on this machine that `given` asks for, and remove the keys that were used."""
    count = given.pop("n_workers", None)
    if not count:
        return count  # None means volproc's default, and 0 means the calling process
    return vp.Local(count, threads=given.pop("ncpus", None))


def _take_lsf_workers(given: dict[str, Any], gpu: bool) -> Any:
    """Return the LSF jobs that `given` asks for, and remove the keys that were used."""
    if not database(None).shared:
        raise InputError(
            "LSF jobs keep their progress in MongoDB: set the variable VOLPROC_DB to mongodb://HOST/volproc"
        )
    count = given.pop("max_workers")
    cpus = checks.whole("ncpus", given.pop("ncpus"), 1)
    common = {"account": given.pop("project", None), "time": given.pop("walltime", None)}
    directives = given.pop("job_extra_directives", None) or ()
    model_jobs = vp.LSF(
        count,
        cpus=cpus,
        memory=_LSF_GIGABYTES_PER_CORE * cpus,
        partition=given.pop("queue", None),
        extra=[word for line in directives for word in shlex.split(line)],
        **common,
    )
    if not gpu:
        return model_jobs
    if not model_jobs.asks_for_gpus():
        model_jobs = replace(model_jobs, gpus=1)
    return {"gpu": model_jobs, "cpu": vp.LSF(count, cpus=1, memory=_LSF_GIGABYTES_PER_CORE, **common)}
