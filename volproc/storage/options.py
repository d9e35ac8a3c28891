"""The user's choice of how an output is stored."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from volproc import checks
from volproc.errors import InputError

FORMATS = ("ome-zarr-0.5", "ome-zarr-0.4", "zarr", "n5")
CODECS = ("blosc", "zstd", "gzip", "none")


@dataclass(frozen=True)
class Storage:
    """How an output is stored. Every operation that writes a volume takes one as `storage=`.

    Parameters
    ----------
    format : {"ome-zarr-0.5", "ome-zarr-0.4", "zarr", "n5"}, optional
        "zarr" is a bare array, with one level. The default is "ome-zarr-0.5", but "n5" under a `.n5` path
        and "ome-zarr-0.4" inside a Zarr 2 group.
    chunks : int or sequence of int, optional
        The shape of a chunk, in voxels along each spatial axis. One number stands for all axes. By default,
        chunks are chosen to fit the blocks.
    shards : int or sequence of int, optional
        The shape of a shard, which is one file of many chunks, given like `chunks`. By default there are no
        shards. Only "ome-zarr-0.5" and "zarr" can have them.
    codec : {"blosc", "zstd", "gzip", "none"}, optional
        The compression. The default is "blosc" for images, "gzip" for N5, and for labels "zstd", but "blosc"
        in Zarr 2.

    Examples
    --------
    >>> import numpy as np
    >>> import volproc as vp
    >>> storage = vp.Storage(chunks=8, shards=16, codec="zstd")
    >>> copy = vp.convert(np.ones((16, 32, 32), "uint8"), "copy.ome.zarr", storage=storage)
    >>> report = vp.run(copy, workers=0, progress=False)
    >>> meta = vp.open("copy.ome.zarr").meta
    >>> meta.chunks, meta.shards
    ((8, 8, 8), (16, 16, 16))
    """

    format: str | None = None
    chunks: int | Sequence[int] | None = None
    shards: int | Sequence[int] | None = None
    codec: str | None = None

    def __post_init__(self) -> None:
        if self.format is not None:
            checks.one_of("format", self.format, FORMATS)
        if self.codec is not None:
            checks.one_of("codec", self.codec, CODECS)
        object.__setattr__(self, "chunks", _as_sizes("chunks", self.chunks))
        object.__setattr__(self, "shards", _as_sizes("shards", self.shards))
        if self.shards is not None and self.format in ("ome-zarr-0.4", "n5"):
            raise InputError(f"{self.format} has no shards; use ome-zarr-0.5 or zarr, or leave shards out")


def _as_sizes(name: str, value: Any) -> int | tuple[int, ...] | None:
    """Return `value` as an int or a tuple of ints. Their count is checked later, once the axes are known."""
    if value is None:
        return None
    if isinstance(value, str) or not hasattr(value, "__len__") or len(value) == 0:
        return checks.whole(name, value, minimum=1)
    return tuple(checks.whole(name, size, minimum=1) for size in value)
