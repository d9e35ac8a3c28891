"""The attributes with which funlib, CellMap, N5 viewers and Paintera place an array."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from volproc.storage.file_metadata import FileMetadata, axis_letter
from volproc.storage.meta import Meta
from volproc.storage.units import symbol
from volproc.storage.zarr_n5.nodes import Json, Node


def stated_by(
    array: Node, level: int = 0, group: Json | None = None, finest: Json | None = None
) -> FileMetadata:
    """What an array's attributes state. A level of an image also draws on its group's and level 0's."""
    own, group = array.attributes, group or {}
    if isinstance(own.get("transform"), dict) and "scale" in own["transform"]:
        return from_transform(own["transform"])
    if array.kind == "n5" and "pixelWidth" in own:
        return _imagej(own)
    scales = group.get("scales") or group.get("downsamplingFactors")
    factors = own.get("downsamplingFactors")
    if factors is None and isinstance(scales, list) and level < len(scales) and isinstance(scales[0], list):
        factors = scales[level]
    # A coarser level with no factors cannot take the group's voxel size; its shape will place it.
    placing = ("voxel_size", "resolution", "pixelResolution", "scale", "offset", "translation", "translate")
    seen = {k: v for k, v in group.items() if level == 0 or factors is not None or k not in placing} | own
    if array.kind == "n5" or ("pixelResolution" in seen and not seen.keys() & {"voxel_size", "resolution"}):
        return _x_first(seen, own, factors, finest if level else None)
    names = seen.get("axis_names") or seen.get("axes") or seen.get("_ARRAY_DIMENSIONS")
    stated = from_funlib(seen, names or (array.array or {}).get("dimension_names"))
    if factors is not None and not own.keys() & set(placing):
        return _downsampled(stated, factors[::-1])
    return stated


def from_funlib(attributes: Json, names: Any = None) -> FileMetadata:
    """funlib and daisy name the corner of voxel 0; CellMap's `translation` is its centre."""
    centre, cube = _first(attributes, "translation", "translate"), attributes.get("voxel_size")
    return FileMetadata(
        letters(names, attributes.get("types")),
        cube if type(cube) in (int, float) else _first(attributes, "voxel_size", "resolution", "scale"),
        _first(attributes, "offset") if centre is None else centre,
        attributes.get("units", attributes.get("unit")),
        corner=centre is None,
    )


def from_transform(transform: Json) -> FileMetadata:
    """CellMap's `transform`: slowest axis first, unless its ordering is F."""
    step = -1 if transform.get("ordering", transform.get("order")) == "F" else 1
    names, scale, shift, units = (
        _ordered(transform.get(key), step) for key in ("axes", "scale", "translate", "units")
    )
    return FileMetadata(letters(names), scale, shift, units)


def letters(names: Any, types: Any = None) -> str | None:
    """`FileMetadata.axes` for a list of names, or of OME's objects."""
    if not names and not types:
        return None
    axes = [name if isinstance(name, dict) else {"name": name} for name in names or [None] * len(types)]
    kinds = types or [axis.get("type") for axis in axes]
    return "".join(axis_letter(axis.get("name"), kind) for axis, kind in zip(axes, kinds, strict=True))


def funlib_placement(meta: Meta) -> Json:
    """The arguments of a funlib array, unrounded. Time is not part of its ROI."""
    return {
        "voxel_size": list(meta.voxel_size),
        "offset": [at - size / 2 for at, size in zip(meta.translation, meta.voxel_size, strict=True)],
        "axis_names": [f"{axis}^" if axis in "tc" else axis for axis in meta.axes],
        "types": ["channel" if axis in "tc" else "space" for axis in meta.axes],
        "units": [symbol(meta.unit)] * len(meta.voxel_size),
    }


def placing_attributes(meta: Meta, kind: str) -> Json:
    """funlib's attributes where it would not truncate them, else CellMap's."""
    funlib = funlib_placement(meta)
    numbers = {key: [round(n) for n in funlib[key]] for key in ("voxel_size", "offset")}
    back = tuple(at + size / 2 for at, size in zip(numbers["offset"], meta.voxel_size, strict=True))
    if kind != "n5" and funlib == funlib | numbers and back == meta.translation:
        return funlib | numbers
    lead = len(meta.axes) - len(meta.voxel_size)
    transform = {
        "axes": list(meta.axes),
        "scale": [1.0] * lead + list(meta.voxel_size),
        "translate": [0.0] * lead + list(meta.translation),
        "units": [""] * lead + funlib["units"],
    }
    return {"transform": transform}


def n5_level_attributes(finest: Meta, meta: Meta) -> Json:
    """What N5 viewers, Paintera and Neuroglancer read from a level, x first."""
    lead = [1] * (len(meta.axes) - len(meta.voxel_size))
    ratios = np.divide(meta.voxel_size, finest.voxel_size).tolist()
    factors = [round(ratio) if abs(ratio - round(ratio)) < 1e-9 else ratio for ratio in ratios]
    resolution = {"dimensions": [*finest.voxel_size[::-1], *lead], "unit": symbol(finest.unit)}
    return {
        "axes": list(meta.axes[::-1]),
        "pixelResolution": resolution,
        "downsamplingFactors": factors[::-1] + lead,
    }


def n5_group_attributes(metas: list[Meta]) -> Json:
    levels = [n5_level_attributes(metas[0], meta) for meta in metas]
    shared = {key: levels[0][key] for key in ("axes", "pixelResolution")}
    return shared | {"multiScale": True, "scales": [level["downsamplingFactors"] for level in levels]}


def _x_first(seen: Json, own: Json, factors: Any, finest: Json | None) -> FileMetadata:
    keys = ("resolution", "pixelResolution", "voxel_size", "scale")
    key = next((key for place in (own, seen) for key in keys if place.get(key) is not None), "resolution")
    size, units = seen.get(key), seen.get("units", seen.get("unit"))
    if isinstance(size, dict):
        size, units = size["dimensions"], size.get("unit")
    shift = _first(seen, "offset", "translation", "translate")
    names = letters(_ordered(seen.get("axes") or seen.get("axis_names"), -1))
    stated = FileMetadata(names, _ordered(size, -1), _ordered(shift, -1), _ordered(units, -1))
    # Most writers repeat level 0's resolution beside the factors, but some state the level's own.
    if factors is None or (finest is not None and key in own and own[key] != finest.get(key, own[key])):
        return stated
    moved = finest is not None and own.get("offset") != finest.get("offset", own.get("offset"))
    coarse = _downsampled(stated, factors[::-1])
    return replace(coarse, translation=stated.translation) if moved and "offset" in own else coarse


def _downsampled(stated: FileMetadata, factors: list[Any]) -> FileMetadata:
    fine = np.ones(len(factors)) if stated.scale is None else np.array(stated.scale, float)
    size = fine * (factors[-fine.size :] if fine.ndim else factors)
    shift = np.array(0 if stated.translation is None else stated.translation, float)
    if stated.corner and stated.translation is not None:
        return replace(stated, scale=size.tolist())
    return replace(
        stated, scale=size.tolist(), translation=(shift + (size - fine) / 2).tolist(), corner=False
    )


def _imagej(own: Json) -> FileMetadata:
    """Fiji's N5 export: the axes x, y, c, z, t without those of length 1, and an origin in voxels."""
    counts = {"t": "numFrames", "z": "numSlices", "c": "numChannels"}
    axes = "".join(axis for axis, key in counts.items() if own.get(key, 1) > 1) + "yx"
    if len(axes) != len(own["dimensions"]):
        axes = "tczyx"[-len(own["dimensions"]) :]
    keys = {"z": "pixelDepth", "y": "pixelHeight", "x": "pixelWidth"}
    scale = [own.get(keys[axis], 1) for axis in axes if axis in keys]
    shift = [-own.get(f"{axis}Origin", 0) * own.get(keys[axis], 1) + 0.0 for axis in axes if axis in keys]
    return FileMetadata(axes, scale, shift, own.get("pixelUnit", own.get("unit")))


def _first(attributes: Json, *keys: str) -> Any:
    # A lone number under one of these names is more often a gain or a bias than a length.
    return next((attributes[key] for key in keys if isinstance(attributes.get(key), list | tuple)), None)


def _ordered(values: Any, step: int) -> Any:
    return values[::step] if isinstance(values, list) else values
