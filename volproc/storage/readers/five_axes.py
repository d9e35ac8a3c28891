"""Readers for formats that know each plane or stack by its time point, channel and slice."""

from __future__ import annotations

import functools
import itertools
import math
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from volproc.algorithms.boxes import Box, shape_of
from volproc.errors import InputError
from volproc.storage.axes import ORDER
from volproc.storage.file_metadata import ArrayLayout, FileMetadata, OpenOptions, interpret
from volproc.storage.meta import Meta
from volproc.storage.reader import Reader
from volproc.storage.stage_position import StagePosition

_MOST_OPEN_STACKS = 16


@dataclass(frozen=True)
class Header:
    """What a file states about one level of an image. The mappings are by the letters of tczyx.

    An axis of length 1 is left out of the volume, and a step that is not positive counts as unknown.
    """

    lengths: Mapping[str, int]
    dtype: np.dtype[Any]
    steps: Mapping[str, float] = field(default_factory=dict)  # seconds along t, and else in `unit`
    unit: str | None = "micrometer"
    translation: Mapping[str, float] = field(default_factory=dict)
    chunks: Mapping[str, int] | None = None  # None if any box is cheap to read
    channels: Sequence[dict[str, Any]] | None = None
    stage_position: StagePosition | None = None

    @property
    def axes(self) -> str:
        return "".join(axis for axis in ORDER if axis in "yx" or self.lengths.get(axis, 1) != 1)

    def interpreted(self, path: str, options: OpenOptions) -> tuple[Meta, str]:
        """Return the result of `interpret` for this level."""
        axes = self.axes
        shape = tuple(self.lengths[axis] for axis in axes)
        chunks = None
        if self.chunks is not None:
            chunks = tuple(min(self.chunks.get(axis, 1), self.lengths[axis]) for axis in axes)
        steps = {axis: step for axis, step in self.steps.items() if math.isfinite(step) and step > 0}
        units = {axis: "s" if axis == "t" else self.unit for axis in steps}
        stated = FileMetadata(
            axes=axes,
            scale=[_rounded(steps.get(axis, 1)) for axis in axes],
            translation=[_rounded(self.translation.get(axis, 0)) for axis in axes],
            units=[units.get(axis) for axis in axes],
            channels=self.channels if any(self.channels or ()) else None,
        )
        return interpret(ArrayLayout(shape, self.dtype, chunks), stated, options, path)


def coarser_level(finest: Reader, level: Reader, factors: Mapping[str, float], number: int) -> Reader:
    """Return `level`, placed so that each of its voxels covers `factors` voxels of `finest`."""
    fine = finest.meta
    assert isinstance(level, FiveAxesReader)
    by_name = {
        name: factors.get(axis, 1) for axis, name in zip(level.file_axes, level.stored_axes, strict=True)
    }
    size = np.multiply(fine.voxel_size, [by_name[axis] for axis in fine.spatial_axes])
    centre = fine.translation + (size - fine.voxel_size) / 2
    # The levels begin at the same corner of the file, which is the far one along an axis that is flipped.
    left_over = np.multiply(fine.spatial_shape, fine.voxel_size) - size * level.meta.spatial_shape
    centre += left_over * [axis in level.flipped_axes for axis in fine.spatial_axes]
    level.meta = replace(level.meta, voxel_size=tuple(size.tolist()), translation=tuple(centre.tolist()))
    level.level = number
    return level


def channel_settings(
    label: str | None = None, rgb: Sequence[int] | None = None, window: Sequence[float] | None = None
) -> dict[str, Any]:
    """Return an entry of `Meta.channels` with what is given."""
    settings: dict[str, Any] = {}
    if label:
        settings["label"] = label
    if rgb is not None:
        settings["color"] = bytes(rgb).hex().upper()
    if window is not None:
        settings["window"] = {"start": window[0], "end": window[1]}
    return settings


def colour_channels(label: str | None = None) -> list[dict[str, Any]]:
    """Return the three entries of `Meta.channels` for a colour camera."""
    colours = {"red": (255, 0, 0), "green": (0, 255, 0), "blue": (0, 0, 255)}
    return [channel_settings(f"{label or ''} {name}".strip(), rgb) for name, rgb in colours.items()]


class FiveAxesReader(Reader):
    """A reader whose subclass always deals with all of tczyx, whichever of them the volume has.

    `file_axes` are the axes of the volume as the file names them, which the user's `axes=` does not change.
    """

    def __init__(self, path: str, meta: Meta, stored_axes: str, file_axes: str) -> None:
        super().__init__(path, meta, stored_axes)
        self.file_axes = file_axes

    @abstractmethod
    def fill(self, handle: Any, index: Box, out: NDArray[Any]) -> None:
        """Read the voxels of `index` into `out`. Both have five axes."""

    def fetch(self, handle: Any, index: Box) -> NDArray[Any]:
        full_index = self.with_five_axes(index)
        data = np.empty(shape_of(full_index), self.meta.dtype)
        self.fill(handle, full_index, data)
        return data.reshape(shape_of(index))

    def with_five_axes(self, index: Box) -> Box:
        slice_of = dict(zip(self.file_axes, index, strict=True))
        return tuple(slice_of.get(axis, slice(0, 1)) for axis in ORDER)


def positions_in(index: Box) -> Iterator[tuple[tuple[int, ...], tuple[int, ...]]]:
    """Yield each position of a box twice: as it is in the volume, and as it is in the box."""
    in_volume = itertools.product(*(range(part.start, part.stop) for part in index))
    return zip(in_volume, np.ndindex(shape_of(index)), strict=True)


@dataclass(frozen=True)
class Stack:
    """Where one channel of one time point is stored: in which image, and at which of its own t and c."""

    reader: Reader
    time: int = 0
    channel: int = 0

    def index(self, spatial: Box) -> Box:
        """Return the box of `reader` for a box with the axes z, y and x."""
        parts = [slice(self.time, self.time + 1), slice(self.channel, self.channel + 1), *spatial]
        return tuple(parts[ORDER.index(axis)] for axis in self.reader.meta.axes)


class StackedReader(FiveAxesReader):
    """A volume whose channels and time points are images of their own, which may be padded at the far end.

    `find_stack` takes a time point and a channel. It is pickled with the reader.
    """

    def __init__(
        self, path: str, meta: Meta, stored_axes: str, file_axes: str, find_stack: Callable[[int, int], Stack]
    ) -> None:
        super().__init__(path, meta, stored_axes, file_axes)
        self._find_stack = find_stack

    def connect(self) -> Callable[[int, int], Stack]:
        return functools.lru_cache(_MOST_OPEN_STACKS)(self._find_stack)

    def fill(self, handle: Callable[[int, int], Stack], index: Box, out: NDArray[Any]) -> None:
        for (time, channel), in_out in positions_in(index[:2]):
            stack = handle(time, channel)
            meta = stack.reader.meta
            is_too_small = any(np.less(meta.lengths("zyx"), [part.stop for part in index[2:]]))
            if is_too_small or meta.dtype.itemsize > out.itemsize:
                raise InputError(
                    f"{stack.reader.location} is {meta.shape} {meta.dtype}, which does not belong in "
                    f"{self.path}, of {self.meta.shape} {self.meta.dtype}"
                )
            # This cast also turns BigDataViewer's int16 into the uint16 that it stands for.
            out[in_out] = stack.reader.read(stack.index(index[2:])).reshape(out.shape[2:])

    def local_files(self, index: Box) -> Iterator[tuple[str, str]]:
        index = self.with_five_axes(index)
        listed = set()  # the stacks often share their file
        for (time, channel), _ in positions_in(index[:2]):
            stack = self._find_stack(time, channel)
            for name, file in stack.reader.local_files(stack.reader.stored_index(stack.index(index[2:]))):
                if file not in listed:
                    listed.add(file)
                    yield f"{time}/{channel}/{name}", file


def _rounded(number: float) -> float:
    """Drop the last digits, which a change of unit disturbs."""
    return float(f"{number:.12g}")
