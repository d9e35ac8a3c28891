"""One block, as a block function sees it."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from funlib.geometry import Roi
from numpy.typing import NDArray

from volproc.algorithms.boxes import Box, box_of
from volproc.algorithms.casting import cast_exactly
from volproc.errors import VolprocError
from volproc.graph.volume import Volume
from volproc.storage.meta import Meta
from volproc.storage.reader import Reader
from volproc.storage.zarr_n5.array_writer import ArrayWriter

if TYPE_CHECKING:
    from volproc.graph.stage import Stage


class Block:
    """A block of a stage's grid at one time point. ROIs are spatial, in voxels.

    Arrays are `(z,) y, x`, with a leading `c` only if there are several channels.
    """

    def __init__(self, stage: Stage, index: int) -> None:
        self._stage = stage
        self._fetched: dict[Volume, NDArray[Any]] = {}
        self.writes: list[Callable[[], object]] = []
        self.index = index
        self.time = stage.grid.cell(index)[0]
        self.write_roi = stage.grid.roi(index)
        self.read_roi = stage.grid.roi(index, stage.halo)

    @property
    def crop(self) -> tuple[slice, ...]:
        """The block with its halo, as slices of the volume."""
        return box_of(self.read_roi)

    @property
    def core(self) -> tuple[slice, ...]:
        """The block without its halo, as slices of what `read` returns."""
        return box_of(self.write_roi - self.read_roi.begin)

    def read(self, volume: Volume, roi: Roi | None = None) -> NDArray[Any]:
        """The block with its halo, or `roi`, from one of the stage's inputs."""
        if roi is None and volume in self._fetched:
            return self._fetched.pop(volume)
        stage = self._stage
        # An input on the same grid may still be in the making, and only the read ROI is sure to be done.
        if roi is not None and stage.in_step(volume) and not self.read_roi.contains(roi):
            raise VolprocError(
                f"{roi} is outside the block's read ROI; widen the halo, or set reads_anywhere"
            )
        if roi is None and stage.reader(volume).meta.spatial_shape != stage.grid.shape:
            raise VolprocError(f"{volume} is not on the grid of stage {stage.name}; say which roi to read")
        return read_region(stage.reader(volume), self.time, self.read_roi if roi is None else roi)

    def trim(self, data: NDArray[Any]) -> NDArray[Any]:
        """An array that covers the read ROI, without the halo."""
        if data.shape[-self.read_roi.dims :] != tuple(self.read_roi.shape):
            raise VolprocError(
                f"an array of shape {data.shape} does not cover the block and its halo, "
                f"{tuple(self.read_roi.shape)}"
            )
        return data[(..., *self.core)]

    def write(self, volume: Volume, data: NDArray[Any], roi: Roi | None = None) -> None:
        """Write the block, without its halo, to one of the stage's outputs. A lossy cast raises."""
        level = self._stage.reader(volume)
        if volume not in self._stage.outputs or not isinstance(level, ArrayWriter):
            raise VolprocError(f"{volume} is not among the outputs of stage {self._stage.name}")
        meta, roi = level.meta, self.write_roi if roi is None else roi
        if meta.spatial_shape == self._stage.grid.shape and not self.write_roi.contains(roi):
            raise VolprocError(f"{roi} is outside the block, {self.write_roi}")
        _require_whole_chunks(meta, roi)
        shape = (meta.n_channels, *roi.shape)
        if data.shape != shape and (1, *data.shape) != shape:
            expected = shape if meta.n_channels > 1 else shape[1:]
            raise VolprocError(f"got an array of shape {data.shape} for {volume}, but need {expected}")
        index = region_index(meta, self.time, roi)
        # The write happens while the next block is computed.
        data = cast_exactly(data, meta.dtype, copy=self._stage.reuses_arrays)
        self.defer(partial(level.write, index, data.reshape([part.stop - part.start for part in index])))

    def defer(self, write: Callable[[], object]) -> None:
        """Have `write` called before the block is recorded, unless a newer run has taken over."""
        self.writes.append(write)

    def fetch(self, volume: Volume) -> None:
        """Read now what `read(volume)` will be asked for."""
        self._fetched[volume] = self.read(volume)


def region_index(meta: Meta, time: int, roi: Roi) -> Box:
    """All channels of a region at one time point. A volume with one time point serves for all."""
    time = time if meta.n_times > 1 else 0
    leading = {"t": slice(time, time + 1), "c": slice(0, meta.n_channels)}
    return (*(leading[axis] for axis in meta.axes if axis in leading), *box_of(roi))


def read_region(source: Reader, time: int, roi: Roi) -> NDArray[Any]:
    """A region at one time point, with a leading channel axis only if there are several."""
    meta = source.meta
    if min(roi.begin) < 0 or np.greater(roi.end, meta.spatial_shape).any():
        raise VolprocError(f"{roi} is outside {source.path or 'the array'}, of shape {meta.spatial_shape}")
    data = source.read(region_index(meta, time, roi))
    return data.reshape((meta.n_channels, *roi.shape) if meta.n_channels > 1 else tuple(roi.shape))


def _require_whole_chunks(meta: Meta, roi: Roi) -> None:
    piece = meta.shards or meta.chunks or meta.spatial_shape
    for begin, end, step, n in zip(roi.begin, roi.end, piece, meta.spatial_shape, strict=True):
        if begin % step or (end % step and end != n):
            raise VolprocError(f"{roi} cuts through chunks of {piece}, which two blocks would then share")
