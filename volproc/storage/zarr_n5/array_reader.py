"""Reading the voxels of one Zarr or N5 array."""

from __future__ import annotations

import copy
import os
import warnings
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from numpy.typing import NDArray

from volproc.algorithms.boxes import Box
from volproc.errors import InputError
from volproc.storage.file_metadata import parsing
from volproc.storage.fs import kvstore, paths
from volproc.storage.manifest import Manifest
from volproc.storage.meta import Meta
from volproc.storage.reader import Reader
from volproc.storage.zarr_n5 import nodes
from volproc.storage.zarr_n5.chunk_files import absent_chunks_are_zero, chunk_boxes, chunk_files
from volproc.storage.zarr_n5.manifests import LEVELS_MANIFEST_KEY, MANIFEST_KEY, added_level_names
from volproc.storage.zarr_n5.nodes import Json, Node
from volproc.storage.zarr_n5.repairs import repaired_metadata

_METADATA_FILE = {"zarr3": "zarr.json", "zarr2": ".zarray", "n5": "attributes.json"}
_PARALLEL_READS = 4
# How tensorstore's errors begin when it refuses an array's metadata. It reports a NaN among the attributes
# as lost data.
_METADATA_REFUSED = ("INVALID_ARGUMENT", "FAILED_PRECONDITION", "DATA_LOSS", "Error parsing")


class ChunkedReader(Reader):
    """Reads one level of a Zarr or N5 image: with tensorstore, or else with zarr-python.

    `path` is the image, and `location` is the array that holds its level number `level`. For an array that
    belongs to no image, the two paths are the same.
    """

    _cache_size = 0  # bytes

    def __init__(self, path: str, location: str, kind: str, level: int, meta: Meta, stored_axes: str) -> None:
        super().__init__(path, meta, stored_axes)
        self.location = location
        self.kind = kind
        self.level = level

    def connect(self) -> Any:
        node = nodes.read_node(self.location, self.kind)
        if node is None or node.array is None:
            raise self._gone_error()
        with parsing(self.location):
            metadata = self._metadata_override(node)
        try:
            array = kvstore.open_array(self.location, self.kind, metadata, self._cache_size)
        except ValueError as error:
            if self.kind == "n5" or not str(error).startswith(_METADATA_REFUSED):
                raise
            array = _open_with_zarr_python(self.location, metadata or node.array)
        self.check_unchanged(array.shape, array.dtype)
        return array

    def fetch(self, handle: Any, index: Box) -> NDArray[Any]:
        data = handle[index]
        if not isinstance(data, np.ndarray):  # tensorstore gives a view that is yet to be read
            data = data.read().result()
        self._require_present()
        return data

    def read_each(self, indices: Iterator[Box]) -> Iterator[NDArray[Any]]:
        # A read within one chunk uses only one core, or waits for one reply, so several are run at once.
        with ThreadPoolExecutor(_PARALLEL_READS) as pool:
            yield from pool.map(self.read, indices)

    def with_cache(self, size: int) -> Reader:
        reader = copy.copy(self)  # which is not yet connected
        reader._cache_size = size
        return reader

    def local_files(self, index: Box) -> Iterable[tuple[str, str]]:
        node = None if paths.is_remote(self.location) else nodes.read_node(self.location, self.kind)
        if node is None or node.array is None:
            return []
        return chunk_files(node, index)

    def occupied_boxes(self) -> Iterable[Box] | None:
        node = None if paths.is_remote(self.location) else nodes.read_node(self.location, self.kind)
        if node is None or node.array is None or not absent_chunks_are_zero(node):
            return None
        self.handle()  # raises if the array is no longer the one that was opened
        return self._boxes_of_files(node)

    def _boxes_of_files(self, array: Node) -> Iterator[Box]:
        for stored_box in chunk_boxes(array):
            slice_of = {"t": slice(0, 1)} | dict(zip(self.stored_axes, stored_box, strict=True))
            for axis in self.flipped_axes:
                slice_of[axis] = self._flipped(axis, slice_of[axis])
            yield tuple(slice_of[axis] for axis in "t" + self.meta.spatial_axes)
        self._require_present()

    def _require_present(self) -> None:
        """Absent chunks read as zeros, and so would an array that was moved, or whose disk has gone."""
        is_local = not paths.is_remote(self.location)
        if is_local and not os.path.exists(f"{self.location}/{_METADATA_FILE[self.kind]}"):
            raise self._gone_error()

    def manifest(self) -> Manifest | None:
        # A bare array carries its own manifest. That of a level is in the image's group.
        for path in dict.fromkeys((self.location, str(self.path))):
            node = nodes.read_node(path, self.kind)
            if node is None:
                continue
            level_name = self.location.removeprefix(f"{path}/")
            key = LEVELS_MANIFEST_KEY if level_name in added_level_names(node) else MANIFEST_KEY
            if key in node.attributes:
                return Manifest.from_json(node.attributes[key], self.path)
        return None

    def _metadata_override(self, array: Node) -> Json | None:
        """Return the metadata to open the array with, or None to use what is stored."""
        return repaired_metadata(array)

    def _gone_error(self) -> InputError:
        return InputError(f"{self.location} is gone: it was moved or deleted since it was opened")


def _open_with_zarr_python(path: str, metadata: Json) -> Any:
    """Open a Zarr array that tensorstore refuses.

    tensorstore lacks Zarr 2 filters and the codecs lz4, lzma and `numcodecs.*`, and is strict about the
    options of the others.
    """
    import zarr

    codecs = [metadata.get(key) for key in ("filters", "compressor", "codecs")]
    if "pickle" in str(codecs).lower():
        raise InputError(f"{path} is stored with pickle, which could run any code; volproc does not read it")
    options = paths.fsspec_options(path) if paths.is_remote(path) else None
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # zarr warns of codecs outside the specification, which we expect
        stored = zarr.open_array(path, mode="r", zarr_format=metadata["zarr_format"], storage_options=options)
        return zarr.Array.from_dict(stored.store_path, metadata)
