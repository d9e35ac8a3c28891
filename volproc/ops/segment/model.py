"""What `segment` needs to know of a model."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from volproc.algorithms.histogram import Histogram
from volproc.algorithms.labels import renumber
from volproc.errors import InputError
from volproc.graph import checks


@dataclass(frozen=True)
class Statistics:
    """What a model asked to know of the whole volume, after preprocessing and inside the mask."""

    percentiles: Sequence[Sequence[float]] = ()  # for each channel, the values at `Model.percentiles`
    threshold: float | None = None  # Otsu's, of the first channel


@dataclass(frozen=True)
class Setting:
    """What is the same for all blocks. There is one voxel size for each spatial axis."""

    voxel_size: tuple[float, ...]
    statistics: Statistics = field(default_factory=Statistics)


@dataclass(frozen=True)
class Patch:
    """A preprocessed block with its halo."""

    data: NDArray[Any]  # (z,) y, x, with a leading c only if there are several channels
    crop: tuple[slice, ...]  # where it lies in the volume
    inside: NDArray[np.bool_] | None = None  # the mask, if there is one; the caller clears labels outside it

    @property
    def channels(self) -> int:
        return len(self.data) if self.data.ndim > len(self.crop) else 1

    def histograms(self) -> list[Histogram]:
        """Of each channel, inside the mask."""
        channels = self.data.reshape(self.channels, *self.data.shape[-len(self.crop) :])
        return [Histogram.of(each if self.inside is None else each[self.inside]) for each in channels]


Predict = Callable[[Patch], NDArray[Any]]


class Model(ABC):
    """Base of the built-in models. They are pickled for the workers, so they hold only settings."""

    merge = "best"  # the default of `segment`
    needs = "cpu"  # the class of worker that runs it
    percentiles: tuple[float, ...] = ()  # those that it wants of each channel of the whole volume
    wants_threshold = False  # whether it wants an automatic threshold

    @abstractmethod
    def halo(self, voxel_size: tuple[float, ...]) -> tuple[int, ...]:
        """The default halo. Raise `InputError` if there is none."""

    @abstractmethod
    def recipe(self) -> dict[str, Any]:
        """All of the model that decides the labels. A plan asks for it without a `preflight`."""

    @abstractmethod
    def load(self, setting: Setting) -> Iterator[Predict]:
        """Runs once in each worker: load, yield what turns a patch into integer labels, then clean up."""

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
        return Statistics(percentiles, histograms[0].otsu() if self.wants_threshold else None)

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
        with contextmanager(self.load)(Setting(sizes, statistics)) as predict:
            return renumber(predict(patch))[0]


def diameter_halo(diameter: float, voxel_size: tuple[float, ...]) -> tuple[int, ...]:
    """`diameter` voxels along x, and the same distance along each other axis."""
    return tuple(max(1, math.ceil(diameter * voxel_size[-1] / size - 1e-6)) for size in voxel_size)
