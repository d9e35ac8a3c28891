"""The model that runs Cellpose on each block with its halo."""

from __future__ import annotations

import logging
import math
import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from volproc import checks
from volproc.algorithms.histogram import Histogram
from volproc.errors import InputError
from volproc.ops.segment.merging import MergeRules
from volproc.ops.segment.models.base import LabelFunction, Model, ModelContext, diameter_halo
from volproc.ops.segment.models.cellpose.inference import (
    keeps_planes_apart,
    label_block,
    limit_opencv_threads,
    pick_device,
)
from volproc.ops.segment.models.cellpose.installed import adapter, cellpose_models, major_version
from volproc.ops.segment.models.cellpose.options import (
    CONSTRUCTOR_OPTIONS,
    parse_channels,
    parse_eval_options,
    parse_normalize,
)
from volproc.ops.segment.models.cellpose.padding import AxisSpan
from volproc.ops.segment.models.cellpose.weights import Weights
from volproc.ops.segment.models.patch import Patch
from volproc.ops.segment.models.statistics import Statistics, StatisticsFunction

log = logging.getLogger("volproc")

_DEFAULT_MIN_SIZE = 15  # as in Cellpose
_BYTES_PER_VOXEL = 60  # once at the block's own scale, and once more at the network's


class Cellpose(Model):
    """A model that segments with Cellpose 3 or 4, whichever is installed.

    All blocks are scaled by the intensities of the whole volume. Pass the model to `segment`, or call it on
    an array as ``model(image, voxel_size=None)``. Pretrained weights are downloaded on first use.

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
    **eval_options : dict
        Options for `CellposeModel.eval`, such as `cellprob_threshold`. A 3D volume gets ``do_3D=True``
        unless `stitch_threshold` is given, and gets `anisotropy` from its voxel size.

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

    def __init__(
        self,
        model: str | os.PathLike[str] | None = None,
        diameter: float | None = None,
        gpu: bool | None = None,
        normalize: Sequence[float] | Mapping[str, Any] | bool | None = (1, 99),
        **eval_options: Any,
    ) -> None:
        major_version()  # raises if no suitable Cellpose is installed
        if not isinstance(gpu, bool | np.bool_ | None):
            raise InputError(f"gpu must be True, False or unset, not {gpu!r}; workers= picks the devices")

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
        min_size = checks.whole("min_size", eval_options.pop("min_size", _DEFAULT_MIN_SIZE), minimum=-1)
        self.min_size = max(min_size, 0)
        self.options = parse_eval_options(eval_options)
        self.weights = Weights(model)
        default_diameter, network_diameter = self.weights.diameters()
        self._expected = self.diameter or default_diameter  # the diameter that objects are taken to have
        self._zoom = network_diameter / self._expected  # the factor by which Cellpose resizes the image

    def __repr__(self) -> str:
        return f"Cellpose({self.weights.pretrained or self.weights.path!r}, diameter={self.diameter})"

    def halo(self, voxel_size: tuple[float, ...]) -> tuple[int, ...]:
        if len(voxel_size) == 2:
            return diameter_halo(self._expected, voxel_size)
        if keeps_planes_apart(self.options):
            return (1, *diameter_halo(self._expected, voxel_size[1:]))
        size_z, size_y, size_x = voxel_size
        if "anisotropy" in self.options:
            size_z = self.options["anisotropy"] * size_x
        return diameter_halo(self._expected, (size_z, size_y, size_x))

    def recipe(self) -> dict[str, Any]:
        # The batch size sets only speed and memory, so a run that ran out of memory can resume with less.
        options = {name: value for name, value in sorted(self.options.items()) if name != "batch_size"}
        return {
            "model": "cellpose",
            "weights": self.weights.digest(),
            "diameter": self.diameter,
            "normalize": self.percentiles or self.lowhigh or False,
            "invert": self.invert,
            "channels": self.channels,
            **options,
        }

    def load(self, context: ModelContext) -> Iterator[LabelFunction]:
        cellpose_models()  # raises a helpful error if Cellpose or torch cannot be imported
        constructor_options = {
            name: self.options[name] for name in CONSTRUCTOR_OPTIONS if name in self.options
        }
        network = self.weights.load(pick_device(self.gpu), **constructor_options)
        limit_opencv_threads()
        # This warning comes from torch, and is harmless.
        warnings.filterwarnings("ignore", "Sparse invariant checks", module="cellpose")
        options = self._eval_options(context.voxel_size)
        ranges = self.lowhigh or context.statistics.percentiles

        def label(patch: Patch) -> NDArray[Any]:
            spans = [
                AxisSpan(part, length, self._zoom)
                for part, length in zip(patch.crop, context.shape, strict=True)
            ]
            return label_block(network, self._network_input(patch, ranges), spans, options)

        yield label

    def check(self, shape: tuple[int, ...], channels: int | None, owner: object) -> None:
        for name in ("do_3D", "stitch_threshold"):
            if len(shape) == 2 and self.options.get(name):
                raise InputError(f"{name} needs a z axis, but {owner} has the spatial shape {shape}")
        if channels is None:
            return
        limit = adapter().MAX_CHANNELS
        if len(self._picked_channels(channels, owner)) > limit:
            raise InputError(
                f"Cellpose {major_version()} takes at most {limit} channels, but {owner} has {channels}: "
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
        return adapter().NETWORK_BYTES + int(math.prod(shape) * per_voxel)

    def preflight(self) -> None:
        self.weights.fetch()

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

    def _eval_options(self, voxel_size: tuple[float, ...]) -> dict[str, Any]:
        """Return the options for `eval`, with every step that depends on a block's extent turned off."""
        options = {name: value for name, value in self.options.items() if name not in CONSTRUCTOR_OPTIONS}
        # Cellpose would keep a plain False in a module-level dict, where it would reach its other callers.
        # Without norm3D=False, version 3 warns on each block.
        options["normalize"] = {"normalize": False, "norm3D": False}
        options |= {"diameter": self.diameter, "min_size": -1, "max_size_fraction": 1.0}
        if len(voxel_size) == 3:
            options.setdefault("anisotropy", voxel_size[0] / voxel_size[2])
        return options

    def _picked_channels(self, count: int, owner: object) -> list[int]:
        """Return which of `count` channels the network gets, counted from 0."""
        if self.channels is None or (count == 1 and max(self.channels) <= 1):
            return list(range(count))
        if self.channels[0] == 0 or max(self.channels) > count:
            raise InputError(
                f"channels={list(self.channels)} does not pick from the {count} channel(s) of {owner}. "
                "They count from 1; for their mean, add a step to preprocess="
            )
        return [channel - 1 for channel in self.channels if channel > 0]

    def _network_input(self, patch: Patch, ranges: Sequence[Sequence[float]]) -> NDArray[np.float32]:
        """Return the picked channels, each scaled by its range. A single range serves for all channels.

        The result always has a channel axis, last and at full length, so that Cellpose guesses no axis.
        """
        self.check(patch.shape, patch.channels, "the preprocessed block")
        data = patch.data.reshape(patch.channels, *patch.shape)
        picked = self._picked_channels(patch.channels, "the block")
        image = np.zeros((*patch.shape, adapter().input_channels(len(picked))), np.float32)
        for position, channel in enumerate(picked):
            low, high = ranges[channel % len(ranges)] if len(ranges) else (0, 1)
            if low < high:
                scaled = (data[channel].astype(np.result_type(data, np.float32)) - low) / (high - low)
                image[..., position] = 1 - scaled if self.invert else scaled
        # One NaN would spread through the network, and blank all that is near it.
        return np.nan_to_num(image, copy=False, posinf=0, neginf=0)
