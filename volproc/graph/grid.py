"""The division of a volume into blocks."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from funlib.geometry import Roi

from volproc.storage.meta import Meta

BLOCK_VOXELS = 128**3
_LARGEST_DEFAULT = 2**25


@dataclass(frozen=True)
class Grid:
    """Blocks over a spatial shape, for each time point. A block's index ravels (time, *cell)."""

    shape: tuple[int, ...]
    block: tuple[int, ...]
    times: int = 1

    def __post_init__(self) -> None:
        object.__setattr__(self, "block", tuple(map(min, self.block, self.shape)))

    @classmethod
    def over(cls, meta: Meta, block: tuple[int, ...]) -> Grid:
        return cls(meta.spatial_shape, block, meta.n_times)

    @classmethod
    def items(cls, count: int) -> Grid:
        """A grid for work that is a list and not a volume: one block for each of at least one item."""
        return cls((count,), (1,))

    @cached_property
    def counts(self) -> tuple[int, ...]:
        """The number of time points, then of blocks along each spatial axis."""
        return (self.times, *(-(-n // b) for n, b in zip(self.shape, self.block, strict=True)))

    @property
    def count(self) -> int:
        return math.prod(self.counts)

    def cell(self, index: int) -> tuple[int, ...]:
        """The time point, then the block's number along each spatial axis."""
        return tuple(map(int, np.unravel_index(index, self.counts)))

    def index(self, cell: tuple[int, ...]) -> int:
        index = 0
        for at, count in zip(cell, self.counts, strict=True):
            index = index * count + at
        return index

    def roi(self, index: int, halo: tuple[int, ...] | None = None) -> Roi:
        """A block's voxels, with `halo` clipped at the volume's border."""
        spans = list(zip(self.cell(index)[1:], self.block, self._halo(halo), self.shape, strict=True))
        begin = [max(c * b - h, 0) for c, b, h, _ in spans]
        end = [min((c + 1) * b + h, n) for c, b, h, n in spans]
        return Roi(begin, [e - b for b, e in zip(begin, end, strict=True)])

    def shape_with_halo(self, halo: tuple[int, ...]) -> tuple[int, ...]:
        """Return the shape of the largest block with its halo."""
        padded = np.add(self.block, np.multiply(2, halo))
        return tuple(np.minimum(padded, self.shape).tolist())

    def touched(self, index: int, halo: tuple[int, ...]) -> list[int]:
        """The blocks that a block and its halo overlap."""
        time, *cell = self.cell(index)
        reach = [-(-h // b) for h, b in zip(halo, self.block, strict=True)]
        spans = [
            range(max(c - r, 0), min(c + r + 1, n))
            for c, r, n in zip(cell, reach, self.counts[1:], strict=True)
        ]
        return [self.index((time, *near)) for near in itertools.product(*spans)]

    def overhead(self, halo: tuple[int, ...]) -> float:
        """Voxels read for each voxel written."""
        ratio = 1.0
        for n, b, h in zip(self.shape, self.block, halo, strict=True):
            begin = np.arange(0, n, b)
            ratio *= float((np.minimum(begin + b + h, n) - np.maximum(begin - h, 0)).sum()) / n
        return ratio

    def _halo(self, halo: tuple[int, ...] | None) -> tuple[int, ...]:
        return (0,) * len(self.shape) if halo is None else halo


def default_block(
    meta: Meta,
    halo: tuple[int, ...] | None = None,
    step: tuple[int, ...] | None = None,
    voxels: int = BLOCK_VOXELS,
) -> tuple[int, ...]:
    """A block of about `voxels`, large beside its halo, and a multiple of `step`.

    Without `step` it is a multiple of the source's chunks, unless that would make it huge.
    """
    shape = meta.spatial_shape
    halo = halo or (0,) * len(shape)
    if step is not None:
        return _grow(step, shape, halo, voxels)
    if meta.chunks is not None:
        block = _grow(meta.chunks, shape, halo, voxels)
        if math.prod(block) <= max(_LARGEST_DEFAULT // 2, voxels):
            return block
    return _grow((32,) * len(shape), shape, halo, voxels)


def _grow(
    step: tuple[int, ...], shape: tuple[int, ...], halo: tuple[int, ...], voxels: int
) -> tuple[int, ...]:
    block = list(map(min, step, shape))
    while growing := [a for a, n in enumerate(shape) if block[a] < n]:
        size = math.prod(block)
        thin = [a for a in growing if block[a] < 2 * halo[a]]
        if size < _LARGEST_DEFAULT:
            thin = thin or [a for a in growing if block[a] < 6 * halo[a]]
        if not thin and size * 1.5 > voxels:
            break
        axis = min(thin or growing, key=lambda a: (block[a], -a))
        block[axis] = min(2 * block[axis], shape[axis])
    return tuple(block)
