"""The voxels around a block's faces, which it and its neighbour have both labelled."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from volproc.graph.grid import Grid
from volproc.ops.segment.packing import BlockFiles

Step = tuple[int, ...]  # from a block to a neighbour: -1, 0 or 1 along each spatial axis
Spans = list[tuple[int, int]]  # plain numbers, since arithmetic on a Roi would take most of the stage's time


@dataclass(frozen=True)
class Slabs:
    """For each block, an array for each side on which it saw an object.

    A slab reaches `rim` voxels from the face in all directions, so diagonal neighbours are linked through
    the blocks between them. Where the mask may leave such a block out, they get a slab of their own, which
    reaches `detour` voxels from their edge or corner.
    """

    files: BlockFiles
    grid: Grid
    rim: tuple[int, ...]
    detour: tuple[int, ...]

    def neighbour(self, index: int, step: Step) -> int | None:
        """The block `step` away at the same time point, if there is one."""
        time, *cell = self.grid.cell(index)
        cell = [at + by for at, by in zip(cell, step, strict=True)]
        within = all(0 <= at < n for at, n in zip(cell, self.grid.counts[1:], strict=True))
        return self.grid.index((time, *cell)) if within else None

    def cut(
        self, index: int, crop: tuple[slice, ...], labels: NDArray[Any], inside: NDArray[np.bool_] | None
    ) -> dict[str, NDArray[Any]]:
        """The slabs that are not empty, from a block's labels and mask, which cover `crop`."""
        whole, nil, sides = [(part.start, part.stop) for part in crop], (0,) * len(crop), {}

        @cache
        def left_out(step: Step) -> bool:
            if inside is None or (other := self.neighbour(index, step)) is None:
                return False
            return not inside[_within(self._shared(other, nil, nil), whole)].any()

        for step, between in steps(labels.ndim).items():
            if (not between or any(map(left_out, between))) and self.neighbour(index, step) is not None:
                slab = labels[_within(self._shared(index, step), whole)]
                if slab.any():
                    sides[side(step)] = slab.copy()
        return sides

    def read(self, index: int, step: Step) -> NDArray[Any]:
        """A block's labels on what it shares with the neighbour `step` away."""
        return self.files.read(index, side(step))[0]

    def face(self, index: int, step: Step) -> tuple[slice, ...]:
        """The part of what `read` returns that lies within one voxel of both blocks."""
        return _within(self._shared(index, step, (1,) * len(step)), self._shared(index, step))

    def _shared(self, index: int, step: Step, reach: tuple[int, ...] | None = None) -> Spans:
        """What lies within `reach` of both a block and the one `step` away; by default, their slab."""
        grid, reach = self.grid, reach or (self.detour if steps(len(step))[step] else self.rim)
        axes = zip(grid.cell(index)[1:], step, grid.block, reach, grid.shape, strict=True)
        return [
            (max((at + max(by, 0)) * size - wide, 0), min((at + min(by, 0) + 1) * size + wide, n))
            for at, by, size, wide, n in axes
        ]


@cache
def steps(ndim: int) -> dict[Step, set[Step]]:
    """The step to each neighbour, with those to the blocks between the two if it is diagonal."""
    here = (0,) * ndim
    return {
        step: set(itertools.product(*((0, by) for by in step))) - {here, step}
        for step in itertools.product((-1, 0, 1), repeat=ndim)
        if step != here
    }


def side(step: Step) -> str:
    """The name of the slab that is shared with the neighbour `step` away, such as "+2" or "-0+1"."""
    return "".join(f"{'+' if by > 0 else '-'}{axis}" for axis, by in enumerate(step) if by)


def _within(part: Spans, whole: Spans) -> tuple[slice, ...]:
    spans = zip(part, whole, strict=True)
    return tuple(slice(max(begin - at, 0), end - at) for (begin, end), (at, _) in spans)
