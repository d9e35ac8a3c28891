"""Handing a volume to other daisy code."""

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


def to_funlib(source: Reader) -> Any:
    """A lazy `funlib.persistence.Array`. funlib holds whole numbers only, and would truncate in silence."""
    meta, owner = source.meta, source.path or "the array"
    placement = funlib_placement(meta)
    size, corner = placement.pop("voxel_size"), placement.pop("offset")
    whole_size = [round(each) for each in size]
    if not np.allclose(size, whole_size, rtol=1e-9, atol=0):
        raise InputError(
            f"funlib takes whole numbers only, but {owner} has the fractional voxel size {meta.voxel_size}; "
            'open it in a smaller unit, as in vp.open(volume, unit="nm"), or give voxel_size='
        )
    offset = [math.floor(each + 0.5) for each in corner]
    if meta.calibrated and not np.allclose(corner, offset, rtol=0, atol=1e-6):
        logging.getLogger("volproc").warning(
            "funlib takes whole numbers only, so the corner %s of %s becomes %s", corner, owner, offset
        )
    import dask.array
    from funlib.persistence import Array

    lead = (1,) * (len(meta.axes) - len(size))
    chunks = dask.array.core.normalize_chunks(
        "auto", meta.shape, dtype=meta.dtype, limit=2**24, previous_chunks=meta.chunks and lead + meta.chunks
    )
    empty = np.empty((0,) * len(meta.shape), meta.dtype)
    read = partial(_read, source)
    data = dask.array.map_blocks(
        read, chunks=chunks, dtype=meta.dtype, meta=empty, name=f"read-{uuid.uuid4()}"
    )
    return Array(data, offset=offset, voxel_size=whole_size, **placement)


def _read(source: Reader, block_info: Any) -> NDArray[Any]:
    return source.read(tuple(slice(*span) for span in block_info[None]["array-location"]))
