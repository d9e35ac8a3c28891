"""The calibration and the channels that ImageJ and plain TIFF tags state."""

from __future__ import annotations

from typing import Any

from volproc.storage.file_metadata import FileMetadata

_MICROMETERS = {2: 25400, 3: 10000, 4: 1000, 5: 1}  # by ResolutionUnit
_PRINTED = 20  # micrometers; larger pixels are a printer's or a screen's, such as the default 72 dpi


def stated_by(parsed: Any, key: Any, axes: str) -> FileMetadata:
    """What the open file `parsed` states about an image with `axes`, of which `key` is a page."""
    scale = _MICROMETERS.get(int(key.resolutionunit), 0)
    size = _pixel(key, scale)
    measured = all(0 < each < _PRINTED for each in size.values()) and size["x"] != scale
    imagej = parsed.imagej_metadata
    if imagej is None and not measured:
        return FileMetadata(axes)
    if imagej is None:
        units = ["um" if axis in size else None for axis in axes]
        return FileMetadata(axes, [size.get(axis, 1.0) for axis in axes], None, units)
    if "unit" in imagej:
        return _imagej(imagej, _pixel(key), axes)
    # Bio-Formats writes ImageJ's description without a unit, and a resolution of 0 if it knows none.
    if measured and "spacing" not in imagej:
        return _imagej(imagej | {"xunit": "um", "yunit": "um"}, size, axes)
    return _imagej(imagej, {axis: each or 1.0 for axis, each in _pixel(key).items()}, axes)


def _pixel(key: Any, scale: int = 1) -> dict[str, float]:
    """Its height and width, times `scale`. They are 0 if the resolution is."""
    tags = {axis: key.tags.valueof(f"{axis.upper()}Resolution", (1, 1)) for axis in "yx"}
    return {axis: length * scale / pixels if pixels else 0.0 for axis, (pixels, length) in tags.items()}


def _imagej(info: dict[str, Any], size: dict[str, float], axes: str) -> FileMetadata:
    # ImageJ leaves out a spacing of 1, and may store a negative one for a stack taken downwards.
    size = size | {"z": abs(float(info.get("spacing", 1))), "t": float(info.get("finterval", 0))}
    units = {axis: info.get(f"{axis}unit", info.get("unit")) for axis in "zyx"} | {
        "t": info.get("tunit", "s")
    }
    shift = {axis: 0.0 - float(info.get(f"{axis}origin", 0)) * size[axis] for axis in "zyx"}
    # A stack of unnamed images is taken as z, and ImageJ calibrates it so.
    named = axes.replace("?", "z") if axes.count("?") == 1 and "z" not in axes else axes
    return FileMetadata(
        axes,
        [size.get(axis, 1.0) for axis in named],
        [shift.get(axis, 0.0) for axis in named],
        [units.get(axis) for axis in named],
        channels=_channels(info),
    )


def _channels(info: dict[str, Any]) -> list[dict[str, Any]] | None:
    count = int(info.get("channels", 1))
    channels: list[dict[str, Any]] = [{} for _ in range(count)]
    ranges = info.get("Ranges") or [info[key] for key in ("min", "max") if key in info]
    for channel, start, end in zip(channels, ranges[::2], ranges[1::2], strict=False):
        channel["window"] = {"start": float(start), "end": float(end)}
    tables = info.get("LUTs", [])
    for channel, table in zip(channels, tables if isinstance(tables, list) else [tables], strict=False):
        channel["color"] = bytes(table[:, -1]).hex().upper()
    # Planes have labels of their own. They name the channels only if they repeat with them.
    labels = info.get("Labels", [])
    if count > 1 and len(set(labels[:count])) == count and labels[count:] == labels[:-count]:
        for channel, label in zip(channels, labels, strict=False):
            channel["label"] = label
    return channels if any(channels) else None
