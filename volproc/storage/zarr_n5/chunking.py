"""Choosing the chunks and shards of an output, such that no two blocks write to the same file."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from volproc import checks
from volproc.errors import InputError
from volproc.storage.meta import Meta
from volproc.storage.options import Storage

Shape = tuple[int, ...]

# The most voxels that a default chunk should have, by the number of spatial axes.
_CHUNK_VOXELS = {2: 1024**2, 3: 128**3}
_CHUNK_VOXELS_IN_SHARD = {2: 256**2, 3: 64**3}

_SHORTEST_SIDE = 16  # no side of a chunk is cut to less than this...
_TOLERATED_VOXELS = 2**25  # ...unless the chunk is larger than this, when even a thin one is better
_MAX_CHUNK_BYTES = 2**31 - 64  # the limit of Blosc and of N5


def block_multiple(meta: Meta, storage: Storage) -> Shape | None:
    """Return the shape that a block must be a multiple of, or None if the user chose no chunks or shards."""
    if storage.shards is not None:
        return _chosen_shape("shards", storage.shards, meta)
    return _chosen_shape("chunks", storage.chunks, meta)


def fit(meta: Meta, block: Sequence[int], storage: Storage) -> Meta:
    """Return `meta` with the user's chunks and shards, or by default with chunks that divide `block`."""
    shape = meta.spatial_shape
    chunks = _chosen_shape("chunks", storage.chunks, meta)
    shards = _chosen_shape("shards", storage.shards, meta)
    block = tuple(int(min(side, length)) for side, length in zip(block, shape, strict=True))
    if shards:
        _check_block_is_multiple(block, shape, "shards", shards)
    elif chunks:
        _check_block_is_multiple(block, shape, "chunks", chunks)

    if chunks is None and shards is not None:
        chunks = _subdivide(shards, _CHUNK_VOXELS_IN_SHARD[len(shape)], spans_volume=[False] * len(shape))
    elif chunks is None:
        spans_volume = [side == length for side, length in zip(block, shape, strict=True)]
        chunks = _subdivide(block, _CHUNK_VOXELS[len(shape)], spans_volume)

    if shards and any(shard % chunk for shard, chunk in zip(shards, chunks, strict=True)):
        raise InputError(f"shards {shards} must be a multiple of the chunks {chunks}")
    if math.prod(chunks) * meta.dtype.itemsize > _MAX_CHUNK_BYTES:
        raise InputError(f"chunks {chunks} of {meta.dtype} are over the limit of 2 GB; choose smaller ones")
    return replace(meta, chunks=chunks, shards=shards)


def _chosen_shape(name: str, sizes: int | Sequence[int] | None, meta: Meta) -> Shape | None:
    if sizes is None:
        return None
    return checks.per_axis(name, sizes, meta.spatial_axes, "the output", minimum=1)


def _check_block_is_multiple(block: Shape, volume_shape: Shape, name: str, file_shape: Shape) -> None:
    """Raise `InputError` if two blocks would share a file. `name` is "chunks" or "shards"."""
    axes = list(zip(block, file_shape, volume_shape, strict=True))
    # Along an axis that one block spans, no neighbour could share a file.
    if all(side % file_side == 0 or side >= length for side, file_side, length in axes):
        return
    suggestion = []
    for side, file_side, length in axes:
        files = max(round(side / file_side), 1)
        suggestion.append(min(files * file_side, length))
    raise InputError(
        f"block {block} is not a multiple of the {name} {file_shape}, so two blocks would write to one file; "
        f"use a block such as {tuple(suggestion)}, or other {name}"
    )


def _subdivide(outer: Shape, max_voxels: int, spans_volume: list[bool]) -> Shape:
    """Return a chunk for the block or shard `outer`, by cutting its longest side until it is small enough.

    Each side of the chunk divides that of `outer`, except along the axes where `outer` spans the volume.
    """
    chunk = list(outer)
    while math.prod(chunk) > max_voxels:
        shorter = [_shorter_side(side, spans) for side, spans in zip(chunk, spans_volume, strict=True)]
        cuttable_axes = [axis for axis, side in enumerate(shorter) if side >= _SHORTEST_SIDE]
        if cuttable_axes:
            axis = max(cuttable_axes, key=lambda axis: chunk[axis])
        elif math.prod(chunk) > _TOLERATED_VOXELS:
            axis = next(axis for axis, side in enumerate(chunk) if side > 1)
        else:
            break
        chunk[axis] = shorter[axis]
    return tuple(chunk)


def _shorter_side(side: int, spans_volume: bool) -> int:
    """Return the largest divisor below `side`, or, where any length will do, the largest power of two."""
    if spans_volume and side > 1:
        return 2 ** ((side - 1).bit_length() - 1)
    for factor in range(2, math.isqrt(side) + 1):
        if side % factor == 0:
            return side // factor
    return 1
