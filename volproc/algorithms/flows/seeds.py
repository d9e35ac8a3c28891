"""Making objects of the end points of paths, as Cellpose does. Importing this module loads numba.

A *seed* is a voxel at which more paths end than at any voxel near it. It grows over the voxels around it at
which a few paths end, and its object consists of all voxels whose paths end there.
"""

from __future__ import annotations

import numba
import numpy as np
from numpy.typing import NDArray

from volproc.algorithms.flows.paths import ENDED, ESCAPED, Paths

# Cellpose's constants.
_SEED_COUNT = 10  # more paths than this end at a seed,
_SEED_RADIUS = 2  # and no more at any voxel within this distance
_GROWTH_COUNT = 2  # a seed grows over voxels at which more paths than this end,
_GROWTH_STEPS = 5  # for this many steps

# The owner of an end point depends on the counts within this distance.
_INFLUENCE = _GROWTH_STEPS + _SEED_RADIUS
# A path from beyond the window passes through a rim of this width, since a step is about two voxels at most.
RIM = 3


def count_ends(paths: Paths) -> NDArray[np.int32]:
    """Return for each voxel of the window how many paths end there."""
    counts = np.zeros(paths.states.shape, np.int32)
    _count_ends(paths.states, paths.moves, counts)
    return counts


def label_by_seeds(
    paths: Paths, counts: NDArray[np.int32], in_3d: bool
) -> tuple[NDArray[np.uint32], NDArray[np.int64]]:
    """Return the labels of the window, and a row with the z, y and x of each label's seed in the window."""
    candidates = np.argwhere(counts > _SEED_COUNT)
    seeds = candidates[_are_maxima(counts, candidates, in_3d)]
    # Where two seeds grow over the same voxel, the later one gets it: the fuller, or else the last in order.
    seeds = seeds[np.argsort(counts[tuple(seeds.T)], kind="stable")]
    owners = np.zeros(counts.shape, np.uint32)
    _grow(counts, seeds, in_3d, owners)
    labels = np.zeros(counts.shape, np.uint32)
    _label(paths.states, paths.moves, owners, labels)
    return labels, seeds


def sides_to_widen(
    paths: Paths, counts: NDArray[np.int32], matters: NDArray[np.bool_], in_3d: bool
) -> NDArray[np.bool_]:
    """Return for the start and the stop of each axis whether what lies beyond could change a label.

    Only the labels of the voxels in `matters` count. Such a label is in doubt if the voxel's path leaves the
    window. It is also in doubt if paths from outside may end near its end point, as a path from the rim does.
    """
    sides = np.zeros((3, 2), np.bool_)
    is_end = np.zeros(counts.shape, np.bool_)
    _mark_ends(paths.states, paths.moves, matters, is_end, sides)
    near_ends = np.zeros(counts.shape, np.bool_)
    _mark_surroundings(np.argwhere(is_end), counts, in_3d, near_ends, sides)
    _find_rim_paths(paths.states, paths.moves, near_ends, sides)
    return sides


@numba.njit(inline="always")
def _end_of(moves: NDArray[np.int16], z: int, y: int, x: int) -> tuple[int, int, int]:
    return z + moves[z, y, x, 0], y + moves[z, y, x, 1], x + moves[z, y, x, 2]


@numba.njit(inline="always")
def _around(voxel: NDArray[np.int64], radius: int, in_3d: bool) -> tuple[slice, slice, slice]:
    """Return the box within `radius` of a voxel: a cube, or a square in the voxel's plane."""
    z, y, x = voxel[0], voxel[1], voxel[2]
    z_radius = radius if in_3d else 0
    return (
        slice(max(z - z_radius, 0), z + z_radius + 1),
        slice(max(y - radius, 0), y + radius + 1),
        slice(max(x - radius, 0), x + radius + 1),
    )


@numba.njit(inline="always")
def _mark_near_sides(
    voxel: tuple[int, int, int], distance: int, shape: tuple[int, ...], sides: NDArray[np.bool_]
) -> None:
    for axis in range(3):
        sides[axis, 0] |= voxel[axis] < distance
        sides[axis, 1] |= voxel[axis] >= shape[axis] - distance


@numba.njit(cache=True, nogil=True)
def _count_ends(states: NDArray[np.uint8], moves: NDArray[np.int16], counts: NDArray[np.int32]) -> None:
    for z, y, x in np.ndindex(states.shape):
        if states[z, y, x] == ENDED:
            counts[_end_of(moves, z, y, x)] += 1


@numba.njit(cache=True, nogil=True)
def _are_maxima(counts: NDArray[np.int32], voxels: NDArray[np.int64], in_3d: bool) -> NDArray[np.bool_]:
    are_maxima = np.empty(len(voxels), np.bool_)
    for number, voxel in enumerate(voxels):
        largest = counts[_around(voxel, _SEED_RADIUS, in_3d)].max()
        are_maxima[number] = counts[voxel[0], voxel[1], voxel[2]] == largest
    return are_maxima


@numba.njit(cache=True, nogil=True)
def _grow(
    counts: NDArray[np.int32], seeds: NDArray[np.int64], in_3d: bool, owners: NDArray[np.uint32]
) -> None:
    """Give each seed, in turn, the voxels that it reaches."""
    depth, height, width = counts.shape
    z_reach = 1 if in_3d else 0
    for number in range(len(seeds)):
        seed = (seeds[number, 0], seeds[number, 1], seeds[number, 2])
        owners[seed] = number + 1
        front = [seed]
        for _ in range(_GROWTH_STEPS):
            reached = front[:0]
            for at_z, at_y, at_x in front:
                for z in range(max(at_z - z_reach, 0), min(at_z + z_reach + 1, depth)):
                    for y in range(max(at_y - 1, 0), min(at_y + 2, height)):
                        for x in range(max(at_x - 1, 0), min(at_x + 2, width)):
                            if counts[z, y, x] > _GROWTH_COUNT and owners[z, y, x] != number + 1:
                                owners[z, y, x] = number + 1
                                reached.append((z, y, x))
            front = reached


@numba.njit(cache=True, nogil=True)
def _label(
    states: NDArray[np.uint8],
    moves: NDArray[np.int16],
    owners: NDArray[np.uint32],
    labels: NDArray[np.uint32],
) -> None:
    for z, y, x in np.ndindex(states.shape):
        if states[z, y, x] == ENDED:
            labels[z, y, x] = owners[_end_of(moves, z, y, x)]


@numba.njit(cache=True, nogil=True)
def _mark_ends(
    states: NDArray[np.uint8],
    moves: NDArray[np.int16],
    matters: NDArray[np.bool_],
    is_end: NDArray[np.bool_],
    sides: NDArray[np.bool_],
) -> None:
    """Mark the end point of each path that matters, or the side through which it left."""
    for z, y, x in np.ndindex(states.shape):
        if matters[z, y, x] and states[z, y, x] == ENDED:
            is_end[_end_of(moves, z, y, x)] = True
        elif matters[z, y, x] and states[z, y, x] == ESCAPED:
            _mark_near_sides(_end_of(moves, z, y, x), RIM, states.shape, sides)


@numba.njit(cache=True, nogil=True)
def _mark_surroundings(
    ends: NDArray[np.int64],
    counts: NDArray[np.int32],
    in_3d: bool,
    near_ends: NDArray[np.bool_],
    sides: NDArray[np.bool_],
) -> None:
    """Mark the voxels whose counts decide the owners of `ends`, and the sides whose rims they reach."""
    for end in ends:
        voxel = (end[0], end[1], end[2])
        # A lonely end point has no owner, unless more paths arrive at that very place.
        radius = _INFLUENCE if counts[voxel] > _GROWTH_COUNT else 1
        near_ends[_around(end, radius, in_3d)] = True
        _mark_near_sides(voxel, radius + RIM, counts.shape, sides)


@numba.njit(cache=True, nogil=True)
def _find_rim_paths(
    states: NDArray[np.uint8],
    moves: NDArray[np.int16],
    near_ends: NDArray[np.bool_],
    sides: NDArray[np.bool_],
) -> None:
    """Mark the sides from whose rims a path leads to `near_ends`."""
    for z, y, x in np.ndindex(states.shape):
        if states[z, y, x] == ENDED and near_ends[_end_of(moves, z, y, x)]:
            _mark_near_sides((z, y, x), RIM, states.shape, sides)
