"""What is known about a volume without reading its voxels."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Meta:
    """The shape, type and physical coordinates of one level of a volume.

    Attributes
    ----------
    shape
        One length for each of `axes`.
    dtype
        The type of the voxels.
    axes
        The axes that the volume has, in the order tczyx. There are always y and x.
    voxel_size, translation
        The size of a voxel, and the position of the centre of voxel 0, along each spatial axis.
    unit
        The unit of both, as OME spells it, such as "micrometer".
    calibrated
        Whether the file or the user stated a voxel size.
    labels
        Whether the voxels are labels, or None if nobody said. `is_labels` then guesses.
    chunks
        The spatial shape of the part that is decoded at once, if the format has such parts.
    shards
        The spatial shape of a file of several chunks, if the format has such files.
    channels
        OME's display settings for each channel. The key "label" holds the channel's name.
    time_step, time_unit
        The time between two time points, and its unit.
    """

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    axes: str
    voxel_size: tuple[float, ...]
    translation: tuple[float, ...]
    unit: str | None = None
    calibrated: bool = False
    labels: bool | None = None
    chunks: tuple[int, ...] | None = None
    shards: tuple[int, ...] | None = None
    channels: tuple[dict[str, Any], ...] | None = None
    time_step: float = 1.0
    time_unit: str | None = None

    @property
    def spatial_axes(self) -> str:
        """The axes without time and channels: "zyx" or "yx"."""
        return self.axes.lstrip("tc")

    @property
    def spatial_shape(self) -> tuple[int, ...]:
        return self.shape[-len(self.spatial_axes) :]

    @property
    def n_times(self) -> int:
        return self.shape[0] if "t" in self.axes else 1

    @property
    def n_channels(self) -> int:
        return self.shape[self.axes.index("c")] if "c" in self.axes else 1

    @property
    def is_labels(self) -> bool:
        """Whether the voxels are labels. If nobody said, bools and integers of 32 bits or more are."""
        if self.labels is not None:
            return self.labels
        is_wide_integer = self.dtype.kind in "iu" and self.dtype.itemsize >= 4
        return self.dtype.kind == "b" or is_wide_integer

    def lengths(self, axes: str) -> tuple[int, ...]:
        """Return the length along each of `axes`, which is 1 for an axis that the volume lacks."""
        length_of = dict(zip(self.axes, self.shape, strict=True))
        return tuple(length_of.get(axis, 1) for axis in axes)

    def with_spatial_shape(self, shape: tuple[int, ...]) -> Meta:
        """Return a copy with another spatial shape, and the same time points and channels."""
        leading = self.shape[: -len(self.spatial_axes)]
        return replace(self, shape=(*leading, *map(int, shape)))

    def with_channels(self, count: int | None) -> Meta:
        """Return a copy with `count` unnamed channels, or with no channel axis if `count` is None."""
        axes = self.spatial_axes
        shape = self.spatial_shape
        if count is not None:
            axes = "c" + axes
            shape = (count, *shape)
        if "t" in self.axes:
            axes = "t" + axes
            shape = (self.n_times, *shape)
        return replace(self, axes=axes, shape=shape, channels=None)
