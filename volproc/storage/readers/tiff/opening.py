"""Opening a TIFF: choosing its image, and finding the levels and the page of each plane."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from volproc.errors import InputError
from volproc.storage.axes import ORDER, OTHER, UNNAMED
from volproc.storage.file_metadata import OpenOptions, coarser, parsing
from volproc.storage.fs import paths
from volproc.storage.reader import Reader
from volproc.storage.readers.tiff import ome_xml, tags
from volproc.storage.readers.tiff.ome_xml import OmeImage
from volproc.storage.readers.tiff.pages import TiffCache, new_tiff_cache
from volproc.storage.readers.tiff.reader import PlaneLocation, TiffReader

T = TypeVar("T")

# tifffile's names for axes. S is a pixel's samples (its colours), E is wavelengths, and Q is unknown.
_LETTERS = {"T": "t", "C": "c", "S": "c", "E": "c", "Z": "z", "Y": "y", "X": "x"}
_SIDE_PICTURES = ("Thumbnail", "Label", "Macro")  # what slide scanners store beside the image
# How many files of an OME-TIFF are checked before any work. The others are checked as they are read.
_MOST_CHECKED_FILES = 64


def open_tiff(file: str, image_name: str, options: OpenOptions) -> list[Reader]:
    """Return the levels of the image in a TIFF or an OME companion file. `image_name` is a number, or ""."""
    path = f"{file}/{image_name}" if image_name else file
    cache = new_tiff_cache()
    image = _find_ome_image(cache, file, image_name, options)
    if image is not None:
        return _open_ome_image(cache, image, path, options)
    return _open_series(cache, file, image_name, path, options)


def list_images(file: str) -> list[str]:
    """Return the number of each image, unless the file opens as one image."""
    cache = new_tiff_cache()
    images = _ome_images(cache, file, OpenOptions())
    if images is not None:
        count = 0 if _own_image(images, file) else len(images)
    else:
        tiff = cache(file)
        with tiff.parsing():
            numbers = _image_series(tiff.parsed.series)
            count = 0 if _are_one_stack(tiff.parsed.series, numbers) else len(numbers)
    return [str(number) for number in range(count)]


def _find_ome_image(cache: TiffCache, file: str, image_name: str, options: OpenOptions) -> OmeImage | None:
    """Return the image that the file's OME-XML describes, or None if it is to be read as a plain TIFF."""
    images = _ome_images(cache, file, options)
    if images is None:
        return None
    image = None if image_name else _own_image(images, file)
    if image is None:
        image = _choose_image(images, file, image_name)
    if options.alone and image.files() != {file}:
        return None
    return image


def _ome_images(cache: TiffCache, file: str, options: OpenOptions) -> list[OmeImage] | None:
    """Return all images that the file's OME-XML describes, or None if it has no such XML."""
    if ome_xml.is_companion(file):
        xml = ome_xml.read_xml(file)
    else:
        xml = cache(file).parsed.pages.first.description
        if not ome_xml.is_xml(xml):
            return None
        if options.alone and "<BinaryOnly" in xml:  # the XML only points to another file
            return None
    return ome_xml.read_images(xml, file)


def _own_image(images: list[OmeImage], file: str) -> OmeImage | None:
    """Return the image that has planes in `file`, if only one has.

    Where each stage position has a file of its own, each file describes the images of all of them.
    """
    own_images = [image for image in images if file in image.files()]
    return own_images[0] if len(own_images) == 1 else None


def _choose_image(images: Sequence[T], file: str, image_name: str) -> T:
    """Return the image whose number is `image_name`, or the only image if that is empty."""
    if not images:
        raise InputError(f"{file} holds no image")
    last = len(images) - 1
    if not image_name:
        if len(images) > 1:
            raise InputError(f"{file} holds several images: 0 to {last}. Name one, as in {file}/0")
        return images[0]
    if not image_name.isdecimal() or int(image_name) > last:
        raise InputError(f"{file} has no image {image_name}: its images are numbered 0 to {last}")
    return images[int(image_name)]


def _open_ome_image(cache: TiffCache, image: OmeImage, path: str, options: OpenOptions) -> list[Reader]:
    """Return the levels of an image whose OME-XML lists the file and page of each plane."""
    planes = image.planes(path)
    _check_ome_files(cache, planes, path)
    _, first_page, _ = _locate_ome_plane(planes, 0, cache, 0)
    if first_page.shaped[2:4] != image.plane_shape:
        raise InputError(f"{path} states planes of {image.plane_shape}, but its pages are {first_page.shape}")

    files = list(dict.fromkeys(file for file, _ in planes))
    leading = {axis.upper(): count for axis, count in image.plane_counts.items() if count > 1}
    levels: list[Reader] = []
    for level in range(1 + len(first_page.subifds or ())):  # coarser levels are a page's sub-pages
        locate_plane = partial(_locate_ome_plane, planes, level)
        _, keyframe, _ = locate_plane(cache, 0)
        axes = _axis_letters("".join(leading) + keyframe.axes, path)
        shape = (*leading.values(), *keyframe.shape)
        reader = TiffReader(path, files, locate_plane, keyframe, shape, image.metadata(axes), options)
        if not _append_level(levels, reader):
            break
    return levels


def _check_ome_files(cache: TiffCache, planes: list[tuple[str, int]], path: str) -> None:
    """Raise if a file of the image is missing, or has lost its last page."""
    last_page_of = dict(sorted(planes))  # the highest page number of each file comes last, and so stays
    for file in last_page_of:
        if not paths.is_remote(file) and not os.path.isfile(file):
            raise InputError(f"{path} has planes in {file}, which does not exist")
    last_pages = list(last_page_of.items())[-_MOST_CHECKED_FILES:]
    for number in range(len(last_pages)):
        tiff, page, _ = _locate_ome_plane(last_pages, 0, cache, number)
        tiff.check_readable(page)


def _locate_ome_plane(
    planes: Sequence[tuple[str, int]], level: int, cache: TiffCache, plane: int
) -> PlaneLocation:
    """Return where a plane of `level` is. `planes` holds the file and the page number of each plane."""
    file, number = planes[plane]
    tiff = cache(file)
    with tiff.parsing():
        tiff.parsed.pages.cache = True
        try:
            page = tiff.parsed.pages[number]
        except IndexError:
            raise InputError(f"{file} is truncated or damaged: it has no page {number}") from None
        if level > 0:
            page = page.pages[level - 1]
    return tiff, page, None


def _open_series(
    cache: TiffCache, file: str, image_name: str, path: str, options: OpenOptions
) -> list[Reader]:
    """Return the levels of an image whose pages tifffile groups, as it does for all but OME-TIFF."""
    tiff = cache(file)
    with tiff.parsing():
        numbers = _choose_series(tiff.parsed.series, file, image_name)
        finest = tiff.parsed.series[numbers[0]]
        has_guessed_axes = finest.kind == "shaped" and "axes" not in tiff.parsed.shaped_metadata[numbers[0]]
    has_guessed_colours = has_guessed_axes and finest.axes.endswith("SYX")
    if has_guessed_colours and options.axes is None and not options.is_block:
        options.warnings.append(
            f"{file} says that its {finest.shape[-3]} planes are colours, as tifffile does unless told "
            f"otherwise, so they are read as channels. If they are slices, say so with "
            f"axes={ORDER[-finest.ndim :]!r}"
        )

    is_stack_of_series = len(numbers) > 1
    levels: list[Reader] = []
    for level, series in enumerate([finest] if is_stack_of_series else finest.levels):
        keyframe = series.keyframe
        shape = tuple(series.shape)
        axes = series.axes
        if has_guessed_colours and options.is_block:
            axes = axes.replace("S", "Z")
        if is_stack_of_series:
            shape = (len(numbers), *shape)
            axes = "Q" + axes

        plane_count = math.prod(shape) // max(keyframe.size, 1)
        needs_all_pages = series.dataoffset is None and not is_stack_of_series
        if needs_all_pages and len(series) != plane_count:
            raise InputError(f"{file} is truncated or damaged: it has {len(series)} of {plane_count} pages")
        locate_plane = partial(_locate_series_plane, file, numbers, level)
        _, last_page, last_offset = locate_plane(cache, plane_count - 1)
        tiff.check_readable(last_page)
        raw_bytes = keyframe.nbytes if keyframe.is_final else 0
        tiff.check_size((last_offset or 0) + raw_bytes)

        with parsing(file):
            stated = tags.read_metadata(tiff.parsed, finest.keyframe, _axis_letters(axes, path))
        reader = TiffReader(path, [file], locate_plane, keyframe, shape, stated, options)
        if not _append_level(levels, reader):
            break
    return levels


def _choose_series(all_series: Sequence[Any], file: str, image_name: str) -> list[int]:
    """Return the number of the series to read, or of several if each is one page of the same stack."""
    numbers = _image_series(all_series)
    if not image_name and _are_one_stack(all_series, numbers):
        return numbers
    return [_choose_image(numbers, file, image_name)]


def _image_series(all_series: Sequence[Any]) -> list[int]:
    """Return the numbers of the series that are images, and no thumbnails or the like."""
    numbers = []
    for number, series in enumerate(all_series):
        if number == 0 or not (series.keyframe.is_reduced or series.name in _SIDE_PICTURES):
            numbers.append(number)
    return numbers


def _are_one_stack(all_series: Sequence[Any], numbers: list[int]) -> bool:
    """Return whether the series are a stack that was written page by page, and has a series for each."""

    def is_page_like_the_first(series: Any) -> bool:
        is_one_page = len(series) == 1 and not series.is_truncated
        first = all_series[0]
        return is_one_page and series.shape == first.keyframe.shape and series.dtype == first.dtype

    return len(numbers) > 1 and all(is_page_like_the_first(all_series[n]) for n in numbers)


def _locate_series_plane(
    file: str, series_numbers: Sequence[int], level: int, cache: TiffCache, plane: int
) -> PlaneLocation:
    """Return where a plane of `level` is. If there are several series, each of them is one plane."""
    if len(series_numbers) > 1:
        number = series_numbers[plane]
        plane = 0
    else:
        number = series_numbers[0]
    tiff = cache(file)
    with tiff.parsing():
        series = tiff.parsed.series[number].levels[level]
        if series.dataoffset is not None:
            # The planes are raw and follow each other. They may have no pages of their own: ImageJ gives a
            # stack over 4 GB a single page, followed by the data of all planes.
            return tiff, series.keyframe, series.dataoffset + plane * series.keyframe.nbytes
        if series.kind == "uniform":
            # tifffile has compared only a few pages, and would decode the others like the first.
            tiff.parsed.pages.useframes = False
            return tiff, tiff.parsed.pages.get(series[plane].index, cache=True), None
        return tiff, series[plane], None


def _axis_letters(tifffile_axes: str, path: str) -> str:
    """Return tifffile's axes, such as "ZYXS", as those of `FileMetadata`."""
    letters = "".join(_LETTERS.get(axis, UNNAMED) for axis in tifffile_axes)
    # An unnamed axis after x is a pixel's only sample, and must not pass for z.
    letters = letters.replace(f"x{UNNAMED}", f"x{OTHER}")
    if letters.count("c") > 1:
        raise InputError(
            f"{path} has both channels and colours ({tifffile_axes}); save it with channels only"
        )
    return letters


def _append_level(levels: list[Reader], reader: Reader) -> bool:
    """Append `reader` to `levels` and return True, unless it is no coarser copy of the last level."""
    if levels:
        finer = levels[-1].meta
        meta = reader.meta
        if meta.axes != finer.axes or meta.dtype != finer.dtype or meta.shape[-1] >= finer.shape[-1]:
            return False
        # TIFF states no voxel size for a coarser level, so it follows from the shapes.
        reader.meta = replace(coarser(finer, meta), calibrated=finer.calibrated)
    reader.level = len(levels)
    levels.append(reader)
    return True
