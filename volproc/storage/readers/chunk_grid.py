"""Arithmetic for readers whose voxels lie in a regular grid of files, strips or tiles."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence

from volproc.algorithms.boxes import Box

_LARGEST_WHOLE_PLANE = 2**26  # voxels


def touched_chunks(box: Box, chunk_shape: Sequence[int]) -> Iterator[tuple[tuple[int, ...], Box, Box]]:
    """Yield, for each chunk that `box` touches, its position in the grid and the voxels that both share.

    Those voxels are given twice: as a box within the chunk, and as a box within `box`.
    """
    axes = list(zip(box, chunk_shape, strict=True))
    positions_by_axis = [range(wanted.start // size, -(-wanted.stop // size)) for wanted, size in axes]
    for position in itertools.product(*positions_by_axis):
        in_chunk = []
        in_box = []
        for number, (wanted, size) in zip(position, axes, strict=True):
            chunk_start = number * size
            start = max(chunk_start, wanted.start)
            stop = min(chunk_start + size, wanted.stop)
            in_chunk.append(slice(start - chunk_start, stop - chunk_start))
            in_box.append(slice(start - wanted.start, stop - wanted.start))
        yield position, tuple(in_chunk), tuple(in_box)


def plane_chunk(plane: tuple[int, ...], stored_chunk: tuple[int, ...]) -> tuple[int, ...]:
    """Return the shape to read at once from each plane of a stack: the whole plane, unless it is huge."""
    return plane if math.prod(plane) <= _LARGEST_WHOLE_PLANE else stored_chunk
