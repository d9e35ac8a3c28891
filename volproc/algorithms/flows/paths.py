"""Following the flows from each foreground voxel to its end point. Importing this module loads numba.

Positions are in voxels of the whole volume, and the arithmetic is the same in every window. So a path that
stays in a window has exactly the end point that it has in any other.
"""

from __future__ import annotations

from dataclasses import dataclass

import numba
import numpy as np
from numpy.typing import NDArray

from volproc.algorithms.boxes import Box, box_within, shape_of

# The states of a voxel's path.
BACKGROUND = 0
ENDED = 1
ESCAPED = 2  # it left the window, or has not been followed yet

FLOW_LENGTH = 5  # the network is trained to give unit vectors times this
_AT_REST = 1e-4  # a path is over once two steps have moved it by less than this many voxels


@dataclass(frozen=True)
class Paths:
    """Where the paths from the voxels of a window end."""

    window: Box
    states: NDArray[np.uint8]
    # Along a last axis: the z, y and x from each voxel to its end point, or to where it left the window.
    moves: NDArray[np.int16]


def follow(
    flows: NDArray[np.float32],
    window: Box,
    shape: tuple[int, ...],
    *,
    threshold: float,
    steps: int,
    stretched: bool,
    known: Paths | None = None,
) -> Paths:
    """Follow the `flows` of a window of a volume of `shape`, wherever cellprob is over `threshold`.

    Flows with two directions are followed within their planes. `known` has the paths of a smaller window.

    If `stretched`, position p is moved by the flow at p L / (L - 1) - 0.5, where L is the length of the axis.
    That is what Cellpose gets from torch's `grid_sample`. Otherwise it is moved by the flow at p.
    """
    in_3d = len(flows) == 4
    states = np.zeros(shape_of(window), np.uint8)
    moves = np.zeros((*states.shape, 3), np.int16)
    # With a margin of zeros, which is what Cellpose finds beyond the volume.
    velocity = np.zeros((*np.add(states.shape, 2), 3), np.float32)
    _prepare(flows, np.float32(threshold), states, velocity)
    if known is not None:
        earlier = box_within(known.window, window)
        states[earlier] = known.states
        moves[earlier] = known.moves

    axes = []
    for axis, (part, length) in enumerate(zip(window, shape, strict=True)):
        moves_along = in_3d or axis > 0
        is_stretched = stretched and moves_along and length > 1
        scale, shift = (length / (length - 1), -0.5) if is_stretched else (1.0, 0.0)
        # Between these places the flow can be looked up. Beyond them it is unknown, unless the volume ends.
        low = part.start if moves_along and part.start > 0 else -1
        high = part.stop - 1 if moves_along and part.stop < length else length
        axes.append((part.start, float(length - 1), scale, shift, float(low), float(high)))
    _follow_all(velocity, axes[0], axes[1], axes[2], in_3d, steps, states, moves)
    return Paths(window, states, moves)


# The window's start, the volume's last voxel, the scale and shift of a look-up, and the limits of its place.
Axis = tuple[int, float, float, float, float, float]


@numba.njit(cache=True, nogil=True)
def _prepare(
    flows: NDArray[np.float32],
    threshold: np.float32,
    states: NDArray[np.uint8],
    velocity: NDArray[np.float32],
) -> None:
    """Mark the foreground as still to be followed, and give it its step."""
    directions = len(flows) - 1
    for z, y, x in np.ndindex(states.shape):
        if flows[directions, z, y, x] > threshold:
            states[z, y, x] = ESCAPED
            for channel in range(directions):
                axis = 3 - directions + channel
                velocity[z + 1, y + 1, x + 1, axis] = flows[channel, z, y, x] / np.float32(FLOW_LENGTH)


@numba.njit(cache=True, nogil=True)
def _follow_all(
    velocity: NDArray[np.float32],
    z_axis: Axis,
    y_axis: Axis,
    x_axis: Axis,
    in_3d: bool,
    steps: int,
    states: NDArray[np.uint8],
    moves: NDArray[np.int16],
) -> None:
    """Follow each path that has not ended.

    The paths from one row take their steps in turn. They do not depend on each other, so the processor can
    work on several at once.
    """
    depth, height, width = states.shape
    flat = velocity.ravel()
    row_stride = np.uint64(3 * (width + 2))
    plane_stride = np.uint64(height + 2) * row_stride
    columns = np.empty(width, np.int64)  # where each moving path began
    places = np.empty((width, 6))  # its position now, and one step ago
    for plane, row in np.ndindex(depth, height):
        moving = 0
        for column in range(width):
            if states[plane, row, column] == ESCAPED:
                columns[moving] = column
                places[moving, 0] = places[moving, 3] = z_axis[0] + plane
                places[moving, 1] = places[moving, 4] = y_axis[0] + row
                places[moving, 2] = places[moving, 5] = x_axis[0] + column
                moving += 1

        steps_left = steps
        while moving:
            steps_left -= 1
            still_moving = 0
            for path in range(moving):
                z, y, x = places[path, 0], places[path, 1], places[path, 2]
                z_known, z_index, z_fraction = _look_up(z, z_axis)
                y_known, y_index, y_fraction = _look_up(y, y_axis)
                x_known, x_index, x_fraction = _look_up(x, x_axis)
                state = ESCAPED
                if z_known and y_known and x_known:
                    corner = z_index * plane_stride + y_index * row_stride + x_index * np.uint64(3)
                    dz, dy, dx = _in_plane(flat, corner, row_stride, y_fraction, x_fraction)
                    if in_3d:
                        above = _in_plane(flat, corner + plane_stride, row_stride, y_fraction, x_fraction)
                        dz, dy, dx = _between((dz, dy, dx), above, z_fraction)
                    next_z = min(max(z + dz, 0.0), z_axis[1])
                    next_y = min(max(y + dy, 0.0), y_axis[1])
                    next_x = min(max(x + dx, 0.0), x_axis[1])

                    # Two steps are compared, since a path may swing between two points for ever.
                    moved = abs(next_z - places[path, 3]) + abs(next_y - places[path, 4])
                    moved += abs(next_x - places[path, 5])
                    if steps_left > 0 and moved >= _AT_REST:
                        columns[still_moving] = columns[path]
                        places[still_moving, 0], places[still_moving, 3] = next_z, z
                        places[still_moving, 1], places[still_moving, 4] = next_y, y
                        places[still_moving, 2], places[still_moving, 5] = next_x, x
                        still_moving += 1
                        continue
                    state = ENDED
                    if steps_left % 2 == 0:
                        z, y, x = next_z, next_y, next_x

                column = columns[path]
                ends_in_window = (
                    0 <= int(z) - z_axis[0] < depth
                    and 0 <= int(y) - y_axis[0] < height
                    and 0 <= int(x) - x_axis[0] < width
                )
                states[plane, row, column] = state if ends_in_window else ESCAPED
                moves[plane, row, column, 0] = int(z) - z_axis[0] - plane
                moves[plane, row, column, 1] = int(y) - y_axis[0] - row
                moves[plane, row, column, 2] = int(x) - x_axis[0] - column
            moving = still_moving


Vector = tuple[np.float32, np.float32, np.float32]


@numba.njit(inline="always")
def _look_up(position: float, axis: Axis) -> tuple[bool, np.uint64, np.float32]:
    """Return whether the window has the flow at a position, the voxel before it, and how far beyond it is.

    The voxel is counted in the velocity, which has a margin of one.
    """
    start, _, scale, shift, low, high = axis
    place = position * scale + shift
    before = np.floor(place)
    return low <= place < high, np.uint64(np.int64(before) - start + 1), np.float32(place - before)


@numba.njit(inline="always")
def _in_plane(
    flat: NDArray[np.float32], corner: np.uint64, row_stride: np.uint64, y: np.float32, x: np.float32
) -> Vector:
    """Interpolate between the four voxels of a plane that begin at the index `corner`."""
    below = corner + row_stride
    upper = _between(_vector_at(flat, corner), _vector_at(flat, corner + np.uint64(3)), x)
    lower = _between(_vector_at(flat, below), _vector_at(flat, below + np.uint64(3)), x)
    return _between(upper, lower, y)


@numba.njit(inline="always")
def _vector_at(flat: NDArray[np.float32], index: np.uint64) -> Vector:
    # Unsigned indices spare numba its check for negative ones.
    return flat[index], flat[index + np.uint64(1)], flat[index + np.uint64(2)]


@numba.njit(inline="always")
def _between(a: Vector, b: Vector, fraction: np.float32) -> Vector:
    return a[0] + fraction * (b[0] - a[0]), a[1] + fraction * (b[1] - a[1]), a[2] + fraction * (b[2] - a[2])
