"""Opening an image whose OME-XML lists the file and page of each plane."""

from __future__ import annotations

import functools
import os
from collections.abc import Sequence
from functools import partial

import numpy as np

from volproc.errors import InputError
from volproc.storage.file_metadata import OpenOptions
from volproc.storage.fs import paths
from volproc.storage.reader import Reader
from volproc.storage.readers.acquisitions import stopped_warning
from volproc.storage.readers.tiff import micromanager
from volproc.storage.readers.tiff.ome_xml import OmeImage
from volproc.storage.readers.tiff.pages import TiffCache
from volproc.storage.readers.tiff.reader import PlaneLocation, TiffReader, append_level, axis_letters

# How many files of an OME-TIFF are checked before any work. The others are checked as they are read.
_MOST_CHECKED_FILES = 64


def open_ome_image(cache: TiffCache, image: OmeImage, path: str, options: OpenOptions) -> list[Reader]:
    """Return the levels of an image whose OME-XML lists the file and page of each plane."""
    planes, counts = _whole_planes(cache, image, path, options)
    _check_ome_files(cache, planes, path)
    first_file, first_page, _ = _locate_ome_plane(planes, 0, cache, 0)
    if first_page.shaped[2:4] != image.plane_shape:
        raise InputError(f"{path} states planes of {image.plane_shape}, but its pages are {first_page.shape}")

    files = list(dict.fromkeys(file for file, _ in planes))
    leading = {axis.upper(): counts[axis] for axis, planned in image.plane_counts.items() if planned > 1}
    levels: list[Reader] = []
    for level in range(1 + len(first_page.subifds or ())):  # coarser levels are a page's sub-pages
        locate_plane = partial(_locate_ome_plane, planes, level)
        _, keyframe, _ = locate_plane(cache, 0)
        axes = axis_letters("".join(leading) + keyframe.axes, path)
        shape = (*leading.values(), *keyframe.shape)
        reader = TiffReader(path, files, locate_plane, keyframe, shape, image.metadata(axes), options)
        if not append_level(levels, reader):
            break
    if image.stage_position is not None:
        levels[0].stage_position = image.stage_position.seen_by_camera(micromanager.camera_matrix(first_file))
    return levels


def _whole_planes(
    cache: TiffCache, image: OmeImage, path: str, options: OpenOptions
) -> tuple[list[tuple[str, int]], dict[str, int]]:
    """Return the file and page number of each plane, and the number of planes along t, c and z.

    If the acquisition was stopped, the time points from the first incomplete one on are left out.
    """
    page_of = image.listed_pages(path)

    @functools.cache
    def page_count(file: str) -> int:
        return cache(file).count_whole_pages() if paths.is_remote(file) or os.path.isfile(file) else 0

    def is_written(plane: int) -> bool:
        return plane in page_of and page_of[plane][1] < page_count(page_of[plane][0])

    counts = dict(image.plane_counts)
    numbers = np.arange(np.prod(list(counts.values()))).reshape(*counts.values())
    time_axis = list(counts).index("t")
    planned = counts["t"]
    whole = planned
    while planned > 1 and whole > 0 and not all(map(is_written, numbers.take(whole - 1, time_axis).flat)):
        whole -= 1
    if 0 < whole < planned:
        options.warnings.append(stopped_warning(path, whole, planned))
        counts["t"] = whole

    wanted = numbers.take(range(counts["t"]), time_axis).ravel().tolist()
    for plane in wanted:
        if plane not in page_of:
            raise InputError(
                f"{path} is incomplete: its OME-XML gives no page for plane {plane} of {numbers.size}"
            )
    return [page_of[plane] for plane in wanted], counts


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
