"""A set of tiles, their levels, and a worker's access to their voxels."""

from __future__ import annotations

import copy
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from funlib.geometry import Roi
from numpy.typing import NDArray

from volproc import checks
from volproc.algorithms.stitching.sampling import Array, bin_means
from volproc.errors import InputError
from volproc.graph.block import read_region
from volproc.graph.volume import Volume
from volproc.storage.meta import Meta
from volproc.storage.reader import Reader
from volproc.storage.units import unit_ratio

MAX_READ_VOXELS = 2**23  # a larger box is read and binned in parts
_MAX_OPEN_TILES = 16
# Files round their voxel sizes, so two tiles' sizes may differ by this many voxels across a whole tile.
_MAX_SIZE_DRIFT = 0.25


@dataclass(frozen=True)
class TileLevel:
    """One level of all tiles. Voxel p of tile i lies at `p * factor + offsets[i]` in the tile's level 0."""

    number: int
    volumes: list[Volume]
    shapes: Array
    factor: Array
    offsets: Array

    def shift_from_level_0(self, i: int, j: int, shift: Array) -> Array:
        """Convert a shift between tiles `i` and `j` from voxels of level 0 to voxels of this level."""
        return (shift + self.offsets[j] - self.offsets[i]) / self.factor

    def shift_to_level_0(self, i: int, j: int, shift: Array) -> Array:
        """Convert a shift between tiles `i` and `j` from voxels of this level to voxels of level 0."""
        return shift * self.factor - self.offsets[j] + self.offsets[i]


class Tiles:
    """Volumes of one kind, and where the microscope's stage put them. `vp.open_tiles` returns these.

    They behave as a sequence: `len(tiles)` counts them, and `tiles[i]` is a `Volume`.
    """

    # `open_tiles` sets at most one of these. Both have a row for each tile and a column for each axis.
    stage_positions: Array | None = None  # in voxels
    grid_indices: Array | None = None  # for a grid whose overlap has to be searched for
    # Whether the positions are a stage's, whose axes may be flipped or swapped against the camera's.
    orientation_is_unsure = False

    def __init__(self, volumes: Sequence[Volume]) -> None:
        self.volumes = list(volumes)
        metas = [volume.meta for volume in volumes]
        self.meta = metas[0]
        self._check_same_kind(metas)
        self.shapes = np.array([meta.spatial_shape for meta in metas])
        to_common_unit = np.array([[unit_ratio(meta.unit, self.unit)] for meta in metas])
        voxel_sizes = np.array([meta.voxel_size for meta in metas]) * to_common_unit
        self._check_same_voxel_size(voxel_sizes, self.shapes, level=0)
        # The positions that the tiles' own metadata state, in voxels.
        self.translations = np.array([meta.translation for meta in metas]) * to_common_unit / self.voxel_size

    @property
    def positions(self) -> NDArray[np.float64]:
        """Where the stage put each tile's first voxel, as an array (tiles, axes) in physical units."""
        if self.stage_positions is None:
            raise InputError("the overlap of these tiles is not known: give overlap=, or vp.register them")
        return self.stage_positions * self.voxel_size

    @property
    def voxel_size(self) -> tuple[float, ...]:
        """The size of a voxel along each spatial axis, which all tiles share."""
        return self.meta.voxel_size

    @property
    def unit(self) -> str | None:
        """The unit of `voxel_size` and `positions`, or None if it is not known."""
        return self.meta.unit

    def __len__(self) -> int:
        return len(self.volumes)

    def __getitem__(self, index: int) -> Volume:
        return self.volumes[index]

    def __iter__(self) -> Iterator[Volume]:
        return iter(self.volumes)

    def __repr__(self) -> str:
        return f"<{len(self)} tiles: {self.meta.axes} {self.meta.shape} {self.meta.dtype}>"

    # What follows is for volproc's own operations.

    @property
    def ndim(self) -> int:
        """The number of spatial axes."""
        return self.shapes.shape[1]

    def name(self, index: int) -> str:
        """Return a tile's name for messages, such as "tile 3 (a.tif)"."""
        path = self.volumes[index].path
        if not path:
            return f"tile {index}"
        return f"tile {index} ({path.rpartition('/')[2]})"

    def reoriented(self, flip: str, swap: bool) -> Array:
        """Return the stage positions in voxels, as they are with these options of `open_tiles`."""
        return to_image_axes(self.positions, flip, swap) / self.voxel_size

    def as_inputs(self) -> dict[str, Volume]:
        """Return the tiles as the named inputs of an operation."""
        return {f"tile {index}": volume for index, volume in enumerate(self.volumes)}

    def level(self, level: int) -> TileLevel:
        """Return one level of all tiles. Refuse if a tile lacks it, or has it at another scale."""
        level = checks.whole("level", level)
        volumes, factors, offsets = [], [], []
        for index, volume in enumerate(self.volumes):
            levels = volume.levels() if level > 0 else [volume]
            if level >= len(levels):
                raise InputError(
                    f"{self.name(index)} has no level {level}: its last is {len(levels) - 1}; "
                    "vp.pyramid adds levels"
                )
            fine = volume.meta
            coarse = levels[level].meta
            volumes.append(levels[level])
            factors.append(np.divide(coarse.voxel_size, fine.voxel_size))
            offsets.append(np.subtract(coarse.translation, fine.translation) / fine.voxel_size)
        shapes = np.array([volume.meta.spatial_shape for volume in volumes])
        self._check_same_voxel_size(np.multiply(factors, self.voxel_size), shapes, level)
        return TileLevel(level, volumes, shapes, factors[0], np.array(offsets))

    def captured_state(self) -> dict[str, Any]:
        """Return what stands for these tiles in the recipe of a function that captures them.

        The keys are a stored format.
        """
        state = {
            "carried": self.translations,
            "cells": self.grid_indices,
            "meta": self.meta,
            "shapes": self.shapes,
            "stage": self.stage_positions,
            "volumes": self.volumes,
        }
        return {key: value for key, value in state.items() if value is not None}

    def _check_same_kind(self, metas: list[Meta]) -> None:
        expected = _describe_kind(self.meta)
        for index, meta in enumerate(metas):
            kind = _describe_kind(meta)
            if kind != expected:
                raise InputError(
                    f"{self.name(index)} is {kind}, but {self.name(0)} is {expected}; "
                    "name the tiles alone, with a list or a pattern such as 'tiles/*.tif'"
                )

    def _check_same_voxel_size(self, voxel_sizes: Array, shapes: Array, level: int) -> None:
        drift = np.abs(voxel_sizes / voxel_sizes[0] - 1) * shapes
        differs = (drift > _MAX_SIZE_DRIFT).any(1)
        if differs.any():
            index = int(differs.argmax())
            remedy = "use another level" if level > 0 else "give voxel_size=, or vp.resample it"
            raise InputError(
                f"{self.name(index)} has voxels of {tuple(voxel_sizes[index].tolist())} at level {level}, "
                f"but {self.name(0)} of {tuple(voxel_sizes[0].tolist())}; {remedy}"
            )


def to_image_axes(coordinates: Array, flip: str, swap: bool) -> Array:
    """Convert (tiles, ndim) coordinates along the axes of the microscope's stage to those of the images."""
    ndim = coordinates.shape[1]
    signs = [-1 if axis in flip else 1 for axis in "zyx"[-ndim:]]
    converted = coordinates * signs + 0  # adding 0 turns -0.0 into 0.0
    if swap:
        converted[:, [-2, -1]] = converted[:, [-1, -2]]
    return converted


def _describe_kind(meta: Meta) -> str:
    """Return, in words, everything but the voxel size in which tiles must agree."""
    return (
        f"{meta.dtype} with the spatial axes {meta.spatial_axes}, "
        f"{meta.n_channels} channels and {meta.n_times} time points"
    )


class TileReader:
    """Reads boxes of many tiles for one worker, in bounded memory and with few files open."""

    def __init__(self, volumes: Sequence[Volume]) -> None:
        self._volumes = volumes
        self._reader = functools.lru_cache(_MAX_OPEN_TILES)(self._open)

    def read(self, tile: int, time: int, begin: Array, end: Array) -> Array:
        """Return a box of a tile, with a first axis for the channels even if there is only one."""
        roi = Roi(begin.tolist(), (end - begin).tolist())
        return read_region(self._reader(tile), time, roi).reshape(-1, *roi.shape)

    def read_binned(self, tile: int, time: int, begin: Array, end: Array, bins: Array) -> Array:
        """Return the first channel's means over the whole bins of a box.

        A bin that is not finite gets the mean of the other bins.
        """
        means = self._read_in_parts(tile, time, begin, (end - begin) // bins, bins)
        finite = np.isfinite(means)
        if not finite.all():
            means[~finite] = means[finite].mean() if finite.any() else 0
        return means

    def _read_in_parts(self, tile: int, time: int, begin: Array, counts: Array, bins: Array) -> Array:
        """Return the means of `counts` bins from `begin` on. A box that is too large is halved."""
        shape = counts * bins
        if shape.prod() <= MAX_READ_VOXELS or counts.max() == 1:
            with np.errstate(invalid="ignore", over="ignore"):
                return bin_means(self.read(tile, time, begin, begin + shape)[0], bins)
        # Cut across the axis with the most chunks, so that few chunks are decoded twice.
        chunks = self._reader(tile).meta.chunks or 1
        axis = int(np.argmax(np.where(counts > 1, shape / chunks, 0)))
        half = np.zeros_like(counts)
        half[axis] = counts[axis] // 2
        first = self._read_in_parts(tile, time, begin, np.where(half > 0, half, counts), bins)
        second = self._read_in_parts(tile, time, begin + half * bins, counts - half, bins)
        return np.concatenate([first, second], axis)

    def _open(self, tile: int) -> Reader:
        reader = self._volumes[tile].reader()
        if reader.path is None:
            return reader
        # A reader keeps its file open for as long as it lives. A copy lives only while it is in the cache.
        return copy.deepcopy(reader)
