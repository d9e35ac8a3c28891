"""What `segment` needs to know of a model."""

from __future__ import annotations

import logging
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from volproc import checks
from volproc.algorithms.histogram import Histogram
from volproc.algorithms.labels import renumber
from volproc.errors import InputError

_RIM = 4


@dataclass(frozen=True)
class Statistics:
    """What a model asked to know of the whole volume, after preprocessing and inside the mask."""

    percentiles: Sequence[Sequence[float]] = ()  # for each channel, the values at `Model.percentiles`
    threshold: float | None = None  # Otsu's, of the first channel


@dataclass(frozen=True)
class Setting:
    """What is the same for all blocks. There is one voxel size for each spatial axis."""

    shape: tuple[int, ...]
    voxel_size: tuple[float, ...]
    halo: tuple[int, ...]
    statistics: Statistics = field(default_factory=Statistics)

    def threshold(self, given: float | None) -> float:
        """The user's threshold, or else the automatic one."""
        threshold = self.statistics.threshold if given is None else given
        assert threshold is not None
        return threshold


@dataclass(frozen=True)
class Patch:
    """A preprocessed block with its halo."""

    data: NDArray[Any]  # (z,) y, x, with a leading c only if there are several channels
    crop: tuple[slice, ...]  # where it lies in the volume
    inside: NDArray[np.bool_] | None = None  # the mask, if there is one; the caller clears labels outside it
    core: tuple[slice, ...] | None = None  # the block without its halo; None if there is no halo

    def around(self, margin: Sequence[int]) -> tuple[slice, ...]:
        """The core and `margin` voxels around it, as far as the patch goes."""
        whole = tuple(slice(0, part.stop - part.start) for part in self.crop)
        spans = zip(self.core or whole, margin, whole, strict=True)
        return tuple(slice(max(own.start - n, 0), min(own.stop + n, end.stop)) for own, n, end in spans)

    @property
    def channels(self) -> int:
        return len(self.data) if self.data.ndim > len(self.crop) else 1

    def embed(self, labels: NDArray[Any], zone: tuple[slice, ...]) -> NDArray[Any]:
        """The labels of the part `zone`, with background in the rest of the patch."""
        widths = [(at.start, to.stop - to.start - at.stop) for at, to in zip(zone, self.crop, strict=True)]
        return np.pad(labels, widths) if np.any(widths) else labels

    def extended(self, crop: tuple[slice, ...]) -> Patch:
        """This patch of one channel as the core of `crop`, with a halo that repeats its outer voxels."""
        spans = list(zip(self.crop, crop, strict=True))
        widths = [(own.start - to.start, to.stop - own.stop) for own, to in spans]
        core = tuple(slice(own.start - to.start, own.stop - to.start) for own, to in spans)
        inside = None if self.inside is None else np.pad(self.inside, widths, "edge")
        return Patch(np.pad(self.data, widths, "edge"), crop, inside, core)

    def histograms(self) -> list[Histogram]:
        """Of each channel, in the core and inside the mask."""
        core = self.around((0,) * len(self.crop))
        channels = self.data.reshape(self.channels, *self.data.shape[-len(self.crop) :])[(..., *core)]
        return [Histogram.of(each if self.inside is None else each[self.inside[core]]) for each in channels]


Predict = Callable[[Patch], NDArray[Any]]


class Model(ABC):
    """Base of the built-in models. They are pickled for the workers, so they hold only settings."""

    built_in = True  # false for a user's function
    merge = "best"  # the default of `segment`
    min_size = 0  # its own least size of an object, which applies after merging
    needs = "cpu"  # the class of worker that runs it
    prefers_gpu = False  # whether it takes the run's GPU workers, if there are any
    percentiles: tuple[float, ...] = ()  # those that it wants of each channel of the whole volume
    wants_threshold = False  # whether it wants an automatic threshold
    # True if two voxels are one object just when each alone is foreground and they share a face. Copies of
    # a block's outer voxels then overlap the neighbour wherever they connect to it, and serve as the halo.
    joins_by_faces = False

    @abstractmethod
    def halo(self, voxel_size: tuple[float, ...]) -> tuple[int, ...]:
        """The default halo. Raise `InputError` if there is none."""

    @abstractmethod
    def recipe(self) -> dict[str, Any]:
        """All of the model that decides the labels. A plan asks for it without a `preflight`."""

    @abstractmethod
    def load(self, setting: Setting) -> Iterator[Predict]:
        """Runs once in each worker: load, yield what turns a patch into integer labels, then clean up."""

    def rim(self, setting: Setting) -> tuple[int, ...]:
        """How far beyond a face the labels of two neighbours are compared.

        On a single voxel, the tips of two touching cells can pass for one object; and the outer half of a
        halo lacks context.
        """
        return tuple(min(math.ceil(n / 2), _RIM) for n in setting.halo)

    def exact(self, setting: Setting) -> bool:
        """Whether each label within the rim is sure to be a piece of one object of the whole volume."""
        return False

    def least_size(self, voxel_size: tuple[float, ...]) -> int:
        """`min_size`, for a model whose own depends on the voxels."""
        return self.min_size

    def check(self, shape: tuple[int, ...], channels: int | None, owner: object) -> None:
        """Raise `InputError` if it cannot segment `owner`, which has this spatial shape.

        `channels` is None while preprocessing may still change them. This must be quick.
        """
        return None

    def preflight(self) -> None:
        """On the driver, before anything is written: fetch and check what the workers will need."""
        return None

    def memory(self, shape: tuple[int, ...], channels: int) -> int:
        """An estimate of the bytes that it takes for a patch of this spatial shape."""
        return 16 * channels * math.prod(shape)

    @property
    def wants_statistics(self) -> bool:
        return bool(self.percentiles) or self.wants_threshold

    def statistics(self, histograms: Sequence[Histogram]) -> Statistics:
        """What it wants, from the histogram of each channel."""
        percentiles = [each.percentiles(self.percentiles) for each in histograms]
        return Statistics(percentiles, _threshold(histograms[0]) if self.wants_threshold else None)

    def __call__(
        self, image: ArrayLike, voxel_size: float | Sequence[float] | None = None
    ) -> NDArray[np.uint32]:
        """Segment a whole array in memory, exactly as a run of one block would.

        `image` is yx, zyx or czyx. For cyx, give a `voxel_size` of two numbers.
        """
        data = np.asarray(image)
        ndim = len(voxel_size) if isinstance(voxel_size, Sequence | np.ndarray) else min(data.ndim, 3)
        if data.dtype.kind not in "biuf" or ndim not in (2, 3) or data.ndim - ndim not in (0, 1):
            raise InputError(
                f"a model takes numbers with the axes (c,) (z,) y, x, not {data.dtype} of shape {data.shape}"
                + ("" if voxel_size is None else f" with voxel_size {voxel_size}")
            )
        given = 1 if voxel_size is None else voxel_size
        sizes = checks.reals_per_axis("voxel_size", given, "zyx"[-ndim:], "the array", positive=True)
        shape = data.shape[-ndim:]
        patch = Patch(data[0] if data.shape == (1, *shape) else data, tuple(slice(0, n) for n in shape))
        self.check(shape, patch.channels, "the array")
        self.preflight()
        statistics = self.statistics(patch.histograms()) if self.wants_statistics else Statistics()
        with contextmanager(self.load)(Setting(shape, sizes, self.halo(sizes), statistics)) as predict:
            return renumber(predict(patch), self.least_size(sizes))[0]


def _threshold(histogram: Histogram) -> float:
    if (unpadded := histogram.unpadded()) is None:
        return histogram.otsu()
    logging.getLogger("volproc").warning(
        "the zeros look like padding, such as a fused volume's margin, so the automatic threshold "
        "leaves them out; if they are the background, give threshold=%g",
        histogram.otsu(),
    )
    return unpadded.otsu()


def diameter_halo(diameter: float, voxel_size: tuple[float, ...]) -> tuple[int, ...]:
    """`diameter` voxels along x, and the same distance along each other axis."""
    return tuple(max(1, math.ceil(diameter * voxel_size[-1] / size - 1e-6)) for size in voxel_size)


def require_one_channel(model: Model, channels: int | None, owner: object) -> None:
    if channels is not None and channels > 1:
        raise InputError(
            f"{type(model).__name__} takes one channel, but {owner} has {channels}: "
            "pick one with channel=, or combine them in preprocess="
        )
