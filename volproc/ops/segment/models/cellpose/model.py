"""The model that segments with Cellpose."""

from __future__ import annotations

import copy
import logging
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from volproc import checks
from volproc.algorithms.histogram import Histogram
from volproc.errors import InputError
from volproc.graph import run_state
from volproc.graph.view import channel_index
from volproc.graph.volume import Volume
from volproc.ops.segment.merging import MergeRules
from volproc.ops.segment.models.base import LabelFunction, Model, ModelContext, diameter_halo
from volproc.ops.segment.models.cellpose.inference import keeps_planes_apart, label_block
from volproc.ops.segment.models.cellpose.installed import adapter, major_version, refuse_known_faults
from volproc.ops.segment.models.cellpose.network import DEFAULT_BATCH_SIZE, Network
from volproc.ops.segment.models.cellpose.options import (
    CONSTRUCTOR_OPTIONS,
    parse_channels,
    parse_eval_options,
    parse_normalize,
)
from volproc.ops.segment.models.cellpose.padding import AxisSpan
from volproc.ops.segment.models.cellpose.two_steps import TwoSteps
from volproc.ops.segment.models.cellpose.weights import Weights
from volproc.ops.segment.models.patch import Patch
from volproc.ops.segment.models.statistics import Statistics, StatisticsFunction
from volproc.text import counted

log = logging.getLogger("volproc")

DEFAULT_MIN_SIZE = 15  # as in Cellpose
_FLOAT32_KEY = "float32 on CPUs"  # in a recipe; release 0.1.0 let Cellpose 4 use bfloat16 there
_BYTES_PER_VOXEL = 60  # once at the block's own scale, and once more at the network's


class Cellpose(Model):
    """A model that segments with Cellpose 3 or 4, whichever is installed.

    `segment` gives the objects that Cellpose would find in the whole volume, scaled by its intensities. You
    can also pass the model to `flows`, or call it on an array as ``model(image, voxel_size=None)``, which
    runs Cellpose itself. Pretrained weights are downloaded on first use.

    Parameters
    ----------
    model : str or path, optional
        The name of a pretrained model, or the path of a file of weights. By default, Cellpose's own default.
    diameter : float, optional
        The diameter of the objects, in voxels along x. By default, the one that the weights were trained on.
    gpu : bool, optional
        True runs on a GPU, or raises an error. False runs on the CPU. By default, the model takes the run's
        GPU workers if there are any.
    normalize : pair of float, bool or dict, default (1, 99)
        The percentiles of the whole volume that become 0 and 1, for each channel. Give False for data that
        is scaled already, or ``{"lowhigh": (low, high)}`` for fixed intensities.
    method : {"flows", "blocks"}, optional
        "flows" sends each of the whole volume's tiles through the network once, keeps the flows in the work
        folder, and follows them on CPU workers. "blocks" runs Cellpose on each block with its halo, which
        stores no flows, but takes longer and lets the blocks show a little. The default is "flows", except
        for an output that was begun by blocks, and with a warning for options that only "blocks" honours.
    **eval_options : dict
        Options for `CellposeModel.eval`, such as `cellprob_threshold`. A 3D volume gets ``do_3D=True``
        unless `stitch_threshold` is given, and gets `anisotropy` from its voxel size. `channels` picks the
        channels that the network gets, by name or counted from 1. Version 4 takes up to three, and version 3
        usually two.

    Examples
    --------
    >>> import numpy as np
    >>> import volproc as vp
    >>> model = vp.Cellpose(diameter=30, cellprob_threshold=-1)
    >>> cells = vp.segment(np.zeros((64, 64), np.uint8), "cells.ome.zarr", model=model)
    >>> cells.shape
    (64, 64)

    The run downloads the weights:

    >>> report = vp.run(cells)  # doctest: +SKIP
    """

    # A function that captures the model has its attributes in its recipe. So those that release 0.1.0 lacked
    # are set on an instance only if they differ from these.
    method: str | None = None
    _float32_on_cpu = True
    _source_channels: int | None = None  # how many the source has, if `channels` were given by name

    def __init__(
        self,
        model: str | os.PathLike[str] | None = None,
        diameter: float | None = None,
        gpu: bool | None = None,
        normalize: Sequence[float] | Mapping[str, Any] | bool | None = (1, 99),
        *,
        method: str | None = None,
        **eval_options: Any,
    ) -> None:
        major_version()  # raises if no suitable Cellpose is installed
        if not isinstance(gpu, bool | np.bool_ | None):
            raise InputError(f"gpu must be True, False or unset, not {gpu!r}; workers= picks the devices")
        if method is not None:
            self.method = checks.one_of("method", method, ("flows", "blocks"))

        # These attributes are part of the recipe of any function that captures the model: keep them all,
        # with their names.
        self.gpu = None if gpu is None else bool(gpu)
        self.needs = "gpu" if gpu else "cpu"
        self.prefers_gpu = gpu is None
        self.diameter = None if diameter is None else checks.real("diameter", diameter, positive=True)
        self.percentiles, self.lowhigh, invert = parse_normalize(normalize)
        self.invert = bool(eval_options.pop("invert", False)) or invert
        self.channels = parse_channels(eval_options.pop("channels", None))
        # Cellpose would count only the voxels inside the block, so `segment` applies this after merging.
        min_size = checks.whole("min_size", eval_options.pop("min_size", DEFAULT_MIN_SIZE), minimum=-1)
        self.min_size = max(min_size, 0)
        self.options = parse_eval_options(eval_options)
        self.weights = Weights(model)
        default_diameter, network_diameter = self.weights.diameters()
        self._expected = self.diameter or default_diameter  # the diameter that objects are taken to have
        self._zoom = network_diameter / self._expected  # the factor by which Cellpose resizes the image

    def __repr__(self) -> str:
        return f"Cellpose({self.weights.pretrained or self.weights.path!r}, diameter={self.diameter})"

    def __call__(
        self, image: ArrayLike, voxel_size: float | Sequence[float] | None = None
    ) -> NDArray[np.uint32]:
        """Segment a whole array in memory with Cellpose itself, which is what a run reproduces.

        Unless `method` is set, Cellpose 4 keeps its default of bfloat16 here, which is slow on most CPUs.
        Give the model ``use_bfloat16=False`` for the float32 that a run uses there.

        Parameters
        ----------
        image : array_like
            Its axes are yx, zyx or czyx. For cyx, give a `voxel_size` of two numbers.
        voxel_size : float or sequence of float, optional
            One size for each spatial axis. By default, voxels are equally long along all axes.

        Returns
        -------
        numpy.ndarray of uint32
            The objects as 1..N, in the raster order of their first voxels, with 0 as background.
        """
        # A function that calls the model may be continuing an output of release 0.1.0.
        model = self.continuing({}) if self.method is None else self
        return Model.__call__(model, image, voxel_size)

    def arguments(self) -> dict[str, Any]:
        normalize = {"lowhigh": self.lowhigh} if self.lowhigh else self.percentiles or False
        return self.options | {
            "model": self.weights.pretrained or self.weights.path,
            "diameter": self.diameter,
            "gpu": self.gpu,
            "normalize": normalize,
            "method": self.method,
            "invert": self.invert,
            "channels": self.channels,
            "min_size": self.min_size,
        }

    def for_source(self, source: Volume) -> Cellpose:
        meta = source.meta
        self.check(meta.spatial_shape, None, source)
        self._refuse_known_faults(meta.spatial_shape, meta.voxel_size)
        if self.channels is None or not any(isinstance(channel, str) for channel in self.channels):
            return self
        model = copy.copy(self)
        model.channels = tuple(
            channel_index(channel, meta, source) + 1 if isinstance(channel, str) else channel
            for channel in self.channels
        )
        model._source_channels = meta.n_channels
        return model

    def continuing(self, recipe: Mapping[str, Any]) -> Cellpose:
        """Return the model that goes on with an output which was begun by blocks with this `recipe`."""
        model = copy.copy(self)
        model._float32_on_cpu = _FLOAT32_KEY in recipe or "use_bfloat16" in recipe
        return model

    def two_steps(self, shape: tuple[int, ...], voxel_size: tuple[float, ...]) -> TwoSteps:
        """Return the settings with which the two steps segment a volume of this spatial shape."""
        return TwoSteps.of(self.weights, self.diameter, self.min_size, self.options, shape, voxel_size)

    def object_size(self, voxel_size: tuple[float, ...]) -> tuple[int, ...]:
        """Return the diameter of an object along each spatial axis, in voxels."""
        if len(voxel_size) == 3 and "anisotropy" in self.options:
            voxel_size = (self.options["anisotropy"] * voxel_size[2], *voxel_size[1:])
        return diameter_halo(self._expected, voxel_size)

    def halo(self, voxel_size: tuple[float, ...]) -> tuple[int, ...]:
        size = self.object_size(voxel_size)
        return (1, *size[1:]) if len(size) == 3 and keeps_planes_apart(self.options) else size

    def recipe(self) -> dict[str, Any]:
        # The batch size sets only speed and memory, so a run that ran out of memory can resume with less.
        options = {name: value for name, value in sorted(self.options.items()) if name != "batch_size"}
        if major_version() > 3 and self._float32_on_cpu and "use_bfloat16" not in options:
            options[_FLOAT32_KEY] = True
        return self.input_recipe() | options

    def input_recipe(self) -> dict[str, Any]:
        """Return the part of the recipe that names the network, and decides what it is given."""
        return {
            "model": "cellpose",
            "weights": self.weights.digest(),
            "diameter": self.diameter,
            "normalize": self.percentiles or self.lowhigh or False,
            "invert": self.invert,
            "channels": self.channels,
        }

    def load(self, context: ModelContext) -> Iterator[LabelFunction]:
        self._refuse_known_faults(context.shape, context.voxel_size)
        settings: dict[str, Any] = {
            "gpu": self.gpu if context.may_use_gpu or self.gpu else False,
            "use_bfloat16": self.options.get("use_bfloat16", None if self._float32_on_cpu else True),
            "batch_size": int(self.options.get("batch_size", DEFAULT_BATCH_SIZE)),
        }
        key = (self.weights.path, self.weights.digest(), *settings.values())
        network = run_state.loaded_once(key, partial(Network, self.weights, **settings))
        yield LoadedCellpose(self, network, context)

    def check(self, shape: tuple[int, ...], channels: int | None, owner: object) -> None:
        for name in ("do_3D", "stitch_threshold"):
            if len(shape) == 2 and self.options.get(name):
                raise InputError(f"{name} needs a z axis, but {owner} has the spatial shape {shape}")
        if channels is None:
            return
        if self._source_channels not in (None, channels):
            raise InputError(
                f"the source has {self._source_channels} named channels, but {owner} has {channels}; "
                "give channels= as numbers, counted from 1"
            )
        limit = self.weights.facts.channels
        if len(self._picked_channels(channels, owner)) > limit:
            raise InputError(
                f"this network takes at most {counted(limit, 'channel')}, but {owner} has {channels}: "
                "pick one with vp.open(channel=), or several with vp.Cellpose(channels=[2, 1]), from 1"
            )
        if self.lowhigh and len(self.lowhigh) not in (1, channels):
            raise InputError(f"lowhigh has {len(self.lowhigh)} ranges, but {owner} has {channels} channels")

    def statistics(self) -> StatisticsFunction | None:
        return self._intensity_ranges if self.percentiles else None

    def merge_rules(self, voxel_size: tuple[float, ...], halo: tuple[int, ...]) -> MergeRules:
        return replace(super().merge_rules(voxel_size, halo), min_size=self.min_size)

    def memory(self, shape: tuple[int, ...], channels: int) -> int:
        per_voxel = _BYTES_PER_VOXEL + _BYTES_PER_VOXEL * self._zoom ** len(shape)
        return self.network_memory() + int(math.prod(shape) * per_voxel)

    def network_memory(self) -> int:
        """Return an estimate of the bytes that torch and the network take."""
        return adapter().NETWORK_BYTES

    def preflight(self) -> None:
        self.weights.fetch()

    def scaled(self, patch: Patch, statistics: Statistics) -> NDArray[np.float32]:
        """Return the channels of a patch that the network gets, each scaled by its range of intensities."""
        self.check(patch.shape, patch.channels, "the preprocessed block")
        ranges = self.lowhigh or statistics.at(patch.time).percentiles  # a single one serves for all channels
        data = patch.data.reshape(patch.channels, *patch.shape)
        picked = self._picked_channels(patch.channels, "the block")
        image = np.zeros((len(picked), *patch.shape), np.float32)
        for position, channel in enumerate(picked):
            low, high = ranges[channel % len(ranges)] if len(ranges) else (0, 1)
            if low < high:
                scaled = (data[channel].astype(np.result_type(data, np.float32)) - low) / (high - low)
                image[position] = 1 - scaled if self.invert else scaled
        # One NaN would spread through the network, and blank all that is near it.
        image[~np.isfinite(image)] = 0
        return image

    def _refuse_known_faults(self, shape: tuple[int, ...], voxel_size: tuple[float, ...]) -> None:
        is_stack = len(shape) == 3 and shape[0] > 1
        in_3d = is_stack and self.options.get("do_3D", not self.options.get("stitch_threshold"))
        is_anisotropic = self.options.get("anisotropy", voxel_size[0] / voxel_size[-1]) != 1
        refuse_known_faults(bool(in_3d), is_anisotropic, bool(self.options.get("resample", True)))

    def _intensity_ranges(self, histograms: Sequence[Histogram]) -> Statistics:
        """Return the intensities that become 0 and 1, for each channel."""
        ranges = []
        for channel, histogram in enumerate(histograms):
            low, high = histogram.percentiles(self.percentiles)
            if low == high:  # Cellpose would blank the channel, and find nothing in a sparse volume
                low, high = histogram.percentiles((0, 100))
                if low < high:
                    message = "percentiles %g and %g of channel %d are equal, so its range is %g to %g"
                    log.warning(message, *self.percentiles, channel, low, high)
            ranges.append((low, high))
        return Statistics(percentiles=ranges)

    def _picked_channels(self, count: int, owner: object) -> list[int]:
        """Return which of `count` channels the network gets, counted from 0."""
        if self.channels is None:
            return list(range(count))
        numbers = [channel for channel in self.channels if isinstance(channel, int)]
        if len(numbers) < len(self.channels):
            raise InputError(f"{owner} names no channels; give channels= as numbers, counted from 1")
        if count == 1 and max(numbers) <= 1:
            return [0]
        if numbers[0] == 0 or max(numbers) > count:
            raise InputError(
                f"channels={numbers} does not pick from the {count} channel(s) of {owner}. "
                "They count from 1; for their mean, add a step to preprocess="
            )
        return [number - 1 for number in numbers if number > 0]


@dataclass(frozen=True)
class LoadedCellpose:
    """What `Cellpose.load` yields. Calling it labels a patch with `eval`; the two steps use its `network`."""

    model: Cellpose
    network: Network
    context: ModelContext

    def __call__(self, patch: Patch) -> NDArray[Any]:
        channels = self.model.scaled(patch, self.context.statistics)
        # The image always has a channel axis, last and at full length, so that Cellpose guesses no axis.
        image = np.zeros((*patch.shape, self.network.input_channels(len(channels))), np.float32)
        image[..., : len(channels)] = np.moveaxis(channels, 0, -1)
        spans = [
            AxisSpan(part, length, self.model._zoom)
            for part, length in zip(patch.crop, self.context.shape, strict=True)
        ]
        with self.network.explaining_memory():
            return label_block(self.network.cellpose, image, spans, self._eval_options())

    def _eval_options(self) -> dict[str, Any]:
        """Return the options for `eval`, with every step that depends on a block's extent turned off."""
        options = {
            name: value for name, value in self.model.options.items() if name not in CONSTRUCTOR_OPTIONS
        }
        # Cellpose would keep a plain False in a module-level dict, where it would reach its other callers.
        # Without norm3D=False, version 3 warns on each block.
        options["normalize"] = {"normalize": False, "norm3D": False}
        options |= {"diameter": self.model.diameter, "min_size": -1, "max_size_fraction": 1.0}
        voxel_size = self.context.voxel_size
        if len(voxel_size) == 3:
            options.setdefault("anisotropy", voxel_size[0] / voxel_size[2])
        return options
