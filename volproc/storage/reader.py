"""What all readers share: opening on first use, the order tczyx, errors, and a digest of the content."""

from __future__ import annotations

import hashlib
import itertools
import math
import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from volproc.algorithms.boxes import Box
from volproc.errors import InputError, VolprocError
from volproc.storage.fs.kvstore import translate_error
from volproc.storage.manifest import Manifest
from volproc.storage.meta import Meta

HASHED_WHOLE = 64 * 2**20
_SAMPLES = 24
_WHOLE_PLANE = 2**26  # voxels


class Reader(ABC):
    """One level of a volume. It can be pickled, and read from several threads at once."""

    level: int = 0  # its place among the levels of the image
    other_stores: Sequence[str] = ()  # what a lazy array reads besides `path`
    reopen: Callable[[], Reader] | None = None  # opens the same level again, metadata and all

    def __init__(self, path: str | None, meta: Meta, stored: str) -> None:
        self.path, self.meta, self.stored_axes = path, meta, stored
        self.location = path or "the array"  # what errors name
        self._handle: Any = None
        self._lock = threading.Lock()

    @abstractmethod
    def connect(self) -> Any:
        """Open whatever `fetch` reads from."""

    def fetch(self, handle: Any, index: Box) -> NDArray[Any]:
        """A new array for a box in stored order."""
        return np.array(handle[index])

    def handle(self) -> Any:
        with self._lock:
            if self._handle is None:
                self._handle = self.connect()
            return self._handle

    def read(self, index: Box) -> NDArray[Any]:
        """Return a new C-ordered array. `index` has one slice for each axis, in bounds and with step 1."""
        shape = [part.stop - part.start for part in index]
        size = math.prod(shape) * self.meta.dtype.itemsize
        if size > os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"):
            raise InputError(
                f"{size / 1e9:,.0f} GB of {self.location} do not fit in memory; read a part of it"
            )
        wanted = dict(zip(self.meta.axes, index, strict=True))
        try:
            data = self.fetch(
                self.handle(), tuple(wanted.get(axis, slice(0, 1)) for axis in self.stored_axes)
            )
        except (VolprocError, MemoryError):
            raise
        except Exception as error:  # each decoder has errors of its own
            failure = translate_error(error, "read", self.location)
            if isinstance(failure, OSError):
                failure = InputError(f"cannot read {failure.filename}: {failure.strerror}")
            raise failure from error
        order = sorted(range(data.ndim), key=lambda i: self.meta.axes.find(self.stored_axes[i]))
        return np.ascontiguousarray(data.transpose(order), self.meta.dtype).reshape(shape)

    def read_each(self, indices: Iterator[Box]) -> Iterator[NDArray[Any]]:
        return map(self.read, indices)

    def manifest(self) -> Manifest | None:
        """If volproc wrote this level, return the manifest that is stored with it now."""
        return None

    def identity(self) -> str:
        """Return a digest of the content as it is now, from a bounded sample. The path is not in it."""
        now = self.reopen() if self.reopen else self
        meta = now.meta
        facts = (meta.shape, meta.dtype.name, meta.axes, meta.voxel_size, meta.translation, meta.unit)
        digest = hashlib.sha256(repr(facts).encode())
        whole = now.in_memory() or math.prod(meta.shape) * meta.dtype.itemsize <= HASHED_WHOLE
        for part in map(now.read, _slabs(meta)) if whole else now.read_each(_samples(meta)):
            digest.update(part.data)
        if not whole:  # a sample may miss the one slice that was taken again
            digest.update(repr([os.path.getsize(file) for file in now.files() if "://" not in file]).encode())
        return digest.hexdigest()[:32]

    def files(self) -> list[str]:
        """The image files that hold the voxels."""
        return []

    def in_memory(self) -> bool:
        return False

    def require_shape(self, found: tuple[int, ...], dtype: Any) -> None:
        """For `connect`: the file may have been replaced since its metadata was read."""
        lengths = dict(zip(self.meta.axes, self.meta.shape, strict=True))
        if tuple(found) != tuple(lengths.get(axis, 1) for axis in self.stored_axes):
            raise InputError(f"{self.location} changed since it was opened: its shape is now {tuple(found)}")
        # Masks are stored as bytes where the format has no bool.
        if dtype.name != self.meta.dtype.name and (dtype.name, self.meta.dtype.name) != ("uint8", "bool"):
            raise InputError(f"{self.location} changed since it was opened: it now holds {dtype.name}")

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_handle": None, "_lock": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _lock=threading.Lock())


def plane_chunk(plane: tuple[int, ...], piece: tuple[int, ...]) -> tuple[int, ...]:
    """What to read at once from each plane of a stack: all of it, unless it is huge."""
    return plane if math.prod(plane) <= _WHOLE_PLANE else piece


def _slabs(meta: Meta) -> Iterator[Box]:
    """The whole volume in C order, in pieces of bounded size."""
    steps: list[int] = []
    room = HASHED_WHOLE // meta.dtype.itemsize
    for n in reversed(meta.shape):
        steps.insert(0, max(min(n, room), 1))
        room //= n
    spans = [
        [slice(a, min(a + s, n)) for a in range(0, n, s)] for n, s in zip(meta.shape, steps, strict=True)
    ]
    return itertools.product(*spans)


def _samples(meta: Meta) -> Iterator[Box]:
    """Windows spread over the volume, each within one chunk; fewer where chunks are slow to decode."""
    space = len(meta.spatial_axes)
    chunks = (1,) * (len(meta.shape) - space) + (meta.chunks or (8, 256, 256)[-space:])
    count = min(max(4 * HASHED_WHOLE // (math.prod(chunks) * meta.dtype.itemsize), 3), _SAMPLES)
    # Multiples of irrational numbers spread evenly along every axis, with no generator that could change.
    strides = [math.sqrt(prime) for prime in (2, 3, 5, 7, 11)]
    points = [[0.0] * 5, [1.0] * 5, *([(0.5 + i * s) % 1 for s in strides] for i in range(count - 2))]
    for point in points:
        index = []
        for fraction, n, chunk in zip(point, meta.shape, chunks, strict=False):
            at = min(int(fraction * n), n - 1)
            first = at // chunk * chunk
            begin = max(first, at - 128)
            index.append(slice(begin, min(begin + 256, first + chunk, n)))
        yield tuple(index)
