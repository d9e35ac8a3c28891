"""Cellpose 3 and 4 as a model, with nothing in it that depends on where a block ends."""

from __future__ import annotations

import inspect
import logging
import math
import numbers
import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from volproc import checks
from volproc.algorithms.histogram import Histogram
from volproc.errors import InputError
from volproc.ops.segment.models.base import Model, Patch, Predict, Setting, Statistics, diameter_halo
from volproc.ops.segment.models.cellpose.padding import Span, padded_as_whole
from volproc.ops.segment.models.cellpose.weights import Weights, library, major_version

log = logging.getLogger("volproc")
_NETWORK_CHANNELS = {3: 2, 4: 3}
# Options of `eval` that volproc sets itself: the values that agree with it, and why no other will do.
_FIXED: dict[str, tuple[tuple[Any, ...], str]] = {
    "x": ((), "volproc passes the image"),
    "z_axis": ((None, 0), "name the axes with vp.open(axes=)"),
    "channel_axis": ((None,), "name the axes with vp.open(axes=)"),
    "rescale": ((None,), "give diameter="),
    "compute_masks": ((True,), "a segmentation needs the masks"),
    "progress": ((None,), "volproc shows the progress"),
    "max_size_fraction": ((1,), "it is a fraction of the block, so it deletes objects in small blocks"),
}


class Cellpose(Model):
    """Segment with Cellpose 3 or 4, whichever is installed.

    Parameters
    ----------
    model
        The name of a pretrained model, or the path of weights. By default, Cellpose's own default.
    diameter
        Of the objects, in voxels along x. By default, the size that the weights were trained on.
    gpu
        True: a GPU, or an error. False: the CPU. Unset: the run's GPU workers if it has any.
    normalize
        The percentiles of the whole volume that become 0 and 1, for each channel; False for data
        that is scaled already; or ``{"lowhigh": (low, high)}`` for fixed intensities.
    **eval_options
        For `CellposeModel.eval`, such as `cellprob_threshold`. A 3D volume gets `do_3D=True` unless
        `stitch_threshold` is given, and `anisotropy` from its voxel size.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] | None = None,
        diameter: float | None = None,
        gpu: bool | None = None,
        normalize: Sequence[float] | Mapping[str, Any] | bool | None = (1, 99),
        **eval_options: Any,
    ) -> None:
        major_version()
        if not isinstance(gpu, bool | np.bool_ | None):
            raise InputError(f"gpu must be True, False or unset, not {gpu!r}; workers= picks the devices")
        self.gpu = None if gpu is None else bool(gpu)
        self.needs, self.prefers_gpu = "gpu" if gpu else "cpu", gpu is None
        self.diameter = None if diameter is None else checks.real("diameter", diameter, positive=True)
        self.percentiles, self.lowhigh, invert = _scaling(normalize)
        self.invert = bool(eval_options.pop("invert", False)) or invert
        self.channels = _channels(eval_options.pop("channels", None))
        # Cellpose would count only the voxels inside the block, so `segment` applies it after merging.
        self.min_size = max(checks.whole("min_size", eval_options.pop("min_size", 15), minimum=-1), 0)
        self.options = _checked(eval_options)
        self.weights = Weights(model)
        trained, resized = self.weights.diameters()
        self._expected = self.diameter or trained
        self._zoom = resized / self._expected

    def __repr__(self) -> str:
        return f"Cellpose({self.weights.pretrained or self.weights.path!r}, diameter={self.diameter})"

    def halo(self, voxel_size: tuple[float, ...]) -> tuple[int, ...]:
        *z, y, x = voxel_size
        if z and "anisotropy" in self.options:
            z = [self.options["anisotropy"] * x]
        halo = diameter_halo(self._expected, (*z, y, x))
        return (1, *halo[1:]) if z and self._separate_planes else halo

    def recipe(self) -> dict[str, Any]:
        return {
            "model": "cellpose",
            "weights": self.weights.digest(),
            "diameter": self.diameter,
            "normalize": self.percentiles or self.lowhigh or False,
            "invert": self.invert,
            "channels": self.channels,
            # The batch size sets only speed and memory, so a run that ran out of it can resume with less.
            **{name: value for name, value in sorted(self.options.items()) if name != "batch_size"},
        }

    def check(self, shape: tuple[int, ...], channels: int | None, owner: object) -> None:
        for name in ("do_3D", "stitch_threshold"):
            if len(shape) == 2 and self.options.get(name):
                raise InputError(f"{name} needs a z axis, but {owner} has the spatial shape {shape}")
        if channels is None:
            return
        if len(self._picks(channels, owner)) > (most := _NETWORK_CHANNELS[major_version()]):
            raise InputError(
                f"Cellpose {major_version()} takes at most {most} channels, but {owner} has {channels}: "
                "pick one with vp.open(channel=), or several with vp.Cellpose(channels=[2, 1]), from 1"
            )
        if self.lowhigh and len(self.lowhigh) not in (1, channels):
            raise InputError(f"lowhigh has {len(self.lowhigh)} ranges, but {owner} has {channels} channels")

    def preflight(self) -> None:
        self.weights.fetch()

    def memory(self, shape: tuple[int, ...], channels: int) -> int:
        network = {3: 700, 4: 4000}[major_version()] * 2**20
        return network + int(math.prod(shape) * (60 + 60 * self._zoom ** len(shape)))

    def statistics(self, histograms: Sequence[Histogram]) -> Statistics:
        ranges = []
        for channel, histogram in enumerate(histograms):
            low, high = histogram.percentiles(self.percentiles)
            if low == high:  # Cellpose would blank the channel, and find nothing in a sparse volume
                low, high = histogram.percentiles((0, 100))
                if low < high:
                    message = "percentiles %g and %g of channel %d are equal, so its range is %g to %g"
                    log.warning(message, *self.percentiles, channel, low, high)
            ranges.append((low, high))
        return Statistics(ranges)

    def load(self, setting: Setting) -> Iterator[Predict]:
        library()
        options = dict(self.options)
        building = {name: options.pop(name) for name in ("use_bfloat16",) if name in options}
        network = self.weights.load(_device(self.gpu), **building)
        _share_threads()
        warnings.filterwarnings("ignore", "Sparse invariant checks", module="cellpose")  # torch's; harmless
        # As a dict: a plain False would stay in a module-level dict, and reach other users of Cellpose.
        options["normalize"] = {"normalize": False, "norm3D": False}  # or version 3 warns on each block
        options |= {"diameter": self.diameter, "min_size": -1, "max_size_fraction": 1.0}
        if len(setting.voxel_size) == 3:
            options.setdefault("anisotropy", setting.voxel_size[0] / setting.voxel_size[2])
        ranges = self.lowhigh or setting.statistics.percentiles

        def predict(patch: Patch) -> NDArray[Any]:
            spans = [Span(part, n, self._zoom) for part, n in zip(patch.crop, setting.shape, strict=True)]
            return self._segment(network, self._scaled(patch, ranges), spans, options)

        yield predict

    @property
    def _separate_planes(self) -> bool:
        return not self.options.get("do_3D", True) and not self.options.get("stitch_threshold")

    def _picks(self, count: int, owner: object) -> list[int]:
        """Which of `count` channels the network gets."""
        if self.channels is None or (count == 1 and max(self.channels) <= 1):
            return list(range(count))
        if not self.channels[0] or max(self.channels) > count:
            raise InputError(
                f"channels={list(self.channels)} does not pick from the {count} channel(s) of {owner}. "
                "They count from 1; for their mean, add a step to preprocess="
            )
        return [channel - 1 for channel in self.channels if channel]

    def _scaled(self, patch: Patch, ranges: Sequence[Sequence[float]]) -> NDArray[np.float32]:
        """The network's input, with channels last and in full, so that Cellpose guesses no axis."""
        shape = patch.data.shape[-len(patch.crop) :]
        self.check(shape, patch.channels, "the preprocessed block")
        data, picks = patch.data.reshape(patch.channels, *shape), self._picks(patch.channels, "the block")
        image = np.zeros((*shape, 2 if major_version() == 3 else len(picks)), np.float32)
        for slot, channel in enumerate(picks):
            low, high = ranges[channel % len(ranges)] if len(ranges) else (0, 1)
            if low < high:
                scaled = (data[channel].astype(np.result_type(data, np.float32)) - low) / (high - low)
                image[..., slot] = 1 - scaled if self.invert else scaled
        # One NaN would spread through the network, and blank all that is near it.
        return np.nan_to_num(image, copy=False, posinf=0, neginf=0)

    def _segment(
        self, network: Any, image: NDArray[np.float32], spans: list[Span], options: dict[str, Any]
    ) -> NDArray[Any]:
        flat = options | {"do_3D": False, "stitch_threshold": 0.0}
        if image.ndim == 3:
            return _evaluate(network, image, spans, flat)
        if len(image) == 1 or self._separate_planes:
            labels = np.stack([_evaluate(network, plane, spans[1:], flat) for plane in image])
            groups = np.arange(len(labels))
        elif options.get("stitch_threshold"):
            labels = _evaluate(network, image, spans, options | {"do_3D": False, "z_axis": 0})
            # Cellpose's stitching can use an id again after an empty plane.
            groups = np.cumsum(~labels.any(axis=(1, 2)))
        else:
            deep = replace(spans[0], zoom=self._zoom * options["anisotropy"])
            return _evaluate(network, image, [deep, *spans[1:]], options | {"do_3D": True, "z_axis": 0})
        return np.where(labels > 0, labels + groups[:, None, None] * int(labels.max()), 0)


def _evaluate(
    network: Any, image: NDArray[np.float32], spans: list[Span], options: dict[str, Any]
) -> NDArray[Any]:
    # Cellpose drops an axis of length 1, and fails on one that its resizing brings below 2.
    shape = image.shape[:-1]
    short = np.maximum([math.ceil(2 / min(span.zoom, 1)) for span in spans], shape) - shape
    if short.any():
        image = np.pad(image, [*((0, n) for n in short), (0, 0)])
    views = spans if options["do_3D"] else spans[-2:]
    with padded_as_whole(views) if major_version() == 3 else nullcontext():
        labels = network.eval(image, channel_axis=image.ndim - 1, **options)[0]
    return labels.reshape(image.shape[:-1])[tuple(map(slice, shape))]


def _device(gpu: bool | None) -> Any:
    """Chosen here, because Cellpose falls back to the CPU in silence."""
    import torch

    if gpu is not False and torch.cuda.is_available():
        return torch.device("cuda")
    if gpu and torch.backends.mps.is_available():
        return torch.device("mps")
    problem = f"torch {torch.__version__} can use no GPU on {os.uname().nodename}"
    if gpu:
        raise InputError(f"gpu=True, but {problem}: install a build of torch for your GPU, or use gpu=False")
    if gpu is None and os.environ.get("CUDA_VISIBLE_DEVICES", "") not in ("", "-1"):
        log.warning("Cellpose runs on the CPU: %s. With gpu=True this is an error", problem)
    return torch.device("cpu")


def _share_threads() -> None:
    """OpenCV, which resizes for Cellpose, ignores the variables that limit a worker's threads."""
    import cv2
    import torch

    cv2.setNumThreads(torch.get_num_threads())


def _scaling(normalize: Any) -> tuple[tuple[float, ...], list[list[float]] | None, bool]:
    """The percentiles to find, fixed ranges in their place, and whether to invert."""
    if not isinstance(normalize, Mapping):
        given = not isinstance(normalize, bool | None)
        normalize = {"percentile": normalize} if given else {"normalize": bool(normalize)}
    known = ("normalize", "percentile", "lowhigh", "invert", "norm3D", "tile_norm_smooth3D")
    local = [key for key, value in normalize.items() if key not in known and value]
    if local or not normalize.get("norm3D", True):
        raise InputError(
            f"normalize cannot take {(local or ['norm3D=False'])[0]}, since all blocks must be scaled alike: "
            "it takes percentile, lowhigh and invert. Filter in preprocess="
        )
    invert = bool(normalize.get("invert"))
    if not normalize.get("normalize", True):
        return (), None, invert
    if normalize.get("lowhigh") is not None:
        return (), _ranges("lowhigh", normalize["lowhigh"]), invert
    ranks = (1, 99) if normalize.get("percentile") is None else normalize["percentile"]
    first, *others = _ranges("normalize", ranks)
    if others or first[0] < 0 or first[1] > 100:
        raise InputError(f"normalize must be two percentiles from 0 to 100, not {ranks!r}")
    return tuple(first), None, invert


def _ranges(name: str, value: Any) -> list[list[float]]:
    try:
        pairs = np.atleast_2d(np.asarray(value, float))
    except (TypeError, ValueError):
        pairs = np.empty(0)
    if pairs.shape[1:] != (2,) or not np.isfinite(pairs).all() or (pairs[:, 0] >= pairs[:, 1]).any():
        raise InputError(f"{name} must be a low and a higher number, such as (1, 99), not {value!r}")
    return pairs.tolist()


def _channels(value: Any) -> tuple[int, ...] | None:
    if value is None:
        return None
    if not isinstance(value, list | tuple | np.ndarray) or not len(value):
        raise InputError(f"channels must be a list such as [2, 1], counted from 1, not {value!r}")
    return tuple(checks.whole("each of channels", channel) for channel in np.ravel(value).tolist())


def _checked(given: dict[str, Any]) -> dict[str, Any]:
    """The options to pass on. Cellpose would refuse the others only in a worker, or ignore them."""
    options = {}
    for name, value in given.items():
        if name in _FIXED:
            if not isinstance(value, numbers.Real | None) or value not in _FIXED[name][0]:
                raise InputError(f"vp.Cellpose does not take {name}={value!r}: {_FIXED[name][1]}")
            continue
        model = library().CellposeModel
        known = set(inspect.signature(model.eval).parameters) - {"self", *_FIXED}
        known |= {"use_bfloat16"} & set(inspect.signature(model).parameters)
        if name not in known:
            raise InputError(
                f"Cellpose {major_version()} has no option {name!r}; give weights as model=, "
                f"or one of {', '.join(sorted(known))}"
            )
        if np.asarray(value).dtype.kind not in "biuf" and value is not None:
            raise InputError(f"{name} must be a number, not {value!r}")
        if value is not None or name == "flow_threshold":  # there, None turns the check off
            options[name] = np.asarray(value).tolist()
    if "anisotropy" in options:
        checks.real("anisotropy", options["anisotropy"], positive=True)
    if not 0 <= checks.real("stitch_threshold", options.get("stitch_threshold", 0)) <= 1:
        raise InputError(f"stitch_threshold must be from 0 to 1, not {options['stitch_threshold']}")
    if options.get("do_3D") and options.get("stitch_threshold"):
        raise InputError("do_3D and stitch_threshold are two ways to segment in 3D; give one")
    return options
