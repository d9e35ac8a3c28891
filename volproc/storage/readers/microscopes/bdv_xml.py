"""Reading the XML file of a BigDataViewer or BigStitcher project.

A *setup* is one channel of one tile, seen from one angle and lit from one side. A *view* is a setup at one
time point, and has a transform from its voxels to the project's coordinates. The XML lists x first.
"""

from __future__ import annotations

import os
import re
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any
from xml.etree import ElementTree

import numpy as np
from numpy.typing import NDArray

from volproc.errors import InputError
from volproc.storage.file_metadata import parsing
from volproc.storage.fs import paths
from volproc.storage.readers.acquisitions import cached_by_file

View = tuple[int, int]  # a setup's id, and a time point

_SAME_PLACE = 0.1  # of a tile; setups that lie closer together are channels of one image
_TIME_RANGE = re.compile(r"(\d+)(?:\s*-\s*(\d+)(?:\s*:\s*(\d+))?)?")  # such as 5, 0-9 or 0-20:5


@dataclass(frozen=True)
class Setup:
    id: int
    attributes: dict[str, str] = field(default_factory=dict)  # the ids of its tile, channel, angle and so on
    label: str | None = None  # the name of its channel
    size: tuple[int, ...] | None = None
    voxel_size: tuple[float, ...] | None = None
    unit: str | None = None


@dataclass(frozen=True)
class Project:
    """The content of an XML file. Only `loader`, `container` and `setups` are known without one."""

    loader: str  # the format of the voxels, such as "bdv.hdf5"
    container: str  # the path of the HDF5 file, or of the N5 or Zarr store
    setups: list[Setup]
    times: list[int]
    missing: set[View] = field(default_factory=set)
    transforms: dict[View, list[NDArray[Any]]] = field(default_factory=dict)  # 4 x 4; the last applies first
    # For Zarr: each view's image, with the time point and channel in it.
    zarr_images: dict[View, tuple[str, int, int]] = field(default_factory=dict)

    def transform(self, view: View) -> NDArray[Any]:
        return np.linalg.multi_dot([np.eye(4), np.eye(4), *self.transforms.get(view, ())])

    def times_of(self, setup: Setup) -> list[int]:
        return [time for time in self.times if (setup.id, time) not in self.missing]

    def images(self) -> dict[str, list[Setup]]:
        """Return by name the setups that are the channels of each image.

        The tiles are numbered. If a tile was taken from several angles or sides, each of those is a mosaic.
        """
        by_tile: dict[Any, list[list[Setup]]] = defaultdict(list)
        for setup in filter(self.times_of, self.setups):
            kind = tuple(sorted((name, id) for name, id in setup.attributes.items() if name != "channel"))
            image = next((each for each in by_tile[kind] if self._is_channel_of(each, setup)), None)
            if image is None:
                by_tile[kind].append([setup])
            else:
                image.append(setup)
        images = sorted((image for tile in by_tile.values() for image in tile), key=lambda image: image[0].id)

        mosaics = defaultdict(list)
        splitting = [name for name in ("angle", "illumination") if _splits_a_tile(name, images)]
        for image in images:
            prefix = "_".join(f"{name}{image[0].attributes.get(name)}" for name in splitting)
            mosaics[prefix].append(sorted(image, key=lambda setup: int(setup.attributes.get("channel", 0))))
        return {
            f"{prefix}/{number}".lstrip("/"): image
            for prefix, mosaic in mosaics.items()
            for number, image in enumerate(mosaic)
        }

    def _is_channel_of(self, image: list[Setup], setup: Setup) -> bool:
        """Some writers give each setup a channel of its own, or none, so the places must agree too."""
        first = image[0]
        channel = setup.attributes.get("channel")
        is_taken = channel is not None and any(each.attributes.get("channel") == channel for each in image)
        if is_taken or setup.size is None or (setup.size, setup.voxel_size) != (first.size, first.voxel_size):
            return False
        own, other = (self.transform((each.id, self.times_of(each)[0])) for each in (setup, first))
        extent = np.abs(other[:3, :3]) @ setup.size
        return bool(np.abs(own - other)[:3, 3].max() <= _SAME_PLACE * extent.max())


def _splits_a_tile(attribute: str, images: list[list[Setup]]) -> bool:
    """Return whether some tile was taken with several values of an attribute."""
    pairs = {(image[0].attributes.get("tile"), image[0].attributes.get(attribute)) for image in images}
    return len(pairs) > len({tile for tile, _ in pairs})


@cached_by_file
def read_project(file: str) -> Project:
    folder, _, name = file.rpartition("/")
    with parsing(file):
        root = ElementTree.fromstring(paths.read(folder, name) or b"")
        loader = root.find("SequenceDescription/ImageLoader")
        if root.tag != "SpimData" or loader is None:
            raise InputError(f"{file} is no project of BigDataViewer or BigStitcher")
        base = _resolved(root.find("BasePath"), folder)
        if not paths.is_remote(base) and not os.path.isdir(base):  # the project was made on another machine
            base = folder
        container = _container(loader, base)

        transforms = {}
        for registration in root.iterfind("ViewRegistrations/ViewRegistration"):
            rows = [_numbers(affine.text) for affine in registration.iterfind("ViewTransform/affine")]
            transforms[_view(registration)] = [np.reshape([*each, 0, 0, 0, 1], (4, 4)) for each in rows]
        sequence = root.findall("SequenceDescription")[0]
        setups = sequence.findall("ViewSetups/ViewSetup")
        return Project(
            loader=loader.attrib["format"],
            container=container,
            setups=sorted((_read_setup(each, sequence) for each in setups), key=lambda setup: setup.id),
            times=_times(sequence) or sorted({time for _, time in transforms}) or [0],
            missing=set(map(_view, sequence.iterfind("MissingViews/MissingView"))),
            transforms=transforms,
            zarr_images={_view(each): _zarr_image(each, container) for each in loader.iterfind(".//zgroup")},
        )


def _container(loader: ElementTree.Element, base: str) -> str:
    element = next((each for each in loader if each.tag in ("hdf5", "n5", "zarr", "ome.zarr")), None)
    bucket = loader.findtext("s3bucket", "").strip()
    if bucket and element is not None:
        return f"s3://{bucket}/{(element.text or '').strip().strip('/')}"
    return _resolved(element, base)


def _resolved(element: ElementTree.Element | None, folder: str) -> str:
    """Return the path in an element. An absolute one that is gone is looked for in `folder`."""
    text = "" if element is None else (element.text or "").strip().replace("\\", "/")
    if paths.is_remote(text) and not text.startswith("file:"):
        return paths.absolute(text)
    text = re.sub(r"^file:/+", "/", text).rstrip("/")
    if re.match(r"/|[A-Za-z]:/", text):
        beside = f"{folder}/{paths.name(text)}"
        return beside if os.path.exists(beside) and not os.path.exists(text) else text
    if paths.is_remote(folder):
        return folder if text in ("", ".") else f"{folder}/{text.removeprefix('./')}"
    return os.path.normpath(f"{folder}/{text}")


def _read_setup(element: ElementTree.Element, sequence: ElementTree.Element) -> Setup:
    attributes = {each.tag: (each.text or "").strip() for each in element.iterfind("attributes/*")}
    attributes.pop("displaysettings", None)  # it differs between the channels of one image
    label = None
    if "channel" in attributes:
        channel = int(attributes["channel"])
        label = sequence.findtext(f"ViewSetups/Attributes[@name='channel']/Channel[id='{channel}']/name")
    return Setup(
        id=int(element.findtext("id", "")),
        attributes=attributes,
        label=label,
        size=tuple(map(int, _numbers(element.findtext("size")))) or None,
        voxel_size=tuple(_numbers(element.findtext("voxelSize/size"))) or None,
        unit=element.findtext("voxelSize/unit"),
    )


def _times(sequence: ElementTree.Element) -> list[int]:
    """Return the time points, which the XML gives as a range, a pattern or a list."""
    first = sequence.findtext("Timepoints/first")
    if first is not None:
        return list(range(int(first), int(sequence.findtext("Timepoints/last", first)) + 1))
    times = [int(each.text or "") for each in sequence.iterfind("Timepoints//id")]
    for start, last, step in _TIME_RANGE.findall(sequence.findtext("Timepoints/integerpattern", "")):
        times += range(int(start), int(last or start) + 1, int(step or 1))
    return sorted(set(times))


def _zarr_image(group: ElementTree.Element, container: str) -> tuple[str, int, int]:
    name = (group.get("path") or group.findtext("path", "")).strip().strip("/")
    # BigStitcher spells the attribute so. It holds the channel and the time point in an image of several.
    channel, time = [*map(int, re.findall(r"\d+", group.get("indicies", ""))), 0, 0][:2]
    return f"{container}/{name}".rstrip("/"), time, channel


def _view(element: ElementTree.Element) -> View:
    return int(element.attrib["setup"]), int(element.get("timepoint") or element.attrib["tp"])


def _numbers(text: str | None) -> list[float]:
    return [float(number) for number in (text or "").split()]
