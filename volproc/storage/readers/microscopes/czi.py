"""Reading Zeiss's CZI files.

A file holds scenes, and a scene holds subblocks, each at its own place in a plane. Subblocks that overlap are
the tiles of a mosaic, and each tile is an image. Subblocks that abut are the chunks of one image.
"""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any
from xml.etree import ElementTree

import numpy as np
from numpy.typing import NDArray

from volproc.algorithms.boxes import Box
from volproc.algorithms.stitching.overlaps import overlapping_pairs
from volproc.errors import InputError
from volproc.storage.file_metadata import OpenOptions
from volproc.storage.reader import Reader
from volproc.storage.readers import acquisitions
from volproc.storage.readers.acquisitions import Plane
from volproc.storage.readers.five_axes import (
    FiveAxesReader,
    Header,
    channel_settings,
    coarser_level,
    colour_channels,
    positions_in,
)
from volproc.storage.readers.microscopes.czi_subblocks import Subblock, SubblockFile
from volproc.storage.readers.microscopes.libraries import using
from volproc.storage.stage_position import StagePosition

_OTHER_AXES = {"R": "rotation", "I": "illumination", "H": "phase", "V": "view", "B": "block"}
_DIMENSIONS = "Metadata/Information/Image/Dimensions"
_MICROMETERS_PER_METER = 1e6
_SMALLEST_TELLING_SIZE = 16  # pixels; the size of a smaller subblock is too coarse to tell its level


@dataclass(frozen=True)
class _Image:
    """The subblocks of a scene, or of one tile of it."""

    subblocks: list[Subblock]
    reduced: Sequence[Subblock] = ()  # those of its pyramid

    @cached_property
    def spans(self) -> dict[str, range]:
        """By Zeiss's letter, the indices that the image covers. They may begin anywhere."""
        spans = {}
        for axis in {"T", "Z"}.union(*(subblock.axes for subblock in self.subblocks)):
            parts = {subblock.span(axis) for subblock in self.subblocks}
            spans[axis] = range(min(part.start for part in parts), max(part.stop for part in parts))
        return spans

    @cached_property
    def channels(self) -> list[tuple[int, int]]:
        """For each channel of the volume, the file's channel and the colour in it."""
        kinds = {(subblock.span("C"), subblock.colours) for subblock in self.subblocks}
        return sorted({pair for span, colours in kinds for pair in itertools.product(span, range(colours))})

    @cached_property
    def levels(self) -> dict[int, dict[Plane, list[Subblock]]]:
        """By the factor of each whole level, the subblocks of each plane, with the file's own indices."""
        finest = _by_plane(self.subblocks)
        telling = [each for each in self.reduced if _longer_side(each) >= _SMALLEST_TELLING_SIZE]
        factors = sorted({round(_factor(subblock)) for subblock in telling} - {0, 1})
        by_factor = defaultdict(list)
        for subblock in self.reduced if factors else ():
            by_factor[min(factors, key=lambda factor: abs(np.log(_factor(subblock) / factor)))].append(
                subblock
            )
        levels = {1: finest} | {factor: _by_plane(by_factor[factor]) for factor in factors}
        return {factor: planes for factor, planes in levels.items() if planes.keys() >= finest.keys()}


@dataclass(frozen=True)
class _File:
    content: SubblockFile
    xml: ElementTree.Element
    images: dict[str, _Image]  # by name


def list_images(file: str) -> list[str]:
    """Return the name of each scene and the number of each tile, as SCENE/TILE if the file has both."""
    return list(_open(file).images)


def open_czi(file: str, image_name: str, options: OpenOptions) -> list[Reader]:
    """Return the levels of a scene or tile."""
    opened = _open(file)
    names = list(opened.images)
    name = names[acquisitions.choose_image(names, file, image_name)]
    path = f"{file}/{name}" if len(names) > 1 else file
    image = opened.images[name]
    with using("czifile", "czi", file):
        header = _header(image, opened.xml, path, options)

    levels: list[Reader] = [CziReader(path, file, name, 1, header, options)]
    for factor in list(image.levels)[1:]:
        plane = {axis: max(header.lengths[axis] // factor, 1) for axis in "yx"}
        level = CziReader(
            path, file, name, factor, replace(header, lengths={**header.lengths, **plane}), options
        )
        levels.append(coarser_level(levels[0], level, {"y": factor, "x": factor}, len(levels)))
    return levels


class CziReader(FiveAxesReader):
    """The level of an image that is smaller by `factor`. It is 0 where the scan left a gap."""

    def __init__(
        self, path: str, file: str, name: str, factor: int, header: Header, options: OpenOptions
    ) -> None:
        super().__init__(path, *header.interpreted(path, options), header.axes)
        self.stage_position = header.stage_position
        self._file = file
        self._name = name
        self._factor = factor

    def connect(self) -> None:
        """Do nothing, since all tiles share the open file."""

    def fill(self, handle: None, index: Box, out: NDArray[Any]) -> None:
        opened = _open(self._file)
        image = opened.images[self._name]
        origin = np.array([image.spans[axis].start for axis in "YX"])
        begin = np.array([part.start for part in index[3:]])
        end = begin + out.shape[3:]
        out[...] = 0
        for (time, channel, z), in_out in positions_in(index[:3]):
            file_channel, colour = image.channels[channel]
            plane = (image.spans["T"][time], file_channel, image.spans["Z"][z])
            if plane not in image.levels[self._factor]:
                raise acquisitions.missing_plane_error(self.location, (time, channel, z))
            for subblock in image.levels[self._factor][plane]:
                corner = (_corner(subblock) - origin) // self._factor
                low = np.maximum(begin, corner)
                high = np.minimum(end, corner + [subblock.stored_size(axis) for axis in "YX"])
                if (low >= high).any():
                    continue
                within = [at - subblock.span(axis).start for at, axis in zip(plane, "TCZ", strict=True)]
                pixels = opened.content.pixels(subblock)[(*within, *map(slice, low - corner, high - corner))]
                # ZEN's pyramids may hold a row or column less than their directory says.
                target = map(slice, low - begin, low - begin + pixels.shape[:2])
                out[(*in_out, *target)] = pixels[..., colour]


@acquisitions.cached_by_file
def _open(file: str) -> _File:
    with using("czifile", "czi", file) as czifile:
        content = SubblockFile(file, czifile)
        xml = ElementTree.fromstring(content.xml or "<ImageDocument/>")
        by_scene = defaultdict(list)
        for subblock in content.subblocks:
            by_scene[subblock.scene].append(subblock)
        scenes = {scene: _split_scene(by_scene[scene], file) for scene in sorted(by_scene)}
        if len(scenes) == 1:
            [tiles] = scenes.values()
            return _File(content, xml, {str(number): tile for number, tile in enumerate(tiles)})

        stated = {
            each.get("Index"): each.get("Name") for each in xml.iterfind(f"{_DIMENSIONS}/S/Scenes/Scene")
        }
        scene_names = acquisitions.usable_names([stated.get(str(scene)) for scene in scenes])
        images = {}
        for name, tiles in zip(scene_names, scenes.values(), strict=True):
            if len(tiles) == 1:
                images[name] = tiles[0]
            else:
                images |= {f"{name}/{number}": tile for number, tile in enumerate(tiles)}
        return _File(content, xml, images)


def _split_scene(subblocks: list[Subblock], file: str) -> list[_Image]:
    """Return the tiles of a scene, or the scene itself if it is one image."""
    reduced = [subblock for subblock in subblocks if subblock.is_reduced]
    finest = [subblock for subblock in subblocks if not subblock.is_reduced]
    if not finest:
        raise InputError(f"{file} stores a scene only at another scale than it states; export it in ZEN")
    finest.sort(key=lambda subblock: subblock.tile or 0)
    by_place = defaultdict(list)
    by_number = defaultdict(list)
    for subblock in finest:
        by_place[subblock.span("Y"), subblock.span("X")].append(subblock)
        by_number[subblock.tile].append(subblock)

    begin = np.array([[rows.start, columns.start] for rows, columns in by_place])
    end = np.array([[rows.stop, columns.stop] for rows, columns in by_place])
    is_filled = (end - begin).prod(1).sum() == (end.max(0) - begin.min(0)).prod()
    are_chunks = overlapping_pairs(begin, end, max_pairs=0) is not None and (is_filled or bool(reduced))
    most_in_a_plane = max(map(len, _by_plane(finest).values()))
    if are_chunks or most_in_a_plane == 1:
        return [_Image(finest, reduced)]
    # Some writers number the tiles of each plane anew, and some move a tile from one time point to the next.
    tiles_move = len(by_place) > most_in_a_plane and len(by_number) > 1
    return [_Image(tile) for tile in (by_number if tiles_move else by_place).values()]


def _by_plane(subblocks: Sequence[Subblock]) -> dict[Any, list[Subblock]]:
    planes = defaultdict(list)
    for subblock in subblocks:
        for plane in itertools.product(*map(subblock.span, "TCZ")):
            planes[plane].append(subblock)
    return dict(planes)


def _corner(subblock: Subblock) -> NDArray[Any]:
    return np.array([subblock.span(axis).start for axis in "YX"])


def _longer_side(subblock: Subblock) -> int:
    return max(map(subblock.stored_size, "YX"))


def _factor(subblock: Subblock) -> float:
    return max(len(subblock.span(axis)) for axis in "YX") / _longer_side(subblock)


def _header(image: _Image, xml: ElementTree.Element, path: str, options: OpenOptions) -> Header:
    spans = image.spans
    for axis in spans.keys() & _OTHER_AXES.keys():
        if len(spans[axis]) > 1:
            raise acquisitions.unnamed_axis_error(path, _OTHER_AXES[axis], len(spans[axis]))
    planes = image.levels[1]
    # A plane that lacks some of its subblocks is as good as missing.
    usual_count = max(map(len, planes.values()))
    present = [
        (spans["T"].index(time), channel, spans["Z"].index(z))
        for (time, file_channel, z), subblocks in planes.items()
        for channel, (stored_in, _) in enumerate(image.channels)
        if stored_in == file_channel and len(subblocks) == usual_count
    ]
    planned = {"t": len(spans["T"]), "c": len(image.channels), "z": len(spans["Z"])}
    lengths = acquisitions.whole_lengths(present, planned, path, options)

    steps = {"t": float(xml.findtext(f"{_DIMENSIONS}/T/Positions/Interval/Increment") or 0)}
    for axis in "zyx":
        meters = xml.findtext(f"Metadata/Scaling/Items/Distance[@Id='{axis.upper()}']/Value")
        steps[axis] = abs(float(meters or 0)) * _MICROMETERS_PER_METER
    return Header(
        lengths=lengths | {"y": len(spans["Y"]), "x": len(spans["X"])},
        dtype=np.result_type(*{subblock.dtype for subblock in image.subblocks}),
        steps=steps,
        chunks={axis.lower(): image.subblocks[0].stored_size(axis) for axis in "ZYX"},
        channels=_channels(image, xml),
        stage_position=StagePosition(spans["Z"].start, spans["Y"].start, spans["X"].start, unit=None),
    )


def _channels(image: _Image, xml: ElementTree.Element) -> list[dict[str, Any]]:
    stated = dict(enumerate(xml.iterfind(f"{_DIMENSIONS}/Channels/Channel")))
    displayed = dict(enumerate(xml.iterfind("Metadata/DisplaySetting/Channels/Channel")))
    unstated = ElementTree.Element("Channel")
    settings = []
    for channel, colours in Counter(channel for channel, _ in image.channels).items():
        description = stated.get(channel, unstated)
        display = displayed.get(channel, unstated)
        name = description.get("Name") or display.get("Name")
        argb = (display.findtext("Color") or description.findtext("Color") or "").strip("# ")
        if colours == 3:
            settings += colour_channels(name)
        else:
            settings.append(channel_settings(name, bytes.fromhex(argb[-6:]) if len(argb) >= 6 else None))
    return settings
