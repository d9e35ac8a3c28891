"""Reading Imaris files, which are HDF5 with a padded dataset for each level, time point and channel."""

from __future__ import annotations

import re
from dataclasses import replace
from datetime import datetime
from functools import partial
from typing import Any

import numpy as np

from volproc.errors import InputError
from volproc.storage.file_metadata import OpenOptions, guess_factor, parsing
from volproc.storage.reader import Reader
from volproc.storage.readers import acquisitions, hdf5
from volproc.storage.readers.five_axes import Header, Stack, StackedReader, channel_settings, coarser_level

# A path into the file, which may end after any of its parts.
_INNER_PATH = re.compile(
    r"(?P<image>DataSet\d*)(/ResolutionLevel (?P<level>\d+)"
    r"(/TimePoint (?P<time>\d+)(/Channel (?P<channel>\d+)(/Data)?)?)?)?"
)


def is_imaris(root: Any) -> bool:
    return "DataSet/ResolutionLevel 0" in root and "DataSetInfo" in root


def list_images(root: Any) -> list[str]:
    """Return the groups of the images: DataSet, and in a file of several also DataSet1 and so on."""
    names = [name for name in root if re.fullmatch(r"DataSet\d*", name)]
    return sorted(names, key=lambda name: (len(name), name))


def open_imaris(root: Any, file: str, image_name: str, options: OpenOptions) -> list[Reader]:
    """Return the levels of an image. A path into its group picks a level, a time point and a channel."""
    inner = _INNER_PATH.fullmatch(image_name)
    if inner is None:
        names = list_images(root)
        inner = _INNER_PATH.fullmatch(names[acquisitions.choose_image(names, file, image_name)])
        assert inner is not None
    elif image_name not in root:
        raise InputError(f"{file} has no {image_name}")
    path = f"{file}/{image_name}" if image_name else file
    image = inner["image"]
    with parsing(path):
        description = root[image.replace("DataSet", "DataSetInfo")]
        finest = root[f"{image}/ResolutionLevel 0"]
        channels = _numbers(finest["TimePoint 0"], "Channel", inner["channel"])
        times = _whole_times(finest, _numbers(finest, "TimePoint", inner["time"]), channels, path, options)

        levels: list[Reader] = []
        for level in _numbers(root[image], "ResolutionLevel", None):
            group_name = f"{image}/ResolutionLevel {level}"
            group = root.get(f"{group_name}/TimePoint {times[-1]}/Channel {channels[-1]}")
            if group is None or "Data" not in group:
                break
            lengths = {"t": len(times), "c": len(channels)} | _lengths(group, description, level)
            chunks = dict(zip("zyx", group["Data"].chunks or (), strict=False)) or None
            if level == 0:
                header = _header(description, lengths, group["Data"].dtype, channels)
            level_header = replace(header, lengths=lengths, chunks=chunks)
            if level_header.axes != header.axes:  # a level of one slice would lose its z
                break
            find_stack = partial(_find_stack, file, group_name, times, channels)
            reader: Reader = StackedReader(
                path, *level_header.interpreted(path, options), header.axes, find_stack
            )
            if levels:
                factors = {axis: _factor(header.lengths[axis], lengths[axis]) for axis in "zyx"}
                reader = coarser_level(levels[0], reader, factors, level)
            levels.append(reader)
    levels = levels[int(inner["level"] or 0) :]
    if not levels:
        raise InputError(f"{path} is unfinished or damaged: it has no voxels")
    return levels


def _find_stack(
    file: str, level: str, times: list[int], channels: list[int], time: int, channel: int
) -> Stack:
    return Stack(hdf5.open_stack(file, f"{level}/TimePoint {times[time]}/Channel {channels[channel]}/Data"))


def _numbers(group: Any, word: str, chosen: str | None) -> list[int]:
    """Return the numbers of the members such as "Channel 0", or only the one that the user chose."""
    if chosen is not None:
        return [int(chosen)]
    return sorted(int(name.split()[1]) for name in group if re.fullmatch(rf"{word} \d+", name))


def _whole_times(
    level: Any, times: list[int], channels: list[int], path: str, options: OpenOptions
) -> list[int]:
    """Return `times` without the last ones that were never written."""
    whole = list(times)
    while len(whole) > 1 and f"TimePoint {whole[-1]}/Channel {channels[-1]}/Data" not in level:
        whole.pop()
    if whole != times:
        options.warnings.append(acquisitions.stopped_warning(path, len(whole), len(times)))
    return whole


def _lengths(group: Any, description: Any, level: int) -> dict[str, int]:
    """Return the spatial lengths of a channel's group, without the padding of its dataset."""
    lengths = {}
    for axis, padded in zip("zyx", group["Data"].shape, strict=True):
        stated = _text(group, f"ImageSize{axis.upper()}")
        if not stated and level == 0:
            stated = _text(description["Image"], axis.upper())
        lengths[axis] = min(int(stated or padded), padded)
    return lengths


def _factor(fine_length: int, coarse_length: int) -> float:
    """Imaris halves an axis or leaves it, from one level to the next."""
    factor = guess_factor(fine_length, coarse_length)
    power_of_two = 2 ** round(np.log2(factor))
    return power_of_two if abs(fine_length / power_of_two - coarse_length) <= 1 else factor


def _header(description: Any, lengths: dict[str, int], dtype: np.dtype[Any], channels: list[int]) -> Header:
    image = description["Image"]
    steps = {"t": _time_step(description.get("TimeInfo"))}
    translation = {}
    for number, axis in enumerate("xyz"):
        # The extent reaches from the outer face of the first voxel to that of the last.
        low, high = (float(_text(image, f"Ext{end}{number}") or 0) for end in ("Min", "Max"))
        steps[axis] = abs(high - low) / lengths[axis]
        translation[axis] = round(min(low, high) + steps[axis] / 2, 12) + 0.0
    settings = [_channel_settings(description.get(f"Channel {channel}")) for channel in channels]
    return Header(lengths, dtype, steps, _text(image, "Unit") or "um", translation, channels=settings)


def _time_step(times: Any) -> float:
    """Return the seconds between the first two time points, or 0 if the file does not say."""
    try:
        first, second = (datetime.fromisoformat(_text(times, f"TimePoint{number}")) for number in (1, 2))
    except ValueError:
        return 0
    return (second - first).total_seconds()


def _channel_settings(channel: Any) -> dict[str, Any]:
    name = _text(channel, "Name")
    rgb = [round(255 * min(max(float(part), 0), 1)) for part in _text(channel, "Color").split()]
    window = [float(end) for end in _text(channel, "ColorRange").split()]
    return channel_settings(
        None if name == "(name not specified)" else name,
        rgb if len(rgb) == 3 else None,
        window if len(window) == 2 else None,
    )


def _text(group: Any, name: str) -> str:
    """Return an attribute, which Imaris stores as an array of characters, or "" if there is none."""
    value = "" if group is None else group.attrs.get(name, "")
    if isinstance(value, np.ndarray) and value.dtype.kind in "SO":
        value = b"".join(part.encode() if isinstance(part, str) else part for part in value.ravel())
    if not isinstance(value, bytes):
        return str(np.ravel(value)[0]).strip()
    try:
        return value.decode().strip("\0 ")
    except UnicodeDecodeError:  # older versions write the code page of Windows
        return value.decode("cp1252", "replace").strip("\0 ")
