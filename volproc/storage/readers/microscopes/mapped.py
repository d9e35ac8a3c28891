"""Reading uncompressed voxels from the place in a file that the format's library has found."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from volproc.algorithms.boxes import Box
from volproc.errors import InputError
from volproc.storage.file_metadata import OpenOptions
from volproc.storage.readers.five_axes import FiveAxesReader, Header


@dataclass(frozen=True)
class Placement:
    """Where the voxels lie in a file, in bytes."""

    file: str
    channel_starts: Sequence[int]  # of each channel's first voxel
    strides: Mapping[str, int]  # along t, z, y and x

    def end(self, header: Header) -> int:
        """Return the byte after the last voxel."""
        to_last = sum((header.lengths.get(axis, 1) - 1) * stride for axis, stride in self.strides.items())
        return max(self.channel_starts) + to_last + header.dtype.itemsize


class MappedReader(FiveAxesReader):
    """The file is mapped anew for each read, or the pages read would count as a worker's memory."""

    def __init__(self, path: str, header: Header, placement: Placement, options: OpenOptions) -> None:
        super().__init__(path, *header.interpreted(path, options), header.axes)
        self.stage_position = header.stage_position
        self._header = header
        self._placement = placement
        self._check_size()

    def connect(self) -> None:
        """Do nothing, since the file is opened for each read."""

    def fill(self, handle: None, index: Box, out: NDArray[Any]) -> None:
        self._check_size()
        placement = self._placement
        content = np.memmap(placement.file, np.uint8, "r")
        shape = [self._header.lengths.get(axis, 1) for axis in "tzyx"]
        strides = [placement.strides.get(axis, 0) for axis in "tzyx"]
        times, channels, *spatial = index
        for number, start in enumerate(placement.channel_starts[channels]):
            voxels: NDArray[Any] = np.ndarray(shape, self._header.dtype, content, start, strides)
            out[:, number] = voxels[(times, *spatial)]

    def _check_size(self) -> None:
        file = self._placement.file
        size = os.path.getsize(file)
        needed = self._placement.end(self._header)
        if size < needed:
            raise InputError(f"{file} is truncated: it has {size:,} bytes of at least {needed:,}")
