"""Turning what a file states, in its own order of axes, into a `Meta` in the order tczyx.

Every reader fills in an `ArrayLayout` and a `FileMetadata`, and passes them to `interpret`, so that all
formats get the same checks, guesses and warnings.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence, Sized
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from volproc.errors import InputError
from volproc.storage.axes import ORDER, OTHER, SPACE, UNNAMED, check_given_axes, resolve_axes
from volproc.storage.conventions import Conventions, in_force
from volproc.storage.meta import Meta
from volproc.storage.units import normalise_unit, time_unit, unit_ratio

MOST_LISTED_IMAGES = 12  # how many images an error names, at most
_MOST_VOXELS = 2**60
_LETTER_BY_NAME = {"time": "t", "channel": "c", "channels": "c", "ch": "c", "rgb": "c"}
_LETTER_BY_NAME |= {letter: letter for letter in ORDER}


@dataclass(frozen=True)
class ArrayLayout:
    """How an array is stored. Each tuple has a number for every stored axis, slowest first."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    chunks: tuple[int, ...] | None = None
    shards: tuple[int, ...] | None = None


@dataclass(frozen=True)
class FileMetadata:
    """What a file states about its axes and coordinates, not yet checked. None means that it says nothing.

    A sequence is in the file's order, slowest axis first. It covers all axes, or only the spatial ones.
    """

    axes: str | None = None  # for each axis, a letter of tczyx or a placeholder from `axes.py`
    scale: Sequence[Any] | None = None  # the voxel size, and the time step
    translation: Sequence[Any] | None = None  # the position of voxel 0
    units: Sequence[Any] | str | None = None  # in any spelling; one string stands for all spatial axes
    corner: bool = False  # whether `translation` is the corner of voxel 0, and not its centre
    scale_is_zyx: bool = False  # whether `scale` ends with z, y and x, however the axes are stored
    labels: bool | None = None  # whether the voxels are labels
    channels: Sequence[dict[str, Any]] | None = None  # as `Meta.channels`


@dataclass(frozen=True)
class OpenOptions:
    """The options of one call of `vp.open`, and the warnings that it gathers. Most readers pass it on."""

    axes: str | None = None  # the user's names for the stored axes
    pattern: str | None = None  # the user's pattern for the names of the files in a folder
    recalibrated: bool = False  # the caller has a voxel size, so an impossible one in the file does no harm
    reopening: bool = False  # the volume was opened before, and its files were checked then
    is_block: bool = False  # the file is a 3D block, so planes that tifffile guessed are colours are slices
    alone: bool = False  # read this file only, even if it is part of an OME-TIFF in many files
    labels: bool = False  # the caller wants ids, so the indices of a palette are not turned into colours
    conventions: Conventions = field(default_factory=in_force)
    warnings: list[str] = field(default_factory=list, compare=False)


def interpret(
    layout: ArrayLayout, stated: FileMetadata, options: OpenOptions, owner: str
) -> tuple[Meta, str]:
    """Return the volume's `Meta` and its axes in stored order, which is what a `Reader` is made with.

    `owner` names the file in errors, and in the warnings that are added to `options.warnings`.
    """
    _check_layout(layout, owner)
    with parsing(owner):
        stated_axes = _stated_axes(layout.shape, stated, options, owner)
        if options.axes is None:
            stored_axes = resolve_axes(stated_axes, layout.shape, owner)
            _warn_of_possible_colours(layout.shape, stated, stored_axes, options, owner)
        else:
            stored_axes = check_given_axes(options.axes, len(layout.shape), owner)
        axes = "".join(axis for axis in ORDER if axis in stored_axes)
        spatial_axes = axes.lstrip("tc")

        def reorder(sizes: tuple[int, ...], wanted_axes: str) -> tuple[int, ...]:
            return tuple(int(sizes[stored_axes.index(axis)]) for axis in wanted_axes)

        meta = Meta(
            shape=reorder(layout.shape, axes),
            dtype=np.dtype(layout.dtype.name),  # in this machine's byte order
            axes=axes,
            voxel_size=(),
            translation=(),
            labels=stated.labels,
            chunks=reorder(layout.chunks, spatial_axes) if layout.chunks else None,
            shards=reorder(layout.shards, spatial_axes) if layout.shards else None,
        )
        if stated.channels and len(stated.channels) == meta.n_channels:
            meta = replace(meta, channels=tuple(map(dict, stated.channels)))
        return _calibrate(meta, stated, stated_axes, stored_axes, options, owner), stored_axes


def coarser(finer: Meta, meta: Meta) -> Meta:
    """Return `meta` with a voxel size and translation that lay it over `finer`, the level before it.

    This is for levels that state no voxel size. Their factors are guessed from the two shapes.
    """
    factors = list(map(guess_factor, finer.spatial_shape, meta.spatial_shape))
    size = np.multiply(finer.voxel_size, factors)
    centre = finer.translation + (size - finer.voxel_size) / 2
    return replace(meta, voxel_size=tuple(size.tolist()), translation=tuple(centre.tolist()), unit=finer.unit)


def axis_letter(name: object, kind: object = None) -> str:
    """Return the character of `FileMetadata.axes` for an axis with this name and OME type."""
    text = str(name).strip().lower()
    letter = _LETTER_BY_NAME.get(text.rstrip("^"))  # funlib marks axes that are not spatial with a ^
    if kind == "space":
        return letter or SPACE  # funlib gives every axis without a ^ this type, even one named t or c
    if kind == "time":
        return "t"
    if kind is not None or text.endswith("^"):
        return letter if letter in ("t", "c") else OTHER
    return letter or UNNAMED


@contextmanager
def parsing(path: str) -> Iterator[None]:
    """Turn the errors that malformed metadata causes, such as a KeyError, into one that names the file."""
    try:
        yield
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError, SyntaxError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error)[:200]
        raise InputError(f"the metadata of {path} is malformed: {cause}") from None


def several_images_error(container: str, names: Sequence[str]) -> InputError:
    """Return the error that asks the user to choose one of the images in `container`."""
    listing = ", ".join(names[:MOST_LISTED_IMAGES])
    if len(names) > MOST_LISTED_IMAGES:
        listing += " and more"
    return InputError(
        f"{container} holds several images: {listing}. Name one, as in {container}/{names[0]}, "
        "or have an operation take all with vp.open_images (--each)"
    )


def guess_factor(fine_length: int, coarse_length: int) -> float:
    """Return the factor by which a level of `fine_length` was most likely reduced to `coarse_length`."""
    for factor in (1, 2, 4, round(fine_length / coarse_length)):
        # Writers round an odd length either way.
        if factor > 0 and coarse_length in (fine_length // factor, -(-fine_length // factor)):
            return factor
    return fine_length / coarse_length


def _check_layout(layout: ArrayLayout, owner: str) -> None:
    if layout.dtype.kind not in "biuf" or layout.dtype.itemsize > 8:
        raise InputError(f"{owner} holds {layout.dtype}; volproc reads bool, integer and float voxels")
    if len(layout.shape) < 2 or min(layout.shape) < 1:
        raise InputError(
            f"{owner} has shape {layout.shape}; a volume has at least two axes, none of them empty"
        )
    if math.prod(layout.shape) >= _MOST_VOXELS:
        raise InputError(f"{owner} claims shape {layout.shape}, which no disk holds: its metadata is damaged")


def _stated_axes(shape: tuple[int, ...], stated: FileMetadata, options: OpenOptions, owner: str) -> str:
    """Return a letter or a placeholder for each axis, from what the file states or implies."""
    if stated.axes is not None and len(stated.axes) != len(shape):
        raise InputError(f"{owner} names {len(stated.axes)} axes, but its shape is {shape}")
    axes = stated.axes or UNNAMED * len(shape)
    if set(axes) != {UNNAMED}:
        return axes
    # If the file has coordinates for only some of its unnamed axes, they belong to the last ones. But if the
    # user names just as many spatial axes, they belong to those.
    coordinates = stated.scale if stated.scale is not None else stated.translation
    count = len(coordinates) if isinstance(coordinates, Sized) else 0
    named_by_user = sum(axis in "zyx" for axis in str(options.axes or "").lower())
    if 2 <= count < len(shape) and count != named_by_user:
        return OTHER * (len(shape) - count) + SPACE * count
    return axes


def _warn_of_possible_colours(
    shape: tuple[int, ...], stated: FileMetadata, stored_axes: str, options: OpenOptions, owner: str
) -> None:
    """Warn if an unnamed last axis, which is read as x, has the length of one channel, RGB or RGBA."""
    is_unnamed = stated.axes is None or stated.axes[-1] == UNNAMED
    if is_unnamed and len(shape) > 2 and shape[-1] in (1, 3, 4):
        options.warnings.append(
            f"{owner} does not name its axes, so shape {shape} is read as {stored_axes}. If the last "
            f"axis holds colours or channels, say so with axes={'tzyxc'[-len(shape) :]!r}"
        )


def _by_axis(values: Sequence[Any] | None, stated_axes: str, stored_axes: str, owner: str) -> dict[str, Any]:
    """Return the values of a `FileMetadata` sequence, by the letter that each axis has in `stored_axes`.

    The number of values shows which axes they are for.
    """
    if values is None:
        return {}
    if isinstance(values, str | int | float):
        return {axis: values for axis in stored_axes if axis in "zyx"}
    stated_spatial = [i for i, axis in enumerate(stated_axes) if axis in f"zyx{SPACE}"]
    spatial = [i for i, axis in enumerate(stored_axes) if axis in "zyx"]
    spatial_and_time = [i for i, axis in enumerate(stored_axes) if axis in "tzyx"]

    def keeps_its_meaning(position: int) -> bool:
        # A step in time says nothing about an axis that the user calls z, nor the other way round.
        return stated_axes[position] == UNNAMED or (position in stated_spatial) == (position in spatial)

    for positions in (range(len(stored_axes)), stated_spatial, spatial, spatial_and_time):
        if len(positions) == len(values):
            pairs = zip(positions, values, strict=True)
            return {stored_axes[position]: value for position, value in pairs if keeps_its_meaning(position)}
    raise InputError(f"{owner} states {list(values)} for its axes, which are {stored_axes}")


def _calibrate(
    meta: Meta, stated: FileMetadata, stated_axes: str, stored_axes: str, options: OpenOptions, owner: str
) -> Meta:
    """Return `meta` with the voxel size, translation, time step and units that the file states."""
    translation = _by_axis(stated.translation, stated_axes, stored_axes, owner)
    units = _by_axis(stated.units, stated_axes, stored_axes, owner)
    if stated.scale_is_zyx:
        scale = dict(zip("xyz", reversed(stated.scale or ()), strict=False))
    else:
        scale = _by_axis(stated.scale, stated_axes, stored_axes, owner)

    axes = meta.spatial_axes
    sizes = [float(scale.get(axis, 1)) for axis in axes]
    centre = [float(translation.get(axis, 0)) for axis in axes]
    if not all(map(_is_positive, sizes)):
        if not options.recalibrated:
            raise InputError(
                f"{owner} states the voxel size {tuple(sizes)}, which must be positive and finite; "
                "give the right one with voxel_size="
            )
        sizes = [1.0] * len(axes)
        centre = [0.0] * len(axes)
        units = {}
    if not all(map(math.isfinite, centre)):
        raise InputError(f"{owner} states the translation {tuple(centre)}, which must be finite")
    if stated.corner and translation:
        centre = [corner + size / 2 for corner, size in zip(centre, sizes, strict=True)]

    length_units = [_length_unit(units.get(axis), options, owner) for axis in axes]
    has_slices = axes[0] == "z" and meta.spatial_shape[0] > 1
    lacks_z_step = length_units[-1] is not None and length_units[0] is None and sizes[0] == 1
    if has_slices and lacks_z_step and not options.recalibrated:
        options.warnings.append(f"{owner} states no step along z, so it is taken as 1; see voxel_size=")

    # All axes are converted to the unit of the last one that has a unit, which is usually x.
    unit = next(filter(None, reversed(length_units)), None)
    ratios = [unit_ratio(length_unit, unit) for length_unit in length_units]
    time_step = float(scale.get("t", 1))
    has_time_step = _is_positive(time_step)  # writers put 0 for "unknown"
    return replace(
        meta,
        voxel_size=tuple(np.multiply(sizes, ratios).tolist()),
        translation=tuple(np.multiply(centre, ratios).tolist()),
        unit=unit,
        calibrated=unit is not None or set(sizes) != {1.0},
        time_step=time_step if has_time_step else 1.0,
        time_unit=time_unit(units.get("t")) if has_time_step else None,
    )


def _is_positive(number: float) -> bool:
    return math.isfinite(number) and number > 0


def _length_unit(unit: object, options: OpenOptions, owner: str) -> str | None:
    """Return OME's name for a unit that a file states. An unknown unit gives None and a warning."""
    try:
        return normalise_unit(unit)
    except InputError:
        options.warnings.append(f"{owner} states the unknown unit {unit!r}, which is left out; see unit=")
        return None
