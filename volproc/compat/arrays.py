"""Making the Zarr arrays that `distributed_eval` takes as its input."""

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
    """Store an array as a Zarr array.

    Parameters
    ----------
    write_path : str or path
        Where to store it. An earlier array there is replaced, but a folder with other files is refused.
    array : numpy.ndarray
        The data.
    chunks : sequence of int
        The shape of a chunk.

    Returns
    -------
    zarr.Array
        The stored array, open for reading and writing.

    Examples
    --------
    >>> import numpy as np
    >>> from volproc.compat import numpy_array_to_zarr
    >>> stored = numpy_array_to_zarr("raw.zarr", np.ones((8, 8), np.uint8), chunks=(4, 4))
    >>> stored.shape, stored.chunks
    ((8, 8), (4, 4))
    """
    import zarr

    chunks = checks.per_axis("chunks", chunks, "." * array.ndim, "the array", minimum=1)
    output = ImageOutput(write_path, vp.Storage(format="zarr"))
    # zarr would empty any folder, even the one that `array` is read from.
    input_path = stored_path(array)
    output.check([input_path] if input_path else [])
    stored = zarr.open_array(output.path, mode="w", shape=array.shape, chunks=chunks, dtype=array.dtype)
    stored[...] = array
    return stored


def wrap_folder_of_tiffs(
    filename_pattern: str, block_index_pattern: str = r"_(Z)(\d+)(Y)(\d+)(X)(\d+)"
) -> Any:
    """Open TIFF files that each hold one block of a volume as one Zarr array, without copying them.

    Parameters
    ----------
    filename_pattern : str
        A glob that matches the files. They must have the same shape and type, and no block may be missing.
    block_index_pattern : str, optional
        A regular expression that finds a block's position in its file name. For each axis, it has one group
        for the axis's name and one for the position. The default matches names such as "raw_Z0Y1X2.tif".

    Returns
    -------
    zarr.Array
        A read-only array, in which each file is one chunk.

    Examples
    --------
    >>> import numpy as np
    >>> import tifffile
    >>> from volproc.compat import wrap_folder_of_tiffs
    >>> for x in range(3):
    ...     _ = tifffile.imwrite(f"raw_Z0Y0X{x}.tif", np.full((2, 8, 8), x, np.uint8))
    >>> wrap_folder_of_tiffs("raw_*.tif").shape
    (2, 8, 24)
    """
    import tifffile
    import zarr

    pattern = os.path.abspath(os.path.expanduser(filename_pattern))
    try:
        files = tifffile.TiffSequence(pattern, pattern=block_index_pattern)
    except (ValueError, re.error) as error:
        raise InputError(f"cannot arrange the files {pattern}: {error.__cause__ or error}") from None
    missing = set(np.ndindex(files.shape)) - set(files.indices)
    if missing:  # tifffile would read these blocks as zeros
        raise InputError(f"{pattern} has no file for the block {min(missing)}, counted from the first file's")
    if files.files_missing:  # no block is missing, so there are more files than blocks
        raise InputError(f"{pattern} matches several files for one block; narrow it")
    first = tifffile.imread(files[0])
    if first.ndim != len(files.shape):
        raise InputError(
            f"{files[0]} has {first.ndim} axes, but its name gives a position on {len(files.shape)} axes"
        )
    files.imread = partial(_read_block, first.shape, first.dtype)
    tiled_axes = {axis: axis for axis in range(first.ndim)}
    store = files.aszarr(axestiled=tiled_axes, chunkshape=first.shape, chunkdtype=first.dtype)
    return zarr.open_array(store, mode="r")


def _read_block(shape: tuple[int, ...], dtype: np.dtype[Any], file: str) -> NDArray[Any]:
    """Read one file, and check its shape and type. Zarr would accept any file with as many bytes."""
    import tifffile

    block = tifffile.imread(file)
    if (block.shape, block.dtype) != (shape, dtype):
        raise InputError(f"{file} holds {block.dtype} {block.shape}, but the first block is {dtype} {shape}")
    return block
