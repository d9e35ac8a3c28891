"""Choosing the display range of a new image from its voxels.

OME-Zarr demands a window for each channel that has a name. The whole range of the type would show most
images as black.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from volproc.algorithms.boxes import Box
from volproc.storage.zarr_n5.array_writer import ArrayWriter
from volproc.storage.zarr_n5.nodes import Json

_SAMPLED_CHUNKS = 8  # for each channel
_VOXELS_PER_CHUNK = 2**18  # at most this many of a chunk's voxels are used
_PERCENTILES = (0.1, 99.9)
_GOLDEN_RATIO = (5**0.5 - 1) / 2


def data_windows(level: ArrayWriter) -> list[Json | None]:
    """Return a window for each channel that has settings but no range, and None for the others."""
    meta = level.meta
    windows: list[Json | None] = []
    for number, channel in enumerate(meta.channels or ()):
        given = channel.get("window") or {}
        is_given = given.get("start") is not None and given.get("end") is not None
        windows.append(None if is_given or meta.labels or meta.dtype == bool else _window(level, number))
    return windows


def _window(level: ArrayWriter, channel: int) -> Json | None:
    samples = [_values(level.read(box)) for box in _sample_boxes(level, channel)]
    if not any(map(len, samples)):
        return None
    values = np.concatenate(samples)
    start, end = np.percentile(values, _PERCENTILES, method="nearest").tolist()
    if start == end:  # nearly all voxels are background
        start, end = min(values.min().item(), 0), max(values.max().item(), 0)
    window = {"start": start, "end": end}
    if level.meta.dtype.kind == "f":  # its type has no useful limits
        window |= {"min": min(values.min().item(), 0), "max": max(values.max().item(), 0)}
    return window


def _values(voxels: NDArray[Any]) -> NDArray[Any]:
    """Return a sample of the voxels that are finite and not 0, which is also the value where no tile lies."""
    values = voxels[(voxels != 0) & np.isfinite(voxels)]
    return values[:: values.size // _VOXELS_PER_CHUNK + 1]


def _sample_boxes(level: ArrayWriter, channel: int) -> Iterator[Box]:
    """Yield the boxes of some chunks or shards of a channel, spread over those that hold anything."""
    meta = level.meta
    positions = np.argwhere(level.stored_files().reshape(level.file_counts))
    if "c" in meta.axes:
        positions = positions[positions[:, meta.axes.index("c")] == channel]
    if len(positions) > _SAMPLED_CHUNKS:
        # Even steps could meet the same column of the grid each time.
        fractions = (0.5 + _GOLDEN_RATIO * np.arange(_SAMPLED_CHUNKS)) % 1
        positions = positions[np.unique((fractions * len(positions)).astype(int))]
    leading = (1,) * (len(meta.axes) - len(meta.spatial_axes))
    chunk = leading + (meta.chunks or meta.spatial_shape)
    for position in positions:
        begin = position * level.file_shape  # of a shard, only the first chunk is read
        yield tuple(map(slice, begin.tolist(), np.minimum(begin + chunk, meta.shape).tolist()))
