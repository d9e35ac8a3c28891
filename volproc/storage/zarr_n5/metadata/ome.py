"""OME-Zarr metadata. Versions 0.1 to 0.5 are read, and versions 0.4 and 0.5 are written.

In OME's terms, an image's group has a list of "multiscales". Each names the axes, and lists the levels as
"datasets" with their coordinate transformations.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from volproc.errors import InputError
from volproc.storage.file_metadata import FileMetadata, parsing
from volproc.storage.meta import Meta
from volproc.storage.zarr_n5.metadata import dialects
from volproc.storage.zarr_n5.nodes import Json, Node, read_node

_DEFAULT_COLOURS = ("00FF00", "FF00FF", "00FFFF", "FFFF00", "FF0000", "0000FF")
_WHITE = "FFFFFF"
_HEX_COLOUR = re.compile(r"[0-9a-fA-F]{6}")


def multiscale(node: Node) -> Json | None:
    """Return a group's first multiscale, which the specification makes the default, or None."""
    multiscales = node.ome.get("multiscales")
    if not multiscales or node.array is not None:
        return None
    with parsing(node.path):
        if isinstance(multiscales, dict):  # its writer left out the list
            return dict(multiscales)
        return dict(multiscales[0])


def dataset_names(node: Node) -> list[str]:
    """Return the paths of the levels that a group lists, relative to the group."""
    image = multiscale(node)
    if image is None:
        return []
    with parsing(node.path):
        names = [str(dataset["path"]).removeprefix("./").strip("/") for dataset in image["datasets"]]
    if not names or not all(map(_leads_inside, names)):
        raise InputError(f"the multiscales of {node.path} must list levels inside it, not {names}")
    return names


def stated_by(group: Node, level: int, array: Node) -> FileMetadata:
    """Return what the OME metadata of the image `group` states about one level, stored in `array`."""
    image = multiscale(group) or {}
    dataset = image["datasets"][level]
    axes = image.get("axes")
    if axes is None and image.get("coordinateSystems"):  # the drafts of version 0.6
        axes = image["coordinateSystems"][0]["axes"]

    if dataset.get("coordinateTransformations"):
        of_all_levels = image.get("coordinateTransformations") or ()
        stated = _from_transformations([*dataset["coordinateTransformations"], *of_all_levels], axes, group)
    elif "transform" in dataset:
        stated = dialects.from_cellmap_transform(dataset["transform"])
    else:  # before version 0.4, OME has no place for a voxel size
        stated = dialects.stated_by(array, level, group.attributes)
        stated = replace(stated, axes=dialects.letters(axes) or stated.axes)

    omero = group.ome.get("omero") or {}
    channels = omero.get("channels")
    return replace(stated, labels=True if _holds_labels(group) else None, channels=channels)


def image_attributes(
    metas: Sequence[Meta],
    names: Sequence[str],
    kind: str,
    windows: Sequence[Json | None],
    *,
    has_parent_image: bool,
) -> Json:
    """Return the OME keys of an image with these levels. A key that does not apply has the value None.

    `windows` is as for `omero_channels`. `has_parent_image` says that the image lies in the group "labels" of
    another image.
    """
    finest = metas[0]
    version: Json = {} if kind == "zarr3" else {"version": "0.4"}  # 0.5 states it once, above all keys
    datasets = [_dataset_entry(name, meta) for name, meta in zip(names, metas, strict=True)]
    attributes: Json = {
        "multiscales": [version | {"axes": _axes_entry(finest), "datasets": datasets}],
        "image-label": None,
        "omero": None,
    }
    if has_parent_image:
        attributes["image-label"] = version | {"source": {"image": "../../"}}
    elif finest.labels and finest.dtype.kind in "iu":
        attributes["image-label"] = version
    if finest.channels:
        attributes["omero"] = version | {"channels": omero_channels(finest, windows)}
    return attributes


def omero_channels(meta: Meta, windows: Sequence[Json | None] = ()) -> list[Json]:
    """Return the display settings of the channels, each with the colour and window that OME demands.

    `windows` has the display ranges that were chosen from the voxels, for the channels that state none.
    """
    if meta.dtype.kind in "iu":
        low = int(np.iinfo(meta.dtype).min)
        high = int(np.iinfo(meta.dtype).max)
    else:
        low, high = 0, 1
    channels = []
    for number, channel in enumerate(meta.channels or ()):
        colour = str(channel.get("color", "")).lstrip("#")
        if not _HEX_COLOUR.fullmatch(colour):
            colour = _DEFAULT_COLOURS[number % len(_DEFAULT_COLOURS)] if meta.n_channels > 1 else _WHITE
        given_window = channel.get("window") or {}
        window = {"min": low, "max": high, "start": low, "end": high}
        if number < len(windows):
            window |= windows[number] or {}
        window |= {key: value for key, value in given_window.items() if value is not None}
        channels.append({"active": True} | channel | {"color": colour, "window": window})
    return channels


def _leads_inside(relative_path: str) -> bool:
    return relative_path not in ("", ".") and ".." not in relative_path.split("/")


def _holds_labels(group: Node) -> bool:
    """Return whether an image has the key "image-label", or is listed among the labels of another image.

    The specification only recommends the key, so being listed is enough.
    """
    if "image-label" in group.ome:
        return True
    if "/labels/" not in group.path:
        return False
    parent_image, _, name = group.path.rpartition("/labels/")
    listing = read_node(f"{parent_image}/labels", group.kind)
    return listing is not None and name in map(str, listing.ome.get("labels") or ())


def _from_transformations(transformations: list[Json], axes: Any, group: Node) -> FileMetadata:
    """Return what a level's coordinate transformations and the image's list of `axes` state."""
    scale, translation = _compose(transformations, group)
    units = [axis.get("unit") if isinstance(axis, dict) else None for axis in axes or ()]
    letters = dialects.letters(axes)
    # In N5, Java writers list x first, as the array's dimensions do, and Python writers list it last.
    if group.kind == "n5" and letters and letters.startswith("x"):
        return FileMetadata(letters[::-1], scale[::-1], translation[::-1], units[::-1])
    return FileMetadata(letters, scale, translation, units or None)


def _compose(transformations: list[Json], group: Node) -> tuple[list[float], list[float]]:
    """Return the one scale and the one translation after it that do the same as a list of transformations."""
    flattened = []
    for transformation in transformations:
        flattened += transformation.get("transformations", [transformation])  # a sequence holds others

    scale: Any = 1.0
    translation: Any = 0.0
    for transformation in flattened:
        kind = transformation["type"]
        if kind == "identity":
            continue
        if kind not in ("scale", "translation") or kind not in transformation:
            raise InputError(
                f"{group.path} has the transformation {transformation}; volproc reads scales and "
                "translations that are written out as numbers"
            )
        values = np.array(transformation[kind], float)
        if values.ndim != 1 or np.shape(scale) not in ((), values.shape):
            raise ValueError(f"the {kind} {transformation[kind]} does not have one number for each axis")
        with np.errstate(all="ignore"):  # `interpret` will refuse a result that is not finite
            if kind == "scale":
                scale = scale * values
                translation = translation * values
            else:
                scale = scale * np.ones_like(values)  # gives it a number for each axis
                translation = translation + values
    return np.asarray(scale).tolist(), np.asarray(translation).tolist()


def _axes_entry(meta: Meta) -> list[Json]:
    axes = []
    for name in meta.axes:
        if name == "t":
            axis = {"name": name, "type": "time", "unit": meta.time_unit}
        elif name == "c":
            axis = {"name": name, "type": "channel", "unit": None}
        else:
            axis = {"name": name, "type": "space", "unit": meta.unit}
        if not axis["unit"]:
            del axis["unit"]
        axes.append(axis)
    return axes


def _dataset_entry(name: str, meta: Meta) -> Json:
    leading_scale = [meta.time_step if axis == "t" else 1.0 for axis in meta.axes if axis in "tc"]
    leading_translation = [0.0] * len(leading_scale)
    return {
        "path": name,
        "coordinateTransformations": [
            {"type": "scale", "scale": [*leading_scale, *meta.voxel_size]},
            {"type": "translation", "translation": [*leading_translation, *meta.translation]},
        ],
    }
