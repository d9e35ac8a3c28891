"""Handing a volume to other daisy code, as a `funlib.persistence.Array`."""

from __future__ import annotations

import logging
import math
import uuid
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from volproc.errors import InputError
from volproc.storage.reader import Reader
from volproc.storage.zarr_n5.metadata.dialects import funlib_placement

_DASK_CHUNK_BYTES = 2**24


def to_funlib(reader: Reader) -> Any:
    """Return a lazy `funlib.persistence.Array` of the reader's voxels.

    funlib holds whole numbers only, and would silently truncate others. So a fractional voxel size is an
    error here, and a fractional corner is rounded with a warning.
    """
    meta = reader.meta
    owner = reader.path or "the array"
    attributes = funlib_placement(meta)
    exact_size = attributes.pop("voxel_size")
    exact_corner = attributes.pop("offset")

    voxel_size = [round(size) for size in exact_size]
    if not np.allclose(exact_size, voxel_size, rtol=1e-9, atol=0):
        raise InputError(
            f"funlib takes whole numbers only, but {owner} has the fractional voxel size {meta.voxel_size}; "
            'open it in a smaller unit, as in vp.open(volume, unit="nm"), or give voxel_size='
        )
    corner = [math.floor(position + 0.5) for position in exact_corner]
    if meta.calibrated and not np.allclose(exact_corner, corner, rtol=0, atol=1e-6):
        logging.getLogger("volproc").warning(
            "funlib takes whole numbers only, so the corner %s of %s becomes %s", exact_corner, owner, corner
        )
    from funlib.persistence import Array

    return Array(_to_dask(reader), offset=corner, voxel_size=voxel_size, **attributes)


def _to_dask(reader: Reader) -> Any:
    """Return a dask array whose chunks line up with the stored ones."""
    import dask.array

    meta = reader.meta
    stored_chunks = None
    if meta.chunks:
        stored_chunks = (1,) * (len(meta.axes) - len(meta.spatial_axes)) + meta.chunks
    chunks = dask.array.core.normalize_chunks(
        "auto", meta.shape, dtype=meta.dtype, limit=_DASK_CHUNK_BYTES, previous_chunks=stored_chunks
    )
    empty = np.empty((0,) * len(meta.shape), meta.dtype)
    return dask.array.map_blocks(
        partial(_read_chunk, reader), chunks=chunks, dtype=meta.dtype, meta=empty, name=_name(reader)
    )


def _name(reader: Reader) -> str:
    """Return the name of a dask array. It goes into the recipe of any function that captures the array."""
    from dask.base import tokenize

    manifest = reader.manifest()
    if manifest is None:  # nothing cheap says whether the voxels are the same as last time
        return f"read-{uuid.uuid4()}"
    return f"read-{tokenize(reader, manifest.identity())}"


def _read_chunk(reader: Reader, block_info: Any) -> NDArray[Any]:
    """Read the chunk that dask asks for. dask passes `block_info` to any function with that parameter."""
    bounds = block_info[None]["array-location"]
    return reader.read(tuple(slice(start, stop) for start, stop in bounds))
