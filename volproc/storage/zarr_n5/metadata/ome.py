"""OME-Zarr metadata: read from versions 0.1 to 0.5, and written for 0.4 and 0.5."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from volproc.errors import InputError
from volproc.storage.file_metadata import FileMetadata, parsing
from volproc.storage.meta import Meta
from volproc.storage.zarr_n5.metadata import dialects
from volproc.storage.zarr_n5.nodes import Json, Node, read_node

_COLOURS = ("00FF00", "FF00FF", "00FFFF", "FFFF00", "FF0000", "0000FF")


def multiscale(node: Node) -> Json | None:
    """A group's first multiscale, which the specification makes the default."""
    found = node.ome.get("multiscales")
    if not found or node.array is not None:
        return None
    with parsing(node.path):
        return dict(found if isinstance(found, dict) else found[0])


def dataset_names(node: Node) -> list[str]:
    """The paths of the levels that a group lists, relative to it."""
    if (image := multiscale(node)) is None:
        return []
    with parsing(node.path):
        names = [str(dataset["path"]).removeprefix("./").strip("/") for dataset in image["datasets"]]
    if not names or any(name in ("", ".") or ".." in name.split("/") for name in names):
        raise InputError(f"the multiscales of {node.path} must list levels inside it, not {names}")
    return names


def stated_by(group: Node, level: int, array: Node) -> FileMetadata:
    """What an image's metadata states about one of its levels."""
    image = multiscale(group) or {}
    dataset, axes = image["datasets"][level], image.get("axes")
    if axes is None and image.get("coordinateSystems"):  # the drafts of version 0.6
        axes = image["coordinateSystems"][0]["axes"]
    if steps := dataset.get("coordinateTransformations"):
        scale, shift = _composed([*steps, *(image.get("coordinateTransformations") or ())], group)
        units = axes and [axis.get("unit") if isinstance(axis, dict) else None for axis in axes]
        stated = FileMetadata(dialects.letters(axes), scale, shift, units or None)
        # In N5, Java writers list x first as the dimensions do, and Python writers list it last.
        if group.kind == "n5" and (stated.axes or "").startswith("x"):
            stated = FileMetadata(str(stated.axes)[::-1], scale[::-1], shift[::-1], (units or [])[::-1])
    elif "transform" in dataset:
        stated = dialects.from_transform(dataset["transform"])
    else:
        stated = dialects.stated_by(array, level, group.attributes)
        stated = replace(stated, axes=dialects.letters(axes) or stated.axes)
    channels = (group.ome.get("omero") or {}).get("channels")
    return replace(stated, labels=_is_label(group) or None, channels=channels)


def image_attributes(metas: Sequence[Meta], names: Sequence[str], kind: str, *, nested: bool) -> Json:
    """The OME keys of an image. `nested` says that it lies in another image's `labels`."""
    meta = metas[0]
    version = {} if kind == "zarr3" else {"version": "0.4"}
    datasets = [dataset_entry(name, each) for name, each in zip(names, metas, strict=True)]
    label = version | ({"source": {"image": "../../"}} if nested else {})
    is_label = nested or (meta.labels and meta.dtype.kind in "iu")
    return {
        "multiscales": [version | {"axes": axes_entry(meta), "datasets": datasets}],
        "image-label": label if is_label else None,
        "omero": version | {"channels": displayed(meta)} if meta.channels else None,
    }


def axes_entry(meta: Meta) -> list[Json]:
    kinds = {"t": ("time", meta.time_unit), "c": ("channel", None)}
    described = [(axis, *kinds.get(axis, ("space", meta.unit))) for axis in meta.axes]
    return [{"name": axis, "type": kind} | ({"unit": unit} if unit else {}) for axis, kind, unit in described]


def dataset_entry(name: str, meta: Meta) -> Json:
    lead = [meta.time_step if axis == "t" else 1.0 for axis in meta.axes if axis in "tc"]
    steps = [
        {"type": "scale", "scale": [*lead, *meta.voxel_size]},
        {"type": "translation", "translation": [*[0.0] * len(lead), *meta.translation]},
    ]
    return {"path": name, "coordinateTransformations": steps}


def displayed(meta: Meta) -> list[Json]:
    """The channels, with the colour and window that the specification demands of each."""
    integer = meta.dtype.kind in "iu"
    low, high = (int(np.iinfo(meta.dtype).min), int(np.iinfo(meta.dtype).max)) if integer else (0, 1)
    channels = []
    for i, channel in enumerate(meta.channels or ()):
        colour = str(channel.get("color", "")).lstrip("#")
        if len(colour) != 6 or colour.strip("0123456789abcdefABCDEF"):
            colour = _COLOURS[i % len(_COLOURS)] if meta.n_channels > 1 else "FFFFFF"
        window = {"min": low, "max": high, "start": low, "end": high}
        window |= {key: value for key, value in (channel.get("window") or {}).items() if value is not None}
        channels.append({"active": True} | channel | {"color": colour, "window": window})
    return channels


def _is_label(group: Node) -> bool:
    """The specification only recommends `image-label`; being listed among an image's labels is enough."""
    if "image-label" in group.ome:
        return True
    folder, found, name = group.path.rpartition("/labels/")
    listing = read_node(f"{folder}/labels", group.kind) if found else None
    return listing is not None and name in map(str, listing.ome.get("labels") or ())


def _composed(steps: list[Json], group: Node) -> tuple[list[float], list[float]]:
    scale: Any = 1.0
    shift: Any = 0.0
    for step in [inner for outer in steps for inner in outer.get("transformations", [outer])]:
        kind = step["type"]
        if kind == "identity":
            continue
        if kind not in ("scale", "translation") or kind not in step:
            raise InputError(
                f"{group.path} has the transformation {step}; volproc reads scales and translations "
                "that are written out as numbers"
            )
        values = np.array(step[kind], float)
        if values.ndim != 1 or np.shape(scale) not in ((), values.shape):
            raise ValueError(f"the {kind} {step[kind]} does not have one number for each axis")
        ones = np.ones_like(values)
        with np.errstate(all="ignore"):  # `interpret` refuses what is not finite
            scale, shift = (
                (scale * values, shift * values) if kind == "scale" else (scale * ones, shift + values)
            )
    return np.asarray(scale).tolist(), np.asarray(shift).tolist()
