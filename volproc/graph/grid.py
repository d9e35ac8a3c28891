"""Grids: the division of a volume into blocks."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np
from funlib.geometry import Roi

from volproc.storage.meta import Meta

MAX_BLOCKS = 10_000_000  # in one stage
BLOCK_VOXELS = 128**3  # in a default block
_LARGE_BLOCK_VOXELS = 2**25  # from here on, a default block grows only if its halo demands it
_DEFAULT_STEP = 32  # a default block is a multiple of this, if the chunks are no guide


@dataclass(frozen=True)
class Grid:
    """Blocks that cover a spatial `shape`, at each of `times` time points.

    A block's cell is its time point, followed by its number along each spatial axis. Its index is its
    position among all cells, in C order.
    """

    shape: tuple[int, ...]
    block: tuple[int, ...]
    times: int = 1

    def __post_init__(self) -> None:
        clipped_block = tuple(map(min, self.block, self.shape))
        object.__setattr__(self, "block", clipped_block)

    @classmethod
    def over(cls, meta: Meta, block: tuple[int, ...]) -> Grid:
        """Return the grid that covers a volume."""
        return cls(meta.spatial_shape, block, meta.n_times)

    @classmethod
    def items(cls, count: int) -> Grid:
        """Return a grid for work on a list instead of a volume, with one block for each item."""
        return cls((count,), (1,))

    @cached_property
    def counts(self) -> tuple[int, ...]:
        """The number of time points, followed by the number of blocks along each spatial axis."""
        return (self.times, *map(_divide_up, self.shape, self.block))

    @property
    def count(self) -> int:
        """The number of blocks."""
        return math.prod(self.counts)

    def cell(self, index: int) -> tuple[int, ...]:
        """Return the cell of the block with this index."""
        return tuple(map(int, np.unravel_index(index, self.counts)))

    def index(self, cell: tuple[int, ...]) -> int:
        """Return the index of the block in this cell."""
        index = 0
        for position, count in zip(cell, self.counts, strict=True):
            index = index * count + position
        return index

    def roi(self, index: int, halo: tuple[int, ...] | None = None) -> Roi:
        """Return the voxels of a block and its `halo`, clipped at the border of the volume."""
        if halo is None:
            halo = (0,) * len(self.shape)
        offset = []
        shape = []
        for position, size, reach, length in zip(
            self.cell(index)[1:], self.block, halo, self.shape, strict=True
        ):
            begin = max(position * size - reach, 0)
            end = min((position + 1) * size + reach, length)
            offset.append(begin)
            shape.append(end - begin)
        return Roi(offset, shape)

    def spans(self, halo: tuple[int, ...] | None = None) -> list[list[slice]]:
        """Return, for each spatial axis, the voxels of each block along it, with its `halo`."""
        if halo is None:
            halo = (0,) * len(self.shape)
        return [
            [
                slice(max(start - reach, 0), min(start + size + reach, length))
                for start in range(0, length, size)
            ]
            for length, size, reach in zip(self.shape, self.block, halo, strict=True)
        ]

    def shape_with_halo(self, halo: tuple[int, ...]) -> tuple[int, ...]:
        """Return the shape of the largest block with its halo."""
        padded = np.add(self.block, np.multiply(2, halo))
        return tuple(np.minimum(padded, self.shape).tolist())

    def touched(self, index: int, halo: tuple[int, ...]) -> list[int]:
        """Return the indices of the blocks that a block and its halo overlap."""
        time, *positions = self.cell(index)
        ranges = []
        for position, size, reach, count in zip(positions, self.block, halo, self.counts[1:], strict=True):
            neighbours = _divide_up(reach, size)
            ranges.append(range(max(position - neighbours, 0), min(position + neighbours + 1, count)))
        return [self.index((time, *near)) for near in itertools.product(*ranges)]

    def overhead(self, halo: tuple[int, ...]) -> float:
        """Return the number of voxels that are read for each voxel that is written."""
        ratio = 1.0
        for length, size, reach in zip(self.shape, self.block, halo, strict=True):
            starts = np.arange(0, length, size)
            read_begins = np.maximum(starts - reach, 0)
            read_ends = np.minimum(starts + size + reach, length)
            ratio *= float((read_ends - read_begins).sum()) / length
        return ratio


def default_block(
    meta: Meta,
    halo: tuple[int, ...] | None = None,
    step: tuple[int, ...] | None = None,
    voxels: int = BLOCK_VOXELS,
) -> tuple[int, ...]:
    """Return a block of about `voxels` that is large beside its halo, and a multiple of `step`.

    Without `step`, it is a multiple of the volume's chunks, unless that would make it huge.
    """
    shape = meta.spatial_shape
    halo = halo or (0,) * len(shape)
    if step is not None:
        return _grow(step, shape, halo, voxels)
    if meta.chunks is not None:
        block = _grow(meta.chunks, shape, halo, voxels)
        if math.prod(block) <= max(_LARGE_BLOCK_VOXELS // 2, voxels):
            return block
    return _grow((_DEFAULT_STEP,) * len(shape), shape, halo, voxels)


@lru_cache(256)  # the images of a collection ask for the same many times
def _grow(
    step: tuple[int, ...], shape: tuple[int, ...], halo: tuple[int, ...], voxels: int
) -> tuple[int, ...]:
    """Start with `step`, and double the shortest axis until the block is large enough."""
    block = list(map(min, step, shape))
    while True:
        can_grow = [axis for axis, length in enumerate(shape) if block[axis] < length]
        size = math.prod(block)
        # Along a thin axis, most of what a block reads would be halo.
        thin = [axis for axis in can_grow if block[axis] < 2 * halo[axis]]
        if not thin and size < _LARGE_BLOCK_VOXELS:
            thin = [axis for axis in can_grow if block[axis] < 6 * halo[axis]]
        large_enough = not thin and size * 1.5 > voxels
        if large_enough or not can_grow:
            return tuple(block)
        # Of equally short axes, the last one grows first.
        shortest = min(reversed(thin or can_grow), key=block.__getitem__)
        block[shortest] = min(2 * block[shortest], shape[shortest])


def _divide_up(number: int, divisor: int) -> int:
    return -(-number // divisor)
