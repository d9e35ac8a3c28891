"""The voxels around a block's faces, which it and its neighbour have both labelled."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from volproc.graph.grid import Grid
from volproc.ops.segment.packing import BlockFiles

Step = tuple[int, ...]  # from a block to a neighbour: -1, 0 or 1 along each spatial axis
Spans = list[tuple[int, int]]  # plain numbers, since arithmetic on a Roi would take most of the stage's time


@dataclass(frozen=True)
class Slabs:
    """For each block, an array for each side on which it saw an object.

    A slab reaches `rim` voxels from the face in all directions, so it takes in edges and corners too.
    """

    files: BlockFiles
    grid: Grid
    rim: tuple[int, ...]

    def neighbour(self, index: int, step: Step) -> int | None:
        """The block `step` away at the same time point, if there is one."""
        time, *cell = self.grid.cell(index)
        cell = [at + by for at, by in zip(cell, step, strict=True)]
        within = all(0 <= at < n for at, n in zip(cell, self.grid.counts[1:], strict=True))
        return self.grid.index((time, *cell)) if within else None

    def cut(self, index: int, rimmed: NDArray[Any]) -> dict[str, NDArray[Any]]:
        """The slabs that are not empty, from the labels of a block and its rim."""
        whole, sides = self._shared(index, (0,) * rimmed.ndim), {}
        for axis in range(rimmed.ndim):
            for by in (-1, 1):
                step = _straight(rimmed.ndim, axis, by)
                if self.neighbour(index, step) is not None:
                    slab = rimmed[_within(self._shared(index, step), whole)]
                    if slab.any():
                        sides[side(step)] = slab.copy()
        return sides

    def read(self, index: int, step: Step) -> NDArray[Any]:
        """A block's labels on what it shares with the neighbour `step` away, which may be diagonal."""
        axis = next(axis for axis, by in enumerate(step) if by)
        whole = self._shared(index, _straight(len(step), axis, step[axis]))
        (slab,) = self.files.read(index, side(step))
        return slab[_within(self._shared(index, step), whole)]

    def face(self, index: int, step: Step) -> tuple[slice, ...]:
        """The part of what `read` returns that lies within one voxel of both blocks."""
        return _within(self._shared(index, step, (1,) * len(step)), self._shared(index, step))

    def _shared(self, index: int, step: Step, rim: tuple[int, ...] | None = None) -> Spans:
        """What lies within the rim of both a block and the one `step` away."""
        grid = self.grid
        axes = zip(grid.cell(index)[1:], step, grid.block, rim or self.rim, grid.shape, strict=True)
        return [
            (max((at + max(by, 0)) * size - wide, 0), min((at + min(by, 0) + 1) * size + wide, n))
            for at, by, size, wide, n in axes
        ]


def side(step: Step) -> str:
    """The name of a slab that covers all that is shared with the neighbour `step` away, such as "+2"."""
    axis = next(axis for axis, by in enumerate(step) if by)
    return f"{'+' if step[axis] > 0 else '-'}{axis}"


def _straight(ndim: int, axis: int, by: int) -> Step:
    return tuple(by * (at == axis) for at in range(ndim))


def _within(part: Spans, whole: Spans) -> tuple[slice, ...]:
    return tuple(slice(begin - at, end - at) for (begin, end), (at, _) in zip(part, whole, strict=True))
