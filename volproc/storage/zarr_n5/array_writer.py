"""Creating and writing one Zarr or N5 array."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from volproc.algorithms.boxes import Box
from volproc.storage.file_metadata import ArrayLayout
from volproc.storage.fs import kvstore, paths
from volproc.storage.meta import Meta
from volproc.storage.zarr_n5 import nodes
from volproc.storage.zarr_n5.array_reader import ChunkedReader
from volproc.storage.zarr_n5.metadata import dialects, extras
from volproc.storage.zarr_n5.nodes import Json, Node

_DAMAGED = ("INVALID_ARGUMENT", "FAILED_PRECONDITION", "DATA_LOSS", "OUT_OF_RANGE")


class ArrayWriter(ChunkedReader):
    """An array that `level_node` described, to read and write."""

    def __init__(self, path: str, location: str, kind: str, level: int, meta: Meta) -> None:
        super().__init__(path, location, kind, level, meta, meta.axes)

    def description(self, array: Node) -> None:
        """Our own needs no mending, and writing needs all of it."""

    def write(self, index: Box, data: NDArray[Any]) -> None:
        """Store whole chunks or shards, durably. Those that are all zero become no file."""
        try:
            array = self.handle()
            try:
                self._store(array[index], data)
            except ValueError as error:
                # At the edge and in shards tensorstore merges with the old file, which may be damaged.
                if not str(error).startswith(_DAMAGED):
                    raise
                for key in self._files_within(index):
                    paths.remove(self.location, key)
                self._store(array[index], data)
        except ValueError as error:
            raise kvstore.translate_error(error, "write", self.location) from error

    def _store(self, box: Any, data: NDArray[Any]) -> None:
        if self.meta.shards is None:
            box.write(data, can_reference_source_data_indefinitely=True).result()
            return
        import tensorstore

        with tensorstore.Transaction() as together:  # or a shard is rewritten for each of its chunks
            box.with_transaction(together).write(data, can_reference_source_data_indefinitely=True).result()

    def _files_within(self, index: Box) -> list[str]:
        grain = _grain(self.meta)
        spans = [
            range(-(-part.start // size), -(-n // size) if part.stop == n else part.stop // size)
            for part, size, n in zip(index, grain.shards or grain.chunks or (), grain.shape, strict=True)
        ]
        cells = itertools.product(*(spans[::-1] if self.kind == "n5" else spans))
        return [("c/" if self.kind == "zarr3" else "") + "/".join(map(str, cell)) for cell in cells]


def level_node(path: str, kind: str, meta: Meta, codec: str | None = None, *, as_bytes: bool = False) -> Node:
    """The description of a level. `as_bytes` stores bool as uint8, as N5 always does."""
    grain = _grain(meta)
    if meta.dtype == bool and (as_bytes or kind == "n5"):
        grain = ArrayLayout(grain.shape, np.dtype("uint8"), grain.chunks, grain.shards)
    # N5 readers need plug-ins for all but gzip. Shuffling bytes helps images, and harms runs of equal ids.
    codec = codec or ("gzip" if kind == "n5" else "zstd" if meta.is_labels else "blosc")
    array = described(kind, grain, codec) | ({"dimension_names": list(meta.axes)} if kind == "zarr3" else {})
    return Node(
        path, kind, dialects.placing_attributes(meta, kind) | {extras.KEY: extras.to_json(meta)}, array
    )


def replace_array(node: Node) -> None:
    """Create an empty array in place of whatever is at its path."""
    nodes.delete_node(node.path)
    nodes.write_node(node)


def described(kind: str, grain: ArrayLayout, codec: str) -> Json:
    """An array's own description. Level 1 throughout: higher ones cost much time and save little."""
    shape, chunks = list(grain.shape), list(grain.chunks or grain.shape)
    settings: Json = {"level": 1}
    if codec == "blosc":
        # Blosc's own choice, 32 KiB, is slower. Shuffling bits makes real images up to a fifth larger.
        settings = {"cname": "zstd", "clevel": 1, "shuffle": 1, "blocksize": 2**18}
    zero = False if grain.dtype == bool else 0
    if kind == "n5":
        compression = {"type": "raw"} if codec == "none" else {"type": codec} | settings
        values = (shape[::-1], chunks[::-1], grain.dtype.name, compression)
        return dict(zip(nodes.N5_ARRAY_KEYS, values, strict=True))
    if kind == "zarr2":
        return {
            "zarr_format": 2,
            "shape": shape,
            "chunks": chunks,
            "dtype": grain.dtype.newbyteorder("<").str,
            "compressor": None if codec == "none" else {"id": codec} | settings,
            "fill_value": zero,
            "filters": None,
            "order": "C",
            "dimension_separator": "/",
        }
    more: Json = {
        "blosc": {"shuffle": "shuffle", "typesize": grain.dtype.itemsize},
        "zstd": {"checksum": False},
    }
    raw = {"name": "bytes", "configuration": {"endian": "little"}}
    codecs = (
        [raw] if codec == "none" else [raw, {"name": codec, "configuration": settings | more.get(codec, {})}]
    )
    if grain.shards:
        inner = {"chunk_shape": chunks, "codecs": codecs, "index_codecs": [raw, {"name": "crc32c"}]}
        codecs = [{"name": "sharding_indexed", "configuration": inner | {"index_location": "end"}}]
    return {
        "zarr_format": 3,
        "node_type": "array",
        "shape": shape,
        "data_type": grain.dtype.name,
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": list(grain.shards or chunks)}},
        "chunk_key_encoding": {"name": "default", "configuration": {"separator": "/"}},
        "fill_value": zero,
        "codecs": codecs,
    }


def _grain(meta: Meta) -> ArrayLayout:
    lead = (1,) * (len(meta.axes) - len(meta.spatial_axes))
    chunks = tuple(map(int, (*lead, *(meta.chunks or meta.spatial_shape))))
    shards = meta.shards and tuple(map(int, (*lead, *meta.shards)))
    return ArrayLayout(tuple(map(int, meta.shape)), meta.dtype, chunks, shards)
