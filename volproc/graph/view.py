"""A channel, time point or region of a volume, and calibration that the user gives it."""

from __future__ import annotations

from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np
from funlib.geometry import Roi
from numpy.typing import NDArray

from volproc import checks
from volproc.algorithms.boxes import Box
from volproc.errors import InputError
from volproc.storage.meta import Meta
from volproc.storage.reader import Reader
from volproc.storage.units import normalise_unit, unit_ratio


@dataclass(frozen=True)
class View:
    """The checked options of one `open` call."""

    channel: int | None = None
    time: int | None = None
    roi: tuple[tuple[int, int], ...] | None = None
    voxel_size: tuple[float, ...] | None = None
    translation: tuple[float, ...] | None = None
    unit: str | None = None  # "" takes the unit away
    labels: bool | None = None

    @classmethod
    def checked(cls, meta: Meta, owner: object, **given: Any) -> View:
        axes = meta.spatial_axes
        check = {
            "channel": lambda value: _channel(value, meta, owner),
            "time": lambda value: _position("time", value, meta.n_times, owner),
            "roi": lambda value: _roi(value, meta, owner),
            "voxel_size": lambda v: checks.reals_per_axis("voxel_size", v, axes, owner, positive=True),
            "translation": lambda value: checks.reals_per_axis("translation", value, axes, owner),
            "unit": lambda value: normalise_unit(value) or "",
            "labels": bool,
        }
        options: dict[str, Any] = {k: check[k](value) for k, value in given.items() if value is not None}
        return cls(**options)

    def options(self) -> dict[str, Any]:
        return {f.name: getattr(self, f.name) for f in fields(self) if getattr(self, f.name) is not None}

    def meta(self, meta: Meta) -> Meta:
        """What a volume with `meta` looks like through this view."""
        meta = self._calibrated(meta)
        if self.labels is not None:
            meta = replace(meta, labels=self.labels)
        if self.roi is not None:
            begin, end = np.array(self.roi).T
            translation = meta.translation + begin * meta.voxel_size
            meta = replace(meta.with_spatial_shape(end - begin), translation=tuple(translation.tolist()))
        if self.channel is not None and "c" in meta.axes:
            shown = meta.channels and (meta.channels[self.channel],)
            meta = replace(meta.with_channels(None), channels=shown)
        if self.time is not None and "t" in meta.axes:
            meta = replace(meta, axes=meta.axes[1:], shape=meta.shape[1:])
        return meta

    def for_level(self, fine: Meta, coarse: Meta) -> View:
        """This view of the level `fine`, carried over to the level `coarse`."""
        if self.voxel_size is None and self.translation is None:
            return self
        seen = self._calibrated(fine)
        scale = np.divide(seen.voxel_size, fine.voxel_size)
        translation = np.add(seen.translation, np.subtract(coarse.translation, fine.translation) * scale)
        voxel_size = tuple(np.multiply(coarse.voxel_size, scale).tolist())
        return replace(self, voxel_size=voxel_size, translation=tuple(translation.tolist()))

    def _calibrated(self, meta: Meta) -> Meta:
        if self.unit is not None:
            # Numbers that the file states in another unit are converted, never relabelled.
            ratio = unit_ratio(meta.unit, self.unit or None)
            meta = replace(
                meta,
                unit=self.unit or None,
                voxel_size=tuple(size * ratio for size in meta.voxel_size),
                translation=tuple(at * ratio for at in meta.translation),
            )
        if self.voxel_size is not None:
            moved = meta.translation
            if not meta.calibrated:  # then the file's translation counts voxels of level 0
                moved = tuple(np.multiply(moved, np.divide(self.voxel_size, meta.voxel_size)).tolist())
            meta = replace(meta, voxel_size=self.voxel_size, translation=moved, calibrated=True)
        if self.translation is not None:
            meta = replace(meta, translation=self.translation)
        return meta


class ViewReader(Reader):
    """A source seen through a view."""

    def __init__(self, source: Reader, view: View) -> None:
        meta = view.meta(source.meta)
        super().__init__(source.path, meta, meta.axes)
        self.level = source.level
        self._source = source
        self._view = view

    def connect(self) -> Reader:
        return self._source

    def read(self, index: Box) -> NDArray[Any]:
        wanted = dict(zip(self.meta.axes, index, strict=True))
        for axis, at in (("c", self._view.channel), ("t", self._view.time)):
            if at is not None:
                wanted[axis] = slice(at, at + 1)
        for axis, (begin, _) in zip(self.meta.spatial_axes, self._view.roi or (), strict=False):
            wanted[axis] = slice(wanted[axis].start + begin, wanted[axis].stop + begin)
        data = self._source.read(tuple(wanted[axis] for axis in self._source.meta.axes))
        return data.reshape([part.stop - part.start for part in index])

    def identity(self) -> str:
        return self._source.identity()


def _position(name: str, value: Any, count: int, owner: object) -> int:
    position = checks.whole(name, value)
    if position >= count:
        raise InputError(f"{name}={position} is past the last of {owner}, which has {count} (counted from 0)")
    return position


def _channel(value: Any, meta: Meta, owner: object) -> int:
    if not isinstance(value, str):
        return _position("channel", value, meta.n_channels, owner)
    names = [str(channel.get("label", "")) for channel in meta.channels or ()]
    found = [i for i, name in enumerate(names) if name == value]
    found = found or [i for i, name in enumerate(names) if name.casefold() == value.casefold()]
    if len(found) != 1:
        known = f"its channels are {', '.join(map(repr, names))}" if any(names) else "it names no channels"
        raise InputError(f"channel={value!r} does not pick one channel of {owner}: {known}. Give an index")
    return found[0]


def _roi(value: Any, meta: Meta, owner: object) -> tuple[tuple[int, int], ...]:
    parts = tuple(map(slice, value.begin, value.end)) if isinstance(value, Roi) else value
    shape = meta.spatial_shape
    if not isinstance(parts, tuple | list) or not all(isinstance(part, slice) for part in parts):
        raise InputError(f"roi must be a tuple of slices or a funlib Roi, not {value!r}")
    if len(parts) != len(shape):
        raise InputError(
            f"roi has {len(parts)} slices, but {owner} has {len(shape)} spatial axes ({meta.spatial_axes})"
        )
    spans = []
    for axis, part, n in zip(meta.spatial_axes, parts, shape, strict=True):
        least = 0 if isinstance(value, Roi) else -n
        ends = [checks.whole(f"roi along {axis}", e, least) for e in (part.start, part.stop) if e is not None]
        begin, end, _ = slice(part.start, part.stop).indices(n)
        if part.step not in (None, 1) or begin >= end or max(ends, default=0) > n:
            raise InputError(
                f"roi {part.start}:{part.stop} along {axis} must be a run of voxels, "
                f"with step 1, within the {n} of {owner}"
            )
        spans.append((begin, end))
    return tuple(spans)
