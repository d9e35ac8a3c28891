"""Listing and decoding the subblocks of a CZI file, which are its chunks.

Python 3.11 gets czifile's release of 2019, and later versions get a rewrite with another interface. This
module is the only one that knows the difference.
"""

from __future__ import annotations

import threading
import warnings
import weakref
from collections import OrderedDict
from dataclasses import dataclass
from typing import Any

import imagecodecs
import numpy as np
from numpy.typing import NDArray

from volproc.errors import InputError

_SAMPLES = "0"  # the axis of a pixel's colours
_DECODED_AXES = ("T", "C", "Z", "Y", "X", _SAMPLES)
_JPEG, _ZSTD, _ZSTD_WITH_HEADER = 1, 5, 6  # kinds of compression
_SPLIT_BYTES_HEADER = b"\x03\x01\x01"  # the low bytes of all samples come first, and then the high ones
_CACHED_BYTES = 2**28


@dataclass(frozen=True, slots=True, eq=False)
class Subblock:
    """One entry of the file's directory. Its tuples have a number for each of `axes`."""

    axes: str  # Zeiss's letters, and last that of the samples
    starts: tuple[int, ...]
    sizes: tuple[int, ...]  # in pixels of level 0
    stored_sizes: tuple[int, ...]  # smaller in a level of a pyramid
    dtype: np.dtype[Any]
    scene: int
    tile: int | None
    entry: Any  # czifile's

    def span(self, axis: str) -> range:
        """Return the indices that the subblock covers along an axis."""
        at = self.axes.find(axis)
        return range(1) if at < 0 else range(self.starts[at], self.starts[at] + self.sizes[at])

    def stored_size(self, axis: str) -> int:
        at = self.axes.find(axis)
        return 1 if at < 0 else self.stored_sizes[at]

    @property
    def colours(self) -> int:
        """The samples of a pixel, without any alpha."""
        return min(self.sizes[-1], 3)

    @property
    def is_reduced(self) -> bool:
        return self.stored_sizes != self.sizes or bool(self.entry.pyramid_type)


class SubblockFile:
    """An open file, which threads may share. It closes when nothing refers to it any more."""

    # Neighbouring blocks of a volume need the same subblocks, so all files share a cache of decoded ones.
    _decoded: OrderedDict[Subblock, NDArray[Any]] = OrderedDict()  # noqa: RUF012
    _decoded_bytes = 0
    _lock = threading.Lock()

    def __init__(self, file: str, czifile: Any) -> None:
        self._is_old_library = czifile.__version__.startswith("2019")
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # without a directory, czifile searches the file and warns
            self._czi = czifile.CziFile(file)
            weakref.finalize(self, self._czi.close)
            self.xml: str = self._czi.metadata() or ""
            entries = self._czi.subblock_directory
        if any(entry.file_part for entry in entries):
            raise InputError(f"{file} is one of several files of an image; save it as one file in ZEN")
        self.subblocks = list(map(self._describe, entries))

    def pixels(self, subblock: Subblock) -> NDArray[Any]:
        """Return a subblock with the axes t, c, z, y, x and colour, in the order red, green, blue."""
        cache = SubblockFile._decoded
        with self._lock:
            if subblock not in cache:
                cache[subblock] = self._decode(subblock)
                SubblockFile._decoded_bytes += cache[subblock].nbytes
            cache.move_to_end(subblock)
            while len(cache) > 1 and SubblockFile._decoded_bytes > _CACHED_BYTES:
                SubblockFile._decoded_bytes -= cache.popitem(last=False)[1].nbytes
            return cache[subblock]

    def _describe(self, entry: Any) -> Subblock:
        if self._is_old_library:
            axes = entry.axes
            scene = entry.start[axes.index("S")] if "S" in axes else 0
            tile = entry.mosaic_index
        else:
            axes = "".join(entry.dims[:-1]) + _SAMPLES
            scene = max(entry.scene_index, 0)
            tile = entry.mosaic_index if entry.mosaic_index >= 0 else None
        dtype = np.dtype(entry.dtype).base
        return Subblock(axes, entry.start, entry.shape, entry.stored_shape, dtype, scene, tile, entry)

    def _decode(self, subblock: Subblock) -> NDArray[Any]:
        if self._is_old_library:
            pixels = _decode_for_old_library(subblock)
        else:
            pixels = subblock.entry.read_segment_data(self._czi).data()
        # The axes that are not among the six have length 1, so the reshape drops them.
        rank = {axis: place for place, axis in enumerate(_DECODED_AXES)}
        order = sorted(range(pixels.ndim), key=lambda at: rank.get(subblock.axes[at], -1))
        shape = [pixels.shape[subblock.axes.index(axis)] if axis in subblock.axes else 1 for axis in rank]
        return pixels.transpose(order).reshape(shape)


def _decode_for_old_library(subblock: Subblock) -> NDArray[Any]:
    """The release of 2019 knows no Zstandard, and reverses the colours of a JPEG."""
    segment = subblock.entry.data_segment()
    compression = subblock.entry.compression
    if compression == _JPEG:
        return imagecodecs.jpeg8_decode(segment.data(raw=True)).reshape(subblock.stored_sizes)
    if compression not in (_ZSTD, _ZSTD_WITH_HEADER):
        return segment.data(resize=False)

    stored = segment.data(raw=True)
    header_length = stored[0] if compression == _ZSTD_WITH_HEADER else 0
    decoded = np.frombuffer(imagecodecs.zstd_decode(stored[header_length:]), np.uint8)
    if stored[:header_length] == _SPLIT_BYTES_HEADER and subblock.dtype.itemsize == 2:
        low, high = decoded.reshape(2, -1)
        samples = high.astype(subblock.dtype)
        samples <<= 8
        samples |= low
    else:
        samples = decoded.view(subblock.dtype)
    pixels = samples.reshape(subblock.stored_sizes)
    return pixels[..., 2::-1] if subblock.colours == 3 else pixels
