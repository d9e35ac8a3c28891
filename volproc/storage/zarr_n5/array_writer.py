"""Describing a new Zarr or N5 array, and writing its voxels."""

from __future__ import annotations

import itertools
import math
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from volproc.algorithms.boxes import Box
from volproc.storage.file_metadata import ArrayLayout
from volproc.storage.fs import kvstore, paths
from volproc.storage.meta import Meta
from volproc.storage.zarr_n5.array_reader import ChunkedReader
from volproc.storage.zarr_n5.metadata import arrays, dialects, extras
from volproc.storage.zarr_n5.nodes import Node

# How tensorstore's errors begin when it cannot decode a chunk or shard.
_DAMAGED_FILE = ("INVALID_ARGUMENT", "FAILED_PRECONDITION", "DATA_LOSS", "OUT_OF_RANGE")


class ArrayWriter(ChunkedReader):
    """Reads and writes an array that was created from a `level_node`."""

    def __init__(self, path: str, location: str, kind: str, level: int, meta: Meta) -> None:
        super().__init__(path, location, kind, level, meta, meta.axes)

    def write(self, index: Box, data: NDArray[Any]) -> None:
        """Store a box of whole chunks or shards, durably. One that is all zeros gets no file."""
        try:
            self._write_over_damage(index, data)
        except ValueError as error:
            raise kvstore.translate_error(error, "write", self.location) from error

    def _metadata_override(self, array: Node) -> None:
        # The metadata that volproc wrote needs no repair, and a repair drops options that writing needs.
        return None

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
            for key in self._files_within(index):
                paths.remove(self.location, key)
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

    def _files_within(self, index: Box) -> list[str]:
        """Return the keys of the chunks, or of the shards, that lie wholly within a box."""
        layout = _layout_for(self.meta)
        file_shape = layout.shards or layout.chunks or ()
        ranges = []
        for part, file_length, array_length in zip(index, file_shape, layout.shape, strict=True):
            first = math.ceil(part.start / file_length)
            # At the end of the array, the last file counts although it is not full.
            at_the_end = part.stop == array_length
            end = math.ceil(part.stop / file_length) if at_the_end else part.stop // file_length
            ranges.append(range(first, end))
        if self.kind == "n5":
            ranges.reverse()
        prefix = "c/" if self.kind == "zarr3" else ""
        return [prefix + "/".join(map(str, position)) for position in itertools.product(*ranges)]


def level_node(path: str, kind: str, meta: Meta, codec: str | None = None, *, as_bytes: bool = False) -> Node:
    """Return the metadata and attributes of a new array for one level. Nothing is written.

    With `as_bytes`, bool is stored as uint8. In N5 it always is.
    """
    layout = _layout_for(meta)
    if meta.dtype == bool and (as_bytes or kind == "n5"):
        layout = replace(layout, dtype=np.dtype("uint8"))
    metadata = arrays.new_metadata(kind, layout, codec or _default_codec(kind, meta))
    if kind == "zarr3":
        metadata["dimension_names"] = list(meta.axes)
    attributes = dialects.placing_attributes(meta, kind) | {extras.KEY: extras.to_json(meta)}
    return Node(path, kind, attributes, metadata)


def _default_codec(kind: str, meta: Meta) -> str:
    if kind == "n5":
        return "gzip"  # N5 readers need plug-ins for all the others
    # Blosc shuffles bytes, which helps with images, but breaks up the runs of equal ids in labels.
    return "zstd" if meta.is_labels else "blosc"


def _layout_for(meta: Meta) -> ArrayLayout:
    """Return how a volume is stored. Each time point and each channel has chunks of its own."""
    time_and_channel = (1,) * (len(meta.axes) - len(meta.spatial_axes))
    chunks = _as_ints(time_and_channel + tuple(meta.chunks or meta.spatial_shape))
    shards = _as_ints(time_and_channel + tuple(meta.shards)) if meta.shards else None
    return ArrayLayout(_as_ints(meta.shape), meta.dtype, chunks, shards)


def _as_ints(sizes: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(map(int, sizes))  # numpy's integers cannot be written as JSON
