"""What is known about a volume without reading its voxels."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Meta:
    """Shape, type and placement of one level of a volume.

    `shape` has one number for each of `axes`, which are in the order tczyx. `voxel_size`,
    `translation` (the centre of voxel 0), `chunks` and `shards` cover the spatial axes only.
    """

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    axes: str
    voxel_size: tuple[float, ...]
    translation: tuple[float, ...]
    unit: str | None = None
    calibrated: bool = False  # whether a voxel size was stated, by the file or the user
    labels: bool | None = None  # None: nobody said
    chunks: tuple[int, ...] | None = None  # the piece that is decoded at once, if there is one
    shards: tuple[int, ...] | None = None
    channels: tuple[dict[str, Any], ...] | None = None  # OME display settings; "label" is the name
    time_step: float = 1.0
    time_unit: str | None = None

    @property
    def spatial_axes(self) -> str:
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
        if self.labels is not None:
            return self.labels
        return self.dtype.kind == "b" or (self.dtype.kind in "iu" and self.dtype.itemsize >= 4)

    def with_spatial_shape(self, shape: tuple[int, ...]) -> Meta:
        return replace(self, shape=(*self.shape[: -len(self.spatial_axes)], *map(int, shape)))

    def with_channels(self, count: int | None) -> Meta:
        """The same grid with `count` unnamed channels, or with no channel axis."""
        time = (self.n_times,) if "t" in self.axes else ()
        channel = () if count is None else (count,)
        axes = "t" * len(time) + "c" * len(channel) + self.spatial_axes
        return replace(self, axes=axes, shape=(*time, *channel, *self.spatial_shape), channels=None)
