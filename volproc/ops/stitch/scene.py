"""What the stages of a registration share: the options, the level that is read, and the pairs."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from volproc import checks
from volproc.algorithms.stitching.mesh import node_counts
from volproc.algorithms.stitching.overlaps import overlapping_pairs, shared_extents
from volproc.algorithms.stitching.sampling import Array, bins_for
from volproc.errors import InputError
from volproc.graph.volume import open
from volproc.ops.stitch.reading import TileReader
from volproc.ops.stitch.tiles import TileLevel, Tiles

if TYPE_CHECKING:
    from volproc.algorithms.stitching.pairs import Image

_MOST_PARTNERS = 200  # of the average tile
_MOST_NODES = 2 * 10**7
_PATCHES = 2**13  # in a whole tile, by default


class Scene:
    """Tiles as a registration sees them. Lengths are voxels of level 0, unless a name says otherwise."""

    def __init__(
        self, tiles: Tiles, level: int | None, channel: int | str, time: int, max_shift: Any, stride: Any
    ) -> None:
        self.tiles, axes, usual = tiles, tiles.meta.spatial_axes, np.median(tiles.shapes, axis=0).astype(int)
        self.pairs = _pairs(tiles)
        self.level = self._fine_enough() if level is None else tiles.level(level)
        self.volumes = [open(volume, channel=channel, time=time) for volume in self.level.volumes]
        if max_shift is None:
            max_shift = np.ceil(np.maximum(0.15 * usual, np.minimum(0.4 * usual, 32)))
        self.max_shift = np.array(checks.per_axis("max_shift", max_shift, axes, "a tile"))
        if stride is None:
            least = 8 if (usual > 1).sum() == 3 else 12
            bins = bins_for(usual, np.array(tiles.voxel_size), _PATCHES * least ** (usual > 1).sum())
            stride = np.round(least * np.maximum(bins, self.level.factor))
        self.stride = np.array(checks.per_axis("stride", stride, axes, "a tile", minimum=4))
        # Distortion and a turned camera keep the loops of large tiles from closing by more.
        self.tolerance = np.maximum(np.maximum(3, 1.5 * self.level.factor), 0.01 * usual)

    @property
    def spacing(self) -> Array:
        """Between the nodes of a mesh."""
        return 2 * self.stride

    def require_meshes_fit(self) -> None:
        if (nodes := int(node_counts(self.tiles.shapes, self.spacing).prod(1).sum())) > _MOST_NODES:
            raise InputError(
                f"stride {tuple(self.stride.tolist())} gives these tiles {nodes:,} mesh nodes, over the "
                f"limit of {_MOST_NODES:,}; give a larger stride=, or elastic=False"
            )

    def images(self) -> Callable[[int], Image]:
        """For a worker: each tile at the level that is read."""
        from volproc.algorithms.stitching.pairs import Image

        reader, size = TileReader(self.volumes), self.level.factor * self.tiles.voxel_size
        return lambda i: Image(self.level.shapes[i], size, functools.partial(reader.read_binned, i, 0))

    def to_level(self, i: int, j: int, shift: Array) -> Array:
        """A shift from tile `i` to tile `j`, in voxels of the level."""
        return (shift + self.level.offsets[j] - self.level.offsets[i]) / self.level.factor

    def from_level(self, i: int, j: int, shift: Array) -> Array:
        return shift * self.level.factor - self.level.offsets[j] + self.level.offsets[i]

    def _fine_enough(self) -> TileLevel:
        """The coarsest level that loses nothing, since a large overlap is binned anyway."""
        tiles, level = self.tiles, self.tiles.level(0)
        if tiles.stage is None or not len(self.pairs):
            shared = np.maximum(tiles.shapes[0] // (*[1] * (tiles.shapes.shape[1] - 1), 10), 1)
        else:
            sizes = np.ceil(shared_extents(tiles.stage, tiles.shapes, self.pairs)).astype(int)
            shared = sizes[sizes.prod(1).argmax()]
        bins = bins_for(shared, np.array(tiles.voxel_size))
        while bins.max() > 1:
            try:
                coarser = tiles.level(level.number + 1)
            except InputError:  # the tiles have no such level in common
                break
            if (coarser.factor > bins + 0.1).any():
                break
            level = coarser
        return level


def _pairs(tiles: Tiles) -> Array:
    if tiles.cells is not None:
        begin, end = 2 * tiles.cells, 2 * tiles.cells + 3  # boxes that overlap if their cells touch
    else:
        assert tiles.stage is not None
        begin, end = tiles.stage, tiles.stage + tiles.shapes
    if (pairs := overlapping_pairs(begin, end, _MOST_PARTNERS * len(tiles) // 2)) is None:
        raise InputError(
            f"each tile overlaps more than {_MOST_PARTNERS} others, which is the limit; "
            "check the positions' unit and voxel_size="
        )
    return pairs
