"""Chunks and shards that blocks never share."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from volproc.errors import InputError
from volproc.storage.meta import Meta
from volproc.storage.options import Storage

_TARGET = {2: 1024**2, 3: 128**3}  # voxels in a chunk that is a file
_TARGET_IN_SHARD = {2: 256**2, 3: 64**3}
_SHORTEST = 16
_TOLERATED = 2**25  # voxels; above this, even a thin chunk is the better one
_LARGEST_BYTES = 2**31 - 64  # Blosc's and N5's limit


def step(meta: Meta, storage: Storage) -> tuple[int, ...] | None:
    """What a block must be a multiple of, if the user chose chunks or shards."""
    return _per_axis("shards", storage.shards, meta) or _per_axis("chunks", storage.chunks, meta)


def fit(meta: Meta, block: Sequence[int], storage: Storage) -> Meta:
    """`meta` with the user's chunks and shards, or with chunks that divide `block`."""
    shape = meta.spatial_shape
    chunks, shards = _per_axis("chunks", storage.chunks, meta), _per_axis("shards", storage.shards, meta)
    block = tuple(int(min(b, n)) for b, n in zip(block, shape, strict=True))
    name, piece = ("shards", shards) if shards else ("chunks", chunks)
    if piece and any(b % p and b < n for b, p, n in zip(block, piece, shape, strict=True)):
        near = tuple(min(max(round(b / p), 1) * p, n) for b, p, n in zip(block, piece, shape, strict=True))
        raise InputError(
            f"block {block} is not a multiple of the {name} {piece}, so two blocks would write to one file; "
            f"use a block such as {near}, or other {name}"
        )
    if chunks is None and shards is not None:
        chunks = _divided(shards, [False] * len(shape), _TARGET_IN_SHARD[len(shape)])
    if chunks is None:
        chunks = _divided(block, [b == n for b, n in zip(block, shape, strict=True)], _TARGET[len(shape)])
    if shards and any(s % c for s, c in zip(shards, chunks, strict=True)):
        raise InputError(f"shards {shards} must be a multiple of the chunks {chunks}")
    if math.prod(chunks) * meta.dtype.itemsize > _LARGEST_BYTES:
        raise InputError(f"chunks {chunks} of {meta.dtype} are over the limit of 2 GB; choose smaller ones")
    return replace(meta, chunks=chunks, shards=shards)


def _per_axis(name: str, sizes: int | Sequence[int] | None, meta: Meta) -> tuple[int, ...] | None:
    axes = meta.spatial_axes
    if sizes is None or isinstance(sizes, int):
        return None if sizes is None else (sizes,) * len(axes)
    if len(sizes) != len(axes):
        raise InputError(
            f"{name} {tuple(sizes)} has {len(sizes)} numbers, "
            f"but the output has {len(axes)} spatial axes ({axes})"
        )
    return tuple(sizes)


def _divided(block: tuple[int, ...], free: list[bool], target: int) -> tuple[int, ...]:
    """Cut the longest side until the piece is small. A `free` side spans the volume, so any length does."""
    chunk = list(block)
    while (size := math.prod(chunk)) > target:
        cuts = [_power_below(n) if any_ and n > 1 else _part(n) for n, any_ in zip(chunk, free, strict=True)]
        able = [axis for axis, cut in enumerate(cuts) if cut >= _SHORTEST]
        if not able and size <= _TOLERATED:
            break
        axis = max(able, key=lambda a: chunk[a]) if able else next(a for a, n in enumerate(chunk) if n > 1)
        chunk[axis] = cuts[axis]
    return tuple(chunk)


def _power_below(n: int) -> int:
    return 2 ** ((n - 1).bit_length() - 1)


def _part(n: int) -> int:
    """The largest proper divisor."""
    return n // next((p for p in range(2, math.isqrt(n) + 1) if n % p == 0), n)
