"""The geometry of coarser levels: their shapes, positions and chunks."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from volproc.algorithms.resampling.taps import TOLERANCE, Taps, snap, taps_for
from volproc.storage.meta import Meta

Factors = tuple[int, ...]  # by how much one step reduces each spatial axis
_MAX_CHUNK_VOXELS = 2**24  # in a coarser level, however large the chunks of level 0 are
_FLAT_RATIO = 8  # a chunk is flat along an axis if its longest side is at least this many times as long


@dataclass(frozen=True)
class DownsamplingStep:
    """How one level is made from the level before it."""

    finer: Meta
    coarser: Meta
    factors: tuple[float, ...]  # whole numbers, except for labels that follow an image of another writer
    padding: tuple[float, ...]  # by how many finer voxels the coarser level begins before the finer one

    @property
    def has_aligned_windows(self) -> bool:
        """Whether each coarser voxel covers a window of whole finer voxels, counted from voxel 0."""
        if any(self.padding) or any(factor != int(factor) for factor in self.factors):
            return False
        last_window_start = np.subtract(self.coarser.spatial_shape, 1) * self.factors
        return bool((last_window_start < self.finer.spatial_shape).all())

    def taps(self, method: str) -> list[Taps]:
        """Return, for each axis, the finer voxels and weights that make each coarser voxel."""
        taps = []
        for axis, factor in enumerate(self.factors):
            centres = (np.arange(self.coarser.spatial_shape[axis]) + 0.5) * factor - 0.5 - self.padding[axis]
            taps.append(taps_for(method, centres, factor, self.finer.spatial_shape[axis]))
        return taps


@dataclass(frozen=True)
class LevelChunking:
    """The chunks and shards that coarser levels get, as far as their shapes allow."""

    chunks: tuple[int, ...]
    shards: tuple[int, ...] | None
    user_chosen: bool

    @classmethod
    def like(cls, level: Meta, *, user_chosen: bool) -> LevelChunking:
        """Take the chunks and shards of `level`. Huge chunks are cut down, unless the user chose them."""
        chunks = list(level.chunks or level.spatial_shape)
        if not user_chosen and not level.shards:
            while math.prod(chunks) > _MAX_CHUNK_VOXELS:
                longest = chunks.index(max(chunks))
                chunks[longest] = math.ceil(chunks[longest] / 2)
        return cls(tuple(chunks), level.shards, user_chosen)

    @property
    def adjustable(self) -> bool:
        """Whether a level may get other chunks than these, to suit its shape or the blocks."""
        return not self.user_chosen and not self.shards

    def apply(self, level: Meta) -> Meta:
        """Return `level` with its chunks and shards."""
        shape = level.spatial_shape
        chunks = tuple(map(min, self.chunks, shape))
        if self.adjustable:
            chunks = self._thicken(chunks, shape)
        if not self.shards:
            return replace(level, chunks=chunks, shards=None)
        shards = []
        for axis, chunk in enumerate(chunks):
            chunks_in_full_shard = self.shards[axis] // self.chunks[axis]
            chunks_in_level = math.ceil(shape[axis] / chunk)
            shards.append(min(chunks_in_full_shard, chunks_in_level) * chunk)
        return replace(level, chunks=chunks, shards=tuple(shards))

    def _thicken(self, chunks: tuple[int, ...], shape: tuple[int, ...]) -> tuple[int, ...]:
        """Let flat chunks hold more planes as the planes shrink, since the chunks would otherwise be tiny."""
        thicker = list(chunks)
        for axis, side in enumerate(self.chunks):
            if _FLAT_RATIO * side > max(self.chunks):
                continue
            while thicker[axis] < shape[axis] and 2 * math.prod(thicker) <= math.prod(self.chunks):
                thicker[axis] = min(2 * thicker[axis], shape[axis])
        return tuple(thicker)


def steps_for(
    finer: Meta, factors: Sequence[Factors], chunking: LevelChunking, origin: NDArray[np.float64] | None
) -> list[DownsamplingStep]:
    """Return one step for each of `factors`, starting from the level `finer`. See `downsampling_step`."""
    steps = []
    for step_factors in factors:
        steps.append(downsampling_step(finer, step_factors, chunking, origin))
        finer = steps[-1].coarser
    return steps


def downsampling_step(
    finer: Meta, factors: Sequence[float], chunking: LevelChunking, origin: NDArray[np.float64] | None = None
) -> DownsamplingStep:
    """Return the step that reduces the level `finer` by `factors`. An odd edge is kept.

    Both levels begin at the same corner, unless an `origin` is given. The coarser level is then padded at its
    near end, so that its corner lies a whole number of its voxels from the origin.
    """
    ratio = np.array(factors, float)
    voxel_size = np.array(finer.voxel_size)
    padding = np.zeros(len(ratio))
    if origin is not None:
        corner = snap((finer.translation - origin) / voxel_size - 0.5)  # in finer voxels
        padding = corner - np.floor(snap(corner / ratio)) * ratio
    shape = np.maximum(np.ceil((finer.spatial_shape + padding) / ratio - TOLERANCE / ratio), 1)
    translation = finer.translation + ((ratio - 1) / 2 - padding) * voxel_size
    coarser = replace(
        finer.with_spatial_shape(shape),
        voxel_size=tuple((voxel_size * ratio).tolist()),
        translation=tuple(translation.tolist()),
    )
    return DownsamplingStep(finer, chunking.apply(coarser), tuple(ratio.tolist()), tuple(padding.tolist()))


def world_origin(finest: Meta) -> NDArray[np.float64]:
    """Return the point from which align="world" counts the corners of voxels.

    This is 0, unless the centres of the voxels of `finest` are at multiples of their size. It is then the
    corner of the voxel whose centre is at 0.
    """
    first_centre = snap(np.divide(finest.translation, finest.voxel_size))
    return np.where(first_centre == np.rint(first_centre), np.divide(finest.voxel_size, -2), 0)


def factors_towards_cubes(level: Meta) -> Factors:
    """Return factors that halve the finest axes of `level`, so that its voxels get closer to cubes."""
    # An axis of one voxel cannot be halved, so it never counts as the finest.
    sizes = np.where(np.greater(level.spatial_shape, 1), level.voxel_size, math.inf)
    # Beyond a ratio of sqrt(2), doubling the finest axis alone brings the voxel closer to a cube.
    return tuple(2 if size < sizes.min() * math.sqrt(2) else 1 for size in sizes)


def describe_levels(levels: Sequence[Meta]) -> str:
    """Return the line about a finished pyramid in the run's report."""
    if len(levels) == 1:
        return "1 level"
    return f"{len(levels)} levels, down to shape {levels[-1].shape}"
