"""Reading boxes of many tiles, in bounded memory and with few files open."""

from __future__ import annotations

import copy
import functools
from collections.abc import Sequence

import numpy as np
from funlib.geometry import Roi

from volproc.algorithms.stitching.sampling import Array, binned
from volproc.graph.block import read_region
from volproc.graph.volume import Volume
from volproc.storage.reader import Reader

_OPEN = 16  # tiles
PIECE_VOXELS = 2**23


class TileReader:
    """One worker's access to the tiles."""

    def __init__(self, volumes: Sequence[Volume]) -> None:
        self._volumes = volumes
        self._source = functools.lru_cache(_OPEN)(self._open)

    def read(self, tile: int, time: int, begin: Array, end: Array) -> Array:
        """A box, with the channels first even if there is one."""
        roi = Roi(begin.tolist(), (end - begin).tolist())
        return read_region(self._source(tile), time, roi).reshape(-1, *roi.shape)

    def read_binned(self, tile: int, time: int, begin: Array, end: Array, bins: Array) -> Array:
        """The first channel's means over the whole bins of a box. What is not finite gets the mean."""
        means = self._pieces(tile, time, begin, (end - begin) // bins, bins)
        if not (finite := np.isfinite(means)).all():
            means[~finite] = means[finite].mean() if finite.any() else 0
        return means

    def _pieces(self, tile: int, time: int, begin: Array, counts: Array, bins: Array) -> Array:
        if (counts * bins).prod() <= PIECE_VOXELS or counts.max() == 1:
            with np.errstate(invalid="ignore", over="ignore"):
                return binned(self.read(tile, time, begin, begin + counts * bins)[0], bins)
        # Across the axis with the most chunks, so that few are decoded twice.
        axis = np.argmax((counts > 1) * counts * bins / (self._source(tile).meta.chunks or 1))
        first = np.where(np.arange(len(counts)) == axis, counts // 2, 0)
        halves = (begin, np.where(first, first, counts)), (begin + first * bins, counts - first)
        return np.concatenate([self._pieces(tile, time, at, n, bins) for at, n in halves], axis)

    def _open(self, tile: int) -> Reader:
        source = self._volumes[tile].source()
        # A source keeps its file open for as long as it lives, and a copy lives only while it is in use.
        return source if source.path is None else copy.deepcopy(source)
