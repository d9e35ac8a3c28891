"""Opening an image whose pages tifffile groups into a series, as it does for all but OME-TIFF."""

from __future__ import annotations

import itertools
import math
from bisect import bisect_right
from collections.abc import Sequence
from functools import partial
from typing import Any

from volproc.errors import InputError
from volproc.storage.axes import ORDER
from volproc.storage.file_metadata import OpenOptions, parsing
from volproc.storage.reader import Reader
from volproc.storage.readers.tiff import makers, tags
from volproc.storage.readers.tiff.damage import collecting_damage
from volproc.storage.readers.tiff.pages import Tiff, TiffCache
from volproc.storage.readers.tiff.reader import PlaneLocation, TiffReader, append_level, axis_letters

_SIDE_PICTURES = ("Thumbnail", "Label", "Macro")  # what slide scanners store beside the image
# Axes that tifffile has a name for, and volproc has none.
_OTHER_AXES = {"A": "angle", "P": "phase or position", "R": "tile", "H": "lifetime", "M": "mosaic"}


def images_in(tiff: Tiff, *, joined: bool) -> list[list[int]]:
    """Return the numbers of the series of each image.

    A stack that was appended to has a series for each page or slab. With `joined`, those are one image.
    """
    with tiff.parsing():
        numbers = _image_series(tiff.parsed.series)
        parts = [tiff.parsed.series[number] for number in numbers]
        if joined and len(parts) > 1 and (_are_pages(parts) or _are_slabs(tiff, parts, numbers)):
            return [numbers]
    return [[number] for number in numbers]


def open_series(
    cache: TiffCache, file: str, numbers: list[int], path: str, options: OpenOptions
) -> list[Reader]:
    """Return the levels of the image in the series with these `numbers`."""
    tiff = cache(file)
    with tiff.parsing():
        finest = tiff.parsed.series[numbers[0]]
        plane_counts = [_plane_count(tiff.parsed.series[number]) for number in numbers]
        has_guessed_axes = finest.kind == "shaped" and "axes" not in tiff.parsed.shaped_metadata[numbers[0]]
    has_guessed_colours = has_guessed_axes and finest.axes.endswith("SYX")
    if has_guessed_colours and options.axes is None and not options.is_block:
        options.warnings.append(
            f"{file} says that its {finest.shape[-3]} planes are colours, as tifffile does unless told "
            f"otherwise, so they are read as channels. If they are slices, say so with "
            f"axes={ORDER[-finest.ndim :]!r}"
        )

    for axis, length in zip(finest.axes, finest.shape, strict=True):
        if axis in _OTHER_AXES and length > 1:
            refuse_unknown_axis(path, f"{length} steps along the axis {_OTHER_AXES[axis]}", options)

    is_stack_of_series = len(numbers) > 1
    are_slabs = is_stack_of_series and plane_counts[0] > 1
    if are_slabs:
        options.warnings.append(
            f"{file} was written in {len(numbers)} parts, which are read as one stack; {file}/0 is the first"
        )
    first_planes = [0, *itertools.accumulate(plane_counts[:-1])]
    with parsing(file):
        is_offset = tags.has_offset_values(tiff.parsed, finest.keyframe, file, options)
    levels: list[Reader] = []
    for level, series in enumerate([finest] if is_stack_of_series else finest.levels):
        keyframe = series.keyframe
        shape = tuple(series.shape)
        axes = series.axes
        if has_guessed_colours and options.is_block:
            axes = axes.replace("S", "Z")
        if are_slabs:
            shape = (sum(tiff.parsed.series[number].shape[0] for number in numbers), *shape[1:])
        elif is_stack_of_series:
            shape = (len(numbers), *shape)
            axes = "Q" + axes

        plane_count = math.prod(shape) // max(keyframe.size, 1)
        needs_all_pages = series.dataoffset is None and not is_stack_of_series
        if needs_all_pages and len(series) != plane_count:
            raise InputError(f"{file} is truncated or damaged: it has {len(series)} of {plane_count} pages")
        locate_plane = partial(_locate_series_plane, file, numbers, first_planes, level)
        _, last_page, last_offset = locate_plane(cache, plane_count - 1)
        tiff.check_readable(last_page)
        raw_bytes = keyframe.nbytes if keyframe.is_final else 0
        tiff.check_size((last_offset or 0) + raw_bytes)

        with parsing(file), collecting_damage([]):
            stated = tags.read_metadata(tiff.parsed, finest.keyframe, axis_letters(axes, path), file, options)
            stage_position = makers.stage_position(tiff.parsed)
        if is_offset:
            stated = tags.with_signed_windows(stated)
        reader = TiffReader(path, [file], locate_plane, keyframe, shape, stated, options, is_offset=is_offset)
        reader.stage_position = stage_position
        if not append_level(levels, reader):
            break
    return levels


def refuse_unknown_axis(path: str, axis: str, options: OpenOptions) -> None:
    """Raise for an axis that volproc has no name for, unless the user has named the axes."""
    if options.axes is None and options.conventions.corrects(f"that {path} has {axis}"):
        raise InputError(
            f"{path} has {axis}, and volproc knows only time, channels, z, y and x; save each step as an "
            "image of its own, or say with axes= what the steps are to count as"
        )


def _image_series(all_series: Sequence[Any]) -> list[int]:
    """Return the numbers of the series that are images, and no thumbnails or the like."""
    numbers = []
    for number, series in enumerate(all_series):
        if number == 0 or not (series.keyframe.is_reduced or series.name in _SIDE_PICTURES):
            numbers.append(number)
    return numbers


def _plane_count(series: Any) -> int:
    return math.prod(series.shape) // max(series.keyframe.size, 1)


def _are_pages(parts: Sequence[Any]) -> bool:
    """Return whether each series is one page of the same stack."""
    first = parts[0]
    return all(
        len(part) == 1
        and not part.is_truncated
        and (part.shape, part.dtype) == (first.keyframe.shape, first.dtype)
        for part in parts
    )


def _are_slabs(tiff: Tiff, parts: Sequence[Any], numbers: Sequence[int]) -> bool:
    """Return whether tifffile wrote the series as equal slabs of one stack. The last of many may be thinner.

    Series that have names, levels or descriptions of their own are separate images.
    """
    first, last = parts[0], parts[-1]
    if any(part.kind != "shaped" or part.name or len(part.levels) > 1 for part in parts):
        return False
    stated = [{**tiff.parsed.shaped_metadata[number], "shape": None} for number in numbers]
    kinds = {(part.shape[1:], part.dtype, part.keyframe.shape) for part in parts}
    is_stack = first.ndim > first.keyframe.ndim and first.axes[0] in "QZT"
    ends_thinner = len(parts) > 2 and last.shape[0] < first.shape[0]
    depths = {part.shape[0] for part in (parts[:-1] if ends_thinner else parts)}
    return is_stack and len(kinds) == len(depths) == 1 and all(each == stated[0] for each in stated)


def _locate_series_plane(
    file: str,
    series_numbers: Sequence[int],
    first_planes: Sequence[int],
    level: int,
    cache: TiffCache,
    plane: int,
) -> PlaneLocation:
    """Return where a plane of `level` is. `first_planes` has the plane with which each series begins."""
    part = bisect_right(first_planes, plane) - 1
    number = series_numbers[part]
    plane -= first_planes[part]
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
