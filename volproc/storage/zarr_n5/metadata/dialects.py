"""The attributes in which programs that do not use OME-Zarr state an array's axes, voxel size and position.

- funlib and daisy write "voxel_size" or "resolution", and "offset", which is the corner of voxel 0.
- CellMap writes a "transform", or "scale" and "translation". The position is the centre of voxel 0.
- N5 viewers and Paintera write "pixelResolution" or "resolution", and "downsamplingFactors", with x first.
- Fiji's N5 export writes "pixelWidth" and the like.

Malformed attributes make these functions raise Python's own errors, so call them under `parsing`.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from volproc.storage.file_metadata import FileMetadata, axis_letter
from volproc.storage.meta import Meta
from volproc.storage.units import symbol
from volproc.storage.zarr_n5.nodes import Json, Node

# The attributes that state a voxel size or a position.
_PLACING_KEYS = {"voxel_size", "resolution", "pixelResolution", "scale", "offset", "translation", "translate"}
_N5_VOXEL_SIZE_KEYS = ("resolution", "pixelResolution", "voxel_size", "scale")  # the preferred one first


# Reading.


def stated_by(
    array: Node, level: int = 0, group: Json | None = None, finest: Json | None = None
) -> FileMetadata:
    """Return what an array's attributes state, in whichever dialect they are.

    If the array is a level of an image, pass its number as `level`, the attributes of the image as `group`,
    and those of level 0 as `finest`. They fill in what the array does not state itself.
    """
    own = array.attributes
    group = group or {}
    transform = own.get("transform")
    if isinstance(transform, dict) and "scale" in transform:
        return from_cellmap_transform(transform)
    if array.kind == "n5" and "pixelWidth" in own:
        return _from_fiji(own)

    factors = _downsampling_factors(own, group, level)
    if level != 0 and factors is None:
        # Without factors, the group's voxel size says nothing about this level. Its shape will place it.
        group = {key: value for key, value in group.items() if key not in _PLACING_KEYS}
    merged = group | own

    has_funlib_size = "voxel_size" in merged or "resolution" in merged
    if array.kind == "n5" or ("pixelResolution" in merged and not has_funlib_size):
        return _from_n5(merged, own, factors, finest if level else None)

    names = merged.get("axis_names") or merged.get("axes") or merged.get("_ARRAY_DIMENSIONS")
    stated = from_funlib(merged, names or (array.array or {}).get("dimension_names"))
    if factors is not None and _PLACING_KEYS.isdisjoint(own):
        return _downsampled(stated, factors[::-1])
    return stated


def from_funlib(attributes: Json, names: Any = None) -> FileMetadata:
    """Read the attributes of funlib and daisy, or CellMap's similar ones. `names` lists the axes' names."""
    voxel_size = attributes.get("voxel_size")
    is_one_number = type(voxel_size) in (int, float)
    if not is_one_number:
        voxel_size = _first_list(attributes, "voxel_size", "resolution", "scale")
    centre = _first_list(attributes, "translation", "translate")
    corner = _first_list(attributes, "offset")
    return FileMetadata(
        axes=letters(names, attributes.get("types")),
        scale=voxel_size,
        translation=corner if centre is None else centre,
        units=attributes.get("units", attributes.get("unit")),
        corner=centre is None,
    )


def from_cellmap_transform(transform: Json) -> FileMetadata:
    """Read CellMap's "transform". It lists the slowest axis first, unless its ordering is "F"."""
    if transform.get("ordering", transform.get("order")) == "F":
        transform = {key: _reversed(value) for key, value in transform.items()}
    return FileMetadata(
        axes=letters(transform.get("axes")),
        scale=transform.get("scale"),
        translation=transform.get("translate"),
        units=transform.get("units"),
    )


def letters(names: Any, types: Any = None) -> str | None:
    """Return the value of `FileMetadata.axes` for a list of axes, or None if nothing is known of them.

    Each entry of `names` is a name, or one of OME's objects with a "name" and a "type". `types` is funlib's
    list of types, such as "space" and "channel".
    """
    if not names and not types:
        return None
    if not names:
        names = [None] * len(types)
    axes = [name if isinstance(name, dict) else {"name": name} for name in names]
    if not types:
        types = [axis.get("type") for axis in axes]
    return "".join(axis_letter(axis.get("name"), kind) for axis, kind in zip(axes, types, strict=True))


def _downsampling_factors(own: Json, group: Json, level: int) -> Any:
    """Return a level's factors relative to level 0, x first: its own, or those that its group lists."""
    if own.get("downsamplingFactors") is not None:
        return own["downsamplingFactors"]
    by_level = group.get("scales") or group.get("downsamplingFactors")
    if isinstance(by_level, list) and level < len(by_level) and isinstance(by_level[0], list):
        return by_level[level]
    return None


def _from_n5(merged: Json, own: Json, factors: Any, finest: Json | None) -> FileMetadata:
    """Read attributes that list x first.

    `own` are those of the array, and `merged` adds those of its group. `finest` are those of level 0, if
    the array is a coarser level.
    """
    size_key = _n5_voxel_size_key(own) or _n5_voxel_size_key(merged) or "resolution"
    voxel_size = merged.get(size_key)
    units = merged.get("units", merged.get("unit"))
    if isinstance(voxel_size, dict):
        units = voxel_size.get("unit")
        voxel_size = voxel_size["dimensions"]
    stated = FileMetadata(
        axes=letters(_reversed(merged.get("axes") or merged.get("axis_names"))),
        scale=_reversed(voxel_size),
        translation=_reversed(_first_list(merged, "offset", "translation", "translate")),
        units=_reversed(units),
    )

    # Most writers repeat the values of level 0 beside the factors, but some state those of the level itself.
    def differs_from_level_0(key: str) -> bool:
        return finest is not None and key in own and own[key] != finest.get(key, own[key])

    if factors is None or differs_from_level_0(size_key):
        return stated
    downsampled = _downsampled(stated, factors[::-1])
    if differs_from_level_0("offset"):
        return replace(downsampled, translation=stated.translation)
    return downsampled


def _n5_voxel_size_key(attributes: Json) -> str | None:
    return next((key for key in _N5_VOXEL_SIZE_KEYS if attributes.get(key) is not None), None)


def _downsampled(finest: FileMetadata, factors: list[Any]) -> FileMetadata:
    """Given what is stated about level 0, return the same for a level that begins at the same corner."""
    finest_size = np.ones(len(factors)) if finest.scale is None else np.array(finest.scale, float)
    if finest_size.ndim:  # it may cover only the last axes, which are the spatial ones
        factors = factors[-finest_size.size :]
    size = finest_size * factors
    finest_position = np.array(0 if finest.translation is None else finest.translation, float)
    if finest.corner and finest.translation is not None:
        return replace(finest, scale=size.tolist())
    centre = finest_position + (size - finest_size) / 2
    return replace(finest, scale=size.tolist(), translation=centre.tolist(), corner=False)


def _from_fiji(attributes: Json) -> FileMetadata:
    """Read Fiji's N5 export. Its axes are x, y, c, z and t, without those of length 1."""
    length_keys = {"t": "numFrames", "z": "numSlices", "c": "numChannels"}
    axes = "".join(axis for axis, key in length_keys.items() if attributes.get(key, 1) > 1) + "yx"
    ndim = len(attributes["dimensions"])
    if len(axes) != ndim:
        axes = "tczyx"[-ndim:]

    size_keys = {"z": "pixelDepth", "y": "pixelHeight", "x": "pixelWidth"}
    scale = []
    translation = []
    for axis in axes:
        if axis in size_keys:
            size = attributes.get(size_keys[axis], 1)
            origin = attributes.get(f"{axis}Origin", 0)  # in voxels
            scale.append(size)
            translation.append(-origin * size + 0.0)  # adding 0 turns -0.0 into 0.0
    return FileMetadata(axes, scale, translation, attributes.get("pixelUnit", attributes.get("unit")))


def _first_list(attributes: Json, *keys: str) -> Any:
    """Return the value of the first of `keys` that holds a list, or None.

    A lone number under a name such as "scale" or "offset" is more often a gain or a bias than a length.
    """
    for key in keys:
        if isinstance(attributes.get(key), list | tuple):
            return attributes[key]
    return None


def _reversed(value: Any) -> Any:
    """Return a list in reverse order, and anything else as it is."""
    return value[::-1] if isinstance(value, list) else value


# Writing.


def placing_attributes(meta: Meta, kind: str) -> Json:
    """Return the attributes that place a new array, for programs that do not read OME-Zarr.

    They are funlib's if those can be exact, and else CellMap's. funlib truncates its numbers to integers.
    """
    funlib = funlib_placement(meta)
    voxel_size = [round(size) for size in funlib["voxel_size"]]
    offset = [round(corner) for corner in funlib["offset"]]
    centre_when_read = tuple(corner + size / 2 for corner, size in zip(offset, meta.voxel_size, strict=True))
    is_exact = (
        voxel_size == funlib["voxel_size"]
        and offset == funlib["offset"]
        and centre_when_read == meta.translation
    )
    if is_exact and kind != "n5":
        return funlib | {"voxel_size": voxel_size, "offset": offset}
    return {"transform": cellmap_transform(meta)}


def funlib_placement(meta: Meta) -> Json:
    """Return the arguments that place a funlib array, unrounded. Time is not part of its ROI."""
    corner = [centre - size / 2 for centre, size in zip(meta.translation, meta.voxel_size, strict=True)]
    return {
        "voxel_size": list(meta.voxel_size),
        "offset": corner,
        "axis_names": [f"{axis}^" if axis in "tc" else axis for axis in meta.axes],
        "types": ["channel" if axis in "tc" else "space" for axis in meta.axes],
        "units": [symbol(meta.unit)] * len(meta.voxel_size),
    }


def cellmap_transform(meta: Meta) -> Json:
    """Return the value of CellMap's attribute "transform"."""
    spatial = len(meta.voxel_size)
    leading = len(meta.axes) - spatial  # time and channel
    return {
        "axes": list(meta.axes),
        "scale": [1.0] * leading + list(meta.voxel_size),
        "translate": [0.0] * leading + list(meta.translation),
        "units": [""] * leading + [symbol(meta.unit)] * spatial,
    }


def n5_level_attributes(finest: Meta, meta: Meta) -> Json:
    """Return what N5 viewers, Paintera and Neuroglancer read from the level `meta`. Lists have x first."""
    time_and_channel = [1] * (len(meta.axes) - len(meta.voxel_size))
    ratios = np.divide(meta.voxel_size, finest.voxel_size).tolist()
    factors = [round(ratio) if abs(ratio - round(ratio)) < 1e-9 else ratio for ratio in ratios]
    resolution = {"dimensions": [*finest.voxel_size[::-1], *time_and_channel], "unit": symbol(finest.unit)}
    return {
        "axes": list(meta.axes[::-1]),
        "pixelResolution": resolution,
        "downsamplingFactors": factors[::-1] + time_and_channel,
    }


def n5_group_attributes(metas: Sequence[Meta]) -> Json:
    """Return what N5 viewers read from the group of an image with these levels."""
    levels = [n5_level_attributes(metas[0], meta) for meta in metas]
    return {
        "axes": levels[0]["axes"],
        "pixelResolution": levels[0]["pixelResolution"],
        "multiScale": True,
        "scales": [level["downsamplingFactors"] for level in levels],
    }
