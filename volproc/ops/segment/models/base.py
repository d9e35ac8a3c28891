"""The interface between `segment` and a model."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from volproc import checks
from volproc.algorithms.histogram import Histogram
from volproc.algorithms.labels import renumber
from volproc.errors import InputError
from volproc.graph.grid import default_block
from volproc.graph.volume import Volume
from volproc.ops.segment.merging import MergeRules, default_overlap_width
from volproc.ops.segment.models.patch import Patch
from volproc.ops.segment.models.statistics import Statistics, StatisticsFunction
from volproc.storage.meta import Meta

# Returns integer labels in the patch's spatial shape. 0 is background, and ids count only within the patch.
LabelFunction = Callable[[Patch], NDArray[Any]]

_ROUNDING = 1e-6  # keeps a halo of 30.0000001 voxels from becoming 31


@dataclass(frozen=True)
class ModelContext:
    """What a model is told about the volume when it is loaded. Tuples have one number per spatial axis."""

    shape: tuple[int, ...]
    voxel_size: tuple[float, ...]
    halo: tuple[int, ...]
    statistics: Statistics  # empty unless `Model.statistics` asks for some
    may_use_gpu: bool = True  # false in a CPU worker
    times: int = 1  # the number of the volume's time points


class Model(ABC):
    """Turns the voxels of a block into labels.

    To add a model, subclass this class and write `halo`, `recipe` and `load`. The other members are optional:

    - `check` refuses volumes that the model cannot segment, and `for_source` takes settings from a volume.
    - `arguments` lets `preview` sweep the model's options.
    - `statistics` asks for intensities of the whole volume, such as a threshold.
    - `merge_rules` says how the labels of neighbouring blocks are joined.
    - `memory` estimates what a block takes, and `default_block` may choose a smaller one.
    - `gpu` and `preflight` serve networks, which need a device and weights.

    A model is pickled and sent to the workers. So its attributes hold only settings, and anything large is
    opened in `load`. Every model can also be called on an array in memory.

    Examples
    --------
    >>> import numpy as np
    >>> import volproc as vp
    >>> from scipy import ndimage
    >>> from volproc.ops.segment.models.base import Model, diameter_halo
    >>> class DarkSpots(Model):
    ...     def __init__(self, below, diameter):
    ...         self.below = below
    ...         self.diameter = diameter
    ...
    ...     def halo(self, voxel_size):
    ...         return diameter_halo(self.diameter, voxel_size)
    ...
    ...     def recipe(self):
    ...         return {"model": "dark spots", "below": self.below}
    ...
    ...     def load(self, context):
    ...         def label(patch):
    ...             return ndimage.label(patch.data < self.below)[0]
    ...
    ...         yield label
    >>> image = np.full((16, 16), 100)
    >>> image[6:10, 6:10] = 0
    >>> model = DarkSpots(below=50, diameter=4)
    >>> spots = vp.segment(image, "spots.ome.zarr", model=model, block=8)
    >>> report = vp.run(spots, workers=0, progress=False)
    >>> np.array_equal(spots.read(), model(image))
    True
    """

    # True: it needs GPU workers. False: it runs on CPU workers. None: it takes GPU workers if there are any.
    gpu: bool | None = False

    @abstractmethod
    def halo(self, voxel_size: tuple[float, ...]) -> tuple[int, ...]:
        """Return the default halo: at least 1 voxel along each spatial axis, and usually one object's width.

        Raise `InputError` if the user has to give a halo.
        """

    @abstractmethod
    def recipe(self) -> dict[str, Any]:
        """Return the model's name, under the key "model", and every setting that decides its labels.

        An output is stale once this changes. `vp.plan` calls it without calling `preflight` first.
        """

    @abstractmethod
    def load(self, context: ModelContext) -> Iterator[LabelFunction]:
        """Load what the model needs, yield the function that labels a `Patch`, and then clean up.

        This runs once in each worker. The function must not scale a patch by the patch's own intensities,
        or neighbouring blocks will disagree; ask for `statistics` instead.
        """

    def for_source(self, source: Volume) -> Model:
        """Return the model that segments `source`: this one, or a copy with settings from that volume."""
        return self

    def arguments(self) -> dict[str, Any]:
        """Return the keyword arguments with which the model's class makes this model again."""
        raise InputError(f"{self} has no options that volproc could change")

    def check(self, shape: tuple[int, ...], channels: int | None, owner: object) -> None:
        """Raise `InputError` if the model cannot segment data of this spatial shape and number of channels.

        `channels` is None while preprocessing may still change it. `owner` names the data in the message.
        The check must be quick, since it also runs on each preprocessed block.
        """
        return None

    def summarized(self, histograms: Sequence[Histogram]) -> Statistics:
        """Return the statistics for the histogram of each channel. There are none if no voxel was counted."""
        summarize = self.statistics()
        assert summarize is not None
        return summarize(histograms or [Histogram.of(np.empty(0))])

    def statistics(self) -> StatisticsFunction | None:
        """Return a function from the histogram of each channel to `Statistics`, or None if none are needed.

        With a function, the run first reads the whole volume, and `load` finds the result in its context.
        """
        return None

    def finds_nothing_in_zeros(self, statistics: Statistics) -> bool:
        """Return whether a patch of zeros is sure to hold no object, so that it need not be read."""
        return False

    def merge_rules(self, voxel_size: tuple[float, ...], halo: tuple[int, ...]) -> MergeRules:
        """Return how the labels of neighbouring blocks are joined. By default, best matches join."""
        return MergeRules(overlap_width=default_overlap_width(halo))

    def memory(self, shape: tuple[int, ...], channels: int) -> int:
        """Return an estimate of the bytes that the model takes for a patch of this spatial shape."""
        return 16 * channels * math.prod(shape)

    def default_block(
        self, meta: Meta, halo: tuple[int, ...], step: tuple[int, ...] | None
    ) -> tuple[int, ...]:
        """Return the block for a source with `meta`. It must be a multiple of `step`, if there is one."""
        return default_block(meta, halo, step)

    def preflight(self) -> None:
        """Fetch and check what the workers will need. This runs on the driver, before anything is written."""
        return None

    def __repr__(self) -> str:
        """Return the model's name in plans and messages."""
        return type(self).__name__

    def __call__(
        self, image: ArrayLike, voxel_size: float | Sequence[float] | None = None
    ) -> NDArray[np.uint32]:
        """Segment a whole array in memory, exactly as a run of one block would.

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
        patch = _whole_array_patch(np.asarray(image), voxel_size)
        axes = "zyx"[-len(patch.shape) :]
        given_size = 1 if voxel_size is None else voxel_size
        sizes = checks.reals_per_axis("voxel_size", given_size, axes, "the array", positive=True)
        self.check(patch.shape, patch.channels, "the array")
        self.preflight()

        summarize = self.statistics()
        statistics = summarize(patch.histograms()) if summarize else Statistics()
        halo = self.halo(sizes)
        with contextmanager(self.load)(ModelContext(patch.shape, sizes, halo, statistics)) as label:
            labels, _ = renumber(label(patch), self.merge_rules(sizes, halo).min_size)
        return labels


def diameter_halo(diameter: float, voxel_size: tuple[float, ...]) -> tuple[int, ...]:
    """Return a halo of `diameter` voxels along x, and of the same physical length along the other axes."""
    length = diameter * voxel_size[-1]
    return tuple(max(1, math.ceil(length / size - _ROUNDING)) for size in voxel_size)


def require_one_channel(model: Model, channels: int | None, owner: object) -> None:
    """Raise `InputError` if there are several channels. This is meant for `Model.check`."""
    if channels is not None and channels > 1:
        raise InputError(
            f"{type(model).__name__} takes one channel, but {owner} has {channels}: "
            "pick one with channel=, or combine them in preprocess="
        )


def _whole_array_patch(data: NDArray[Any], voxel_size: Any) -> Patch:
    """Return all of `data` as one patch. The length of `voxel_size` tells cyx from zyx."""
    ndim = len(voxel_size) if isinstance(voxel_size, Sequence | np.ndarray) else min(data.ndim, 3)
    has_known_axes = ndim in (2, 3) and data.ndim in (ndim, ndim + 1)
    if data.dtype.kind not in "biuf" or not has_known_axes:
        problem = f"{data.dtype} of shape {data.shape}"
        if voxel_size is not None:
            problem += f" with voxel_size {voxel_size}"
        raise InputError(f"a model takes numbers with the axes (c,) (z,) y, x, not {problem}")
    shape = data.shape[-ndim:]
    if data.shape == (1, *shape):
        data = data[0]
    return Patch(data, crop=tuple(slice(0, length) for length in shape))
