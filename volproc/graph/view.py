"""Views: a channel, time point or region of a volume, and the calibration that the user gives it."""

from __future__ import annotations

import itertools
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
from funlib.geometry import Roi
from numpy.typing import NDArray

from volproc import checks
from volproc.algorithms.boxes import Box, box_of, shape_of
from volproc.errors import InputError
from volproc.storage.meta import Meta
from volproc.storage.reader import Reader
from volproc.storage.units import normalise_unit, unit_ratio


@dataclass(frozen=True)
class View:
    """The checked options of one call of `open`. None means that an option was not given."""

    channel: int | tuple[int, ...] | None = None  # a number drops the axis, and a tuple keeps it
    time: int | tuple[int, int, int] | None = None  # a tuple has a start, a stop and a step
    roi: tuple[tuple[int, int], ...] | None = None  # a start and a stop for each spatial axis
    voxel_size: tuple[float, ...] | None = None
    translation: tuple[float, ...] | None = None
    unit: str | None = None  # "" takes the unit away
    labels: bool | None = None

    @classmethod
    def checked(cls, meta: Meta, owner: object, **given: Any) -> View:
        """Check the `given` options against a volume with `meta`. Errors name it as `owner`."""
        axes = meta.spatial_axes
        check_option = {
            "channel": lambda value: _checked_channels(value, meta, owner),
            "time": lambda value: _checked_times(value, meta, owner),
            "roi": lambda value: _checked_roi(value, meta, owner),
            "voxel_size": lambda value: checks.reals_per_axis(
                "voxel_size", value, axes, owner, positive=True
            ),
            "translation": lambda value: checks.reals_per_axis("translation", value, axes, owner),
            "unit": lambda value: normalise_unit(value) or "",
            "labels": bool,
        }
        options: dict[str, Any] = {}
        for name, value in given.items():
            if value is not None:
                options[name] = check_option[name](value)
        return cls(**options)

    def options(self) -> dict[str, Any]:
        """Return the options that were given."""
        return {name: value for name, value in asdict(self).items() if value is not None}

    def meta(self, meta: Meta) -> Meta:
        """Return what a volume with `meta` looks like through this view."""
        meta = self._calibrate(meta)
        if self.labels is not None:
            meta = replace(meta, labels=self.labels)
        if self.roi is not None:
            begin, end = np.array(self.roi).T
            translation = meta.translation + begin * meta.voxel_size
            meta = replace(meta.with_spatial_shape(end - begin), translation=tuple(translation.tolist()))
        channels = self.picked("c", meta)
        if channels is not None:
            display_settings = meta.channels and tuple(meta.channels[channel] for channel in channels)
            count = len(channels) if isinstance(self.channel, tuple) else None
            meta = replace(meta.with_channels(count), channels=display_settings)
        if isinstance(self.time, tuple) and "t" in meta.axes:
            times = range(*self.time)
            meta = replace(meta, shape=(len(times), *meta.shape[1:]), time_step=meta.time_step * times.step)
        elif self.time is not None and "t" in meta.axes:
            meta = replace(meta, axes=meta.axes[1:], shape=meta.shape[1:])
        return meta

    def picked(self, axis: str, meta: Meta) -> Sequence[int] | None:
        """Return the channels or time points that the view shows of a volume, or None if it shows all."""
        option = self.channel if axis == "c" else self.time
        if option is None or axis not in meta.axes:
            return None
        if isinstance(option, int):
            return [option]
        return option if axis == "c" else range(*option)

    def for_level(self, fine: Meta, coarse: Meta) -> View:
        """Return this view, which was made for the level `fine`, as it applies to the level `coarse`."""
        if self.voxel_size is None and self.translation is None:
            return self
        calibrated = self._calibrate(fine)
        scale = np.divide(calibrated.voxel_size, fine.voxel_size)
        shift = np.subtract(coarse.translation, fine.translation) * scale
        translation = np.add(calibrated.translation, shift)
        voxel_size = np.multiply(coarse.voxel_size, scale)
        return replace(self, voxel_size=tuple(voxel_size.tolist()), translation=tuple(translation.tolist()))

    def _calibrate(self, meta: Meta) -> Meta:
        if self.unit is not None:
            # Numbers that the file gives in another unit are converted, never relabelled.
            ratio = unit_ratio(meta.unit, self.unit or None)
            meta = replace(
                meta,
                unit=self.unit or None,
                voxel_size=tuple(size * ratio for size in meta.voxel_size),
                translation=tuple(position * ratio for position in meta.translation),
            )
        if self.voxel_size is not None:
            translation = meta.translation
            if not meta.calibrated:  # then the file's translation counts voxels, and scales with them
                scale = np.divide(self.voxel_size, meta.voxel_size)
                translation = tuple(np.multiply(translation, scale).tolist())
            meta = replace(meta, voxel_size=self.voxel_size, translation=translation, calibrated=True)
        if self.translation is not None:
            meta = replace(meta, translation=self.translation)
        return meta


class ViewReader(Reader):
    """Reads through a view from another reader."""

    def __init__(self, reader: Reader, view: View) -> None:
        meta = view.meta(reader.meta)
        super().__init__(reader.path, meta, meta.axes)
        self.level = reader.level
        self._reader = reader
        self._view = view

    def connect(self) -> Reader:
        return self._reader

    def read(self, index: Box) -> NDArray[Any]:
        parts = [self._reader.read(box) for box in self._inner_boxes(index)]
        data = parts[0] if len(parts) == 1 else self._joined(parts, index)
        return data.reshape(shape_of(index))

    def with_cache(self, size: int) -> Reader:
        return ViewReader(self._reader.with_cache(size), self._view)

    def local_files(self, index: Box) -> Iterator[tuple[str, str]]:
        seen = set()  # a file may hold several of the channels
        boxes = self._inner_boxes(index)
        for box in boxes:
            for name, path in self._reader.local_files(self._reader.stored_index(box)):
                if name not in seen:
                    yield name, path
                if len(boxes) > 1:
                    seen.add(name)

    def occupied_boxes(self) -> Iterator[Box] | None:
        boxes = self._reader.occupied_boxes()
        return None if boxes is None else map(self._shown_part, boxes)

    def _shown_part(self, box: Box) -> Box:
        """Return where one of the other reader's `occupied_boxes` lies in the view. It may be empty."""
        times, *parts = box
        picked = self._view.picked("t", self._reader.meta)
        if picked is not None:
            times = slice(bisect_left(picked, times.start), bisect_left(picked, times.stop))
        for axis, (offset, _) in enumerate(self._view.roi or ()):
            parts[axis] = slice(max(parts[axis].start - offset, 0), max(parts[axis].stop - offset, 0))
        return (times, *parts)

    def identity(self) -> str:
        return self._reader.identity()

    def _inner_boxes(self, index: Box) -> list[Box]:
        """Return the boxes of the other reader that a box of the view shows, in C order."""
        inner = self._reader.meta
        slices = {axis: [part] for axis, part in zip(self.meta.axes, index, strict=True)}
        for axis in "tc":
            picked = self._view.picked(axis, inner)
            if picked is not None:
                [wanted] = slices.get(axis, [slice(0, 1)])
                slices[axis] = _as_slices(picked[wanted])
        for axis, (offset, _) in zip(inner.spatial_axes, self._view.roi or (), strict=False):
            [wanted] = slices[axis]
            slices[axis] = [slice(wanted.start + offset, wanted.stop + offset)]
        return list(itertools.product(*(slices[axis] for axis in inner.axes)))

    def _joined(self, parts: list[NDArray[Any]], index: Box) -> NDArray[Any]:
        """Join what was read from `_inner_boxes`: first along the channels, and then along time."""
        inner_axes = self._reader.meta.axes
        time_slices = {box[0].start for box in self._inner_boxes(index)} if "t" in inner_axes else {0}
        size = len(parts) // len(time_slices)
        groups = [parts[start : start + size] for start in range(0, len(parts), size)]
        return np.concatenate([np.concatenate(group, max(inner_axes.find("c"), 0)) for group in groups])


def _as_slices(positions: Sequence[int]) -> list[slice]:
    """Return one slice if the positions follow each other, and else one for each."""
    if list(positions) == list(range(positions[0], positions[-1] + 1)):
        return [slice(positions[0], positions[-1] + 1)]
    return [slice(position, position + 1) for position in positions]


def _checked_times(value: Any, meta: Meta, owner: object) -> int | tuple[int, int, int]:
    if not isinstance(value, slice | range):
        return _checked_index("time", value, meta.n_times, owner)
    ends = [checks.whole("time", end, -meta.n_times) for end in (value.start, value.stop) if end is not None]
    step = 1 if value.step is None else checks.whole("the step of time", value.step, 1)
    start, stop, _ = slice(value.start, value.stop).indices(meta.n_times)
    if start >= stop or max(ends, default=0) > meta.n_times:
        raise InputError(
            f"time {value.start}:{value.stop} must lie within the {meta.n_times} time points of {owner}"
        )
    return start, stop, step


def _checked_channels(value: Any, meta: Meta, owner: object) -> int | tuple[int, ...]:
    """Several channels may also come as text with commas between, as they do from the command line."""
    if isinstance(value, str) and "," in value and value not in _channel_names(meta):
        value = [int(part) if part.isdecimal() else part for part in map(str.strip, value.split(","))]
    if not isinstance(value, list | tuple):
        return channel_index(value, meta, owner)
    if not value:
        raise InputError("channel is an empty list; leave it out to take all channels")
    if "c" not in meta.axes and len(value) > 1:
        raise InputError(f"channel={value!r} names several channels, but {owner} has one")
    return tuple(channel_index(each, meta, owner) for each in value)


def _channel_names(meta: Meta) -> list[str]:
    return [str(channel.get("label", "")) for channel in meta.channels or ()]


def _checked_index(name: str, value: Any, count: int, owner: object) -> int:
    index = checks.whole(name, value)
    if index >= count:
        raise InputError(f"{name}={index} is past the last of {owner}, which has {count} (counted from 0)")
    return index


def channel_index(value: Any, meta: Meta, owner: object) -> int:
    """Return the index of a channel that is given by index or name. An exact name wins over another case."""
    if not isinstance(value, str):
        return _checked_index("channel", value, meta.n_channels, owner)
    names = _channel_names(meta)
    matches = [index for index, name in enumerate(names) if name == value]
    if not matches:
        matches = [index for index, name in enumerate(names) if name.casefold() == value.casefold()]
    if len(matches) != 1:
        known = f"its channels are {', '.join(map(repr, names))}" if any(names) else "it names no channels"
        raise InputError(f"channel={value!r} does not pick one channel of {owner}: {known}. Give an index")
    return matches[0]


def _checked_roi(value: Any, meta: Meta, owner: object) -> tuple[tuple[int, int], ...]:
    parts = box_of(value) if isinstance(value, Roi) else value
    shape = meta.spatial_shape
    if not isinstance(parts, tuple | list) or not all(isinstance(part, slice) for part in parts):
        raise InputError(f"roi must be a tuple of slices or a funlib Roi, not {value!r}")
    if len(parts) != len(shape):
        raise InputError(
            f"roi has {len(parts)} slices, but {owner} has {len(shape)} spatial axes ({meta.spatial_axes})"
        )
    roi = []
    for axis, part, length in zip(meta.spatial_axes, parts, shape, strict=True):
        lowest = 0 if isinstance(value, Roi) else -length  # only slices may count from the end
        given_ends = [end for end in (part.start, part.stop) if end is not None]
        ends = [checks.whole(f"roi along {axis}", end, lowest) for end in given_ends]
        start, stop, _ = slice(part.start, part.stop).indices(length)
        if part.step not in (None, 1) or start >= stop or max(ends, default=0) > length:
            raise InputError(
                f"roi {part.start}:{part.stop} along {axis} must be a run of voxels, "
                f"with step 1, within the {length} of {owner}"
            )
        roi.append((start, stop))
    return tuple(roi)
