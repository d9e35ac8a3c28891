"""How an output is stored."""

from __future__ import annotations

import numbers
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from volproc.errors import InputError

FORMATS = ("ome-zarr-0.5", "ome-zarr-0.4", "zarr", "n5")
CODECS = ("blosc", "zstd", "gzip", "none")


@dataclass(frozen=True)
class Storage:
    """The format of an output.

    Parameters
    ----------
    format
        "ome-zarr-0.5", "ome-zarr-0.4", "zarr" (a bare array) or "n5". The default is "ome-zarr-0.5",
        but "n5" under a `.n5` path and "ome-zarr-0.4" inside a Zarr 2 group.
    chunks, shards
        Spatial voxels; one number stands for all axes. A shard is one file of many chunks.
        By default, chunks are chosen to fit the blocks, and there are no shards.
    codec
        "blosc" (the default for images), "zstd" (for labels), "gzip" (for N5) or "none".
    """

    format: str | None = None
    chunks: int | Sequence[int] | None = None
    shards: int | Sequence[int] | None = None
    codec: str | None = None

    def __post_init__(self) -> None:
        for name, value, choices in (("format", self.format, FORMATS), ("codec", self.codec, CODECS)):
            if value is not None and value not in choices:
                raise InputError(f"{name} must be one of {', '.join(choices)}, not {value!r}")
        for name in ("chunks", "shards"):
            object.__setattr__(self, name, _sizes(name, getattr(self, name)))
        if self.shards is not None and self.format in ("ome-zarr-0.4", "n5"):
            raise InputError(f"{self.format} has no shards; use ome-zarr-0.5 or zarr, or leave shards out")


def _sizes(name: str, value: Any) -> int | tuple[int, ...] | None:
    if value is None:
        return None
    several = hasattr(value, "__len__") and not isinstance(value, str)
    sizes = list(value) if several else [value]
    if not sizes or not all(
        isinstance(n, numbers.Real) and not isinstance(n, bool) and float(n) >= 1 and float(n).is_integer()
        for n in sizes
    ):
        raise InputError(f"{name} must be whole numbers of at least 1, not {value!r}")
    return tuple(map(int, sizes)) if several else int(value)
