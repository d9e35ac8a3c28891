"""Reading Leica's LIF and LOF files.

liffile finds the images, and the block of the file that holds each. An image's description gives the
distance in bytes between neighbours along each axis, so any order of axes is read in the same way.
"""

from __future__ import annotations

import os
from dataclasses import dataclass, replace
from typing import Any
from xml.etree.ElementTree import Element

from PIL import ImageColor

from volproc.errors import InputError
from volproc.storage.file_metadata import OpenOptions
from volproc.storage.reader import Reader
from volproc.storage.readers import acquisitions
from volproc.storage.readers.five_axes import Header, channel_settings
from volproc.storage.readers.microscopes.libraries import using
from volproc.storage.readers.microscopes.mapped import MappedReader, Placement
from volproc.storage.stage_position import StagePosition

_DESCRIPTION = "Data/Image/ImageDescription"
_TILE = "tile"
# By the attribute DimID.
_AXES = {"1": "x", "2": "y", "3": "z", "4": "t", "10": _TILE}
_OTHER_AXES = {"5": "emission wavelength", "6": "rotation", "9": "excitation wavelength", "11": "loop"}
_MICROMETERS_PER_METER = 1e6


@dataclass(frozen=True)
class _Dimension:
    length: int
    step: float  # in micrometers or seconds; negative for a stack that was taken downwards
    stride: int  # in bytes


def list_images(file: str) -> list[str]:
    """Return the name of each image, and IMAGE/NUMBER for each tile of a tile scan."""
    return list(_images(file))


def open_lif(file: str, image_name: str, options: OpenOptions) -> list[Reader]:
    """Return the only level of an image or tile."""
    images = _images(file)
    names = list(images)
    name = names[acquisitions.choose_image(names, file, image_name)]
    path = f"{file}/{name}" if len(names) > 1 else file
    image, tile = images[name]
    with using("liffile", "lif", file):
        if image.is_flim:
            raise InputError(f"{path} holds the arrival times of photons, which volproc cannot read")
        dimensions = _dimensions(image)
        for axis, dimension in dimensions.items():
            if axis not in _AXES.values() and dimension.length > 1:
                raise acquisitions.unnamed_axis_error(path, axis, dimension.length)
        channels = _channels(image)
        header = Header(
            lengths={"y": 1, "c": len(channels)} | {axis: each.length for axis, each in dimensions.items()},
            dtype=image.dtype,
            steps={axis: abs(dimension.step) for axis, dimension in dimensions.items()},
            channels=list(map(_channel_settings, channels)),
            stage_position=_stage_position(image, tile, dimensions),
        )
        block = image.memory_block
        start = block.offset + (tile * dimensions[_TILE].stride if tile else 0)
        placement = Placement(
            file,
            channel_starts=[start + int(channel.attrib["BytesInc"]) for channel in channels],
            strides={axis: dimensions[axis].stride for axis in "tzyx" if axis in dimensions},
        )
    end = min(block.offset + block.size, os.path.getsize(file))
    return [MappedReader(path, _whole_part(header, placement, end, path, options), placement, options)]


@acquisitions.cached_by_file
def _images(file: str) -> dict[str, tuple[Any, int]]:
    """Return by name liffile's image, and the number of the tile in it."""
    images = {}
    with using("liffile", "lif", file) as liffile, open(file, "rb") as stream:
        found = list(liffile.LifFile(stream).images)
        for name, image in zip(acquisitions.usable_names([each.path for each in found]), found, strict=True):
            tiles = _dimensions(image).get(_TILE)
            if tiles is None or tiles.length == 1:
                images[name] = (image, 0)
            else:
                images |= {f"{name}/{tile}": (image, tile) for tile in range(tiles.length)}
    return images


def _dimensions(image: Any) -> dict[str, _Dimension]:
    dimensions = {}
    for element in image.xml_element.iterfind(f"{_DESCRIPTION}/Dimensions/DimensionDescription"):
        number = element.attrib["DimID"]
        length = int(element.attrib["NumberOfElements"])
        # The attribute Length reaches from the first voxel's centre to the last one's.
        factor = {"m": _MICROMETERS_PER_METER, "s": 1}.get(element.get("Unit"), 0)
        step = float(element.attrib["Length"]) * factor / (length - 1) if length > 1 else 0
        axis = _AXES.get(number) or _OTHER_AXES.get(number, f"number {number}")
        dimensions[axis] = _Dimension(length, step, int(element.attrib["BytesInc"]))
    return dimensions


def _channels(image: Any) -> list[Element]:
    """Return the channels as they are stored, but with the colours of a camera as red, green and blue."""
    elements = image.xml_element.findall(f"{_DESCRIPTION}/Channels/ChannelDescription")
    channels = sorted(elements, key=lambda channel: int(channel.attrib["BytesInc"]))
    for first in range(len(channels) - 2):
        colours = slice(first, first + 3)
        if [channel.get("ChannelTag") for channel in channels[colours]] == ["3", "2", "1"]:
            channels[colours] = channels[colours][::-1]
    return channels


def _channel_settings(channel: Element) -> dict[str, Any]:
    """A channel is named after its dye, or else after its colour table, as in Leica's own program."""
    table = channel.get("LUTName", "")
    dye = channel.findtext("ChannelProperty[Key='DyeName']/Value", "").removeprefix("Leica/")
    rgb = None
    if table.lower() in ImageColor.colormap:
        named = ImageColor.getrgb(table)
        rgb = [round(255 * part / (max(named) or 1)) for part in named]  # the web's green and gray are dim
    return channel_settings(dye or table, rgb)


def _stage_position(image: Any, tile: int, dimensions: dict[str, _Dimension]) -> StagePosition | None:
    scan = image.tilescan
    if scan is None or tile >= len(scan):
        return None
    z, y, x = (float(scan[tile][f"pos_{axis}"]) * _MICROMETERS_PER_METER for axis in "zyx")
    if scan.swap_xy:
        x, y = y, x
    runs_downwards = "z" in dimensions and dimensions["z"].step < 0
    return StagePosition(-z if runs_downwards else z, -y if scan.flip_y else y, -x if scan.flip_x else x)


def _whole_part(header: Header, placement: Placement, end: int, path: str, options: OpenOptions) -> Header:
    """Return `header` without the time points that would lie beyond the byte `end`."""
    lacking = placement.end(header) - end
    if lacking <= 0:
        return header
    planned = header.lengths.get("t", 1)
    whole = planned + (-lacking // placement.strides["t"]) if planned > 1 else 0
    if whole < 1:
        raise InputError(f"{path} is truncated, or its scan was stopped: it lacks {lacking:,} bytes")
    options.warnings.append(acquisitions.stopped_warning(path, whole, planned))
    return replace(header, lengths={**header.lengths, "t": whole})
