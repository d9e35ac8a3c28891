"""Windows of the pages of one TIFF file. Only the strips or tiles that a window touches are decoded."""

from __future__ import annotations

import functools
import itertools
import logging
import os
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

Opener = Callable[[str], "Tiff"]
_OPEN_FILES = 64
_LARGEST_SEGMENT = 2**33
_ONE_READ = 2**24  # bytes
_LOSSES = ("corrupted", "invalid page", "invalid offset", "circular", "incorrect Strip", "shaped series")
_parsing = threading.local()


def _intercept(record: logging.LogRecord) -> bool:
    messages = getattr(_parsing, "messages", None)
    if messages is not None:
        messages.append(record.getMessage())
    return messages is None


logging.getLogger("tifffile").addFilter(_intercept)


class Tiff:
    """An open file. It closes when the last reader lets go of it."""

    def __init__(self, path: str) -> None:
        self.path, self._lock = path, threading.RLock()
        self._losses: list[str] = []  # kept, since tifffile logs each only once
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
        """Where tifffile meets damage it logs a line and goes on with fewer pages. This raises instead."""
        with self._lock:
            messages: list[str] = []
            _parsing.messages = messages
            try:
                yield
            except VolprocError:
                raise
            except OSError as error:
                raise InputError(f"cannot read {self.path}: {error.strerror or error}") from None
            except Exception as error:  # tifffile stumbles in many ways
                raise InputError(
                    f"{self.path} is truncated, damaged or no TIFF: {str(error)[:200]}"
                ) from None
            finally:
                _parsing.messages = None
                self._losses += [message for message in messages if any(loss in message for loss in _LOSSES)]
        if self._losses:
            raise InputError(f"{self.path} is truncated or damaged: {self._losses[0].rpartition('> ')[2]}")

    def require_stored(self, page: Any) -> None:
        """Raise unless all of a page's data lies within the file."""
        key, ends = page.keyframe, list(map(sum, zip(page.dataoffsets, page.databytecounts, strict=False)))
        if key.dtype is None:
            raise InputError(f"{self.path} has {key.bitspersample}-bit samples that volproc cannot read")
        self._require_begun(page)
        self.require_size(max(*ends, page.dataoffsets[0] + key.nbytes * key.is_final))
        if not key.is_final and np.prod(key.chunks, dtype=float) * key.dtype.itemsize > _LARGEST_SEGMENT:
            raise InputError(f"{self.path} claims pieces of {key.chunks}, too large to decode in memory")

    def require_size(self, end: int) -> None:
        if end > self.size:
            raise InputError(f"{self.path} is truncated: it has {self.size:,} bytes of at least {end:,}")

    def window(self, page: Any, index: Box, out: NDArray[Any], offset: int | None = None) -> None:
        """Fill `out` from a page, whose axes are planar samples, depth, y, x and interleaved samples.

        `offset` says that the data lies there, raw, and is laid out like that of `page`.
        """
        try:
            if offset is None:
                self._require_begun(page)
                offset = page.dataoffsets[0] if _is_raw(page) else None
            if offset is None:
                self._decoded(page, index, out)
            else:
                self._raw(page.keyframe, offset, index, out)
        except (VolprocError, MemoryError):
            raise
        except Exception as error:  # each codec has errors of its own
            raise translate_error(error, "read", self.path) from error

    def _require_begun(self, page: Any) -> None:
        if not any(page.databytecounts) or not any(page.dataoffsets):
            raise InputError(f"{self.path} is unfinished or damaged: page {page.index} has no data")

    def _raw(self, key: Any, offset: int, index: Box, out: NDArray[Any]) -> None:
        _, depth, height, width, samples = key.shaped
        dtype = key.dtype.newbyteorder(self.parsed.byteorder)
        ys, xs = index[2:4]
        pixel = samples * dtype.itemsize
        # Rows are read together, gaps and all, unless the gaps cost more than a call for each row.
        together = (width - xs.stop + xs.start) * pixel <= 2**14
        rows = max(_ONE_READ // (width * pixel), 1) if together else 1
        for (i, s), (j, d) in itertools.product(*(enumerate(range(p.start, p.stop)) for p in index[:2])):
            for y in range(ys.start, ys.stop, rows):
                shape = (min(rows, ys.stop - y), xs.stop - xs.start, samples)
                first = ((s * depth + d) * height + y) * width + xs.start
                data = self._bytes(offset + first * pixel, ((shape[0] - 1) * width + shape[1]) * pixel)
                box: NDArray[Any] = np.ndarray(shape, dtype, data, 0, (width * pixel, pixel, dtype.itemsize))
                out[i, j, y - ys.start : y - ys.start + shape[0]] = box[..., index[4]]

    def _decoded(self, page: Any, index: Box, out: NDArray[Any]) -> None:
        key = page.keyframe
        piece = (1, *segment_shape(key))
        counts = [-(-n // size) for n, size in zip(key.shaped, piece, strict=False)]
        spans = [range(p.start // size, -(-p.stop // size)) for p, size in zip(index, piece, strict=False)]
        with self._lock:  # tifffile builds the decoder on first use
            decode = key.decode
        for cell in itertools.product(*spans):
            number = ((cell[0] * counts[1] + cell[1]) * counts[2] + cell[2]) * counts[3] + cell[3]
            inside, target = [], []
            for at, size, part in zip(cell, piece, index, strict=False):
                begin, end = max(at * size, part.start), min((at + 1) * size, part.stop)
                inside.append(slice(begin - at * size, end - at * size))
                target.append(slice(begin - part.start, end - part.start))
            box, length = out[tuple(target)], page.databytecounts[number]
            if length == 0 and key.is_tiled:  # sparse files leave out empty tiles
                box[...] = key.nodata
                continue
            data = self._bytes(page.dataoffsets[number], length)
            segment = decode(data, number, jpegtables=page.jpegtables, jpegheader=key.jpegheader)[0]
            found = segment[np.newaxis][(*inside, index[4])]
            if found.shape != box.shape:
                raise InputError(f"{self.path} is damaged: piece {number} of page {page.index} is too small")
            box[...] = found

    def _bytes(self, offset: int, length: int) -> bytes:
        with self._lock:
            self._file.seek(offset)
            data = self._file.read(length)
        if len(data) < length or not length:
            raise InputError(f"{self.path} is truncated or damaged: there is no data at byte {offset:,}")
        return data


def opener() -> Opener:
    """Opens files and reuses them. Readers share local ones, or a mosaic would run out of descriptors."""
    remote = functools.lru_cache(_OPEN_FILES)(Tiff)

    def opened(path: str) -> Tiff:
        if paths.is_remote(path):
            return remote(path)
        now = os.stat(path)
        return _local(path, now.st_ino, now.st_size, now.st_ctime_ns, os.getpid())

    return opened


@functools.lru_cache(_OPEN_FILES)
def _local(path: str, *state: int) -> Tiff:
    """`state` keeps a changed file, or one whose position a forked process shares, from being reused."""
    return Tiff(path)


def _is_raw(page: Any) -> bool:
    """tifffile answers for the first of several pages, but each may have its strips apart."""
    key, offsets, lengths = page.keyframe, page.dataoffsets, page.databytecounts
    if page is key or not key.is_final:
        return key.is_final
    gaps = (b - a - length for a, b, length in zip(offsets, offsets[1:], lengths, strict=False))
    return sum(lengths) >= key.nbytes and not any(gaps)


def segment_shape(key: Any) -> tuple[int, int, int]:
    """The depth, height and width of a page's strips or tiles."""
    if key.is_tiled:
        return key.tiledepth, key.tilelength, key.tilewidth
    return 1, key.rowsperstrip or key.imagelength, key.imagewidth
