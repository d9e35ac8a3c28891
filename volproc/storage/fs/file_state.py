"""Telling whether a list of local files has changed: by sizes and times first, and by content second.

An input may have millions of files, so they are taken in *pieces*, and only digests are kept. The digests of
the pieces are combined into at most 64 *groups*, and only a group whose times differ has to be read again.

The digests are stored in manifests. So neither they nor the limits of a piece may change.
"""

from __future__ import annotations

import hashlib
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from volproc.storage.fs.atomic import file_digest

PIECE_BYTES = 2**28
PIECE_FILES = 2000
_MOST_GROUPS = 64
_HUGE_FILE_BYTES = 2**31  # an input that is a single file, and larger, counts by its size and time alone
_READING_THREADS = 8
_SMALL_FILE_BYTES = 2**16  # threads that read smaller files spend their time waiting for each other

# Yields a name and a path for each file, always in the same order. The name says which voxels the file holds,
# and stays the same when the input is copied.
Listing = Callable[[], Iterable[tuple[str, str]]]


class File(NamedTuple):
    name: str
    path: str
    size: int  # -1 if the file is missing
    modified: int  # in nanoseconds
    status_changed: int  # unlike `modified`, no program can set this time back
    inode: int


@dataclass(frozen=True)
class FileState:
    """The files of one input at one moment. The names of the fields are the keys that are stored."""

    count: int
    size: int  # in bytes
    sizes: str  # a digest of the names and sizes
    times: list[str]  # a digest for each group
    contents: list[str] | None = None  # a digest for each group; None until the files have been read
    # The names of files that only failed blocks have read, and the `key` that the other files have.
    mendable: list[str] | None = None
    key_of_others: str | None = None

    @property
    def is_huge_file(self) -> bool:
        return self.count == 1 and self.size > _HUGE_FILE_BYTES

    @property
    def lacks_contents(self) -> bool:
        """Whether the files are still to be read."""
        return self.contents is None and not self.is_huge_file

    @property
    def key(self) -> str:
        """A name for these very files as they are now, whichever input they belong to."""
        return _digest([self.sizes, self.times])

    def to_json(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value is not None}

    def with_contents(self, piece_digests: Sequence[str]) -> FileState:
        """Return a copy with the contents, given the result of `content_digest` for each piece."""
        return replace(self, contents=_grouped(piece_digests))


def current_state(listing: Listing) -> FileState:
    """Return the state of the files without reading them."""
    count = 0
    size = 0
    sizes = []
    times = []
    for piece in pieces(listing):
        count += len(piece)
        size += sum(file.size for file in piece)
        sizes.append(_digest([(file.name, file.size) for file in piece]))
        times.append(_digest([(file.modified, file.status_changed, file.inode) for file in piece]))
    state = FileState(count, size, _digest(sizes), _grouped(times))
    if state.is_huge_file:  # renaming it changes its status, and its content cannot settle the doubt
        return replace(state, times=[str(piece[0].modified)])
    return state


def key_without(listing: Listing, names: Iterable[str]) -> str:
    """Return the `FileState.key` of all files but the named ones."""
    left_out = set(names)
    return current_state(lambda: (file for file in listing() if file[0] not in left_out)).key


def why_changed(before: FileState, now: FileState, listing: Listing) -> str | None:
    """Return how the files differ from the state `before`, or None if they have the same content."""
    if now.sizes != before.sizes:
        return "its files have been edited or replaced"
    touched = {group for group, time in enumerate(now.times) if time != before.times[group]}
    if not touched:
        return None
    if before.contents is None:
        return 'its files have other times, so they may have been edited (if they are a copy, use "keep")'

    digests: dict[int, list[str]] = {group: [] for group in touched}
    with ThreadPoolExecutor(_READING_THREADS) as pool:
        map_over: Any = map if now.size < now.count * _SMALL_FILE_BYTES else pool.map
        for number, piece in enumerate(pieces(listing)):
            group = number % _MOST_GROUPS
            if group in touched:
                digests[group].append(content_digest(piece, map_over))
    if any(_digest(digests[group]) != before.contents[group] for group in touched):
        return "its files have been edited or replaced"
    return None


def pieces(listing: Listing) -> Iterator[list[File]]:
    """Yield the files in lists that one process can read in a few seconds."""
    piece: list[File] = []
    size = 0
    for name, path in listing():
        file = _stat(name, path)
        piece.append(file)
        size += file.size
        if size >= PIECE_BYTES or len(piece) >= PIECE_FILES:
            yield piece
            piece = []
            size = 0
    if piece:
        yield piece


def content_digest(piece: Sequence[File], map_over: Callable[..., Iterable[str]] = map) -> str:
    """Read the files of a piece, and return their digest. `map_over` may read several at once."""
    return _digest(list(map_over(_file_content, piece)))


def _file_content(file: File) -> str:
    """A file that cannot be read, or is no longer as it was listed, gets a digest that matches no other."""
    try:
        digest = file_digest(file.path)
    except OSError:  # the stage that reads the voxels reports this
        return os.urandom(16).hex()
    return digest if _stat(file.name, file.path) == file else os.urandom(16).hex()


def _stat(name: str, path: str) -> File:
    try:
        status = os.stat(path)
    except OSError:
        return File(name, path, -1, 0, 0, 0)
    return File(name, path, status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino)


def _grouped(piece_digests: Sequence[str]) -> list[str]:
    groups = range(min(len(piece_digests), _MOST_GROUPS))
    return [_digest(list(piece_digests[group::_MOST_GROUPS])) for group in groups]


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:16]
