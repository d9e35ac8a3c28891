"""Listing the chunk files of a local Zarr or N5 array."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Iterator, Sequence

from volproc.algorithms.boxes import Box
from volproc.storage.zarr_n5.metadata import arrays
from volproc.storage.zarr_n5.nodes import Node

_NUMBER = re.compile(r"\d+")


def chunk_files(array: Node, index: Box | None = None) -> Iterator[tuple[str, str]]:
    """Yield the key and path of each chunk or shard that exists, or only of those that `index` touches."""
    layout = arrays.layout_of(array)
    if index is None:
        index = tuple(slice(0, length) for length in layout.shape)
    file_shape = layout.shards or layout.chunks or layout.shape
    wanted = [
        range(part.start // size, math.ceil(part.stop / size))
        for part, size in zip(index, file_shape, strict=True)
    ]
    if array.kind == "n5":  # its keys have x first
        wanted.reverse()
    return _files_below(array.path, "", wanted)


def chunk_boxes(array: Node) -> Iterator[Box]:
    """Yield the box of each chunk or shard that exists, with the axes in their stored order."""
    layout = arrays.layout_of(array)
    file_shape = layout.shards or layout.chunks or layout.shape
    for key, _ in chunk_files(array):
        position = [int(number) for number in _NUMBER.findall(key)]
        if array.kind == "n5":
            position.reverse()
        yield tuple(
            slice(number * size, min((number + 1) * size, length))
            for number, size, length in zip(position, file_shape, layout.shape, strict=True)
        )


def absent_chunks_are_zero(array: Node) -> bool:
    """Return whether the array's fill value is 0. N5 has no other, and Zarr 2 may leave it unset."""
    assert array.array is not None
    return array.kind == "n5" or repr(array.array.get("fill_value")) in ("0", "0.0", "False", "None")


def _files_below(folder: str, prefix: str, wanted: Sequence[range]) -> Iterator[tuple[str, str]]:
    """`wanted` has the positions along the axes that the key `prefix` does not yet name.

    A key has its numbers separated by slashes or by dots, and may begin with a c.
    """
    try:
        names = sorted(os.listdir(folder))
    except (FileNotFoundError, NotADirectoryError):
        return
    for name in names:
        numbers = name.split(".")
        if not prefix and numbers[0] == "c":
            del numbers[0]
        if len(numbers) > len(wanted) or not all(map(str.isdecimal, numbers)):
            continue
        if not all(int(number) in along for number, along in zip(numbers, wanted, strict=False)):
            continue
        if len(numbers) == len(wanted):
            yield prefix + name, f"{folder}/{name}"
        else:
            yield from _files_below(f"{folder}/{name}", f"{prefix}{name}/", wanted[len(numbers) :])
