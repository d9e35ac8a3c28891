"""TIFF files as volumes: plain stacks, ImageJ hyperstacks and OME-TIFF."""

from __future__ import annotations

import itertools
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from volproc.algorithms.boxes import Box
from volproc.errors import InputError
from volproc.storage.file_metadata import (
    OTHER,
    UNNAMED,
    ArrayLayout,
    FileMetadata,
    OpenOptions,
    coarser,
    interpret,
    parsing,
)
from volproc.storage.fs import paths
from volproc.storage.reader import Reader, plane_chunk
from volproc.storage.readers.tiff import ome_xml, tags
from volproc.storage.readers.tiff.pages import Opener, Tiff, opener, segment_shape

T = TypeVar("T")
_AXES = {"T": "t", "C": "c", "S": "c", "E": "c", "Z": "z", "Y": "y", "X": "x"}
_CHECKED_FILES = 64  # of a set, before any work; the others are checked as they are read


@dataclass(frozen=True)
class _Series:
    """Pages that tifffile groups into one image. Several `numbers` are single pages, in a stack."""

    path: str
    numbers: Sequence[int]
    level: int

    def page(self, opened: Opener, plane: int) -> tuple[Tiff, Any, int | None]:
        tiff = opened(self.path)
        with tiff.parsing():
            number, plane = (self.numbers[plane], 0) if len(self.numbers) > 1 else (self.numbers[0], plane)
            series = tiff.parsed.series[number].levels[self.level]
            if series.dataoffset is None and series.kind == "uniform":
                # tifffile has compared only a few pages, and would decode the others like the first.
                tiff.parsed.pages.useframes = False
                return tiff, tiff.parsed.pages.get(series[plane].index, cache=True), None
            if series.dataoffset is None:
                return tiff, series[plane], None
            # ImageJ gives a stack over 4 GB one page, followed by the data of all.
            return tiff, series.keyframe, series.dataoffset + plane * series.keyframe.nbytes


@dataclass(frozen=True)
class _Listed:
    """Pages that OME-XML lists, each by its file and number."""

    planes: Sequence[tuple[str, int]]
    level: int

    def page(self, opened: Opener, plane: int) -> tuple[Tiff, Any, int | None]:
        path, number = self.planes[plane]
        tiff = opened(path)
        with tiff.parsing():
            tiff.parsed.pages.cache = True
            try:
                page = tiff.parsed.pages[number]
            except IndexError:
                raise InputError(f"{path} is truncated or damaged: it has no page {number}") from None
            return tiff, page.pages[self.level - 1] if self.level else page, None


class TiffReader(Reader):
    """An array whose leading axes count pages, and whose other axes are those of a page."""

    def __init__(
        self,
        path: str,
        pages: _Series | _Listed,
        key: Any,
        shape: Sequence[int],
        stated: FileMetadata,
        request: OpenOptions,
    ) -> None:
        self._pages, self._shaped, self.level = pages, key.shaped, pages.level
        # Axes of length 1 come and go in tifffile, so only the others are matched to a page's.
        long = [i for i, n in enumerate(shape) if n > 1]
        slots = [slot for slot, n in enumerate(key.shaped) if n > 1]
        self._leading, inner = long[: len(long) - len(slots)], long[len(long) - len(slots) :]
        if [shape[i] for i in inner] != [key.shaped[slot] for slot in slots]:
            raise InputError(f"{path} states the shape {tuple(shape)}, but its pages are {key.shape}")
        self._slots, self._shape = dict(zip(slots, inner, strict=True)), tuple(shape)
        piece: tuple[int, ...] = (1, *segment_shape(key), key.shaped[4])
        if not key.is_tiled and self._leading:
            piece = (1, 1, *plane_chunk(key.shaped[2:4], piece[2:4]), piece[4])
        sizes = {axis: piece[slot] for slot, axis in self._slots.items()}
        chunks = None if key.is_final else tuple(min(sizes.get(i, 1), n) for i, n in enumerate(shape))
        super().__init__(path, *interpret(ArrayLayout(self._shape, key.dtype, chunks), stated, request, path))

    def connect(self) -> Opener:
        return opener()

    def fetch(self, handle: Opener, index: Box) -> NDArray[Any]:
        window = tuple(index[self._slots[slot]] if slot in self._slots else slice(0, 1) for slot in range(5))
        planes = [0]
        for axis in self._leading:
            span = range(index[axis].start, index[axis].stop)
            planes = [plane * self._shape[axis] + at for plane, at in itertools.product(planes, span)]
        dtype = self.meta.dtype
        data = np.empty([len(planes), *(part.stop - part.start for part in window)], dtype)
        for plane, out in zip(planes, data, strict=True):
            tiff, page, offset = self._pages.page(handle, plane)
            if (page.keyframe.shaped, page.keyframe.dtype) != (self._shaped, dtype):
                raise InputError(
                    f"{tiff.path} has a page of {page.keyframe.shape} {page.keyframe.dtype}, "
                    f"which does not belong in a volume of {self.meta.shape} {dtype}"
                )
            tiff.window(page, window, out, offset)
        return data.reshape([part.stop - part.start for part in index])

    def files(self) -> list[str]:
        planes = self._pages.planes if isinstance(self._pages, _Listed) else [(self._pages.path, 0)]
        return list(dict.fromkeys(path for path, _ in planes))


def open_tiff(file: str, inner: str, request: OpenOptions) -> list[Reader]:
    """The levels of a TIFF, or of its image number `inner`. `alone` leaves out other files of its set."""
    path = f"{file}/{inner}" if inner else file
    opened = opener()
    alone = request.alone
    companion = ome_xml.is_companion(file)
    xml = ome_xml.read_xml(file) if companion else opened(file).parsed.pages.first.description
    if companion or (ome_xml.is_xml(str(xml)) and not (alone and "<BinaryOnly" in str(xml))):
        images = ome_xml.read_images(xml, file)
        # Each file of a set of positions describes all of them.
        own = [image for image in images if file in image.files()]
        image = _chosen(own if len(own) == 1 and not inner else images, file, inner)
        if not alone or image.files() == {file}:
            return _ome_levels(image, path, opened, request)
    return _plain_levels(opened, file, inner, path, request)


def _chosen(images: Sequence[T], file: str, inner: str) -> T:
    if not images:
        raise InputError(f"{file} holds no image")
    if inner and not (inner.isdecimal() and int(inner) < len(images)):
        raise InputError(f"{file} has no image {inner}: its images are numbered 0 to {len(images) - 1}")
    if not inner and len(images) > 1:
        raise InputError(f"{file} holds several images: 0 to {len(images) - 1}. Name one, as in {file}/0")
    return images[int(inner or 0)]


def _ome_levels(image: ome_xml.Image, path: str, opened: Opener, request: OpenOptions) -> list[Reader]:
    planes = image.planes(path)
    last = {file: plane for plane, (file, _) in sorted(enumerate(planes), key=lambda each: each[1])}
    for file in last:
        if not paths.is_remote(file) and not os.path.isfile(file):
            raise InputError(f"{path} has planes in {file}, which does not exist")
    for plane in list(last.values())[-_CHECKED_FILES:]:
        tiff, page, _ = _Listed(planes, 0).page(opened, plane)
        tiff.require_stored(page)
    first = _Listed(planes, 0).page(opened, 0)[1]
    if first.shaped[2:4] != image.plane:
        raise InputError(f"{path} states planes of {image.plane}, but its pages are {first.shape}")
    levels: list[Reader] = []
    for level in range(1 + len(first.subifds or ())):
        key = _Listed(planes, level).page(opened, 0)[1]
        sizes = [(axis, n) for axis, n in image.sizes.items() if n > 1]
        axes = _letters("".join(axis for axis, _ in sizes).upper() + key.axes, path)
        shape = (*(n for _, n in sizes), *key.shape)
        reader = TiffReader(path, _Listed(planes, level), key, shape, image.placement(axes), request)
        if not _added(levels, reader):
            break
    return levels


def _plain_levels(opened: Opener, file: str, inner: str, path: str, request: OpenOptions) -> list[Reader]:
    tiff = opened(file)
    with tiff.parsing():
        found = tiff.parsed.series
        # Thumbnails and slide labels are no images of their own.
        numbers = [
            number
            for number, series in enumerate(found)
            if number == 0
            or not (series.keyframe.is_reduced or series.name in ("Thumbnail", "Label", "Macro"))
        ]
        # A stack that was written page by page has a series for each.
        kinds = {(found[n].shape, found[n].dtype, len(found[n]), found[n].is_truncated) for n in numbers}
        stacked = len(numbers) > 1 and kinds == {(found[0].keyframe.shape, found[0].dtype, 1, False)}
        numbers = numbers if stacked and not inner else [_chosen(numbers, file, inner)]
        main = found[numbers[0]]
        unnamed = main.kind == "shaped" and "axes" not in tiff.parsed.shaped_metadata[numbers[0]]
    guessed = unnamed and main.axes.endswith("SYX")
    if guessed and request.axes is None and not request.block:
        request.warnings.append(
            f"{file} says that its {main.shape[-3]} planes are colours, as tifffile does unless told "
            f"otherwise, so they are read as channels. If they are slices, say so with "
            f"axes={'tczyx'[-main.ndim :]!r}"
        )
    lead = (len(numbers),) if len(numbers) > 1 else ()
    levels: list[Reader] = []
    for level, series in enumerate([main] if lead else main.levels):
        pages, key = _Series(file, numbers, level), series.keyframe
        count = math.prod((*lead, *series.shape)) // max(key.size, 1)
        if series.dataoffset is None and not lead and len(series) != count:
            raise InputError(f"{file} is truncated or damaged: it has {len(series)} of {count} pages")
        _, page, offset = pages.page(opened, count - 1)
        tiff.require_stored(page)
        tiff.require_size((offset or 0) + key.nbytes * key.is_final)
        axes = "Q" * len(lead) + (series.axes.replace("S", "Z") if guessed and request.block else series.axes)
        with parsing(file):
            stated = tags.stated_by(tiff.parsed, main.keyframe, _letters(axes, path))
        if not _added(levels, TiffReader(path, pages, key, (*lead, *series.shape), stated, request)):
            break
    return levels


def _letters(axes: str, path: str) -> str:
    # An unnamed axis after x is a pixel's only sample, and must not pass for z.
    letters = "".join(_AXES.get(axis, UNNAMED) for axis in axes).replace(f"x{UNNAMED}", f"x{OTHER}")
    if letters.count("c") > 1:
        raise InputError(f"{path} has both channels and colours ({axes}); save it with channels only")
    return letters


def _added(levels: list[Reader], reader: Reader) -> bool:
    """Add `reader` if it is the next level. TIFF states no voxel size for a level, so its shape places it."""
    if levels:
        fine, meta = levels[-1].meta, reader.meta
        if (meta.axes, meta.dtype) != (fine.axes, fine.dtype) or meta.shape[-1] >= fine.shape[-1]:
            return False
        reader.meta = replace(coarser(fine, meta), calibrated=fine.calibrated)
    levels.append(reader)
    return True
