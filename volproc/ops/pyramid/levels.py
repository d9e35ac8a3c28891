"""Which coarser levels a volume gets: their shapes, places and chunks."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from volproc.algorithms.resampling.taps import TOLERANCE, Taps, snapped, taps_for
from volproc.errors import InputError
from volproc.storage.meta import Meta
from volproc.storage.units import unit_ratio

Factors = tuple[int, ...]
_SAME_SIZE = 1e-4  # files round their voxel sizes
_LARGEST_CHUNK = 2**24  # voxels, however large those of level 0 are


@dataclass(frozen=True)
class Step:
    """A level, and how it follows from the one before."""

    meta: Meta
    factors: tuple[float, ...]
    lead: tuple[float, ...]  # finer voxels by which it begins before that level

    def tiles(self, finer: Meta) -> bool:
        """Whether its voxels are whole windows of the finer ones, counted from voxel 0."""
        spans = zip(self.factors, self.meta.spatial_shape, finer.spatial_shape, strict=True)
        return not any(self.lead) and all(f == int(f) and (m - 1) * f < n for f, m, n in spans)

    def taps(self, method: str, finer: Meta) -> list[Taps]:
        spans = zip(self.factors, self.lead, self.meta.spatial_shape, finer.spatial_shape, strict=True)
        return [taps_for(method, (np.arange(m) + 0.5) * f - 0.5 - lead, f, n) for f, lead, m, n in spans]


@dataclass(frozen=True)
class Chunking:
    """The chunks and shards of coarser levels. `fixed` ones are the user's choice."""

    chunks: tuple[int, ...]
    shards: tuple[int, ...] | None = None
    fixed: bool = False

    @classmethod
    def like(cls, meta: Meta, *, fixed: bool) -> Chunking:
        chunks = list(meta.chunks or meta.spatial_shape)
        while not fixed and not meta.shards and math.prod(chunks) > _LARGEST_CHUNK:
            chunks[chunks.index(max(chunks))] = -(-max(chunks) // 2)
        return cls(tuple(chunks), meta.shards, fixed)

    def of(self, meta: Meta) -> Meta:
        shape = meta.spatial_shape
        chunks = list(map(min, self.chunks, shape))
        if not self.fixed and self.shards is None:
            # Flat chunks gather more planes as those shrink, or they would become tiny.
            for axis in (a for a, size in enumerate(self.chunks) if 8 * size <= max(self.chunks)):
                while chunks[axis] < shape[axis] and 2 * math.prod(chunks) <= math.prod(self.chunks):
                    chunks[axis] = min(2 * chunks[axis], shape[axis])
        spans = zip(self.shards or (), self.chunks, chunks, shape, strict=False)
        shards = tuple(min(shard // full, -(-n // chunk)) * chunk for shard, full, chunk, n in spans)
        return replace(meta, chunks=tuple(chunks), shards=shards or None)


@dataclass(frozen=True)
class Scaling:
    """The checked options of a pyramid."""

    factors: tuple[Factors, ...] | None = None
    method: str | None = None
    min_length: int | None = None
    world: bool = False

    def method_for(self, meta: Meta) -> str:
        return self.method or ("mode" if meta.is_labels else "mean")

    def factors_after(self, levels: Sequence[Meta], chunking: Chunking, owner: object) -> list[Factors]:
        """The steps that remain, for an image that has `levels` already."""
        if self.factors is None:
            return self._automatic(levels, chunking)
        for level, (finer, meta, wanted) in enumerate(zip(levels, levels[1:], self.factors, strict=False), 1):
            found = np.divide(meta.voxel_size, finer.voxel_size)
            # Some writers state the ratio of the lengths, which an odd one moves off the factor.
            if tuple(np.rint(found)) != wanted:
                raise InputError(
                    f"level {level} of {owner} is reduced by {tuple(found.round(2).tolist())}, "
                    f"not {wanted}, and only levels that were added in place are replaced; begin factors= "
                    "with the steps that it has, or give an output for the pyramid"
                )
        return list(self.factors[len(levels) - 1 :])

    def _automatic(self, levels: Sequence[Meta], chunking: Chunking) -> list[Factors]:
        """Halve the finest axes, until a level fits one chunk or one of them would get too short."""
        found: list[Factors] = []
        meta, origin = chunking.of(levels[-1]), _world_origin(levels[0]) if self.world else None
        while meta.chunks != meta.spatial_shape:
            factors = _towards_cubes(meta)
            coarser = _step(meta, chunking, factors, origin).meta
            lengths = [n for n, f in zip(coarser.spatial_shape, factors, strict=True) if f > 1]
            if min(lengths) < (self.min_length or 1) or coarser.shape == meta.shape:
                break
            found.append(factors)
            meta = coarser
        return found


def given_steps(
    levels: Sequence[Meta], chunking: Chunking, factors: Sequence[Factors], world: bool
) -> list[Step]:
    """The steps that follow the last of `levels`."""
    steps: list[Step] = []
    origin = _world_origin(levels[0]) if world else None
    for each in factors:
        steps.append(_step(steps[-1].meta if steps else levels[-1], chunking, each, origin))
    return steps


def overlay_steps(base: Meta, chunking: Chunking, image: Sequence[Meta]) -> list[Step]:
    """As many levels as `image` has. Labels on the grid of one of its levels get the grids that follow it."""
    if len(image) < 2:
        return []
    if base.spatial_axes != image[0].spatial_axes:
        raise InputError(
            f"labels with the axes {base.spatial_axes} cannot overlay an image with {image[0].spatial_axes}; "
            "store them outside its labels folder"
        )
    image = [_in_unit(level, base.unit) for level in image]
    distances = [np.abs(np.log(np.divide(level.voxel_size, base.voxel_size))).sum() for level in image]
    twins = [i for i, level in enumerate(image) if _same_grid(level, base)]
    alike = [i for i, level in enumerate(image) if level.spatial_shape == base.spatial_shape]
    start = [*twins, *(() if base.calibrated else alike), int(np.argmin(distances))][0]
    steps: list[Step] = []
    for level in range(start + 1, start + len(image)):
        finer = steps[-1].meta if steps else base
        if level >= len(image):
            steps.append(_step(finer, chunking, _towards_cubes(finer)))
            continue
        theirs = image[level]
        ratios = np.divide(theirs.voxel_size, image[level - 1].voxel_size)
        factors = np.where(np.isclose(ratios, np.rint(ratios), rtol=_SAME_SIZE), np.rint(ratios), ratios)
        # Where the stated sizes contradict the shapes, labels would be cropped instead of reduced.
        lengths = np.divide(image[level - 1].spatial_shape, theirs.spatial_shape)
        sound = np.abs(image[level - 1].spatial_shape / factors - theirs.spatial_shape) < 2
        step = _step(finer, chunking, np.maximum(np.where(sound, factors, lengths), 1).tolist())
        if twins:  # even where the image's writer dropped odd edges, or left out the half-voxel shift
            meta = replace(finer, voxel_size=theirs.voxel_size, translation=theirs.translation)
            step = replace(step, meta=chunking.of(meta.with_spatial_shape(theirs.spatial_shape)))
        steps.append(step)
    return steps


def _world_origin(finest: Meta) -> NDArray[np.float64]:
    """Where the corners of voxels are counted from: 0, unless that is where the file counts their centres."""
    centres = snapped(np.divide(finest.translation, finest.voxel_size))
    return np.where(centres == np.rint(centres), np.divide(finest.voxel_size, -2), 0)


def _step(
    finer: Meta, chunking: Chunking, factors: Sequence[float], origin: NDArray[np.float64] | None = None
) -> Step:
    """With an `origin`, the level is grown at its near end too: to a whole number of voxels from there."""
    ratio, size = np.array(factors, float), np.array(finer.voxel_size)
    lead = np.zeros(len(ratio))
    if origin is not None:
        corner = snapped((finer.translation - origin) / size - 0.5)
        lead = corner - np.floor(snapped(corner / ratio)) * ratio
    shape = np.maximum(np.ceil((finer.spatial_shape + lead) / ratio - TOLERANCE / ratio), 1)
    meta = replace(
        finer.with_spatial_shape(shape),
        voxel_size=tuple((size * ratio).tolist()),
        translation=tuple((finer.translation + ((ratio - 1) / 2 - lead) * size).tolist()),
    )
    return Step(chunking.of(meta), tuple(ratio.tolist()), tuple(lead.tolist()))


def _towards_cubes(meta: Meta) -> Factors:
    sizes = [size if n > 1 else math.inf for size, n in zip(meta.voxel_size, meta.spatial_shape, strict=True)]
    # Beyond a ratio of sqrt(2), doubling the finest axis alone brings the voxel nearer to a cube.
    return tuple(2 if size < min(sizes) * math.sqrt(2) else 1 for size in sizes)


def _in_unit(meta: Meta, unit: str | None) -> Meta:
    ratio = unit_ratio(meta.unit, unit)
    return replace(
        meta,
        voxel_size=tuple(size * ratio for size in meta.voxel_size),
        translation=tuple(at * ratio for at in meta.translation),
    )


def _same_grid(one: Meta, other: Meta) -> bool:
    if one.spatial_shape != other.spatial_shape:
        return False
    shift = np.subtract(one.translation, other.translation) / one.voxel_size
    return np.allclose(one.voxel_size, other.voxel_size, _SAME_SIZE, 0) and bool((np.abs(shift) < 0.01).all())
