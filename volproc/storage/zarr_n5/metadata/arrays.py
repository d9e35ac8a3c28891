"""An array's own metadata: its shape, type, chunks and codecs, in each of the three kinds of store."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from volproc.errors import InputError
from volproc.storage.file_metadata import ArrayLayout, parsing
from volproc.storage.zarr_n5.nodes import Json, Node

_MAX_CHUNK_BYTES = 2**33

# Every codec runs at level 1: higher levels cost much time and save little.
_LEVEL = 1
# Blosc's own block size, 32 KiB, is slower. It shuffles bytes, because shuffling bits makes real images up
# to a fifth larger.
_BLOSC_SETTINGS = {"cname": "zstd", "clevel": _LEVEL, "shuffle": 1, "blocksize": 2**18}


def layout_of(array: Node) -> ArrayLayout:
    """Return the shape, type, chunks and shards that an array's metadata states, slowest axis first."""
    if array.attributes.get("isLabelMultiset"):
        raise InputError(
            f"{array.path} holds Paintera label multisets, which volproc cannot read; "
            "export it from Paintera as plain labels"
        )
    metadata = array.array or {}
    with parsing(array.path):
        shards = None
        if array.kind == "n5":  # it lists x first
            shape = metadata["dimensions"][::-1]
            chunks = metadata["blockSize"][::-1]
            type_name = metadata["dataType"]
        elif array.kind == "zarr2":
            shape = metadata["shape"]
            chunks = metadata["chunks"]
            type_name = metadata["dtype"]
        else:
            shape = metadata["shape"]
            type_name = metadata["data_type"]
            chunks, shards = _zarr3_chunks_and_shards(metadata)

        ndim = len(shape)
        sizes_are_valid = (
            _are_sizes(shape, ndim, minimum=0)
            and _are_sizes(chunks, ndim, minimum=1)
            and (not shards or _are_sizes(shards, ndim, minimum=1))
        )
        if not sizes_are_valid:
            raise ValueError(f"shape {shape} with chunks {chunks}")
        dtype = _dtype(type_name, array.path)
    if math.prod(chunks) * dtype.itemsize > _MAX_CHUNK_BYTES:
        raise InputError(f"{array.path} claims chunks of {tuple(chunks)}, too large to decode in memory")
    return ArrayLayout(tuple(shape), dtype, tuple(chunks), tuple(shards) if shards else None)


def new_metadata(kind: str, layout: ArrayLayout, codec: str) -> Json:
    """Return the metadata of a new array. `codec` is one of those that `Storage` accepts."""
    if kind == "n5":
        return _n5_metadata(layout, codec)
    if kind == "zarr2":
        return _zarr2_metadata(layout, codec)
    return _zarr3_metadata(layout, codec)


def _zarr3_chunks_and_shards(metadata: Json) -> tuple[Any, Any]:
    """In a sharded array, the chunk grid is that of the shards, and the sharding codec has the chunks."""
    chunks = metadata["chunk_grid"]["configuration"]["chunk_shape"]
    shards = None
    for codec in metadata["codecs"]:
        if isinstance(codec, dict) and codec["name"] == "sharding_indexed":
            shards = chunks
            chunks = codec["configuration"]["chunk_shape"]
    return chunks, shards


def _are_sizes(sizes: Any, ndim: int, minimum: int) -> bool:
    return len(sizes) == ndim and all(type(size) is int and size >= minimum for size in sizes)


def _dtype(type_name: Any, path: str) -> np.dtype[Any]:
    error = InputError(f"{path} holds {type_name}; volproc reads bool, integer and float voxels")
    if not isinstance(type_name, str):  # such as the list that describes a structured type
        raise error
    try:
        return np.dtype(type_name)
    except TypeError:
        raise error from None


def _n5_metadata(layout: ArrayLayout, codec: str) -> Json:
    return {
        "dimensions": list(layout.shape)[::-1],
        "blockSize": _chunk_shape(layout)[::-1],
        "dataType": layout.dtype.name,
        "compression": {"type": "raw"} if codec == "none" else {"type": codec} | _codec_settings(codec),
    }


def _zarr2_metadata(layout: ArrayLayout, codec: str) -> Json:
    return {
        "zarr_format": 2,
        "shape": list(layout.shape),
        "chunks": _chunk_shape(layout),
        "dtype": layout.dtype.newbyteorder("<").str,
        "compressor": None if codec == "none" else {"id": codec} | _codec_settings(codec),
        "fill_value": _fill_value(layout),
        "filters": None,
        "order": "C",
        "dimension_separator": "/",
    }


def _zarr3_metadata(layout: ArrayLayout, codec: str) -> Json:
    little_endian = {"name": "bytes", "configuration": {"endian": "little"}}
    codecs: list[Json] = [little_endian]
    if codec != "none":
        settings = _codec_settings(codec)
        if codec == "blosc":
            settings |= {"shuffle": "shuffle", "typesize": layout.dtype.itemsize}
        elif codec == "zstd":
            settings["checksum"] = False
        codecs.append({"name": codec, "configuration": settings})

    file_shape = _chunk_shape(layout)
    if layout.shards:
        sharding = {
            "chunk_shape": _chunk_shape(layout),
            "codecs": codecs,
            "index_codecs": [little_endian, {"name": "crc32c"}],
            "index_location": "end",
        }
        codecs = [{"name": "sharding_indexed", "configuration": sharding}]
        file_shape = list(layout.shards)
    return {
        "zarr_format": 3,
        "node_type": "array",
        "shape": list(layout.shape),
        "data_type": layout.dtype.name,
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": file_shape}},
        "chunk_key_encoding": {"name": "default", "configuration": {"separator": "/"}},
        "fill_value": _fill_value(layout),
        "codecs": codecs,
    }


def _codec_settings(codec: str) -> Json:
    return dict(_BLOSC_SETTINGS) if codec == "blosc" else {"level": _LEVEL}


def _chunk_shape(layout: ArrayLayout) -> list[int]:
    return list(layout.chunks or layout.shape)


def _fill_value(layout: ArrayLayout) -> bool | int:
    return False if layout.dtype == bool else 0
