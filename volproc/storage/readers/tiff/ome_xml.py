"""Reading the OME-XML of a TIFF: its images, and the file and page of each of their planes."""

from __future__ import annotations

import math
import os
from contextlib import suppress
from dataclasses import dataclass
from typing import Any
from xml.etree import ElementTree

from volproc.errors import InputError
from volproc.storage.file_metadata import FileMetadata, parsing
from volproc.storage.fs import paths
from volproc.storage.fs.remote_file import open_file
from volproc.storage.readers import formats
from volproc.storage.stage_position import StagePosition
from volproc.storage.units import normalise_unit, unit_ratio

# One <TiffData> element, which is a run of consecutive planes in consecutive pages. It holds the first plane,
# the number of planes (None means all that remain), the file, and the first page.
PlaneRun = tuple[int, int | None, str, int]

_MOST_PLANES = 10**7
_STEP_ATTRIBUTES = {"t": "TimeIncrement", "z": "PhysicalSizeZ", "y": "PhysicalSizeY", "x": "PhysicalSizeX"}


@dataclass(frozen=True)
class OmeImage:
    """One image that OME-XML describes."""

    plane_counts: dict[str, int]  # along t, c and z, slowest axis first
    plane_shape: tuple[int, int]
    runs: list[PlaneRun]
    scale: dict[str, float]  # by axis, where the XML states it
    units: dict[str, str]
    channels: list[dict[str, Any]] | None
    name: str | None
    stage_position: StagePosition | None  # along the axes of the stage

    def listed_pages(self, owner: str) -> dict[int, tuple[str, int]]:
        """Return by the number of each plane its file and page number, as far as the XML lists them."""
        total = math.prod(self.plane_counts.values())
        if not 0 < total <= _MOST_PLANES:
            raise InputError(f"{owner} claims {total:,} planes; volproc reads up to {_MOST_PLANES:,}")
        page_of: dict[int, tuple[str, int]] = {}
        for first_plane, stated_count, file, first_page in self.runs:
            count = total if stated_count is None else stated_count
            for offset in range(min(count, total - first_plane)):
                page_of[first_plane + offset] = (file, first_page + offset)
        return page_of

    def files(self) -> set[str]:
        return {file for _, _, file, _ in self.runs}

    def metadata(self, axes: str) -> FileMetadata:
        """Return the image's calibration and channels, for an array that is stored with `axes`."""
        scale = [self.scale.get(axis, 1.0) for axis in axes]
        units = [self.units.get(axis) for axis in axes]
        return FileMetadata(axes, scale=scale, units=units, channels=self.channels)


def is_companion(path: str) -> bool:
    """Return whether `path` is named like a companion file, which holds only the XML of an OME-TIFF."""
    return formats.by_suffix(path) is formats.OME_COMPANION


def is_xml(description: str) -> bool:
    """Return whether the description of a TIFF page is OME-XML."""
    return description.rstrip().endswith("OME>")


def read_xml(path: str) -> str | bytes:
    """Return the content of a companion file, or the description of a TIFF's first page."""
    if is_companion(path):
        with open_file(path) as file:
            return file.read(paths.LARGEST_METADATA)
    from volproc.storage.readers.tiff.pages import Tiff  # it loads tifffile, which other formats do without

    return Tiff(path).parsed.pages.first.description


def file_sets(file: str) -> list[set[str]]:
    """Return the set of files of each image that `file` describes. Only an OME-TIFF has any."""
    if formats.by_suffix(file) is not formats.TIFF:
        return []
    description = str(read_xml(file))
    if not is_xml(description):
        return []
    return [image.files() for image in read_images(description, file)]


def read_images(xml: str | bytes, path: str) -> list[OmeImage]:
    """Return the images in the XML from the file `path`, or in the file that this XML points to."""
    with parsing(path):
        root = ElementTree.fromstring(xml)
        pointer = root.find("{*}BinaryOnly")
        if pointer is not None:
            metadata_file = _sibling(path, pointer.attrib["MetadataFile"])
            if not paths.is_remote(metadata_file) and not os.path.exists(metadata_file):
                raise InputError(f"{path} has its metadata in {metadata_file}, which does not exist")
            root = ElementTree.fromstring(read_xml(metadata_file))
            path = metadata_file
        own_uuid = _own_uuid(root, path)
        return [
            _read_image(image, pixels, own_uuid, path)
            for image in root.iterfind("{*}Image")
            for pixels in image.iterfind("{*}Pixels")
        ]


def _own_uuid(root: ElementTree.Element, path: str) -> str | None:
    """Return the UUID by which the XML refers to its own file. Unlike the name, it survives a renaming."""
    if "UUID" in root.attrib or is_companion(path):
        return root.get("UUID")
    # A TIFF that does not state its UUID must be the only file that its XML names.
    uuids = {(element.text or "").strip() for element in root.iterfind(".//{*}TiffData/{*}UUID")}
    return uuids.pop() if len(uuids) == 1 else None


def _read_image(
    image: ElementTree.Element, pixels: ElementTree.Element, own_uuid: str | None, path: str
) -> OmeImage:
    channel_elements = pixels.findall("{*}Channel")
    # The order is fastest first and starts with XY, as in "XYZCT".
    plane_axes = reversed(pixels.attrib["DimensionOrder"][2:])
    plane_counts = {axis.lower(): int(pixels.attrib[f"Size{axis}"]) for axis in plane_axes}
    # SizeC also counts the colours that share one plane.
    samples = int(channel_elements[0].get("SamplesPerPixel", 1)) if channel_elements else 1
    plane_counts["c"] = max(plane_counts["c"] // samples, 1)

    runs = [_read_run(run, plane_counts, own_uuid, path) for run in pixels.iterfind("{*}TiffData")]
    if not runs:  # the planes are then the pages of this file, in order
        runs = [(0, None, path, 0)]

    scale = {}
    units = {}
    for axis, attribute in _STEP_ATTRIBUTES.items():
        if attribute in pixels.attrib:
            scale[axis] = float(pixels.attrib[attribute])
            units[axis] = pixels.get(f"{attribute}Unit", "s" if axis == "t" else "um")

    plane_shape = (int(pixels.attrib["SizeY"]), int(pixels.attrib["SizeX"]))
    channels = [_read_channel(element) for element in channel_elements]
    return OmeImage(
        plane_counts,
        plane_shape,
        runs,
        scale,
        units,
        channels if any(channels) else None,
        image.get("Name"),
        _read_stage_position(image, pixels),
    )


def _read_stage_position(image: ElementTree.Element, pixels: ElementTree.Element) -> StagePosition | None:
    """Return the position of the image's first plane, or else that of its stage label."""

    def coordinates(element: ElementTree.Element, prefix: str) -> list[float]:
        micrometers = []
        for axis in "ZYX":
            # Many writers leave the unit at its default, "reference frame", and mean that of the pixels.
            unit = normalise_unit(element.get(f"{prefix}{axis}Unit"))
            unit = unit or normalise_unit(pixels.get("PhysicalSizeXUnit"))
            micrometers.append(float(element.get(f"{prefix}{axis}", 0)) * unit_ratio(unit, "micrometer"))
        return micrometers

    def place(plane: ElementTree.Element) -> list[int]:
        return [int(plane.get(f"The{axis}", 0)) for axis in "TCZ"]

    planes = [
        plane for plane in pixels.iterfind("{*}Plane") if {"PositionX", "PositionY"} & set(plane.attrib)
    ]
    label = image.find("{*}StageLabel")
    with suppress(InputError, ValueError):  # a position that makes no sense must not keep the image shut
        if planes:
            first, *later = sorted(planes, key=place)
            z, y, x = coordinates(first, "Position")
            is_stack = bool(later) and place(later[0])[:2] == place(first)[:2]
            runs_downwards = is_stack and coordinates(later[0], "Position")[0] < z
            return StagePosition(-z if runs_downwards else z, y, x)
        if label is not None and {"X", "Y"} & set(label.attrib):
            z, y, x = coordinates(label, "")
            return StagePosition(z, y, x)
    return None


def _read_run(
    run: ElementTree.Element, plane_counts: dict[str, int], own_uuid: str | None, path: str
) -> PlaneRun:
    first_plane = 0
    for axis, count in plane_counts.items():
        first_plane = first_plane * count + int(run.get(f"First{axis.upper()}", 0))

    file = path
    uuid = run.find("{*}UUID")
    if uuid is not None:
        is_own_file = bool(own_uuid) and (uuid.text or "").strip() == own_uuid
        if not is_own_file:
            file = _sibling(path, uuid.attrib["FileName"])

    stated_count = run.get("PlaneCount", run.get("NumPlanes"))
    if stated_count is not None:
        plane_count = int(stated_count)
    elif "IFD" in run.attrib:  # IFD is TIFF's word for a page
        plane_count = 1
    else:
        plane_count = None
    return first_plane, plane_count, file, int(run.get("IFD", 0))


def _read_channel(channel: ElementTree.Element) -> dict[str, Any]:
    """Return a channel's name and colour, as an entry of `Meta.channels`."""
    settings = {}
    if name := channel.get("Name") or channel.get("Fluor"):
        settings["label"] = name
    if colour := channel.get("Color"):
        rgba = int(colour) % 2**32  # it is stored as a signed number
        settings["color"] = f"{rgba >> 8:06X}"
    return settings


def _sibling(path: str, name: str) -> str:
    """Return the path of a file that the XML in `path` names. It is never outside the folder of `path`."""
    folder = path.rpartition("/")[0]
    name = name.replace("\\", "/")
    # Some writers leave the absolute path of the machine that made the file.
    if name.startswith("/") or ":" in name or ".." in name.split("/"):
        return f"{folder}/{paths.name(name)}"
    return f"{folder}/{name.removeprefix('./')}"
