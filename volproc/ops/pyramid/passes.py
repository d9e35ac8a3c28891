"""Sharing the levels of a pyramid out among passes over the data. Each pass becomes one stage.

A block of a pass reads its part of one level, and writes its part of the next few levels from memory. The
next pass goes on from the coarsest of them. Each level is made from the one before it exactly as that one is
stored, rounding included, so neither the blocks nor the division into passes can show in the voxels.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from volproc.graph.grid import default_block
from volproc.ops.pyramid.levels import DownsamplingStep
from volproc.storage.meta import Meta
from volproc.storage.options import Storage
from volproc.storage.zarr_n5 import chunking

Shape = tuple[int, ...]
BlockInLevels = dict[int, Shape]  # for each level that a pass writes, the shape of one block in that level

# These three only decide the default blocks.
_MAX_READ_BYTES = 2**26  # that a block reads, if it is to write one more level
_MAX_LEVEL_0_BYTES = 2**28  # a higher limit, which is worth it to make level 1 without reading level 0 again
_MIN_READ_VOXELS = 2**22  # that a block reads; small chunks would otherwise make many small blocks

_MIN_HALVED_CHUNK_VOXELS = 64**3


class PyramidPasses:
    """The passes that make the levels after `base`. Levels are numbered from `base`, which is level 0 here.

    Parameters
    ----------
    base : Meta
        The level to start from.
    steps : sequence of DownsamplingStep
        How each coarser level follows from the one before.
    method : str
        How voxels are reduced.
    adjustable_chunks : bool
        Whether a level may be given other chunks than it has in `base` or `steps`, to suit the blocks.
    copy_block : tuple of int, optional
        If this is given, the first pass writes `base` too, by default in multiples of this block.
    block : tuple of int, optional
        The user's block, in voxels of the first level that a pass writes. It is never changed.

    Attributes
    ----------
    levels : list of Meta
        `base` and the coarser levels, with their final chunks.
    blocks : list of dict
        For each pass, the levels that it writes, and the shape of a block in each of them.
    """

    def __init__(
        self,
        base: Meta,
        steps: Sequence[DownsamplingStep],
        method: str,
        *,
        adjustable_chunks: bool,
        copy_block: Shape | None = None,
        block: Shape | None = None,
    ) -> None:
        self.levels = [base, *(step.coarser for step in steps)]
        self.steps = list(steps)
        self.method = method
        self._adjustable_chunks = adjustable_chunks
        self.blocks: list[BlockInLevels] = []
        first = 0 if copy_block else 1
        while first < len(self.levels):
            if block is not None:
                blocks = self._pass_with_block(first, block)
            elif first == 0 and copy_block:
                blocks = self._default_pass(first, copy_block)
            else:
                blocks = self._default_pass(first, shard_or_chunk(self.levels[first]))
            self.blocks.append(blocks)
            first += len(blocks)

    def steps_making(self, first: int, last: int) -> list[DownsamplingStep]:
        """Return the steps that make the levels `first` to `last`. Level 0 is copied, and so has no step."""
        return self.steps[max(first - 1, 0) : last]

    def bytes_read(self, first: int, last: int, block: Shape) -> int:
        """Return how much a `block` of level `first` reads, if it writes the levels `first` to `last`."""
        source = self.levels[max(first - 1, 0)]
        extent = np.multiply(block, self.steps[first - 1].factors if first else 1)
        if self.method == "gaussian" and last:
            halo = np.prod([step.factors for step in self.steps_making(first, last)], axis=0)
            extent = extent + 2 * halo
        voxels = int(np.minimum(extent, source.spatial_shape).prod())
        return voxels * source.n_channels * source.dtype.itemsize

    def _default_pass(self, first: int, block: Shape) -> BlockInLevels:
        """Plan a pass that writes as many levels as fit in memory, in multiples of the smallest `block`."""
        last = first
        while self._may_share_a_pass(first, last + 1):
            choices = self._chunk_choices(last + 1)
            blocks = [self._widen(block, first, last + 1, choice) for choice in choices]
            costs = [self.bytes_read(first, last + 1, wider) for wider in blocks]
            if min(costs) > (_MAX_READ_BYTES if last else _MAX_LEVEL_0_BYTES):
                break
            # Halve the level's chunks only if its usual ones would cost too much.
            chosen = 0 if costs[0] <= _MAX_READ_BYTES else int(np.argmin(costs))
            last += 1
            self.levels[last] = choices[chosen]
            block = blocks[chosen]
        reduction = math.prod(self.steps[first - 1].factors) if first else 1
        min_voxels = int(_MIN_READ_VOXELS / reduction / self.levels[first].n_channels)
        block = default_block(self.levels[first], step=block, voxels=min_voxels)
        return self._block_in_levels(first, last, block)

    def _pass_with_block(self, first: int, block: Shape) -> BlockInLevels:
        """Plan a pass that writes all the levels in which the user's `block` still covers whole chunks."""
        self.levels[first] = self._fit_chunks(self.levels[first], block)
        block = tuple(map(min, block, self.levels[first].spatial_shape))
        last = first
        while self._may_share_a_pass(first, last + 1):
            choices = self._chunk_choices(last + 1)
            fitting = [choice for choice in choices if self._widen(block, first, last + 1, choice) == block]
            if not fitting:
                break
            last += 1
            self.levels[last] = fitting[0]
        return self._block_in_levels(first, last, block)

    def _fit_chunks(self, level: Meta, block: Shape) -> Meta:
        """Return `level` with chunks that no two blocks share. Raise if that needs chunks it may not have."""
        if not self._adjustable_chunks:
            return chunking.fit(level, block, Storage(chunks=level.chunks, shards=level.shards))
        ends_on_chunk_border = np.mod(block, shard_or_chunk(level)) == 0
        spans_the_level = np.greater_equal(block, level.spatial_shape)
        if (ends_on_chunk_border | spans_the_level).all():
            return level
        return chunking.fit(level, block, Storage())

    def _may_share_a_pass(self, first: int, last: int) -> bool:
        """Return whether the level `last` exists, and blocks of level `first` line up with its voxels."""
        if last >= len(self.levels):
            return False
        return all(step.has_aligned_windows for step in self.steps_making(first, last))

    def _chunk_choices(self, number: int) -> list[Meta]:
        """Return the level as it is, and then with halved chunks if it may have them."""
        level = self.levels[number]
        is_coarsest = number == len(self.levels) - 1
        halved = tuple(side // 2 if side % 2 == 0 else side for side in shard_or_chunk(level))
        if not self._adjustable_chunks or is_coarsest or math.prod(halved) < _MIN_HALVED_CHUNK_VOXELS:
            return [level]
        return [level, replace(level, chunks=halved)]

    def _widen(self, block: Shape, first: int, last: int, last_level: Meta) -> Shape:
        """Return the least multiple of a `block` of level `first` that covers whole chunks of `last`."""
        chunk = shard_or_chunk(last_level)
        wider = []
        for axis, length in enumerate(self.levels[first].spatial_shape):
            factor = math.prod(int(step.factors[axis]) for step in self.steps[first:last])
            wider.append(min(math.lcm(block[axis], chunk[axis] * factor), length))
        return tuple(wider)

    def _block_in_levels(self, first: int, last: int, block: Shape) -> BlockInLevels:
        blocks = {first: block}
        for level in range(first + 1, last + 1):
            factors = self.steps[level - 1].factors
            block = tuple(math.ceil(side / factor) for side, factor in zip(block, factors, strict=True))
            blocks[level] = block
        return blocks


def shard_or_chunk(level: Meta) -> Shape:
    """Return the shape of what one file of `level` holds. Two blocks must never write to the same file."""
    return tuple(map(min, level.shards or level.chunks or level.spatial_shape, level.spatial_shape))
