"""Blocks: what a block function is given, and how it reads and writes."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
from funlib.geometry import Coordinate, Roi
from numpy.typing import NDArray

from volproc import checks
from volproc.algorithms import padding
from volproc.algorithms.boxes import Box, box_of, roi_of, shape_of
from volproc.algorithms.casting import cast_exactly
from volproc.errors import VolprocError
from volproc.graph.stage import Stage
from volproc.graph.volume import Volume
from volproc.storage.meta import Meta
from volproc.storage.reader import Reader


class Block:
    """One block of a stage's grid, at one time point.

    Its arrays have the axes `(z,) y, x`, with a leading `c` only if there are several channels.

    Attributes
    ----------
    write_roi : funlib.geometry.Roi
        The block without its halo, in spatial voxels of the volume.
    read_roi : funlib.geometry.Roi
        The block with its halo, clipped at the border of the volume.
    time : int
        The time point.
    index : int
        The block's number in the grid.
    """

    def __init__(self, stage: Stage, index: int) -> None:
        self._stage = stage
        self._prefetched: dict[Volume, NDArray[Any]] = {}
        self._has_read_padded = False
        self._has_read_clipped = False
        self.writes: list[Callable[[], object]] = []  # made after the block function has returned
        # The numbers of the chunk files that `write` stores, by position in the stage's `written_volumes`.
        self.files: dict[int, set[int]] = {}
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
        """The block without its halo, as slices of the array that `read` returns."""
        return box_of(self.write_roi - self.read_roi.begin)

    @property
    def time_if_any(self) -> int | None:
        """The time point, or None if the stage has only one."""
        return self.time if self._stage.grid.times > 1 else None

    @property
    def padded_roi(self) -> Roi:
        """The block with its whole halo, which may reach beyond the volume."""
        halo = Coordinate(self._stage.halo)
        return self.write_roi.grow(halo, halo)

    def read(self, volume: Volume, roi: Roi | None = None, pad: str | None = None) -> NDArray[Any]:
        """Read the block with its halo from one of the stage's inputs.

        Parameters
        ----------
        volume : Volume
            One of the stage's inputs.
        roi : funlib.geometry.Roi, optional
            Another region to read, in voxels. It must lie within `read_roi`, unless the stage sets
            `reads_anywhere` or the volume is on another grid.
        pad : {"constant", "edge", "reflect", "symmetric", "linear_ramp", "wrap"}, optional
            Fill what lies beyond the volume as `numpy.pad` would. The halo is then never clipped, and `roi`
            may reach beyond the volume. "wrap" reads the opposite side, so it needs `reads_anywhere`.

        Returns
        -------
        numpy.ndarray
        """
        stage = self._stage
        shape = stage.reader(volume).meta.spatial_shape
        if roi is None:
            if shape != stage.grid.shape:
                raise VolprocError(
                    f"{volume} is not on the grid of stage {stage.name}; say which roi to read"
                )
            roi = self.read_roi if pad is None else self.padded_roi
            self._has_read_clipped |= pad is None
        if pad is None:
            return self._read_within_volume(volume, roi)

        def read(box: Box) -> NDArray[Any]:
            return self._read_within_volume(volume, roi_of(box))

        self._has_read_padded = True
        mode = checks.one_of("pad", pad, padding.MODES)
        return padding.read_padded(read, box_of(roi), shape, mode, stage.halo)

    def trim(self, data: NDArray[Any]) -> NDArray[Any]:
        """Cut the halo off an array.

        Parameters
        ----------
        data : numpy.ndarray
            An array that covers `read_roi`. After a `read` with `pad`, one that covers the whole halo, or
            one that has lost it already, as in a valid convolution.

        Returns
        -------
        numpy.ndarray
            The part that covers `write_roi`.
        """
        # The shape tells where the array lies. A region that was never read could match only by accident.
        regions = [self.padded_roi, self.write_roi] if self._has_read_padded else []
        if self._has_read_clipped or not self._has_read_padded:
            regions.append(self.read_roi)
        for roi in regions:
            if data.shape[-roi.dims :] == tuple(roi.shape):
                return data[(..., *box_of(self.write_roi - roi.begin))]
        raise VolprocError(
            f"an array of shape {data.shape} does not cover the block and its halo, {tuple(regions[0].shape)}"
        )

    def write(self, volume: Volume, data: NDArray[Any], roi: Roi | None = None) -> None:
        """Write the block to one of the stage's outputs, once the block function has returned.

        Parameters
        ----------
        volume : Volume
            One of the stage's outputs.
        data : numpy.ndarray
            The block without its halo. It is cast to the output's type, and a cast that would change a
            value is an error.
        roi : funlib.geometry.Roi, optional
            The region that `data` covers, if not `write_roi`. It must consist of whole chunks.
        """
        self.write_copy(volume, data, self.write_roi if roi is None else roi, original=None)

    def write_copy(self, volume: Volume, data: NDArray[Any], roi: Roi, original: Volume | None) -> None:
        """Do as `write`. If `data` is the same region of an input, name that: its files may be copied."""
        meta = self._stage.writer(volume).meta
        if meta.spatial_shape == self._stage.grid.shape and not self.write_roi.contains(roi):
            raise VolprocError(f"{roi} is outside the block, {self.write_roi}")
        _require_whole_chunks(meta, roi)
        with_channels = (meta.n_channels, *roi.shape)
        if with_channels not in (data.shape, (1, *data.shape)):
            expected = _array_shape(meta, roi)
            raise VolprocError(f"got an array of shape {data.shape} for {volume}, but need {expected}")
        # The write happens while the next block is computed, so an array that may change is copied.
        data = cast_exactly(data, meta.dtype, copy=self._stage.reuses_arrays)
        box = region_index(meta, self.time, roi)
        self.defer(partial(self._write_now, volume, box, data.reshape(shape_of(box)), original))

    def defer(self, write: Callable[[], object]) -> None:
        """Have `write` called just before the block is recorded, unless a newer run has taken over."""
        self.writes.append(write)

    def prefetch(self, volume: Volume) -> None:
        """Read now what the block function will get from `read(volume)`."""
        self._prefetched[volume] = self._read_within_volume(volume, self.read_roi)

    def _read_within_volume(self, volume: Volume, roi: Roi) -> NDArray[Any]:
        stage = self._stage
        if roi == self.read_roi:
            if volume in self._prefetched:
                return self._prefetched.pop(volume)
        elif stage.reads_locally(volume) and not self.read_roi.contains(roi):
            # The input may still be in the making, and only the read ROI is sure to be finished.
            raise VolprocError(
                f"{roi} is outside the block's read ROI; widen the halo, or set reads_anywhere"
            )
        return read_region(stage.reader(volume), self.time, roi)

    def _write_now(self, volume: Volume, box: Box, data: NDArray[Any], original: Volume | None) -> None:
        """Write a box of a volume, and note which files that leaves."""
        writer = self._stage.writer(volume)
        writer.write(box, data, None if original is None else self._stage.reader(original))
        files = self.files.setdefault(self._stage.written_volumes().index(volume), set())
        for number, is_stored in writer.files_of(box, data):
            if is_stored:
                files.add(number)
            else:
                files.discard(number)  # an earlier write of this block may have made it


def encode_files(files: Mapping[int, set[int]]) -> str:
    """Return `Block.files` as the block's row in the ledger holds it."""
    listed = {position: sorted(numbers) for position, numbers in files.items() if numbers}
    return json.dumps(listed, separators=(",", ":")) if listed else ""


def decode_files(text: str) -> dict[int, list[int]]:
    """Return the numbers of the files that a row lists, by the position of their volume."""
    if not text:
        return {}
    return {int(position): numbers for position, numbers in json.loads(text).items()}


def region_index(meta: Meta, time: int, roi: Roi) -> Box:
    """Return the box of all channels of `roi` at one time point.

    A volume that has only one time point serves for all.
    """
    if meta.n_times == 1:
        time = 0
    leading = []
    if "t" in meta.axes:
        leading.append(slice(time, time + 1))
    if "c" in meta.axes:
        leading.append(slice(0, meta.n_channels))
    return (*leading, *box_of(roi))


def read_region(reader: Reader, time: int, roi: Roi) -> NDArray[Any]:
    """Read `roi` at one time point. The array has a channel axis only if there are several channels."""
    meta = reader.meta
    if min(roi.begin) < 0 or np.greater(roi.end, meta.spatial_shape).any():
        raise VolprocError(f"{roi} is outside {reader.path or 'the array'}, of shape {meta.spatial_shape}")
    data = reader.read(region_index(meta, time, roi))
    return data.reshape(_array_shape(meta, roi))


def _array_shape(meta: Meta, roi: Roi) -> tuple[int, ...]:
    return (meta.n_channels, *roi.shape) if meta.n_channels > 1 else tuple(roi.shape)


def _require_whole_chunks(meta: Meta, roi: Roi) -> None:
    chunks = meta.shards or meta.chunks or meta.spatial_shape
    for begin, end, chunk, length in zip(roi.begin, roi.end, chunks, meta.spatial_shape, strict=True):
        ends_inside_chunk = end % chunk != 0 and end != length
        if begin % chunk != 0 or ends_inside_chunk:
            raise VolprocError(f"{roi} cuts through chunks of {chunks}, which two blocks would then share")
