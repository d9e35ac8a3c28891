"""Reading the calibration and the channels from ImageJ's metadata and from plain TIFF tags."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from volproc.storage.axes import UNNAMED
from volproc.storage.file_metadata import FileMetadata, OpenOptions
from volproc.storage.readers.tiff import makers

# By the value of the tag ResolutionUnit: an inch, a centimeter, a millimeter and a micrometer.
_MICROMETERS_PER_UNIT = {2: 25400, 3: 10000, 4: 1000, 5: 1}
# In micrometers. Larger pixels are a printer's or a screen's, such as those of the default 72 dpi.
_LARGEST_MICROSCOPE_PIXEL = 20
_STRAIGHT_LINE = 0  # ImageJ's number for the calibration c0 + c1 * value
_SIGNED_OFFSET = -32768


def read_metadata(tiff_file: Any, keyframe: Any, axes: str, file: str, options: OpenOptions) -> FileMetadata:
    """Return what tifffile's `tiff_file` states about the image that has `axes` and the page `keyframe`."""
    measured = _measured_pixel_size(keyframe)
    imagej = tiff_file.imagej_metadata
    if imagej is None:
        calibration = makers.calibration(tiff_file)
        if calibration is not None and options.conventions.corrects(f"the voxel size in the tags of {file}"):
            return calibration.metadata(axes, _with_stack_as_z(axes))
        if measured is None:
            return FileMetadata(axes)
        scale = [measured.get(axis, 1.0) for axis in axes]
        units = ["um" if axis in measured else None for axis in axes]
        return FileMetadata(axes, scale=scale, units=units)

    if "unit" in imagej:
        return _from_imagej(imagej, _pixel_size(keyframe), axes)
    # Bio-Formats writes ImageJ's description without a unit, and a resolution of 0 if it knows none.
    if measured is not None and "spacing" not in imagej:
        return _from_imagej(imagej | {"xunit": "um", "yunit": "um"}, measured, axes)
    pixel_size = {axis: size or 1.0 for axis, size in _pixel_size(keyframe).items()}
    return _from_imagej(imagej, pixel_size, axes)


def has_offset_values(tiff_file: Any, keyframe: Any, file: str, options: OpenOptions) -> bool:
    """Return whether ImageJ has saved int16 as uint16. Warn of any other calibration of the values."""
    imagej = tiff_file.imagej_metadata or {}
    if "cf" not in imagej:
        return False
    if _value_function(imagej) == (_STRAIGHT_LINE, _SIGNED_OFFSET, 1) and keyframe.dtype == "uint16":
        return options.conventions.corrects(f"that {file} holds signed values")
    if _value_function(imagej) != (_STRAIGHT_LINE, 0, 1):
        options.warnings.append(
            f"{file} has a calibration of its values from ImageJ, which is not applied: the values are read "
            "as they are stored"
        )
    return False


def with_signed_windows(stated: FileMetadata) -> FileMetadata:
    """Return `stated` for a file with offset values, whose display ranges have the offset too."""
    channels = [dict(channel) for channel in stated.channels or ()]
    for channel in channels:
        if "window" in channel:
            channel["window"] = {end: value + _SIGNED_OFFSET for end, value in channel["window"].items()}
    return replace(stated, channels=channels or None)


def _value_function(imagej: dict[str, Any]) -> tuple[Any, ...]:
    return tuple(imagej.get(key) for key in ("cf", "c0", "c1"))


def _with_stack_as_z(axes: str) -> str:
    """Return the axes that a calibration is for. A stack of unnamed images is taken as z."""
    is_unnamed_stack = axes.count(UNNAMED) == 1 and "z" not in axes
    return axes.replace(UNNAMED, "z") if is_unnamed_stack else axes


def _measured_pixel_size(keyframe: Any) -> dict[str, float] | None:
    """Return the pixel size in micrometers if the tags look like a microscope's, and otherwise None."""
    micrometers = _MICROMETERS_PER_UNIT.get(int(keyframe.resolutionunit), 0)
    pixel_size = _pixel_size(keyframe, micrometers)
    is_default = pixel_size["x"] == micrometers  # one pixel for each unit
    is_plausible = all(0 < size < _LARGEST_MICROSCOPE_PIXEL for size in pixel_size.values())
    return pixel_size if is_plausible and not is_default else None


def _pixel_size(keyframe: Any, factor: int = 1) -> dict[str, float]:
    """Return the size of a pixel along y and x, times `factor`. A resolution of 0 gives a size of 0."""
    pixel_size = {}
    for axis in "yx":
        pixels, length = keyframe.tags.valueof(f"{axis.upper()}Resolution", (1, 1))
        pixel_size[axis] = length * factor / pixels if pixels else 0.0
    return pixel_size


def _from_imagej(imagej: dict[str, Any], pixel_size: dict[str, float], axes: str) -> FileMetadata:
    scale = dict(pixel_size)
    # ImageJ leaves out a spacing of 1, and may store a negative one for a stack taken downwards.
    scale["z"] = abs(float(imagej.get("spacing", 1)))
    scale["t"] = float(imagej.get("finterval", 0))
    units = {axis: imagej.get(f"{axis}unit", imagej.get("unit")) for axis in "zyx"}
    units["t"] = imagej.get("tunit", "s")
    # The origin is the voxel at position 0. Subtracting from 0.0 avoids the -0.0 that a minus sign gives.
    translation = {axis: 0.0 - float(imagej.get(f"{axis}origin", 0)) * scale[axis] for axis in "zyx"}

    calibrated_axes = _with_stack_as_z(axes)
    return FileMetadata(
        axes=axes,
        scale=[scale.get(axis, 1.0) for axis in calibrated_axes],
        translation=[translation.get(axis, 0.0) for axis in calibrated_axes],
        units=[units.get(axis) for axis in calibrated_axes],
        channels=_imagej_channels(imagej),
    )


def _imagej_channels(imagej: dict[str, Any]) -> list[dict[str, Any]] | None:
    """Return the display range, colour and name of each channel, or None if ImageJ states none of them."""
    count = int(imagej.get("channels", 1))
    channels: list[dict[str, Any]] = [{} for _ in range(count)]

    # The start and the end of each channel's range take turns in one list.
    ranges = imagej.get("Ranges") or [imagej[key] for key in ("min", "max") if key in imagej]
    for channel, start, end in zip(channels, ranges[::2], ranges[1::2], strict=False):
        channel["window"] = {"start": float(start), "end": float(end)}

    lookup_tables = imagej.get("LUTs", [])
    if not isinstance(lookup_tables, list):
        lookup_tables = [lookup_tables]
    for channel, lookup_table in zip(channels, lookup_tables, strict=False):
        brightest_rgb = lookup_table[:, -1]
        channel["color"] = bytes(brightest_rgb).hex().upper()

    # Each plane has a label. The labels name the channels only if they differ by channel, and then repeat.
    labels = imagej.get("Labels", [])
    if count > 1 and len(set(labels[:count])) == count and labels[count:] == labels[:-count]:
        for channel, label in zip(channels, labels, strict=False):
            channel["label"] = label
    return channels if any(channels) else None
