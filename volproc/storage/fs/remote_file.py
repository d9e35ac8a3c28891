"""Opening a file behind a URL as a seekable stream, for libraries such as tifffile and h5py.

fsspec offers such streams, but only with s3fs, gcsfs or aiohttp, which volproc does not require (s3fs also
pins botocore narrowly). They would also look for credentials and retry in their own ways. Going through
tensorstore, a remote TIFF is reached exactly as a remote Zarr is.
"""

from __future__ import annotations

import bisect
import functools
import io
from typing import IO, Any
from urllib.parse import unquote

from volproc.errors import InputError
from volproc.storage.fs import outages, paths

# Parsers make many tiny reads, so those are served from cached segments of the file.
_SEGMENT_BYTES = 2**18
_CACHED_SEGMENTS = 64


def open_file(path: str) -> IO[bytes]:
    """Open a local or remote file for reading."""
    if not paths.is_remote(path):
        return open(path, "rb")
    try:
        return io.BufferedReader(_RemoteFile(path))
    except InputError as error:
        if "ignored by server" not in str(error):
            raise
    # The server knows no byte ranges and answers every request with the whole file, so ask only once.
    return io.BytesIO(_download(path, 0, None))


class _RemoteFile(io.RawIOBase):
    """A raw stream that reads byte ranges of a URL."""

    def __init__(self, url: str) -> None:
        self.name = url
        self._position = 0
        self._size = _find_size(url)
        download = functools.partial(_download_segment, url, self._size)
        self._segment = functools.lru_cache(_CACHED_SEGMENTS)(download)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origins = {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self._size}
        self._position = origins[whence] + offset
        return self._position

    def readinto(self, buffer: Any) -> int:
        start = self._position
        stop = min(start + len(buffer), self._size)
        length = stop - start
        if length <= 0:
            return 0
        if length >= _SEGMENT_BYTES:
            data = _download(self.name, start, stop)
        else:
            # This may give fewer bytes than were asked for. The BufferedReader then asks for the rest.
            number, offset = divmod(start, _SEGMENT_BYTES)
            data = self._segment(number)[offset : offset + length]
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)


def _find_size(url: str) -> int:
    """Return the size of a remote file. tensorstore does not tell it, so search for the file's end."""

    def is_partial(segment: int) -> bool:
        end = (segment + 1) * _SEGMENT_BYTES
        return not _download(url, end - 1, end, may_be_past_end=True)

    # Find the first segment that the file does not fill: by doubling, and then by bisection.
    limit = 1
    while not is_partial(limit - 1):
        limit *= 2
    full_segments = bisect.bisect(range(limit - 1), False, lo=limit // 2, key=is_partial)
    # Start at a byte that is known to exist, since the file may end exactly with a full segment.
    start = max(full_segments * _SEGMENT_BYTES - 1, 0)
    return start + len(_download(url, start, None))


def _download_segment(url: str, file_size: int, number: int) -> bytes:
    start = number * _SEGMENT_BYTES
    return _download(url, start, min(start + _SEGMENT_BYTES, file_size))


@outages.waits
def _download(url: str, start: int, stop: int | None, *, may_be_past_end: bool = False) -> bytes:
    """Return a range of bytes. With `may_be_past_end`, a range beyond the file is empty and no error."""
    folder, _, name = url.rpartition("/")
    key = unquote(name) if url.startswith("http") else name  # tensorstore escapes it again for a web server
    with paths.reaching("read", folder, name) as store:
        try:
            reply = store.read(key, byte_range=slice(start, stop)).result()
        except ValueError as error:
            if may_be_past_end and str(error).startswith("OUT_OF_RANGE"):
                return b""
            raise
    if reply.state != "value":
        raise InputError(f"{url} does not exist")
    return reply.value
