"""Describing a new Zarr or N5 array, and writing its voxels."""

from __future__ import annotations

import itertools
import math
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from volproc.algorithms.boxes import Box
from volproc.storage.conventions import FIRST
from volproc.storage.file_metadata import ArrayLayout
from volproc.storage.fs import kvstore, outages, paths
from volproc.storage.manifest import Manifest
from volproc.storage.meta import Meta
from volproc.storage.reader import Reader
from volproc.storage.zarr_n5 import nodes
from volproc.storage.zarr_n5.array_reader import ChunkedReader
from volproc.storage.zarr_n5.metadata import arrays, dialects, extras
from volproc.storage.zarr_n5.nodes import Node

# How tensorstore's errors begin when it cannot decode a chunk or shard.
_DAMAGED_FILE = ("INVALID_ARGUMENT", "FAILED_PRECONDITION", "DATA_LOSS", "OUT_OF_RANGE")
_SAMPLED_ROW_STEP = 16
_UNFINISHED_FILE = re.compile(r"\d+_[0-9a-f]{16}\.__lock")  # tensorstore renames it once it is whole


class ArrayWriter(ChunkedReader):
    """Reads and writes an array that was created from a `level_node`.

    Each chunk is a file, or each shard if there are shards. A file's number is its place in their grid, in C
    order.
    """

    def __init__(self, path: str, location: str, kind: str, level: int, meta: Meta) -> None:
        super().__init__(path, location, kind, level, meta, meta.axes)

    @outages.waits
    def write(self, index: Box, data: NDArray[Any], original: Reader | None = None) -> None:
        """Store a box of whole chunks or shards, durably. One that is all zeros gets no file.

        If `data` is that same box of an `original` whose files suit this array, they are copied as they are.
        That spares compressing them again.
        """
        # tensorstore would make the folders of a moved array anew, and they would be in the next run's way.
        if not paths.is_remote(self.location) and not self.exists():
            raise self._gone_error()
        try:
            if original is not None and self._is_stored_like(original):
                self._copy_files(original.location, index, data)
            else:
                self._write_over_damage(index, data)
        except ValueError as error:
            raise kvstore.translate_error(error, "write", self.location) from error

    def exists(self) -> bool:
        """Return whether the array's metadata is there."""
        node = nodes.read_node(self.location, self.kind)
        return node is not None and node.array is not None

    def files_of(self, index: Box, data: NDArray[Any]) -> Iterator[tuple[int, bool]]:
        """Yield the number of each file in a box, and whether writing `data` there must leave that file."""
        for position in self._positions_within(index):
            within_data = []
            for at, length, part in zip(position, self.file_shape, index, strict=True):
                begin = at * length - part.start
                within_data.append(slice(begin, begin + length))
            yield self._number(position), _has_nonzero(data[tuple(within_data)])

    @outages.waits
    def stored_files(self) -> NDArray[np.bool_]:
        """Return for each file number whether the file exists. No worker may be writing."""
        stored = np.zeros(math.prod(self.file_counts), bool)
        ndim = len(self.file_counts)
        for names in _numbered_files(f"{self.location}/{self._key_prefix}".rstrip("/"), ndim):
            position = [int(name) for name in names]
            if self.kind == "n5":
                position.reverse()
            if all(at < count for at, count in zip(position, self.file_counts, strict=True)):
                stored[self._number(position)] = True
        return stored

    @outages.waits
    def has_files(self, numbers: Iterable[int]) -> bool:
        """Return whether the files with these numbers exist. It suits a few files only."""
        keys = [self._key(np.unravel_index(number, self.file_counts)) for number in numbers]
        if not paths.is_remote(self.location):
            return all(os.path.exists(f"{self.location}/{key}") for key in keys)
        with paths.reaching("list", self.location) as store:
            listings = [store.list(store.KeyRange(key, f"{key}0")) for key in keys]
            return all(key.encode() in listing.result() for key, listing in zip(keys, listings, strict=True))

    def _metadata_override(self, array: Node) -> None:
        # The metadata that volproc wrote needs no repair, and a repair drops options that writing needs.
        return None

    def _is_stored_like(self, other: Reader) -> bool:
        """Return whether `other` is a local Zarr array whose files would mean the same voxels in this one."""
        import tensorstore

        if not isinstance(other, ChunkedReader) or other.kind == "n5" or paths.is_remote(other.location):
            return False
        is_read_as_stored = other.stored_axes == self.stored_axes and not other.flipped_axes
        if not is_read_as_stored or other.meta.dtype != self.meta.dtype:
            return False
        array = other.handle()
        return isinstance(array, tensorstore.TensorStore) and _encoding(array) == _encoding(self.handle())

    def _copy_files(self, folder: str, index: Box, data: NDArray[Any]) -> None:
        """Copy the files of a box from the array in `folder`, apart from those where `data` is all zeros."""
        store = self.handle().kvstore
        writes = []
        for number, is_stored in self.files_of(index, data):
            key = self._key(np.unravel_index(number, self.file_counts))
            content = Path(folder, key).read_bytes() if is_stored else None  # None deletes an earlier file
            writes.append(store.write(key, content))
        for write in writes:
            write.result()

    def _write_over_damage(self, index: Box, data: NDArray[Any]) -> None:
        """Write a box, and if its old files are damaged, delete them and write it again.

        In shards, and at the border of the array, tensorstore reads the old file to merge it with the data.
        """
        array = self.handle()
        try:
            self._store(array[index], data)
        except ValueError as error:
            if not str(error).startswith(_DAMAGED_FILE):
                raise
            for position in self._positions_within(index):
                paths.remove(self.location, self._key(position))
            self._store(array[index], data)

    def _store(self, view: Any, data: NDArray[Any]) -> None:
        if self.meta.shards is None:
            view.write(data, can_reference_source_data_indefinitely=True).result()
            return
        import tensorstore

        # Without a transaction, a shard would be rewritten once for each of its chunks.
        with tensorstore.Transaction() as transaction:
            view = view.with_transaction(transaction)
            view.write(data, can_reference_source_data_indefinitely=True).result()

    @cached_property
    def file_shape(self) -> tuple[int, ...]:
        """The voxels of a file along each axis."""
        layout = _layout_for(self.meta)
        return layout.shards or layout.chunks or ()

    @cached_property
    def file_counts(self) -> tuple[int, ...]:
        """The number of files along each axis."""
        sizes = zip(self.meta.shape, self.file_shape, strict=True)
        return tuple(math.ceil(array_length / file_length) for array_length, file_length in sizes)

    @property
    def _key_prefix(self) -> str:
        return "c/" if self.kind == "zarr3" else ""

    def _key(self, position: Sequence[Any]) -> str:
        """Return the path within the array of the file at a position in the grid."""
        ordered = position[::-1] if self.kind == "n5" else position
        return self._key_prefix + "/".join(map(str, ordered))

    def _number(self, position: Sequence[int]) -> int:
        number = 0
        for at, count in zip(position, self.file_counts, strict=True):
            number = number * count + at
        return number

    def _positions_within(self, index: Box) -> Iterator[tuple[int, ...]]:
        """Return the positions in the grid of the files that lie wholly within a box."""
        ranges = []
        for part, file_length, array_length in zip(index, self.file_shape, self.meta.shape, strict=True):
            first = math.ceil(part.start / file_length)
            # At the end of the array, the last file counts although it is not full.
            at_the_end = part.stop == array_length
            end = math.ceil(part.stop / file_length) if at_the_end else part.stop // file_length
            ranges.append(range(first, end))
        return itertools.product(*ranges)


def _has_nonzero(voxels: NDArray[Any]) -> bool:
    """Return `voxels.any()`. That reads them all, whereas one voxel or a few rows often settle it."""
    return bool(voxels.flat[0] or voxels[..., ::_SAMPLED_ROW_STEP, :].any() or voxels.any())


def _encoding(array: Any) -> dict[str, Any]:
    """Return the metadata that says how a `TensorStore` turns its files into voxels."""
    metadata = array.spec().to_json()["metadata"]
    return {key: value for key, value in metadata.items() if key not in ("attributes", "dimension_names")}


def _numbered_files(folder: str, depth: int) -> Iterator[list[str]]:
    """Yield the parts of each path below `folder` that consists of `depth` numbers, such as 0/12/3.

    The unfinished files that killed workers left there are deleted on the way.
    """
    if paths.is_remote(folder):
        with paths.reaching("list", folder) as store:
            keys = store.list().result()
        for key in keys:
            names = key.decode().split("/")
            if len(names) == depth and all(map(str.isdecimal, names)):
                yield names
        return
    try:
        entries = os.listdir(folder)
    except (FileNotFoundError, NotADirectoryError):
        return  # any other error is raised, since it does not show that the files are gone
    for name in filter(_UNFINISHED_FILE.fullmatch, entries):
        Path(folder, name).unlink(missing_ok=True)
    for name in filter(str.isdecimal, entries):
        if depth == 1:
            yield [name]
        else:
            for inner_names in _numbered_files(f"{folder}/{name}", depth - 1):
                yield [name, *inner_names]


def level_node(path: str, kind: str, meta: Meta, codec: str, *, as_bytes: bool = False) -> Node:
    """Return the metadata and attributes of a new array for one level. Nothing is written.

    With `as_bytes`, bool is stored as uint8. In N5 it always is.
    """
    layout = _layout_for(meta)
    if meta.dtype == bool and (as_bytes or kind == "n5"):
        layout = replace(layout, dtype=np.dtype("uint8"))
    metadata = arrays.new_metadata(kind, layout, codec)
    if kind == "zarr3":
        metadata["dimension_names"] = list(meta.axes)
    attributes = dialects.placing_attributes(meta, kind) | {extras.KEY: extras.to_json(meta)}
    return Node(path, kind, attributes, metadata)


def suits_bio_formats(kind: str, manifest: Manifest | None) -> bool:
    """Return whether an output's arrays must all be blosc, unless the user has chosen a codec.

    Bio-Formats (QuPath, OMERO) opens every array of a Zarr 2 store, and knows only blosc and zlib. An output
    that release 0.1.0 began keeps the codecs that it would have had.
    """
    return kind == "zarr2" and (manifest is None or manifest.conventions != FIRST)


def default_codec(kind: str, meta: Meta, manifest: Manifest | None) -> str:
    """Return the codec of a level of the output that has `manifest`."""
    if kind == "n5":
        return "gzip"  # N5 readers need plug-ins for all the others
    # Blosc shuffles bytes, which helps with images, but breaks up the runs of equal ids in labels.
    return "zstd" if meta.is_labels and not suits_bio_formats(kind, manifest) else "blosc"


def _layout_for(meta: Meta) -> ArrayLayout:
    """Return how a volume is stored. Each time point and each channel has chunks of its own."""
    time_and_channel = (1,) * (len(meta.axes) - len(meta.spatial_axes))
    chunks = _as_ints(time_and_channel + tuple(meta.chunks or meta.spatial_shape))
    shards = _as_ints(time_and_channel + tuple(meta.shards)) if meta.shards else None
    return ArrayLayout(_as_ints(meta.shape), meta.dtype, chunks, shards)


def _as_ints(sizes: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(map(int, sizes))  # numpy's integers cannot be written as JSON
