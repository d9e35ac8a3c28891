"""From what a file states about its axes, in its own order, to a `Meta` in the order tczyx."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence, Sized
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from volproc.errors import InputError
from volproc.storage.meta import Meta
from volproc.storage.units import normalise_unit, time_unit, unit_ratio

ORDER = "tczyx"
LISTED = 12  # images that an error names
SPACE, OTHER, UNNAMED = "s", "o", "?"
_CANDIDATES = {SPACE: "xyz", OTHER: "ct", UNNAMED: "xyzct"}
_NAMES = {"time": "t", "channel": "c", "channels": "c", "ch": "c", "rgb": "c"} | {a: a for a in ORDER}


@dataclass(frozen=True)
class FileMetadata:
    """A file's own words, slowest axis first. A sequence covers all axes, or only the spatial ones."""

    axes: str | None = None  # one of tczyx, SPACE, OTHER or UNNAMED for each axis
    scale: Sequence[Any] | None = None
    translation: Sequence[Any] | None = None
    units: Sequence[Any] | str | None = None
    corner: bool = False  # whether `translation` names the corner of voxel 0, and not its centre
    scale_is_zyx: bool = False  # whether `scale` ends with z, y and x, however the axes are stored
    labels: bool | None = None
    channels: Sequence[dict[str, Any]] | None = None


@dataclass(frozen=True)
class ArrayLayout:
    """How an array is stored, slowest axis first."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    chunks: tuple[int, ...] | None = None
    shards: tuple[int, ...] | None = None


@dataclass(frozen=True)
class OpenOptions:
    """The options of one `open` call, and the warnings that it gathers."""

    axes: str | None = None
    pattern: str | None = None
    recalibrated: bool = False  # the caller has a voxel size, so an impossible one in the file does no harm
    again: bool = False  # the volume was opened before, and its files were checked then
    block: bool = False  # the file is a 3D block, so what only tifffile's guess made colours is slices
    alone: bool = False
    warnings: list[str] = field(default_factory=list, compare=False)


def axis_letter(name: object, kind: object = None) -> str:
    """The entry of `FileMetadata.axes` for an axis with this name and OME type."""
    text = str(name).strip().lower()
    letter = _NAMES.get(text.rstrip("^"))
    if kind == "space":
        return letter or SPACE  # funlib calls every axis without a ^ space, also one named t or c
    if kind == "time":
        return "t"
    if kind is not None or text.endswith("^"):
        return letter if letter in ("t", "c") else OTHER
    return letter or UNNAMED


@contextmanager
def parsing(path: str) -> Iterator[None]:
    """Turns a stumble over malformed metadata into an error that names the file."""
    try:
        yield
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError, SyntaxError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error)[:200]
        raise InputError(f"the metadata of {path} is malformed: {cause}") from None


def several_images(container: str, names: Sequence[str]) -> InputError:
    listing = ", ".join(names[:LISTED]) + (" and more" if len(names) > LISTED else "")
    return InputError(f"{container} holds several images: {listing}. Name one, as in {container}/{names[0]}")


def interpret(grain: ArrayLayout, stated: FileMetadata, request: OpenOptions, owner: str) -> tuple[Meta, str]:
    """The volume's `Meta`, and its axes as stored. An axis of length 1 that has no place is a `-`."""
    _check(grain, owner)
    with parsing(owner):
        own = _own_axes(grain.shape, stated, request, owner)
        stored = (
            _complete(own, grain.shape, owner) if request.axes is None else _given(request.axes, own, owner)
        )
        unnamed = stated.axes is None or stated.axes[-1] == UNNAMED
        if request.axes is None and len(own) > 2 and unnamed and grain.shape[-1] in (3, 4):
            request.warnings.append(
                f"{owner} does not name its axes, so shape {grain.shape} is read as {stored}. If the last "
                f"axis holds colours, say so with axes={'tzyxc'[-len(own) :]!r}"
            )
        axes = "".join(axis for axis in ORDER if axis in stored)

        def spatial(sizes: tuple[int, ...] | None) -> tuple[int, ...] | None:
            return sizes and tuple(int(sizes[stored.index(axis)]) for axis in axes.lstrip("tc"))

        shape = tuple(int(grain.shape[stored.index(axis)]) for axis in axes)
        meta = Meta(shape, np.dtype(grain.dtype.name), axes, (), (), labels=stated.labels)
        meta = replace(meta, chunks=spatial(grain.chunks), shards=spatial(grain.shards))
        if stated.channels and len(stated.channels) == meta.n_channels:
            meta = replace(meta, channels=tuple(map(dict, stated.channels)))
        return _calibrated(meta, stated, own, stored, request, owner), stored


def coarser(fine: Meta, meta: Meta) -> Meta:
    """`meta`, of a level that states no voxel size, placed by its shape beside the level before it."""
    factors = [_factor(n, m) for n, m in zip(fine.spatial_shape, meta.spatial_shape, strict=True)]
    size = np.multiply(fine.voxel_size, factors)
    centre = fine.translation + (size - fine.voxel_size) / 2
    return replace(meta, voxel_size=tuple(size.tolist()), translation=tuple(centre.tolist()), unit=fine.unit)


def _factor(fine: int, coarse: int) -> float:
    # Writers round an odd length either way.
    guesses = (1, 2, 4, round(fine / coarse))
    return next((f for f in guesses if f and coarse in (fine // f, -(-fine // f))), fine / coarse)


def _check(grain: ArrayLayout, owner: str) -> None:
    if grain.dtype.kind not in "biuf" or grain.dtype.itemsize > 8:
        raise InputError(f"{owner} holds {grain.dtype}; volproc reads bool, integer and float voxels")
    if len(grain.shape) < 2 or min(grain.shape) < 1:
        raise InputError(
            f"{owner} has shape {grain.shape}; a volume has at least two axes, none of them empty"
        )
    if math.prod(grain.shape) >= 2**60:
        raise InputError(f"{owner} claims shape {grain.shape}, which no disk holds: its metadata is damaged")


def _own_axes(shape: tuple[int, ...], stated: FileMetadata, request: OpenOptions, owner: str) -> str:
    if stated.axes is not None and len(stated.axes) != len(shape):
        raise InputError(f"{owner} names {len(stated.axes)} axes, but its shape is {shape}")
    axes = stated.axes or UNNAMED * len(shape)
    numbers = stated.scale if stated.scale is not None else stated.translation
    count = len(numbers) if isinstance(numbers, Sized) else 0
    # Fewer numbers than axes belong to the last ones, unless the user names as many spatial axes.
    named = sum(axis in "zyx" for axis in str(request.axes or "").lower())
    if set(axes) == {UNNAMED} and 2 <= count < len(shape) and count != named:
        return OTHER * (len(shape) - count) + SPACE * count
    return axes


def _complete(own: str, shape: tuple[int, ...], owner: str) -> str:
    axes = list(own)
    for mark, candidates in _CANDIDATES.items():
        free = [letter for letter in candidates if letter not in axes]
        open_ = [i for i, letter in enumerate(axes) if letter == mark]
        for i in [i for i in open_ if shape[i] == 1][: max(len(open_) - len(free), 0)]:
            axes[i] = "-"
            open_.remove(i)
        for i, letter in zip(open_, sorted(free[: len(open_)], key=ORDER.index), strict=False):
            axes[i] = letter
    if not _valid("".join(axes).replace("-", "")):
        raise InputError(
            f"cannot tell the axes of {owner}, of shape {shape}. A volume has y and x, and at most one each "
            "of t, c and z; name them with axes="
        )
    return "".join(axes)


def _given(axes: object, own: str, owner: str) -> str:
    if not isinstance(axes, str) or not _valid(axes.lower()):
        raise InputError(f"axes must be distinct letters of {ORDER}, with y and x among them, not {axes!r}")
    if len(axes) != len(own):
        raise InputError(f"axes {axes!r} has {len(axes)} letters, but {owner} has {len(own)} axes")
    return axes.lower()


def _valid(axes: str) -> bool:
    return len(set(axes)) == len(axes) and {"y", "x"} <= set(axes) <= set(ORDER)


def _by_axis(values: Sequence[Any] | None, own: str, stored: str, owner: str) -> dict[str, Any]:
    """A stated sequence, by the letter that each axis has now."""
    if values is None:
        return {}
    if isinstance(values, str | int | float):
        return {axis: values for axis in stored if axis in "zyx"}
    named = [i for i, axis in enumerate(own) if axis in f"zyx{SPACE}"]
    spatial = [i for i, axis in enumerate(stored) if axis in "zyx"]
    physical = [i for i, axis in enumerate(stored) if axis in "tzyx"]
    for places in (range(len(stored)), named, spatial, physical):
        if len(places) == len(values):
            # A step in time says nothing about an axis that the user calls z.
            kept = [i for i in places if own[i] == UNNAMED or (i in named) == (i in spatial)]
            return {stored[i]: value for i, value in zip(places, values, strict=True) if i in kept}
    raise InputError(f"{owner} states {list(values)} for its axes, which are {stored}")


def _calibrated(
    meta: Meta, stated: FileMetadata, own: str, stored: str, request: OpenOptions, owner: str
) -> Meta:
    shift, units = (_by_axis(values, own, stored, owner) for values in (stated.translation, stated.units))
    if stated.scale_is_zyx:
        scale = dict(zip("xyz", reversed(stated.scale or ()), strict=False))
    else:
        scale = _by_axis(stated.scale, own, stored, owner)
    axes = meta.spatial_axes
    size = [float(scale.get(axis, 1)) for axis in axes]
    centre = [float(shift.get(axis, 0)) for axis in axes]
    if not all(math.isfinite(each) and each > 0 for each in size):
        if not request.recalibrated:
            raise InputError(
                f"{owner} states the voxel size {tuple(size)}, which must be positive and finite; "
                "give the right one with voxel_size="
            )
        size, centre, units = [1.0] * len(axes), [0.0] * len(axes), {}
    if not all(map(math.isfinite, centre)):
        raise InputError(f"{owner} states the translation {tuple(centre)}, which must be finite")
    if stated.corner and shift:
        centre = [corner + each / 2 for corner, each in zip(centre, size, strict=True)]
    lengths = [_length_unit(units.get(axis), request, owner) for axis in axes]
    if (
        axes[0] == "z"
        and lengths[-1]
        and not lengths[0]
        and size[0] == 1
        and meta.spatial_shape[0] > 1
        and not request.recalibrated
    ):
        request.warnings.append(f"{owner} states no step along z, so it is taken as 1; see voxel_size=")
    unit = next(filter(None, reversed(lengths)), None)
    ratios = [unit_ratio(each, unit) for each in lengths]
    step = float(scale.get("t", 1))
    timed = math.isfinite(step) and step > 0  # writers put 0 for "unknown"
    return replace(
        meta,
        voxel_size=tuple(np.multiply(size, ratios).tolist()),
        translation=tuple(np.multiply(centre, ratios).tolist()),
        unit=unit,
        calibrated=unit is not None or set(size) != {1.0},
        time_step=step if timed else 1.0,
        time_unit=time_unit(units.get("t")) if timed else None,
    )


def _length_unit(unit: object, request: OpenOptions, owner: str) -> str | None:
    try:
        return normalise_unit(unit)
    except InputError:
        request.warnings.append(f"{owner} states the unknown unit {unit!r}, which is left out; see unit=")
        return None
