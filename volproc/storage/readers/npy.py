"""Reading numpy's `.npy` files."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from volproc.algorithms.boxes import Box
from volproc.errors import InputError
from volproc.storage.file_metadata import ArrayLayout, FileMetadata, OpenOptions, interpret
from volproc.storage.reader import Reader


def open_npy(file: str, image_name: str, options: OpenOptions) -> list[Reader]:
    """Return the only level of a `.npy` file."""
    try:
        array = np.load(file, mmap_mode="r")
    except (OSError, ValueError, EOFError) as error:
        raise InputError(f"cannot read {file}, which may be truncated: {error}") from None
    layout = ArrayLayout(array.shape, array.dtype)
    stated = FileMetadata()  # the format names no axes, and has no voxel size
    meta, stored_axes = interpret(layout, stated, options, file)
    return [NumpyReader(file, meta, stored_axes)]


class NumpyReader(Reader):
    """A `.npy` file. It is mapped anew for each read, or the pages read would count as a worker's memory."""

    def connect(self) -> str:
        return self.location

    def fetch(self, handle: str, index: Box) -> NDArray[Any]:
        array = np.load(handle, mmap_mode="r")
        self.check_unchanged(array.shape, array.dtype)
        return np.array(array[index])
