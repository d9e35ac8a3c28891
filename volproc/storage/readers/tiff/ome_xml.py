"""The OME-XML of a TIFF: its images, and the file and page of each of their planes."""

from __future__ import annotations

import math
import os
from dataclasses import dataclass
from typing import Any
from xml.etree import ElementTree

from volproc.errors import InputError
from volproc.storage.file_metadata import FileMetadata, parsing
from volproc.storage.fs import paths
from volproc.storage.fs.remote_file import open_file
from volproc.storage.readers import formats

_MOST_PLANES = 10**7


@dataclass(frozen=True)
class Image:
    """One image of the XML. `sizes` count planes along t, c and z, slowest axis first."""

    sizes: dict[str, int]
    plane: tuple[int, int]
    runs: list[tuple[int, int | None, str, int]]  # the first plane, the count, the file and its first page
    scale: dict[str, float]
    units: dict[str, str]
    channels: list[dict[str, Any]] | None

    def planes(self, owner: str) -> list[tuple[str, int]]:
        """The file and page of each plane."""
        total = math.prod(self.sizes.values())
        if not 0 < total <= _MOST_PLANES:
            raise InputError(f"{owner} claims {total:,} planes; volproc reads up to {_MOST_PLANES:,}")
        found: dict[int, tuple[str, int]] = {}
        for first, count, file, page in self.runs:
            found |= {
                first + i: (file, page + i)
                for i in range(min(total if count is None else count, total - first))
            }
        if (missing := next((i for i in range(total) if i not in found), None)) is not None:
            raise InputError(
                f"{owner} is incomplete: its OME-XML gives no page for plane {missing} of {total}"
            )
        return [found[i] for i in range(total)]

    def files(self) -> set[str]:
        return {file for _, _, file, _ in self.runs}

    def placement(self, axes: str) -> FileMetadata:
        scale = [self.scale.get(axis, 1.0) for axis in axes]
        units = [self.units.get(axis) for axis in axes]
        return FileMetadata(axes, scale, None, units, channels=self.channels)


def is_companion(path: str) -> bool:
    return formats.by_suffix(path) is formats.OME_COMPANION


def is_xml(description: str) -> bool:
    return description.rstrip().endswith("OME>")


def read_images(xml: str | bytes, path: str) -> list[Image]:
    """The images that the XML in the file `path` describes, or that it refers to."""
    with parsing(path):
        root = ElementTree.fromstring(xml)
        if (pointer := root.find("{*}BinaryOnly")) is not None:
            master = _beside(path, pointer.attrib["MetadataFile"])
            if not paths.is_remote(master) and not os.path.exists(master):
                raise InputError(f"{path} has its metadata in {master}, which does not exist")
            root, path = ElementTree.fromstring(read_xml(master)), master
        # A file that was renamed still knows its own id, or is the only one that the XML names.
        ids = {(each.text or "").strip() for each in root.iterfind(".//{*}TiffData/{*}UUID")}
        alone = len(ids) == 1 and "UUID" not in root.attrib and not is_companion(path)
        own_id = ids.pop() if alone else root.get("UUID")
        return [_image(pixels, own_id, path) for pixels in root.iterfind("{*}Image/{*}Pixels")]


def file_sets(file: str) -> list[set[str]]:
    """The files of each image that the OME-XML of `file` describes."""
    if formats.by_suffix(file) is not formats.TIFF or not is_xml(xml := str(read_xml(file))):
        return []
    return [image.files() for image in read_images(xml, file)]


def read_xml(path: str) -> str | bytes:
    """The XML of a companion file or of a TIFF."""
    if is_companion(path):
        with open_file(path) as file:
            return file.read(paths.LARGEST_METADATA)
    from volproc.storage.readers.tiff.pages import Tiff

    return Tiff(path).parsed.pages.first.description


def _image(pixels: ElementTree.Element, own_id: str | None, path: str) -> Image:
    channels = pixels.findall("{*}Channel")
    samples = int(channels[0].get("SamplesPerPixel", 1)) if channels else 1
    order = pixels.attrib["DimensionOrder"][:1:-1]
    sizes = {axis.lower(): int(pixels.attrib[f"Size{axis}"]) for axis in order}
    sizes["c"] = max(sizes["c"] // samples, 1)
    runs: list[tuple[int, int | None, str, int]] = []
    for run in pixels.iterfind("{*}TiffData"):
        first, file = 0, path
        for axis, size in sizes.items():
            first = first * size + int(run.get(f"First{axis.upper()}", 0))
        if (named := run.find("{*}UUID")) is not None:
            own = own_id and (named.text or "").strip() == own_id
            file = path if own else _beside(path, named.attrib["FileName"])
        count = run.get("PlaneCount", run.get("NumPlanes", 1 if "IFD" in run.attrib else None))
        runs.append((first, None if count is None else int(count), file, int(run.get("IFD", 0))))
    keys = {"t": "TimeIncrement"} | {axis: f"PhysicalSize{axis.upper()}" for axis in "zyx"}
    keys = {axis: key for axis, key in keys.items() if key in pixels.attrib}
    return Image(
        sizes,
        (int(pixels.attrib["SizeY"]), int(pixels.attrib["SizeX"])),
        runs or [(0, None, path, 0)],
        {axis: float(pixels.attrib[key]) for axis, key in keys.items()},
        {axis: pixels.get(f"{key}Unit", "s" if axis == "t" else "um") for axis, key in keys.items()},
        shown if any(shown := [_channel(channel) for channel in channels]) else None,
    )


def _channel(channel: ElementTree.Element) -> dict[str, Any]:
    name, colour = channel.get("Name") or channel.get("Fluor"), channel.get("Color")
    shown = {"label": name, "color": colour and f"{int(colour) % 2**32 >> 8:06X}"}
    return {key: value for key, value in shown.items() if value}


def _beside(path: str, name: str) -> str:
    folder, name = path.rpartition("/")[0], name.replace("\\", "/")
    # Some writers leave the absolute path of the machine that made the file.
    outside = name.startswith("/") or ":" in name or ".." in name.split("/")
    return f"{folder}/{paths.name(name) if outside else name.removeprefix('./')}"
