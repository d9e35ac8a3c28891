"""The voxels around a block's faces, which it and its neighbour have both labelled."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from funlib.geometry import Roi
from numpy.typing import NDArray

from volproc.algorithms.fragments import compact
from volproc.graph.block import slices
from volproc.graph.grid import Grid
from volproc.storage.files import replacing


@dataclass(frozen=True)
class Slabs:
    """One file for each block, with an array for each side on which it saw an object.

    A slab reaches `rim` voxels from the face in all directions, so it takes in edges and corners too.
    """

    folder: Path
    grid: Grid
    rim: tuple[int, ...]

    def neighbour(self, index: int, step: tuple[int, ...]) -> int | None:
        """The block `step` away at the same time point, if there is one."""
        time, *cell = self.grid.cell(index)
        cell = [at + by for at, by in zip(cell, step, strict=True)]
        within = all(0 <= at < n for at, n in zip(cell, self.grid.counts[1:], strict=True))
        return self.grid.index((time, *cell)) if within else None

    def shared(self, index: int, other: int, rim: tuple[int, ...] | None = None) -> Roi:
        """What lies within the rim of both blocks."""
        return self.grid.roi(index, rim or self.rim).intersect(self.grid.roi(other, rim or self.rim))

    def cut(self, index: int, rimmed: NDArray[Any]) -> dict[str, NDArray[Any]]:
        """The slabs that are not empty, from the labels of a block and its rim."""
        origin, sides = self.grid.roi(index, self.rim).begin, {}
        for step in np.concatenate([np.eye(rimmed.ndim, dtype=int) * sign for sign in (-1, 1)]).tolist():
            if (other := self.neighbour(index, step)) is not None:
                slab = rimmed[slices(self.shared(index, other) - origin)]
                if slab.any():
                    sides[side(step)] = compact(slab)
        return sides

    def write(self, index: int, sides: dict[str, Any]) -> None:
        path = self._path(index)
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as file:
            np.savez_compressed(file, **sides)

    def read(self, index: int, step: tuple[int, ...]) -> NDArray[Any]:
        """A block's labels on what it shares with the neighbour `step` away, which may be diagonal."""
        axis = int(np.flatnonzero(step)[0])
        straight = tuple(by * (at == axis) for at, by in enumerate(step))
        other, facing = self.neighbour(index, step), self.neighbour(index, straight)
        assert other is not None and facing is not None
        with np.load(self._path(index)) as sides:
            return sides[side(step)][slices(self.shared(index, other) - self.shared(index, facing).begin)]

    def _path(self, index: int) -> Path:
        return self.folder / str(index // 1000) / f"{index}.npz"  # huge folders are slow on shared disks


def side(step: tuple[int, ...]) -> str:
    """The name of a slab that covers all that is shared with the neighbour `step` away, such as "+2"."""
    axis = next(axis for axis, by in enumerate(step) if by)
    return f"{'+' if step[axis] > 0 else '-'}{axis}"
