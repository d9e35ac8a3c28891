"""Views: a channel, time point or region of a volume, and the calibration that the user gives it."""

from __future__ import annotations

from collections.abc import Iterable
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

    channel: int | None = None
    time: int | None = None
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
            "channel": lambda value: channel_index(value, meta, owner),
            "time": lambda value: _checked_index("time", value, meta.n_times, owner),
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
        if self.channel is not None and "c" in meta.axes:
            display_settings = (meta.channels[self.channel],) if meta.channels else meta.channels
            meta = replace(meta.with_channels(None), channels=display_settings)
        if self.time is not None and "t" in meta.axes:
            meta = replace(meta, axes=meta.axes[1:], shape=meta.shape[1:])
        return meta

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
        return self._reader.read(self._inner_index(index)).reshape(shape_of(index))

    def local_files(self, index: Box) -> Iterable[tuple[str, str]]:
        return self._reader.local_files(self._reader.stored_index(self._inner_index(index)))

    def identity(self) -> str:
        return self._reader.identity()

    def _inner_index(self, index: Box) -> Box:
        """Return the box of the other reader that a box of the view shows."""
        view = self._view
        by_axis = dict(zip(self.meta.axes, index, strict=True))
        if view.channel is not None:
            by_axis["c"] = slice(view.channel, view.channel + 1)
        if view.time is not None:
            by_axis["t"] = slice(view.time, view.time + 1)
        if view.roi is not None:
            for axis, (offset, _) in zip(self.meta.spatial_axes, view.roi, strict=True):
                by_axis[axis] = slice(by_axis[axis].start + offset, by_axis[axis].stop + offset)
        return tuple(by_axis[axis] for axis in self._reader.meta.axes)


def _checked_index(name: str, value: Any, count: int, owner: object) -> int:
    index = checks.whole(name, value)
    if index >= count:
        raise InputError(f"{name}={index} is past the last of {owner}, which has {count} (counted from 0)")
    return index


def channel_index(value: Any, meta: Meta, owner: object) -> int:
    """Return the index of a channel that is given by index or name. An exact name wins over another case."""
    if not isinstance(value, str):
        return _checked_index("channel", value, meta.n_channels, owner)
    names = [str(channel.get("label", "")) for channel in meta.channels or ()]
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
