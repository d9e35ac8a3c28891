"""Reading one Zarr or N5 array."""

from __future__ import annotations

import math
import os
import warnings
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from numpy.typing import NDArray

from volproc.algorithms.boxes import Box
from volproc.errors import InputError
from volproc.storage.file_metadata import ArrayLayout, parsing
from volproc.storage.fs import kvstore, paths
from volproc.storage.manifest import Manifest
from volproc.storage.meta import Meta
from volproc.storage.reader import Reader
from volproc.storage.zarr_n5 import nodes
from volproc.storage.zarr_n5.nodes import Json, Node
from volproc.storage.zarr_n5.repairs import mended

MANIFEST_KEY, LEVELS_MANIFEST_KEY = "volproc", "volproc_levels"
_MARKER = {"zarr3": "zarr.json", "zarr2": ".zarray", "n5": "attributes.json"}
_LARGEST_CHUNK = 2**33
# How tensorstore refuses a description. It takes NaN among the attributes for lost data.
_TOO_STRICT = ("INVALID_ARGUMENT", "FAILED_PRECONDITION", "DATA_LOSS", "Error parsing")


class ChunkedReader(Reader):
    """The array at `location`, which is level `level` of the image at `path`."""

    def __init__(self, path: str, location: str, kind: str, level: int, meta: Meta, stored: str) -> None:
        super().__init__(path, meta, stored)
        self.location, self.kind, self.level = location, kind, level

    def connect(self) -> Any:
        node = nodes.read_node(self.location, self.kind)
        if node is None or node.array is None:
            raise self._gone()
        with parsing(self.location):
            described = self.description(node)
        try:
            array = kvstore.open_array(self.location, self.kind, described)
        except ValueError as error:
            if self.kind == "n5" or not str(error).startswith(_TOO_STRICT):
                raise
            array = _with_zarr_python(self.location, described or node.array)
        self.require_shape(array.shape, array.dtype)
        return array

    def description(self, array: Node) -> Json | None:
        """What to open the array with, in place of its stored description."""
        return mended(array)

    def fetch(self, handle: Any, index: Box) -> NDArray[Any]:
        box = handle[index]
        data = box if isinstance(box, np.ndarray) else box.read().result()
        # Absent chunks read as zeros, and so would an array that was moved, or whose disk has gone.
        if not paths.is_remote(self.location) and not os.path.exists(f"{self.location}/{_MARKER[self.kind]}"):
            raise self._gone()
        return data

    def read_each(self, indices: Iterator[Box]) -> Iterator[NDArray[Any]]:
        with ThreadPoolExecutor(4) as pool:  # a read within one chunk uses one core, or waits for one reply
            yield from pool.map(self.read, indices)

    def manifest(self) -> Manifest | None:
        for path in dict.fromkeys((self.location, str(self.path))):
            node = nodes.read_node(path, self.kind)
            added = self.location.removeprefix(f"{path}/") in added_names(node)
            if (
                node is not None
                and (key := LEVELS_MANIFEST_KEY if added else MANIFEST_KEY) in node.attributes
            ):
                return Manifest.from_json(node.attributes[key], self.path)
        return None

    def _gone(self) -> InputError:
        return InputError(f"{self.location} is gone: it was moved or deleted since it was opened")


def added_names(group: Node | None) -> list[str]:
    """The levels that volproc added to an image in place, finished or not."""
    record = group.attributes.get(LEVELS_MANIFEST_KEY) if group else None
    return list(record.get("levels", ())) if isinstance(record, dict) else []


def layout_of(node: Node) -> ArrayLayout:
    """The shape, type and chunks that an array's description states."""
    array = node.array or {}
    if node.attributes.get("isLabelMultiset"):
        raise InputError(
            f"{node.path} holds Paintera label multisets, which volproc cannot read; "
            "export it from Paintera as plain labels"
        )
    with parsing(node.path):
        shards = None
        if node.kind == "n5":
            shape, chunks, dtype = array["dimensions"][::-1], array["blockSize"][::-1], array["dataType"]
        elif node.kind == "zarr2":
            shape, chunks, dtype = array["shape"], array["chunks"], array["dtype"]
        else:
            shape, dtype = array["shape"], array["data_type"]
            chunks = array["chunk_grid"]["configuration"]["chunk_shape"]
            for codec in array["codecs"]:
                if isinstance(codec, dict) and codec["name"] == "sharding_indexed":
                    chunks, shards = codec["configuration"]["chunk_shape"], chunks
        for sizes in (shape, chunks, shards or chunks):
            if len(sizes) != len(shape) or not all(
                type(n) is int and n >= (sizes is not shape) for n in sizes
            ):
                raise ValueError(f"shape {shape} with chunks {chunks}")
        try:
            kind = np.dtype(dtype if isinstance(dtype, str) else "unknown")
        except TypeError:
            raise InputError(
                f"{node.path} holds {dtype}; volproc reads bool, integer and float voxels"
            ) from None
    if math.prod(chunks) * kind.itemsize > _LARGEST_CHUNK:
        raise InputError(f"{node.path} claims chunks of {tuple(chunks)}, too large to decode in memory")
    return ArrayLayout(tuple(shape), kind, tuple(chunks), shards and tuple(shards))


def _with_zarr_python(path: str, described: Json) -> Any:
    """tensorstore lacks Zarr 2 filters, lz4, lzma and `numcodecs.*` codecs, and is strict about the rest."""
    import zarr

    codecs = [described.get(key) for key in ("filters", "compressor", "codecs")]
    if "pickle" in str(codecs).lower():
        raise InputError(f"{path} is stored with pickle, which could run any code; volproc does not read it")
    options = paths.fsspec_options(path) if paths.is_remote(path) else None
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about codecs outside the specification, which is why we are here
        stored = zarr.open_array(
            path, mode="r", zarr_format=described["zarr_format"], storage_options=options
        )
        return zarr.Array.from_dict(stored.store_path, described)
