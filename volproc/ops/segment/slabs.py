"""Where neighbouring blocks overlap.

Thanks to their halos, two neighbours have both labelled the voxels around the face between them. Those voxels
are a *slab*. This module computes with plain slices, since a `Roi` would take most of a stage's time.
"""

from __future__ import annotations

import itertools
from functools import cache

from volproc.algorithms.boxes import Box
from volproc.graph.grid import Grid

Direction = tuple[int, ...]  # from a block to a neighbour: -1, 0 or 1 along each spatial axis


@cache
def directions(ndim: int) -> dict[Direction, set[Direction]]:
    """Return the direction to each neighbour of a block, with the directions to the blocks between the two.

    Only diagonal neighbours have blocks between them: (1, 1) has (0, 1) and (1, 0).
    """
    here = (0,) * ndim
    between = {}
    for direction in itertools.product((-1, 0, 1), repeat=ndim):
        if direction != here:
            partial_moves = itertools.product(*((0, move) for move in direction))
            between[direction] = set(partial_moves) - {here, direction}
    return between


def opposite(direction: Direction) -> Direction:
    """Return the direction from the neighbour back to the block."""
    return tuple(-move for move in direction)


def side_name(direction: Direction) -> str:
    """Return the name under which a block stores the slab in this direction, such as "+2" or "-0+1"."""
    signs = {-1: "-", 1: "+"}
    return "".join(f"{signs[move]}{axis}" for axis, move in enumerate(direction) if move)


def neighbour(grid: Grid, index: int, direction: Direction) -> int | None:
    """Return the index of a block's neighbour at the same time point, or None at the volume's border."""
    time, *cell = grid.cell(index)
    moved = [position + move for position, move in zip(cell, direction, strict=True)]
    if all(0 <= position < count for position, count in zip(moved, grid.counts[1:], strict=True)):
        return grid.index((time, *moved))
    return None


def shared_box(grid: Grid, index: int, direction: Direction, width: tuple[int, ...]) -> Box:
    """Return the voxels of the volume that lie within `width` of both a block and its neighbour.

    With a direction of all zeros, that is the block itself, grown by `width`.
    """
    box = []
    for axis, position in enumerate(grid.cell(index)[1:]):
        other = position + direction[axis]
        later_start = max(position, other) * grid.block[axis]
        earlier_stop = (min(position, other) + 1) * grid.block[axis]
        box.append(
            slice(max(later_start - width[axis], 0), min(earlier_stop + width[axis], grid.shape[axis]))
        )
    return tuple(box)


def part_within(box: Box, outer: Box) -> Box:
    """Return the slices that pick the part of `box` out of an array that covers `outer`."""
    return tuple(
        slice(max(part.start - origin.start, 0), part.stop - origin.start)
        for part, origin in zip(box, outer, strict=True)
    )
