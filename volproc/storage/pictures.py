"""Formats with no metadata to speak of: PNG, JPEG and BMP pictures, and numpy's files."""

from __future__ import annotations

import os
from typing import Any

import numpy as np
from numpy.typing import NDArray

from volproc.errors import InputError
from volproc.storage.reader import Reader
from volproc.storage.remote import open_file
from volproc.storage.source import Index
from volproc.storage.stated import Grain, Request, Stated, interpret
from volproc.storage.tensors import explained


class PictureReader(Reader):
    """A picture, which is decoded whole."""

    def __init__(self, path: str, request: Request) -> None:
        data = _decoded(path)
        grain = Grain(data.shape, data.dtype, data.shape)
        super().__init__(path, *interpret(grain, Stated("yxc"[: data.ndim]), request, path))
        self._handle = data

    def connect(self) -> NDArray[Any]:
        data = _decoded(self.location)
        self.require_shape(data.shape, data.dtype)
        return data

    def fetch(self, handle: Any, index: Index) -> NDArray[Any]:
        return np.array(handle[index])


class NumpyReader(Reader):
    """A `.npy` file. It is mapped anew for each read, so that its pages do not count as ours for long."""

    def __init__(self, path: str, request: Request) -> None:
        try:
            array = np.load(path, mmap_mode="r")
        except (OSError, ValueError, EOFError) as error:
            raise InputError(f"cannot read {path}, which may be truncated: {error}") from None
        super().__init__(path, *interpret(Grain(array.shape, array.dtype), Stated(), request, path))

    def connect(self) -> str:
        return self.location

    def fetch(self, handle: str, index: Index) -> NDArray[Any]:
        array = np.load(handle, mmap_mode="r")
        self.require_shape(array.shape, array.dtype)
        return np.array(array[index])


def _decoded(path: str) -> NDArray[Any]:
    import imagecodecs
    from PIL import Image

    try:
        with open_file(path) as file, Image.open(file) as picture:
            # Pillow cuts 16-bit colour down to 8 bits; imagecodecs would turn a palette's ids into colours.
            if picture.format == "PNG" and picture.mode in ("RGB", "RGBA"):
                file.seek(0, os.SEEK_SET)
                return imagecodecs.png_decode(file.read())
            return np.asarray(picture)
    except (OSError, ValueError, RuntimeError, SyntaxError, Image.DecompressionBombError) as error:
        raise explained(error, "read", path) from None
