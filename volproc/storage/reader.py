"""`Reader`, the base class of everything that reads voxels."""

from __future__ import annotations

import hashlib
import itertools
import math
import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from volproc.algorithms.boxes import Box, shape_of
from volproc.errors import InputError, VolprocError
from volproc.storage.fs import outages, paths
from volproc.storage.fs.kvstore import translate_error
from volproc.storage.manifest import Manifest
from volproc.storage.meta import Meta
from volproc.storage.stage_position import StagePosition

# These decide which voxels go into an input's identity. Changing one makes existing outputs stale.
_HASHED_WHOLE_BYTES = 64 * 2**20  # a larger volume is only sampled
_SAMPLING_BYTES = 4 * _HASHED_WHOLE_BYTES  # about how much is decoded for the samples
_FEWEST_SAMPLES = 3
_MOST_SAMPLES = 24
_SAMPLE_WIDTH = 256  # voxels along each axis, at most
_ASSUMED_CHUNKS = (8, 256, 256)  # for a format that has none


class Reader(ABC):
    """Reads boxes of voxels from one level of a volume.

    A subclass deals only with the file's own order of axes. This class reorders the axes to tczyx, opens the
    file on first use, names it in errors, and tells whether its content has changed.

    To read a new format:

    1. Write an opening function. It reads the file's header into an `ArrayLayout` (shape, type, chunks) and a
       `FileMetadata` (axes, voxel size, unit), both in the file's order. `file_metadata.interpret` checks
       them, applies the user's options, and returns the `meta` and `stored_axes` that a reader is made with.
       For a damaged header it raises `InputError`; `with file_metadata.parsing(file):` sees to that.
    2. Implement `connect`. It calls `check_unchanged`, in case the file was replaced. If what it returns
       cannot be sliced like a numpy array, override `fetch` too.
    3. Add a row for the opening function to `readers.formats.FORMATS`.

    A reader is pickled and sent to the workers, so keep open files only in what `connect` returns. `fetch` is
    called from several threads at once. It must raise if data is missing, and never fill in zeros. A
    memory map that stays open counts towards a worker's memory, so for large files see `readers/npy.py`.

    Parameters
    ----------
    path : str or None
        The path or URL of the image. An array in memory has none.
    meta : Meta
        The shape, type and coordinates of this level, with the axes in the order tczyx.
    stored_axes : str
        The axes in the order of the file, such as "yxc". A "-" is an axis of length 1 that `meta` leaves out.

    Examples
    --------
    A format of raw bytes, whose header is two 32-bit numbers, the height and the width:

    >>> import numpy as np
    >>> from volproc.storage.file_metadata import ArrayLayout, FileMetadata, OpenOptions, interpret
    >>> from volproc.storage.reader import Reader
    >>> class RawReader(Reader):
    ...     def connect(self):
    ...         shape = tuple(np.fromfile(self.path, "<u4", count=2).tolist())
    ...         array = np.memmap(self.path, "uint8", "r", offset=8, shape=shape)
    ...         self.check_unchanged(array.shape, array.dtype)
    ...         return array
    >>> def open_raw(file, image_name, options):
    ...     shape = tuple(np.fromfile(file, "<u4", count=2).tolist())
    ...     layout = ArrayLayout(shape, np.dtype("uint8"))
    ...     stated = FileMetadata(axes="yx", scale=(0.5, 0.5), units="um")
    ...     meta, stored_axes = interpret(layout, stated, options, file)
    ...     return [RawReader(file, meta, stored_axes)]
    >>> np.uint8([2, 0, 0, 0, 3, 0, 0, 0, 1, 2, 3, 4, 5, 6]).tofile("image.raw")
    >>> [reader] = open_raw("image.raw", "", OpenOptions())
    >>> reader.meta.unit, reader.read(np.s_[1:2, 0:3]).tolist()
    ('micrometer', [[4, 5, 6]])
    """

    level: int = 0  # the number of this level in its image; 0 is the finest
    other_stores: Sequence[str] = ()  # the paths that it reads besides `path`
    flipped_axes: str = ""  # those along which the file stores the voxels backwards
    stage_position: StagePosition | None = None  # where the image was taken, if the file says
    reopen: Callable[[], Reader] | None = None  # reads the metadata afresh; `open_levels` sets it

    def __init__(self, path: str | None, meta: Meta, stored_axes: str) -> None:
        self.path = path
        self.meta = meta
        self.stored_axes = stored_axes
        self.location = path or "the array"  # how errors name this level
        self._handle: Any = None
        self._lock = threading.Lock()

    # What a subclass implements.

    @abstractmethod
    def connect(self) -> Any:
        """Open and return the handle that `fetch` reads from. Each process calls this on its first read.

        A reader that opens its files in `fetch` may return None.
        """

    def fetch(self, handle: Any, index: Box) -> NDArray[Any]:
        """Return a new array with the voxels of `index`. Both have their axes in the order `stored_axes`."""
        return np.array(handle[index])

    # What a subclass may override.

    def read_each(self, indices: Iterator[Box]) -> Iterator[NDArray[Any]]:
        """Return the voxels of each box in turn. A subclass may read several boxes at once."""
        return map(self.read, indices)

    def manifest(self) -> Manifest | None:
        """If volproc wrote this level, return the manifest that is stored with it now."""
        return None

    def files(self) -> list[str]:
        """Return the image files that hold the voxels. Their sizes go into a large volume's identity."""
        return []

    def local_files(self, index: Box) -> Iterable[tuple[str, str]]:
        """Return a name and the path of each local file that holds voxels of a box, in a fixed order.

        An edit of one of them makes results stale. `index` has its axes in the order `stored_axes`. A name
        says which voxels the file holds, and must be the same in a copy. The default is all of `files`, or
        else the file that `path` is or leads into.
        """
        if self.path is None or paths.is_remote(self.path):
            return []
        files = self.files() or list(filter(os.path.isfile, (self.path, *paths.ancestors(self.path))))
        return [(str(number), file) for number, file in enumerate(files) if not paths.is_remote(file)]

    def occupied_boxes(self) -> Iterable[Box] | None:
        """Return boxes outside which all voxels are 0, or None if the format cannot tell without reading.

        A box has a slice of time points, and one for each spatial axis. It stands for all channels.
        """
        return None

    def in_memory(self) -> bool:
        """Return whether the voxels are in memory, in which case all of them go into the identity."""
        return False

    def with_cache(self, size: int) -> Reader:
        """Return a reader of the same voxels that keeps `size` bytes of decoded chunks, if the format can."""
        return self

    # What every reader offers.

    def handle(self) -> Any:
        """Return the result of `connect`, which is called on first use."""
        with self._lock:
            if self._handle is None:
                self._handle = self.connect()
            return self._handle

    @outages.waits
    def read(self, index: Box) -> NDArray[Any]:
        """Return a new C-ordered array. `index` has a slice for each of `meta.axes`, within bounds."""
        shape = shape_of(index)
        size = math.prod(shape) * self.meta.dtype.itemsize
        if size > os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"):
            raise InputError(
                f"{size / 1e9:,.0f} GB of {self.location} do not fit in memory; read a part of it"
            )
        try:
            data = self.fetch(self.handle(), self.stored_index(index))
        except (VolprocError, MemoryError):
            raise
        except Exception as error:  # each decoder has errors of its own
            failure = translate_error(error, "read", self.location)
            if isinstance(failure, OSError):
                failure = InputError(f"cannot read {failure.filename}: {failure.strerror}")
            raise failure from error
        data = np.flip(data, [self.stored_axes.index(axis) for axis in self.flipped_axes])
        # An axis "-" is not found, so it sorts first, and the reshape drops it.
        order = sorted(range(data.ndim), key=lambda i: self.meta.axes.find(self.stored_axes[i]))
        return np.ascontiguousarray(data.transpose(order), self.meta.dtype).reshape(shape)

    def stored_index(self, index: Box) -> Box:
        """Return the box of the file that holds a box of the volume, in the order `stored_axes`."""
        slice_of = dict(zip(self.meta.axes, index, strict=True))
        for axis in self.flipped_axes:
            slice_of[axis] = self._flipped(axis, slice_of[axis])
        return tuple(slice_of.get(axis, slice(0, 1)) for axis in self.stored_axes)

    def _flipped(self, axis: str, part: slice) -> slice:
        """Return the same voxels, counted from the other end of an axis."""
        [length] = self.meta.lengths(axis)
        return slice(length - part.stop, length - part.start)

    def identity_is_exact(self) -> bool:
        """Return whether all voxels go into `identity`."""
        size = math.prod(self.meta.shape) * self.meta.dtype.itemsize
        return self.in_memory() or size <= _HASHED_WHOLE_BYTES

    def identity(self) -> str:
        """Return a digest of the metadata and voxels as they are now. A large volume is only sampled.

        The path is not part of it, so an input may be moved without making its outputs stale.
        """
        current = self.reopen() if self.reopen else self
        meta = current.meta
        facts = (meta.shape, meta.dtype.name, meta.axes, meta.voxel_size, meta.translation, meta.unit)
        digest = hashlib.sha256(repr(facts).encode())
        if current.identity_is_exact():
            for box in _covering_boxes(meta):
                digest.update(current.read(box).data)
        else:
            for sample in current.read_each(_sample_boxes(meta)):
                digest.update(sample.data)
            sizes = [os.path.getsize(file) for file in current.files() if not paths.is_remote(file)]
            digest.update(repr(sizes).encode())
        return digest.hexdigest()[:32]

    def check_unchanged(self, shape: tuple[int, ...], dtype: Any) -> None:
        """Raise unless the stored array still has the expected shape and type.

        Call this from `connect`: the file may have been replaced since its metadata was read.
        """
        if tuple(shape) != self.meta.lengths(self.stored_axes):
            raise InputError(f"{self.location} changed since it was opened: its shape is now {tuple(shape)}")
        # Masks are stored as bytes where the format has no bool.
        is_mask_as_bytes = self.meta.dtype.name == "bool" and dtype.name == "uint8"
        if dtype.name != self.meta.dtype.name and not is_mask_as_bytes:
            raise InputError(f"{self.location} changed since it was opened: it now holds {dtype.name}")

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_handle": None, "_lock": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _lock=threading.Lock())


def _covering_boxes(meta: Meta) -> Iterator[Box]:
    """Return boxes of bounded size that cover the whole volume, in C order."""
    slices_by_axis: list[list[slice]] = []
    room = _HASHED_WHOLE_BYTES // meta.dtype.itemsize
    for length in reversed(meta.shape):
        width = max(min(length, room), 1)
        slices = [slice(start, min(start + width, length)) for start in range(0, length, width)]
        slices_by_axis.insert(0, slices)
        room //= length
    return itertools.product(*slices_by_axis)


def _sample_boxes(meta: Meta) -> Iterator[Box]:
    """Yield small boxes spread over the volume, each within one chunk. Large chunks get fewer samples."""
    spatial_ndim = len(meta.spatial_axes)
    spatial_chunks = meta.chunks or _ASSUMED_CHUNKS[-spatial_ndim:]
    chunks = (1,) * (len(meta.shape) - spatial_ndim) + spatial_chunks
    affordable = _SAMPLING_BYTES // (math.prod(chunks) * meta.dtype.itemsize)
    count = min(max(affordable, _FEWEST_SAMPLES), _MOST_SAMPLES)
    for point in _spread_points(count, len(meta.shape)):
        yield tuple(map(_sample_slice, point, meta.shape, chunks))


def _spread_points(count: int, ndim: int) -> Iterator[list[float]]:
    """Yield `count` points of the unit cube: two opposite corners, and then points spread within it."""
    yield [0.0] * ndim
    yield [1.0] * ndim
    # Multiples of irrational numbers spread evenly along every axis, with no generator that could change.
    strides = [math.sqrt(prime) for prime in (2, 3, 5, 7, 11)[:ndim]]
    for number in range(count - 2):
        yield [(0.5 + number * stride) % 1 for stride in strides]


def _sample_slice(fraction: float, length: int, chunk: int) -> slice:
    """Return a slice around the voxel at `fraction` of an axis, within the chunk of that voxel."""
    centre = min(int(fraction * length), length - 1)
    chunk_start = centre // chunk * chunk
    start = max(chunk_start, centre - _SAMPLE_WIDTH // 2)
    return slice(start, min(start + _SAMPLE_WIDTH, chunk_start + chunk, length))
