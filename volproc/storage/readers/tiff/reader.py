"""Reading boxes from an image whose planes are the pages of one or more TIFF files."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from volproc.algorithms.boxes import Box, shape_of
from volproc.errors import InputError
from volproc.storage.axes import OTHER, UNNAMED
from volproc.storage.file_metadata import ArrayLayout, FileMetadata, OpenOptions, coarser, interpret
from volproc.storage.reader import Reader
from volproc.storage.readers.chunk_grid import plane_chunk
from volproc.storage.readers.tiff.pages import Tiff, TiffCache, new_tiff_cache, segment_shape

# Where a plane is: its file, its page, and the `offset` for `Tiff.window`, which is usually None.
PlaneLocation = tuple[Tiff, Any, int | None]

# tifffile's names for axes. S is a pixel's samples (its colours), E is wavelengths, and Q is unknown.
_LETTERS = {"T": "t", "C": "c", "S": "c", "E": "c", "Z": "z", "Y": "y", "X": "x"}


class TiffReader(Reader):
    """One level of a TIFF image. Its leading axes count planes, and its other axes are those of a page.

    Parameters
    ----------
    path
        The path of the image.
    files
        The files that hold its pages.
    locate_plane
        Returns where a plane is, given its number in C order. It is pickled with the reader.
    keyframe
        A page with the shape and type of all pages.
    shape, stated, options
        The stored shape of the whole level, and the other arguments for `interpret`.
    is_offset
        Whether the pages hold int16 as uint16, with 32768 added, as ImageJ saves it.
    """

    def __init__(
        self,
        path: str,
        files: list[str],
        locate_plane: Callable[[TiffCache, int], PlaneLocation],
        keyframe: Any,
        shape: tuple[int, ...],
        stated: FileMetadata,
        options: OpenOptions,
        *,
        is_offset: bool = False,
    ) -> None:
        self._files = files
        self._locate_plane = locate_plane
        self._shape = shape
        self._page_shape = keyframe.shaped
        self._page_dtype = keyframe.dtype
        self._is_offset = is_offset

        # Axes of length 1 come and go in tifffile, so only the longer ones are matched to those of a page.
        long_axes = [axis for axis, length in enumerate(shape) if length > 1]
        long_page_axes = [axis for axis, length in enumerate(keyframe.shaped) if length > 1]
        leading_count = len(long_axes) - len(long_page_axes)
        self._leading_axes = long_axes[:leading_count]
        inner_axes = long_axes[leading_count:]
        if [shape[axis] for axis in inner_axes] != [keyframe.shaped[axis] for axis in long_page_axes]:
            raise InputError(f"{path} states the shape {shape}, but its pages are {keyframe.shape}")
        self._axis_of_page_axis = dict(zip(long_page_axes, inner_axes, strict=True))

        layout = ArrayLayout(
            shape, np.dtype("int16") if is_offset else keyframe.dtype, self._chunks(keyframe)
        )
        meta, stored_axes = interpret(layout, stated, options, path)
        super().__init__(path, meta, stored_axes)

    def connect(self) -> TiffCache:
        return new_tiff_cache()

    def fetch(self, handle: TiffCache, index: Box) -> NDArray[Any]:
        page_slices = [slice(0, 1)] * len(self._page_shape)
        for page_axis, axis in self._axis_of_page_axis.items():
            page_slices[page_axis] = index[axis]
        window = tuple(page_slices)

        planes = self._plane_numbers(index)
        dtype = self._page_dtype
        data = np.empty((len(planes), *shape_of(window)), dtype)
        for plane, out in zip(planes, data, strict=True):
            tiff, page, offset = self._locate_plane(handle, plane)
            if page.keyframe.shaped != self._page_shape or page.keyframe.dtype != dtype:
                raise InputError(
                    f"{tiff.path} has a page of {page.keyframe.shape} {page.keyframe.dtype}, "
                    f"which does not belong in a volume of {self.meta.shape} {dtype}"
                )
            tiff.window(page, window, out, offset)
        if self._is_offset:
            data = (data ^ 0x8000).view("int16")
        return data.reshape(shape_of(index))

    def files(self) -> list[str]:
        return self._files

    def _plane_numbers(self, index: Box) -> list[int]:
        """Return the numbers of the planes that `index` touches, in C order."""
        planes = [0]
        for axis in self._leading_axes:
            positions = range(index[axis].start, index[axis].stop)
            planes = [plane * self._shape[axis] + position for plane in planes for position in positions]
        return planes

    def _chunks(self, keyframe: Any) -> tuple[int, ...] | None:
        """Return the shape that is best read at once, or None for raw data, where any box is cheap."""
        if keyframe.is_final:
            return None
        depth, height, width = segment_shape(keyframe)
        if self._leading_axes and not keyframe.is_tiled:
            height, width = plane_chunk(keyframe.shaped[2:4], (height, width))
        page_chunk = (1, depth, height, width, keyframe.shaped[4])
        chunks = [1] * len(self._shape)
        for page_axis, axis in self._axis_of_page_axis.items():
            chunks[axis] = page_chunk[page_axis]
        return tuple(map(min, chunks, self._shape))


def axis_letters(tifffile_axes: str, path: str) -> str:
    """Return tifffile's axes, such as "ZYXS", as those of `FileMetadata`."""
    letters = "".join(_LETTERS.get(axis, UNNAMED) for axis in tifffile_axes)
    # An unnamed axis after x is a pixel's only sample, and must not pass for z.
    letters = letters.replace(f"x{UNNAMED}", f"x{OTHER}")
    if letters.count("c") > 1:
        raise InputError(
            f"{path} has both channels and colours ({tifffile_axes}); save it with channels only"
        )
    return letters


def append_level(levels: list[Reader], reader: Reader) -> bool:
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
