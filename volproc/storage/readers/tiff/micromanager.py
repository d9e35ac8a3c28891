"""Reading Micro-Manager's NDTiff, and its stacks that have no OME-XML, as after a crash.

Their pages are in the order of acquisition, and each has a place along named axes. An NDTiff lists those in
the file NDTiff.index. Without that file, they are taken from each page's own metadata.
"""

from __future__ import annotations

import json
import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import tifffile

from volproc.errors import InputError
from volproc.storage.file_metadata import FileMetadata, OpenOptions, parsing
from volproc.storage.fs import paths
from volproc.storage.reader import Reader
from volproc.storage.readers import acquisitions
from volproc.storage.readers.acquisitions import Plane
from volproc.storage.readers.formats import NDTIFF_INDEX
from volproc.storage.readers.tiff.damage import collecting_damage
from volproc.storage.readers.tiff.pages import Tiff, TiffCache, new_tiff_cache
from volproc.storage.readers.tiff.reader import PlaneLocation, TiffReader
from volproc.storage.stage_position import StagePosition

_METADATA_TAG = 51123
_PLANE_AXES = ("time", "channel", "z")
_IMAGE_AXES = ("position", "row", "column")
# How the metadata of a stack's page names its place.
_INDEX_KEYS = {
    "time": "FrameIndex",
    "channel": "ChannelIndex",
    "z": "SliceIndex",
    "position": "PositionIndex",
}


@dataclass(frozen=True, slots=True)
class _Page:
    axes: Mapping[str, int | str]
    file: str
    shape: tuple[int, int]
    data_offset: int
    metadata_offset: int
    metadata_length: int


def describes(tiff: Tiff) -> bool:
    """Return whether Micro-Manager's metadata says where the pages of a TIFF without OME-XML belong."""
    with tiff.parsing():
        first = tiff.parsed.pages.first
        if _METADATA_TAG not in first.tags or not first.is_final:
            return False
        metadata = first.tags.valueof(_METADATA_TAG)
        keys = metadata.keys() if isinstance(metadata, dict) else ()
        if "Axes" in keys or (tiff.parsed.pages.is_multipage and "FrameIndex" in keys):
            return True
    return _listing_file(tiff.path) != tiff.path


def list_images(file: str) -> list[str]:
    """Return the names of the stage positions or tiles. `file` is an index, or a TIFF that this describes."""
    return list(_images(_listing_file(file)))


def open_micromanager(file: str, image_name: str, options: OpenOptions) -> list[Reader]:
    """Return the only level of one stage position or tile."""
    images = _images(_listing_file(file))
    names = list(images)
    owner = file.removesuffix(f"/{NDTIFF_INDEX}")
    name = names[acquisitions.choose_image(names, owner, image_name)]
    path = f"{owner}/{name}" if len(names) > 1 else owner
    page_at, planned = _arrange(images[name], path)
    lengths = acquisitions.whole_lengths(page_at, planned, path, options)

    cache = new_tiff_cache()
    first = images[name][0]
    tiff = cache(first.file)
    keyframe = tiff.parsed.pages.first
    if any(page.shape != keyframe.shaped[2:4] for page in page_at.values()):
        raise InputError(f"{path} has planes of several sizes, as from two cameras, so it is not one volume")
    has_colours = keyframe.shaped[4] > 1
    if has_colours and lengths["c"] > 1:
        raise InputError(f"{path} has both channels and colours; save it with channels only")
    leading = {axis: length for axis, length in lengths.items() if length > 1}
    axes = "".join(leading) + ("yxc" if has_colours else "yx")

    with tiff.parsing():
        summary = tiff.parsed.micromanager_metadata.get("Summary", {})
    with parsing(path):
        stated = _metadata(cache, page_at, summary, axes, lengths["c"])
        stage_position = _stage_position(first, summary | _read_metadata(cache, first))
    places = {plane: (page.file, page.data_offset) for plane, page in page_at.items()}
    files = list(dict.fromkeys(page.file for page in page_at.values()))
    locate_plane = partial(_locate_plane, path, places, lengths)
    reader = TiffReader(
        path, files, locate_plane, keyframe, (*leading.values(), *keyframe.shape), stated, options
    )
    reader.stage_position = stage_position
    return [reader]


def camera_matrix(tiff: Tiff) -> list[float] | None:
    """Return the matrix for `StagePosition.seen_by_camera`, if Micro-Manager wrote the file."""
    with tiff.parsing():
        metadata = tiff.parsed.pages.first.tags.valueof(_METADATA_TAG)
        return _camera_matrix(metadata) if isinstance(metadata, dict) else None


def _listing_file(file: str) -> str:
    """Return the index beside a TIFF if there is one that lists it, and else `file`."""
    index = f"{file.rpartition('/')[0]}/{NDTIFF_INDEX}"
    if file == index or not os.path.isfile(index):
        return file
    is_listed = any(page.file == file for pages in _images(index).values() for page in pages)
    return index if is_listed else file


@acquisitions.cached_by_file
def _images(file: str) -> dict[str, list[_Page]]:
    """Return by name the pages of each image, in the order of their acquisition."""
    pages = _pages_in_index(file) if paths.name(file) == NDTIFF_INDEX else _pages_in_tiff(file)
    if not pages:
        raise InputError(f"{file} lists no whole image")
    values = {axis: _values_along(axis, pages) for axis in _IMAGE_AXES}
    by_place = defaultdict(list)
    for page in pages:
        by_place[tuple(values[axis][page.axes.get(axis, 0)] for axis in _IMAGE_AXES)].append(page)

    labels = [value if isinstance(value, str) else None for value in values["position"]]
    position_names = acquisitions.usable_names(labels)
    is_grid = len(values["row"]) > 1 or len(values["column"]) > 1
    images = {}
    tile_counts: dict[int, int] = defaultdict(int)
    for place in sorted(by_place):
        position = place[0]
        name = position_names[position]
        if is_grid:
            tile = tile_counts[position]
            name = f"{name}/{tile}" if len(position_names) > 1 else str(tile)
        tile_counts[position] += 1
        images[name] = by_place[place]
    return images


def _pages_in_index(index: str) -> list[_Page]:
    """Return the pages that are listed and were written. After a crash, the index may be ahead."""
    if paths.is_remote(index):
        raise InputError(f"volproc reads an NDTiff's index only from a disk; download the folder of {index}")
    folder = index.rpartition("/")[0]
    with collecting_damage([]):  # an index that was not closed ends in zeros
        entries = list(tifffile.read_ndtiff_index(index))
    pages = []
    sizes: dict[str, int] = {}
    for (
        axes,
        name,
        data_offset,
        width,
        height,
        _,
        compression,
        metadata_offset,
        metadata_length,
        _,
    ) in entries:
        file = f"{folder}/{paths.name(name)}"
        if compression != 0:
            raise InputError(f"{file} is compressed, which the format NDTiff does not define")
        if file not in sizes:
            sizes[file] = os.path.getsize(file)
        if metadata_offset + metadata_length <= sizes[file]:
            pages.append(_Page(axes, file, (height, width), data_offset, metadata_offset, metadata_length))
    return pages


def _pages_in_tiff(file: str) -> list[_Page]:
    tiff = Tiff(file)
    pages = []
    for number in range(tiff.count_whole_pages()):
        with tiff.parsing():
            page = tiff.parsed.pages[number].aspage()
            tag = page.tags[_METADATA_TAG]
            axes = tag.value.get("Axes") or {
                axis: int(tag.value.get(key, 0)) for axis, key in _INDEX_KEYS.items()
            }
        pages.append(_Page(axes, file, page.shaped[2:4], page.dataoffsets[0], tag.valueoffset, tag.count))
    return pages


def _values_along(axis: str, pages: Sequence[_Page]) -> dict[int | str, int]:
    """Return the index of each value of an axis. Numbers are sorted, and names stay in their order."""
    values = list(dict.fromkeys(page.axes.get(axis, 0) for page in pages))
    if all(isinstance(value, int) for value in values):
        values.sort()
    return {value: index for index, value in enumerate(values)}


def _arrange(pages: Sequence[_Page], path: str) -> tuple[dict[Plane, _Page], dict[str, int]]:
    """Return the page of each plane of an image, and the image's lengths along t, c and z."""
    for axis in {axis for page in pages for axis in page.axes}.difference(_PLANE_AXES, _IMAGE_AXES):
        length = len(_values_along(axis, pages))
        if length > 1:
            raise acquisitions.unnamed_axis_error(path, axis, length)
    values = [_values_along(axis, pages) for axis in _PLANE_AXES]
    page_at = {}
    for page in pages:
        time, channel, z = (
            each[page.axes.get(axis, 0)] for each, axis in zip(values, _PLANE_AXES, strict=True)
        )
        if (time, channel, z) in page_at and page.axes.keys() == _INDEX_KEYS.keys():
            raise InputError(f"{path} has two pages for time {time}, channel {channel}, z {z}")
        page_at[time, channel, z] = page  # in an NDTiff, a later image replaces an earlier one
    return page_at, dict(zip("tcz", map(len, values), strict=True))


def _locate_plane(
    path: str,
    places: Mapping[Plane, tuple[str, int]],
    lengths: Mapping[str, int],
    cache: TiffCache,
    number: int,
) -> PlaneLocation:
    time_and_channel, z = divmod(number, lengths["z"])
    plane = (*divmod(time_and_channel, lengths["c"]), z)
    if plane not in places:
        raise acquisitions.missing_plane_error(path, plane)
    file, offset = places[plane]
    tiff = cache(file)
    return tiff, tiff.parsed.pages.first, offset


def _read_metadata(cache: TiffCache, page: _Page) -> dict[str, Any]:
    text = cache(page.file).read_bytes(page.metadata_offset, page.metadata_length)
    return json.loads(text.rstrip(b"\0").decode(errors="replace"))


def _metadata(
    cache: TiffCache, page_at: Mapping[Plane, _Page], summary: dict[str, Any], axes: str, channel_count: int
) -> FileMetadata:
    time, channel, z = min(page_at)
    first = summary | _read_metadata(cache, page_at[time, channel, z])
    pixel_size = _number(first, "PixelSizeUm", "PixelSize_um")
    steps = {
        "t": _number(first, "Interval_ms") / 1000,
        "z": abs(_z_step(first)),
        "y": pixel_size,
        "x": pixel_size,
    }
    if not steps["z"] and (time, channel, z + 1) in page_at:
        second = _read_metadata(cache, page_at[time, channel, z + 1])
        steps["z"] = round(abs(_coordinate(second, "Z") - _coordinate(first, "Z")), 9)

    page_of_channel = {plane[1]: page for plane, page in page_at.items()}
    channels = []
    for _, page in sorted(page_of_channel.items())[:channel_count]:
        label = page.axes.get("channel")
        if not isinstance(label, str):
            label = _read_metadata(cache, page).get("Channel")
        channels.append({"label": label} if label else {})
    units = {axis: "s" if axis == "t" else "um" for axis, step in steps.items() if step > 0}
    return FileMetadata(
        axes,
        scale=[steps[axis] if axis in units else 1.0 for axis in axes],
        units=[units.get(axis) for axis in axes],
        channels=channels if any(channels) else None,
    )


def _stage_position(page: _Page, metadata: dict[str, Any]) -> StagePosition | None:
    if "row" in page.axes and "column" in page.axes and "GridPixelOverlapX" in metadata:
        height, width = page.shape
        y = int(page.axes["row"]) * (height - metadata["GridPixelOverlapY"])
        x = int(page.axes["column"]) * (width - metadata["GridPixelOverlapX"])
        return StagePosition(0, y, x, unit=None)
    if metadata.keys().isdisjoint(("XPosition_um_Intended", "XPositionUm")):
        return None
    z, y, x = (_coordinate(metadata, axis) for axis in "ZYX")
    return StagePosition(-z if _z_step(metadata) < 0 else z, y, x).seen_by_camera(_camera_matrix(metadata))


def _camera_matrix(metadata: dict[str, Any]) -> list[float] | None:
    rows = str(metadata.get("PixelSizeAffine", "")).replace(",", ".").split(";")
    if len(rows) != 6:  # two rows, each with a translation at its end
        return None
    return [float(number) for number in (*rows[0:2], *rows[3:5])]


def _coordinate(metadata: dict[str, Any], axis: str) -> float:
    return _number(metadata, f"{axis}Position_um_Intended", f"{axis}PositionUm")


def _z_step(metadata: dict[str, Any]) -> float:
    return _number(metadata, "z-step_um")


def _number(metadata: dict[str, Any], *keys: str) -> float:
    """Return the value of the first of `keys` that has one, or 0."""
    return next((float(metadata[key]) for key in keys if metadata.get(key) not in (None, "")), 0.0)
