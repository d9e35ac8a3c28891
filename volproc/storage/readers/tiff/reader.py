"""Reading boxes from an image whose planes are the pages of one or more TIFF files."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from volproc.algorithms.boxes import Box, shape_of
from volproc.errors import InputError
from volproc.storage.file_metadata import ArrayLayout, FileMetadata, OpenOptions, interpret
from volproc.storage.reader import Reader
from volproc.storage.readers.chunk_grid import plane_chunk
from volproc.storage.readers.tiff.pages import Tiff, TiffCache, new_tiff_cache, segment_shape

# Where a plane is: its file, its page, and the `offset` for `Tiff.window`, which is usually None.
PlaneLocation = tuple[Tiff, Any, int | None]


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
    ) -> None:
        self._files = files
        self._locate_plane = locate_plane
        self._shape = shape
        self._page_shape = keyframe.shaped

        # Axes of length 1 come and go in tifffile, so only the longer ones are matched to those of a page.
        long_axes = [axis for axis, length in enumerate(shape) if length > 1]
        long_page_axes = [axis for axis, length in enumerate(keyframe.shaped) if length > 1]
        leading_count = len(long_axes) - len(long_page_axes)
        self._leading_axes = long_axes[:leading_count]
        inner_axes = long_axes[leading_count:]
        if [shape[axis] for axis in inner_axes] != [keyframe.shaped[axis] for axis in long_page_axes]:
            raise InputError(f"{path} states the shape {shape}, but its pages are {keyframe.shape}")
        self._axis_of_page_axis = dict(zip(long_page_axes, inner_axes, strict=True))

        layout = ArrayLayout(shape, keyframe.dtype, self._chunks(keyframe))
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
        dtype = self.meta.dtype
        data = np.empty((len(planes), *shape_of(window)), dtype)
        for plane, out in zip(planes, data, strict=True):
            tiff, page, offset = self._locate_plane(handle, plane)
            if page.keyframe.shaped != self._page_shape or page.keyframe.dtype != dtype:
                raise InputError(
                    f"{tiff.path} has a page of {page.keyframe.shape} {page.keyframe.dtype}, "
                    f"which does not belong in a volume of {self.meta.shape} {dtype}"
                )
            tiff.window(page, window, out, offset)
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
