"""Stating the place of a level that is added to an image, in the same terms as the image's level 0.

Other programs must read the old and the new levels alike. So a new level gets the keys, the units and the
order of axes that level 0 has in the file, which may differ from those of its `Meta`.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from volproc.storage.meta import Meta
from volproc.storage.zarr_n5.metadata import dialects
from volproc.storage.zarr_n5.nodes import Json, Node

_AXIS_AND_UNIT_KEYS = ("axis_names", "axes", "_ARRAY_DIMENSIONS", "types", "units", "unit")
_VOXEL_SIZE_KEYS = ("voxel_size", "resolution", "scale")


def ome_dataset(multiscale: Json, kind: str, name: str, finest: Meta, meta: Meta) -> Json:
    """Return the entry of the new level `meta` for the "datasets" of an OME multiscale.

    It is derived from the entry of level 0, since the multiscale may go on to scale and move all its levels.
    """
    finest_dataset = multiscale["datasets"][0]
    transformations = finest_dataset.get("coordinateTransformations")
    if not transformations:
        # Before version 0.4, a level is placed by its array's attributes, or by CellMap's "transform".
        if "transform" in finest_dataset:
            return {"path": name, "transform": dialects.cellmap_transform(meta)}
        return {"path": name}

    x_first = kind == "n5" and (dialects.letters(multiscale.get("axes")) or "").startswith("x")
    direction = -1 if x_first else 1
    stated = {each["type"]: each[each["type"]][::direction] for each in transformations}
    scale, translation = _derive_placement(stated["scale"], stated.get("translation"), finest, meta)
    return {
        "path": name,
        "coordinateTransformations": [
            {"type": "scale", "scale": scale[::direction]},
            {"type": "translation", "translation": translation[::direction]},
        ],
    }


def funlib_attributes(group: Node, finest_array: Node, finest: Meta, meta: Meta) -> Json:
    """Return the attributes of the new level `meta`, for an image whose arrays are placed as funlib's are.

    `finest_array` and `finest` are the node and the `Meta` of level 0.
    """
    stated = dialects.stated_by(finest_array, 0, group.attributes)
    scale: Any = stated.scale or 1
    if np.ndim(scale) == 0:  # one number for all axes
        scale = [scale] * len(stated.translation or meta.voxel_size)
    scale, translation = _derive_placement(scale, stated.translation, finest, meta, corner=stated.corner)

    finest_attributes = group.attributes | finest_array.attributes
    attributes = {key: finest_attributes[key] for key in _AXIS_AND_UNIT_KEYS if key in finest_attributes}
    size_keys = [key for key in _VOXEL_SIZE_KEYS if isinstance(finest_attributes.get(key), list)]
    for key in size_keys or ["voxel_size"]:
        attributes[key] = _whole_as_ints(scale)

    if stated.translation is not None:
        key = "offset" if stated.corner else "translation"
        attributes[key] = _whole_as_ints(translation)
        return attributes
    # Level 0 states no position. funlib then puts the corner of voxel 0 at the origin, and OME its centre.
    # Both line up the levels that state no position either, so one is stated only if the level needs it.
    begins_at_same_corner = stated.corner and np.allclose(translation, 0)
    if not begins_at_same_corner:
        _, attributes["translation"] = _derive_placement(finest.voxel_size, None, finest, meta)
    return attributes


def _derive_placement(
    scale: Sequence[Any], translation: Sequence[Any] | None, finest: Meta, meta: Meta, *, corner: bool = False
) -> tuple[list[float], list[float]]:
    """Given the scale and translation that a file states for level 0, return those for the level `meta`.

    `corner` says that the translation is that of the corner of voxel 0, and not of its centre.
    """
    new_scale = np.array(scale, float)
    new_translation = np.array(translation or [0] * len(scale), float)
    spatial = slice(-len(meta.voxel_size), None)
    to_file_units = new_scale[spatial] / finest.voxel_size
    shift = np.subtract(meta.translation, finest.translation)
    if corner:
        shift -= np.subtract(meta.voxel_size, finest.voxel_size) / 2
    new_scale[spatial] = meta.voxel_size * to_file_units
    new_translation[spatial] += shift * to_file_units
    return new_scale.tolist(), new_translation.tolist()


def _whole_as_ints(numbers: Sequence[float]) -> list[float]:
    """Turn the numbers that are whole, but for rounding errors, into integers. funlib takes nothing else."""
    converted = []
    for number in numbers:
        tolerance = 1e-9 * max(abs(number), 1e-3)
        is_whole = abs(number - round(number)) < tolerance
        converted.append(round(number) if is_whole else number)
    return converted
