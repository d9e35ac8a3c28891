"""Formats with no metadata to speak of: PNG, JPEG and BMP pictures, and numpy's files."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from volproc.algorithms.boxes import Box
from volproc.errors import InputError
from volproc.storage.file_metadata import ArrayLayout, FileMetadata, OpenOptions, interpret
from volproc.storage.fs.kvstore import translate_error
from volproc.storage.fs.remote_file import open_file
from volproc.storage.reader import Reader

_PNG_DEPTH = 24  # the byte that holds the bits of a sample


class PictureReader(Reader):
    """A picture. It is decoded whole, on the first read."""

    def __init__(self, path: str, request: OpenOptions) -> None:
        from PIL import ImageMode

        with _opened(path) as (file, picture):
            mode = ImageMode.getmode(picture.mode)
            shape = (picture.height, picture.width, len(mode.bands))[: 2 + (len(mode.bands) > 1)]
            file.seek(_PNG_DEPTH)
            # Pillow would cut 16-bit colour down to 8 bits.
            self._deep = picture.format == "PNG" and len(shape) == 3 and file.read(1)[0] == 16
        grain = ArrayLayout(shape, np.dtype("uint16" if self._deep else mode.typestr), shape)
        super().__init__(path, *interpret(grain, FileMetadata("yxc"[: len(shape)]), request, path))

    def connect(self) -> NDArray[Any]:
        with _opened(self.location) as (file, picture):
            if self._deep:
                import imagecodecs

                file.seek(0)
                data = imagecodecs.png_decode(file.read())
            else:
                data = np.asarray(picture)
        self.require_shape(data.shape, data.dtype)
        return data

    def fetch(self, handle: Any, index: Box) -> NDArray[Any]:
        return np.array(handle[index])


class NumpyReader(Reader):
    """A `.npy` file. It is mapped anew for each read, so that its pages do not count as ours for long."""

    def __init__(self, path: str, request: OpenOptions) -> None:
        try:
            array = np.load(path, mmap_mode="r")
        except (OSError, ValueError, EOFError) as error:
            raise InputError(f"cannot read {path}, which may be truncated: {error}") from None
        super().__init__(
            path, *interpret(ArrayLayout(array.shape, array.dtype), FileMetadata(), request, path)
        )

    def connect(self) -> str:
        return self.location

    def fetch(self, handle: str, index: Box) -> NDArray[Any]:
        array = np.load(handle, mmap_mode="r")
        self.require_shape(array.shape, array.dtype)
        return np.array(array[index])


@contextmanager
def _opened(path: str) -> Iterator[tuple[IO[bytes], Any]]:
    from PIL import Image

    try:
        with open_file(path) as file, Image.open(file) as picture:
            yield file, picture
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise translate_error(error, "read", path) from None
