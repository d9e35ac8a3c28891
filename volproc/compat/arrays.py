"""Zarr arrays to give to `distributed_eval`."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

import volproc as vp
from volproc import checks
from volproc.errors import InputError
from volproc.storage.readers.objects import stored_path
from volproc.storage.zarr_n5.image_output import ImageOutput


def numpy_array_to_zarr(
    write_path: str | os.PathLike[str], array: NDArray[Any], chunks: Sequence[int]
) -> Any:
    """Store `array`, in place of an earlier one. Returns the Zarr array, open for reading and writing."""
    import zarr

    chunks = checks.per_axis("chunks", chunks, "." * array.ndim, "the array", minimum=1)
    output = ImageOutput(write_path, vp.Storage(format="zarr"))
    output.check(list(filter(None, [stored_path(array)])))  # zarr would empty any folder
    stored = zarr.open_array(output.path, mode="w", shape=array.shape, chunks=chunks, dtype=array.dtype)
    stored[...] = array
    return stored


def wrap_folder_of_tiffs(
    filename_pattern: str, block_index_pattern: str = r"_(Z)(\d+)(Y)(\d+)(X)(\d+)"
) -> Any:
    """The TIFF files that match a glob, each one block of a volume, as a read-only Zarr array."""
    import tifffile
    import zarr

    pattern = os.path.abspath(os.path.expanduser(filename_pattern))
    try:
        files = tifffile.TiffSequence(pattern, pattern=block_index_pattern)
    except (ValueError, re.error) as error:
        raise InputError(f"cannot arrange the files {pattern}: {error.__cause__ or error}") from None
    if gaps := set(np.ndindex(files.shape)) - set(files.indices):  # tifffile would read them as zeros
        raise InputError(f"{pattern} has no file for the block {min(gaps)}, counted from the first file's")
    if files.files_missing:
        raise InputError(f"{pattern} matches several files for one block; narrow it")
    first = tifffile.imread(files[0])
    if first.ndim != len(files.shape):
        raise InputError(
            f"{files[0]} has {first.ndim} axes, but its name gives a place on {len(files.shape)}"
        )
    files.imread = partial(_read_block, first.shape, first.dtype)
    tiling = {axis: axis for axis in range(first.ndim)}
    return zarr.open_array(
        files.aszarr(axestiled=tiling, chunkshape=first.shape, chunkdtype=first.dtype), mode="r"
    )


def _read_block(shape: tuple[int, ...], dtype: np.dtype[Any], file: str) -> NDArray[Any]:
    """Zarr would take the bytes of any file of the same size for a block."""
    import tifffile

    block = tifffile.imread(file)
    if (block.shape, block.dtype) != (shape, dtype):
        raise InputError(f"{file} holds {block.dtype} {block.shape}, but the first block is {dtype} {shape}")
    return block
