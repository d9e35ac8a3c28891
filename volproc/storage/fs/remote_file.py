"""A file behind a URL, to read at any offset. tensorstore brings the credentials and the retries."""

from __future__ import annotations

import bisect
import functools
import io
from typing import IO, Any

from volproc.errors import InputError
from volproc.storage.fs import paths

_PIECE = 2**18


def open_file(path: str) -> IO[bytes]:
    """A local or remote file, to read."""
    if not paths.is_remote(path):
        return open(path, "rb")
    try:
        return io.BufferedReader(_RemoteFile(path))
    except InputError as error:
        if "ignored by server" not in str(error):
            raise
    return io.BytesIO(_fetch(path, 0, None))  # it answers every request with the whole file


class _RemoteFile(io.RawIOBase):
    def __init__(self, url: str) -> None:
        self.name, self._position = url, 0
        self._piece = functools.lru_cache(64)(functools.partial(_piece, url))
        # tensorstore does not tell sizes, so find the first piece that the file does not fill.
        beyond = 1
        while _fills(url, beyond - 1):
            beyond *= 2
        last = bisect.bisect(range(beyond - 1), False, beyond // 2, key=lambda n: not _fills(url, n))
        start = max(last * _PIECE - 1, 0)
        self._size = start + len(_fetch(url, start, None))

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        start, stop = self._position, min(self._position + len(buffer), self._size)
        if stop <= start:
            return 0
        if stop - start >= _PIECE:
            data = _fetch(self.name, start, stop)
        else:
            data = self._piece(start // _PIECE, self._size)[start % _PIECE :][: stop - start]
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)


def _piece(url: str, number: int, size: int) -> bytes:
    return _fetch(url, number * _PIECE, min((number + 1) * _PIECE, size))


def _fills(url: str, number: int) -> bool:
    end = (number + 1) * _PIECE
    return bool(_fetch(url, end - 1, end, may_end=True))


def _fetch(url: str, start: int, stop: int | None, *, may_end: bool = False) -> bytes:
    folder, _, name = url.rpartition("/")
    with paths.reaching("read", folder, name) as store:
        try:
            found = store.read(paths.key_of(folder, name), byte_range=slice(start, stop)).result()
        except ValueError as error:
            if may_end and str(error).startswith("OUT_OF_RANGE"):
                return b""
            raise
    if found.state != "value":
        raise InputError(f"{url} does not exist")
    return found.value
