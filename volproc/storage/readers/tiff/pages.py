"""Reading windows from the pages of one TIFF file. Only the strips or tiles that they touch are decoded."""

from __future__ import annotations

import functools
import itertools
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import tifffile
from numpy.typing import NDArray

from volproc.algorithms.boxes import Box
from volproc.errors import InputError, VolprocError
from volproc.storage.fs import paths
from volproc.storage.fs.kvstore import translate_error
from volproc.storage.fs.remote_file import open_file
from volproc.storage.readers.acquisitions import cached_by_file
from volproc.storage.readers.chunk_grid import touched_chunks
from volproc.storage.readers.tiff.damage import collecting_damage

TiffCache = Callable[[str], "Tiff"]  # returns the open file for a path

_MOST_OPEN_FILES = 64  # remote ones
_LARGEST_SEGMENT_BYTES = 2**33
_LARGEST_READ_BYTES = 2**24
_LARGEST_GAP_BYTES = 2**14  # between the wanted parts of two rows that are read in one call


class Tiff:
    """An open TIFF file, which threads may share. It closes when nothing refers to it any more.

    `parsed` is tifffile's `TiffFile`. It parses lazily, so use it within `with tiff.parsing()`.
    """

    def __init__(self, path: str) -> None:
        self.path = path
        self._lock = threading.RLock()
        self._damage: list[str] = []  # kept for later calls, since tifffile logs each finding only once
        with self.parsing():
            self._file = open_file(path)
            weakref.finalize(self, self._file.close)
            # With these off, tifffile never opens other files on its own.
            self.parsed: Any = tifffile.TiffFile(self._file, is_ome=False, is_mmstack=False, is_ndtiff=False)
            if not self.parsed.pages:
                raise InputError(f"{path} is truncated or damaged: it has no pages")
        self.size = self.parsed.filehandle.size

    @contextmanager
    def parsing(self) -> Iterator[None]:
        """Lock the file for tifffile, and raise an InputError if tifffile fails or has ever met damage."""
        with self._lock, collecting_damage(self._damage):
            try:
                yield
            except VolprocError:
                raise
            except OSError as error:
                raise InputError(f"cannot read {self.path}: {error.strerror or error}") from None
            except Exception as error:  # a damaged file makes tifffile raise errors of many kinds
                raise InputError(
                    f"{self.path} is truncated, damaged or no TIFF: {str(error)[:200]}"
                ) from None
        if self._damage:
            raise InputError(f"{self.path} is truncated or damaged: {self._damage[0]}")

    def check_readable(self, page: Any) -> None:
        """Raise unless a page has a known type, lies wholly within the file, and can be decoded in memory."""
        keyframe = page.keyframe
        if keyframe.dtype is None:
            raise InputError(f"{self.path} has {keyframe.bitspersample}-bit samples that volproc cannot read")
        self._check_has_data(page)
        ends = [offset + size for offset, size in zip(page.dataoffsets, page.databytecounts, strict=False)]
        if keyframe.is_final:
            self.check_size(max(*ends, page.dataoffsets[0] + keyframe.nbytes))
            return
        self.check_size(max(*ends, page.dataoffsets[0]))
        if np.prod(keyframe.chunks, dtype=float) * keyframe.dtype.itemsize > _LARGEST_SEGMENT_BYTES:
            raise InputError(
                f"{self.path} claims strips or tiles of {keyframe.chunks}, too large to decode in memory"
            )

    def count_whole_pages(self) -> int:
        """Return how many pages are readable from the first on, in a file whose writer may have been stopped.

        Damage beyond those pages no longer counts against the file.
        """
        with self._lock, collecting_damage([]):
            count = len(self.parsed.pages)
            while count > 0:
                try:
                    self.check_readable(self.parsed.pages[count - 1])
                    break
                except Exception:  # a page that was cut makes tifffile raise errors of many kinds
                    count -= 1
        return count

    def check_size(self, needed: int) -> None:
        """Raise if the file has fewer than `needed` bytes."""
        if needed > self.size:
            raise InputError(f"{self.path} is truncated: it has {self.size:,} bytes of at least {needed:,}")

    def window(self, page: Any, index: Box, out: NDArray[Any], offset: int | None = None) -> None:
        """Read the box `index` of a page into `out`. Both have the five axes of `page.shaped`.

        If `offset` is given, the data is raw and starts at that byte, and `page` only supplies its shape.
        """
        try:
            if offset is not None:
                self._read_raw(page.keyframe, offset, index, out)
                return
            self._check_has_data(page)
            if _is_raw(page):
                self._read_raw(page.keyframe, page.dataoffsets[0], index, out)
            else:
                self._read_segments(page, index, out)
        except (VolprocError, MemoryError):
            raise
        except Exception as error:  # each codec has errors of its own
            raise translate_error(error, "read", self.path) from error

    def _check_has_data(self, page: Any) -> None:
        if not any(page.databytecounts) or not any(page.dataoffsets):
            raise InputError(f"{self.path} is unfinished or damaged: page {page.index} has no data")

    def _read_raw(self, keyframe: Any, offset: int, index: Box, out: NDArray[Any]) -> None:
        """Fill `out` from uncompressed data that starts at `offset`."""
        _, depth, height, width, samples = keyframe.shaped
        planar_slice, z_slice, y_slice, x_slice, sample_slice = index
        dtype = keyframe.dtype.newbyteorder(self.parsed.byteorder)
        pixel_bytes = samples * dtype.itemsize
        row_bytes = width * pixel_bytes
        strides = (row_bytes, pixel_bytes, dtype.itemsize)
        columns = x_slice.stop - x_slice.start

        # Rows are read together, gaps and all, unless the gaps cost more than a call for each row.
        gap_bytes = (width - columns) * pixel_bytes
        rows_at_once = max(_LARGEST_READ_BYTES // row_bytes, 1) if gap_bytes <= _LARGEST_GAP_BYTES else 1

        planar_samples = range(planar_slice.start, planar_slice.stop)
        for planar, z in itertools.product(planar_samples, range(z_slice.start, z_slice.stop)):
            plane_start = offset + (planar * depth + z) * height * row_bytes
            out_plane = out[planar - planar_slice.start, z - z_slice.start]
            for y in range(y_slice.start, y_slice.stop, rows_at_once):
                rows = min(rows_at_once, y_slice.stop - y)
                start = plane_start + y * row_bytes + x_slice.start * pixel_bytes
                data = self.read_bytes(start, (rows - 1) * row_bytes + columns * pixel_bytes)
                pixels: NDArray[Any] = np.ndarray((rows, columns, samples), dtype, data, strides=strides)
                out_row = y - y_slice.start
                out_plane[out_row : out_row + rows] = pixels[..., sample_slice]

    def _read_segments(self, page: Any, index: Box, out: NDArray[Any]) -> None:
        """Fill `out` by decoding each strip or tile that `index` touches."""
        keyframe = page.keyframe
        # A segment holds one planar sample, and all interleaved ones, so the last axis is never divided.
        shape = (1, *segment_shape(keyframe))
        _, layers, rows, columns = (
            -(-length // size) for length, size in zip(keyframe.shaped[:4], shape, strict=True)
        )
        with self._lock:  # tifffile builds the decoder on first use
            decode = keyframe.decode
        for (planar, layer, row, column), in_segment, in_out in touched_chunks(index[:4], shape):
            number = ((planar * layers + layer) * rows + row) * columns + column
            target = out[in_out]
            length = page.databytecounts[number]
            if length == 0 and keyframe.is_tiled:  # sparse files leave out empty tiles
                target[...] = keyframe.nodata
                continue
            data = self.read_bytes(page.dataoffsets[number], length)
            segment = decode(data, number, jpegtables=page.jpegtables, jpegheader=keyframe.jpegheader)[0]
            pixels = segment[np.newaxis][(*in_segment, index[4])]
            if pixels.shape != target.shape:
                raise InputError(
                    f"{self.path} is damaged: strip or tile {number} of page {page.index} is too small"
                )
            target[...] = pixels

    def read_bytes(self, offset: int, length: int) -> bytes:
        with self._lock:
            self._file.seek(offset)
            data = self._file.read(length)
        if length == 0 or len(data) < length:
            raise InputError(f"{self.path} is truncated or damaged: there is no data at byte {offset:,}")
        return data


def new_tiff_cache() -> TiffCache:
    """Return a function that opens TIFF files, and keeps the most recent ones open.

    All caches share their local files, or a mosaic with a reader for each tile would run out of descriptors.
    """
    open_remote = functools.lru_cache(_MOST_OPEN_FILES)(Tiff)

    def open_cached(path: str) -> Tiff:
        return open_remote(path) if paths.is_remote(path) else _open_local(path)

    return open_cached


_open_local = cached_by_file(Tiff)


def _is_raw(page: Any) -> bool:
    """Return whether a page's data is one run of uncompressed bytes."""
    keyframe = page.keyframe
    if page is keyframe or not keyframe.is_final:
        return keyframe.is_final
    # tifffile has looked only at the keyframe, but this page may have its strips apart.
    offsets = page.dataoffsets
    sizes = page.databytecounts
    strips_abut = all(
        offset + size == next_offset
        for offset, size, next_offset in zip(offsets, sizes, offsets[1:], strict=False)
    )
    return strips_abut and sum(sizes) >= keyframe.nbytes


def segment_shape(keyframe: Any) -> tuple[int, int, int]:
    """Return the depth, height and width of a page's strips or tiles."""
    if keyframe.is_tiled:
        return keyframe.tiledepth, keyframe.tilelength, keyframe.tilewidth
    return 1, keyframe.rowsperstrip or keyframe.imagelength, keyframe.imagewidth
