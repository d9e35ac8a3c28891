"""The tiles that Cellpose cuts from a whole volume, and their division into blocks.

Cellpose pads each plane, cuts it into overlapping tiles, and blends the network's results with tapered
weights. In 3D it does so for three *views*: the planes across z, across y and across x. The tiles along an
axis depend only on the length of that axis, and both the blend and the views are sums. So a block can take a
box of tiles, and compute its share of the sum without any halo.

All positions are in voxels at the network's scale, without the padding.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from volproc.algorithms.boxes import Box

# Cellpose's constants.
_PADDED_MULTIPLE = 16  # a plane is padded to a multiple of this, and then by this much more
_OVERLAP_RANGE = (0.05, 0.5)
_MIN_TAPER_SIZE = 224  # a smaller tile gets the middle of the taper for this size
_TAPER_MARGIN = 20  # the weight is one half at this distance from a tile's edge
_TAPER_WIDTH = 7.5

# Blocks grow until they store at most this many voxels for each voxel of the volume,
_MAX_STORED_RATIO = 1.4
# and until each has its part of all tiles if there were this many blocks,
_WANTED_BLOCKS = 64
# but these numbers of tiles are the least and the most that this asks of a block.
_WANTED_TILES = (8, 512)


@dataclass(frozen=True)
class TileSettings:
    """How Cellpose cuts a plane."""

    size: int
    overlap: float
    augment: bool  # tiles overlap by half, and every other one is flipped
    fixed_size: bool  # a small plane is padded to a whole tile, as Cellpose 4 does


@dataclass(frozen=True, eq=False)
class AxisTiles:
    """The tiles along one axis of the volume."""

    length: int
    size: int
    starts: NDArray[np.int64]  # negative for a tile that begins in the padding

    @classmethod
    def of(cls, length: int, settings: TileSettings) -> AxisTiles:
        """Return the tiles that Cellpose lays along an axis of this length."""
        size = settings.size
        padding = -length % _PADDED_MULTIPLE + _PADDED_MULTIPLE
        if settings.fixed_size and length < size:
            padding = max(size - length, _PADDED_MULTIPLE)
        padded = length + padding

        if settings.augment:
            padded = max(padded, size)
            count = math.ceil(2 * padded / size)
        elif padded <= size:
            size = padded
            count = 1
        else:
            overlap = float(np.clip(settings.overlap, *_OVERLAP_RANGE))
            count = math.ceil((1 + 2 * overlap) * padded / size)
        starts = np.linspace(0, padded - size, count).astype(np.int64)
        return cls(length, size, starts - padding // 2)

    @classmethod
    def planes(cls, length: int) -> AxisTiles:
        """Return an axis along which the network never looks, as tiles of one voxel."""
        return cls(length, 1, np.arange(length))

    @cached_property
    def weights(self) -> NDArray[np.float32]:
        """A row for each tile, with the weight of each of its voxels. A voxel's weights add up to 1."""
        full_size = max(self.size, _MIN_TAPER_SIZE)
        from_middle = np.abs(np.arange(full_size) - (full_size - 1) / 2)
        full_taper = 1 / (1 + np.exp((from_middle - (full_size / 2 - _TAPER_MARGIN)) / _TAPER_WIDTH))
        taper = full_taper[full_size // 2 - self.size // 2 :][: self.size]

        positions = (self.starts - self.starts[0])[:, None] + np.arange(self.size)
        totals = np.bincount(positions.ravel(), np.tile(taper, len(self.starts)))
        return (taper / totals[positions]).astype(np.float32)

    def span(self, tiles: range) -> slice:
        """Return the voxels that a run of tiles covers."""
        start = int(self.starts[tiles[0]])
        stop = int(self.starts[tiles[-1]]) + self.size
        return slice(max(start, 0), min(stop, self.length))

    def tile_span(self, tile: int) -> slice:
        """Return the voxels that one tile covers."""
        return self.span(range(tile, tile + 1))

    def within_tile(self, tile: int) -> slice:
        """Return the part of a tile that is not padding."""
        span = self.tile_span(tile)
        start = int(self.starts[tile])
        return slice(span.start - start, span.stop - start)

    def split(self, most_tiles: int) -> list[AxisPart]:
        """Divide the tiles evenly into runs of at most `most_tiles`."""
        total = len(self.starts)
        count = math.ceil(total / most_tiles)
        firsts = [total * part // count for part in range(count + 1)]
        runs = [range(first, stop) for first, stop in itertools.pairwise(firsts)]
        spans = [self.span(run) for run in runs]
        middles_of_overlaps = [
            (before.stop + after.start) // 2 for before, after in itertools.pairwise(spans)
        ]
        planes = itertools.starmap(slice, itertools.pairwise([0, *middles_of_overlaps, self.length]))
        return [AxisPart(self, *part) for part in zip(runs, spans, planes, strict=True)]


@dataclass(frozen=True)
class AxisPart:
    """What a block has of one axis."""

    axis: AxisTiles
    tiles: range  # for the views that look along this axis
    span: slice  # the voxels that these tiles cover
    planes: slice  # for the view across this axis. The parts of an axis share no plane.

    @property
    def length(self) -> int:
        return self.span.stop - self.span.start

    def tile_weights(self) -> NDArray[np.float32]:
        """Return for each voxel of the span the summed weight of this part's tiles."""
        total = np.zeros(self.axis.length, np.float32)
        for tile in self.tiles:
            total[self.axis.tile_span(tile)] += self.axis.weights[tile, self.axis.within_tile(tile)]
        return total[self.span]

    def plane_weights(self) -> NDArray[np.float32]:
        """Return for each voxel of the span 1 if its plane is this part's, and else 0."""
        weights = np.zeros(self.axis.length, np.float32)
        weights[self.planes] = 1
        return weights[self.span]

    def is_exclusive(self) -> NDArray[np.bool_]:
        """Return for each voxel of the span whether no other part's tile covers it."""
        exclusive = np.ones(self.axis.length, bool)
        for neighbour in (self.tiles.start - 1, self.tiles.stop):
            if 0 <= neighbour < len(self.axis.starts):
                exclusive[self.axis.tile_span(neighbour)] = False
        return exclusive[self.span]


@dataclass(frozen=True)
class TileBlock:
    """A box of tiles. A view is named by the axis across which its planes lie."""

    parts: tuple[AxisPart, ...]
    views: tuple[int, ...]

    @property
    def box(self) -> Box:
        """The voxels that the tiles cover."""
        return tuple(part.span for part in self.parts)

    def tile_spans(self, view: int) -> list[list[slice]]:
        """Return for each axis the spans of the view's tiles. Each combination of them is one tile."""
        spans = [[part.axis.tile_span(tile) for tile in part.tiles] for part in self.parts]
        planes = self.parts[view].planes
        spans[view] = [slice(plane, plane + 1) for plane in range(planes.start, planes.stop)]
        return spans

    def touching(self, view: int, box: Box) -> NDArray[np.bool_]:
        """Return for each tile of a view whether it reaches into `box`."""
        z, y, x = (
            np.array([span.start < part.stop and part.start < span.stop for span in spans], bool)
            for spans, part in zip(self.tile_spans(view), box, strict=True)
        )
        return z[:, None, None] & y[:, None] & x


class TileLayout:
    """All tiles of a volume, in blocks that cover at most `max_voxels` unless a single tile does.

    The blocks depend on nothing else. They are small, so that many workers can share a volume and a stop
    loses little. But neighbours overlap, so they must be large enough not to store much twice.
    """

    def __init__(self, shape: tuple[int, ...], settings: TileSettings, in_3d: bool, max_voxels: int) -> None:
        self.shape = shape
        self.views = (0, 1, 2) if in_3d else (0,)
        first_axis = AxisTiles.of(shape[0], settings) if in_3d else AxisTiles.planes(shape[0])
        self.axes = [first_axis, *(AxisTiles.of(length, settings) for length in shape[1:])]
        self.parts = self._divide(max_voxels)

    @property
    def counts(self) -> tuple[int, ...]:
        """The number of blocks along each axis."""
        return tuple(map(len, self.parts))

    @property
    def block_shape(self) -> tuple[int, ...]:
        """The longest span of a block along each axis."""
        return _block_shape(self.parts)

    @property
    def stored_voxels(self) -> int:
        """The voxels of all blocks together."""
        return math.prod(map(_summed_length, self.parts))

    @property
    def tile_count(self) -> int:
        """The number of tiles in all planes and views."""
        return sum(self._tile_count(view) for view in self.views)

    @property
    def pixels(self) -> int:
        """The number of pixels that go through the network."""
        return sum(self._tile_count(view) * self.tile_pixels(view) for view in self.views)

    def tile_pixels(self, view: int) -> int:
        """Return the number of pixels in one tile of a view."""
        return math.prod(axis.size for axis in self.axes) // self.axes[view].size

    def block(self, cell: tuple[int, ...]) -> TileBlock:
        """Return the block with these numbers along the axes."""
        return TileBlock(tuple(parts[at] for parts, at in zip(self.parts, cell, strict=True)), self.views)

    def cells_touching(self, box: Box) -> Iterator[tuple[int, ...]]:
        """Return the cells of the blocks that reach into `box`, in raster order."""
        numbers = [
            [
                at
                for at, part in enumerate(parts)
                if part.span.start < span.stop and span.start < part.span.stop
            ]
            for parts, span in zip(self.parts, box, strict=True)
        ]
        return itertools.product(*numbers)

    def _tile_count(self, view: int) -> int:
        counts = [len(axis.starts) for axis in self.axes]
        counts[view] = self.shape[view]
        return math.prod(counts)

    def _divide(self, max_voxels: int) -> list[list[AxisPart]]:
        """Start with one tile along each axis, and double one axis at a time until the blocks will do."""
        wanted_tiles = np.clip(self.tile_count / _WANTED_BLOCKS, *_WANTED_TILES)
        most_tiles = [1, 1, 1]
        parts = [axis.split(1) for axis in self.axes]
        while True:
            doubled = {}
            for axis in (2, 1, 0):
                larger = [*parts[:axis], self.axes[axis].split(2 * most_tiles[axis]), *parts[axis + 1 :]]
                if len(parts[axis]) > 1 and math.prod(_block_shape(larger)) <= max_voxels:
                    doubled[axis] = larger

            stored_ratios = [
                _summed_length(each) / length for each, length in zip(parts, self.shape, strict=True)
            ]
            stores_too_much = math.prod(stored_ratios) > _MAX_STORED_RATIO
            has_few_tiles = self.tile_count / math.prod(map(len, parts)) < wanted_tiles
            overlapping = [axis for axis in doubled if stored_ratios[axis] > 1]
            if stores_too_much and overlapping:
                axis = max(overlapping, key=stored_ratios.__getitem__)
            elif has_few_tiles and doubled:
                axis = min(doubled, key=_block_shape(parts).__getitem__)
            else:
                return parts
            parts = doubled[axis]
            most_tiles[axis] *= 2


def _block_shape(parts: list[list[AxisPart]]) -> tuple[int, ...]:
    return tuple(max(part.length for part in along_axis) for along_axis in parts)


def _summed_length(parts: list[AxisPart]) -> int:
    return sum(part.length for part in parts)
