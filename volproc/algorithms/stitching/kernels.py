"""The compiled loops. They have a module of their own because numba is slow to import.

They allocate nothing and call no helpers, which shortens the time that the first run spends compiling.
So they are long, and the caller gives them arrays for scratch space and for their results.
"""

from __future__ import annotations

from typing import Any

import numba
import numpy as np
from numba import uint64  # an unsigned index spares numba its test for negative ones

from volproc.algorithms.stitching.sampling import Array

Vectors = tuple[Array, Array, Array]  # for z, y and x
_OPTIONS: dict[str, Any] = {"cache": True, "nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}


@numba.njit(**_OPTIONS)
def sample_through_field(
    data: Array,
    limits: Array,
    field: Array,
    node_coordinates: Vectors,
    coordinates: Vectors,
    scratch: tuple[Array, Array, Array],
    results: tuple[Array, Array, Array],
) -> None:
    """Do the work of a `FieldSampler`, one row of its lattice at a time.

    `data` is (channels, voxels). Beyond it, the value at its edge is repeated. `limits` has a row for each
    axis: the data's first and last coordinate, then the two faces of the box. `results` receives the
    interpolated values, the depths and, unless its third array is empty, the nearest voxels' indices.

    The loops that look values up are kept apart from those that calculate, which can then use SIMD.
    """
    field_row, indices, numbers = scratch
    # Each of these has an entry for each point of a row. `steps` and `fractions` have one for each axis too.
    left_nodes, corners, steps = indices[0], indices[1], indices[2:]
    past_left_nodes, row_depths, row_corners, fractions = numbers[0], numbers[1], numbers[2], numbers[3:]
    values, depths, nearest = results
    width = len(coordinates[2])
    row_stride = int(limits[2, 1] - limits[2, 0]) + 1
    plane_stride = (int(limits[1, 1] - limits[1, 0]) + 1) * row_stride
    for x in range(width):
        left_nodes[x] = int(node_coordinates[2][x])
        past_left_nodes[x] = node_coordinates[2][x] - left_nodes[x]

    done = 0
    for z in range(len(coordinates[0])):
        for y in range(len(coordinates[1])):
            # The nodes on either side of this row, and the fractions of the way between them.
            z0, y0 = int(node_coordinates[0][z]), int(node_coordinates[1][y])
            fz, fy = node_coordinates[0][z] - z0, node_coordinates[1][y] - y0
            z1, y1 = z0 + (fz > 0), y0 + (fy > 0)
            for x in range(width):
                row_depths[x] = 1.0
                row_corners[x] = 0.0

            for axis in range(3):
                # Interpolate the field in z and y, and then along the row.
                for node in range(field.shape[3]):
                    near = field[axis, z0, y0, node] * (1 - fy) + field[axis, z0, y1, node] * fy
                    far = field[axis, z1, y0, node] * (1 - fy) + field[axis, z1, y1, node] * fy
                    field_row[node] = near * (1 - fz) + far * fz
                along = fractions[axis]  # holds the displacements first, and the fractions in the end
                for x in range(width):
                    left = field_row[left_nodes[x]]
                    right = field_row[left_nodes[x] + uint64(1)]
                    along[x] = left + (right - left) * past_left_nodes[x]

                # Move each point, measure its depth in the box, and find the voxel of the data before it.
                row_coordinate = coordinates[0][z] if axis == 0 else coordinates[1][y]
                stride = (plane_stride, row_stride, 1)[axis]
                first, last = limits[axis, 0], limits[axis, 1]
                low, high = limits[axis, 2], limits[axis, 3]
                for x in range(width):
                    point = along[x] + (coordinates[2][x] if axis == 2 else row_coordinate)
                    depth = point - low if point - low < high - point else high - point
                    row_depths[x] *= depth if depth > 0 else 0.0
                    point = point if point > first else first
                    point = point if point < last else last
                    whole = np.floor(point - first)
                    along[x] = point - first - whole
                    row_corners[x] += whole * stride
                    steps[axis, x] = stride if point - first > whole else 0

            for x in range(width):
                depths[uint64(done + x)] = row_depths[x]
                corners[x] = int(row_corners[x])
            for x in range(width if len(nearest) else 0):
                index = corners[x]
                for axis in range(3):
                    if fractions[axis, x] >= 0.5:
                        index += steps[axis, x]
                nearest[done + x] = index

            # Interpolate the data between the eight voxels around each point.
            for channel in range(len(values)):
                for x in range(width):
                    i, dz, dy, dx = corners[x], steps[0, x], steps[1, x], steps[2, x]
                    fz, fy, fx = fractions[0, x], fractions[1, x], fractions[2, x]
                    z0y0 = data[channel, i] * (1 - fx) + data[channel, i + dx] * fx
                    z0y1 = data[channel, i + dy] * (1 - fx) + data[channel, i + dy + dx] * fx
                    z1y0 = data[channel, i + dz] * (1 - fx) + data[channel, i + dz + dx] * fx
                    z1y1 = data[channel, i + dz + dy] * (1 - fx) + data[channel, i + dz + dy + dx] * fx
                    near_plane = z0y0 * (1 - fy) + z0y1 * fy
                    far_plane = z1y0 * (1 - fy) + z1y1 * fy
                    values[channel, uint64(done + x)] = near_plane * (1 - fz) + far_plane * fz
            done += width


@numba.njit(**_OPTIONS)
def add_to_mean(means: Array, total_weights: Array, begin: Array, values: Array, weights: Array) -> None:
    """Add `values` to the weighted running `means`, from the voxel `begin` on. Both are (channels, z, y, x).

    Unlike a weighted sum, a running mean gives back exactly the value on which all tiles agree.
    """
    depth, height, width = weights.shape
    for z in range(depth):
        for y in range(height):
            totals = total_weights[begin[0] + z, begin[1] + y, begin[2] :]
            for channel in range(len(values)):
                row = means[channel, begin[0] + z, begin[1] + y, begin[2] :]
                for x in range(width):
                    mean, value, weight = row[x], values[channel, z, y, x], weights[z, y, x]
                    moved = mean + (value - mean) * (weight / (totals[x] + weight))
                    moved = mean if value == mean else moved  # infinity less itself would be NaN
                    moved = value if totals[x] == 0 else moved
                    row[x] = moved if weight > 0 else mean
            for x in range(width):
                totals[x] += weights[z, y, x]


@numba.njit(**_OPTIONS)
def filter_in_place(voxels: Array, stride: int, weights: Array, sums: Array) -> None:
    """Replace each of the flat `voxels` by a weighted sum of itself and the next ones, `stride` apart.

    The last voxels, which lack some of those, stay as they are. `sums` is scratch space of any length.
    """
    length = len(voxels) - (len(weights) - 1) * stride
    for begin in range(0, length, len(sums)):
        count = len(sums) if begin + len(sums) < length else length - begin
        for i in range(count):
            sums[i] = 0
        for tap in range(len(weights)):
            weight = weights[tap]
            first = uint64(begin + tap * stride)
            for i in range(count):
                sums[i] += weight * voxels[first + uint64(i)]
        for i in range(count):
            voxels[uint64(begin) + uint64(i)] = sums[i]


@numba.njit(**_OPTIONS)
def sum_spans(data: Array, begins: Array, ends: Array, running: Array, sums: Array) -> None:
    """Set `sums[:, k]` to the sum of `data[:, begins[k]:ends[k]]` along the second of its three axes.

    `running` is scratch space. It holds zeros, and has one row more than `data[0]`.
    """
    for outer in range(len(data)):
        for row in range(data.shape[1]):
            for i in range(data.shape[2]):
                running[row + 1, i] = running[row, i] + data[outer, row, i]
        for span in range(len(begins)):
            begin, end = begins[span], ends[span]
            for i in range(data.shape[2]):
                sums[outer, span, i] = running[end, i] - running[begin, i]


@numba.njit(**_OPTIONS)
def multiply_sparse(row_starts: Array, columns: Array, entries: Array, vectors: Array, out: Array) -> None:
    """Fill `out` with the product of a CSR matrix and `vectors`, which have two or three columns."""
    last = uint64(vectors.shape[1] - 1)  # with two columns, the second is computed twice
    for row in range(len(out)):
        first_sum = second_sum = last_sum = 0.0
        for k in range(uint64(row_starts[row]), uint64(row_starts[row + 1])):
            column = uint64(columns[k])
            first_sum += entries[k] * vectors[column, 0]
            second_sum += entries[k] * vectors[column, 1]
            last_sum += entries[k] * vectors[column, last]
        out[row, 0], out[row, 1], out[row, last] = first_sum, second_sum, last_sum


@numba.njit(fastmath=True, **_OPTIONS)
def patch_grams(images: Array, inside: Array, boxes: Array, rows: Array, grams: Array, voxels: Array) -> None:
    """Fill `grams` with an 8 x 8 matrix for each of `boxes`, and `voxels` with its number of voxels `inside`.

    The matrix holds the centred products, summed over those voxels, of eight quantities: the two `images`,
    the first one's gradient, and the second one's gradient. A box is its begin and then its end, in z, y
    and x. `rows` is scratch space, with a row for each quantity.
    """
    nz, ny, nx = inside.shape
    for patch in range(len(boxes)):
        # Gather the quantities. Gradients are central differences, and one-sided at the images' edges.
        count = 0
        for z in range(boxes[patch, 0], boxes[patch, 3]):
            z0, z1 = z - (z > 0), z + (z < nz - 1)
            for y in range(boxes[patch, 1], boxes[patch, 4]):
                y0, y1 = y - (y > 0), y + (y < ny - 1)
                per_z = 0.5 if z1 - z0 == 2 else 1.0
                per_y = 0.5 if y1 - y0 == 2 else 1.0
                for x in range(boxes[patch, 2], boxes[patch, 5]):
                    if inside[z, y, x]:
                        x0, x1 = x - (x > 0), x + (x < nx - 1)
                        per_x = 0.5 if x1 - x0 == 2 else 1.0
                        for i in range(2):
                            rows[i, count] = images[i, z, y, x]
                            rows[2 + 3 * i, count] = (images[i, z1, y, x] - images[i, z0, y, x]) * per_z
                            rows[3 + 3 * i, count] = (images[i, z, y1, x] - images[i, z, y0, x]) * per_y
                            rows[4 + 3 * i, count] = (images[i, z, y, x1] - images[i, z, y, x0]) * per_x
                        count += 1
        voxels[patch] = count

        # Centre each quantity, and multiply it with itself and with those before it.
        for i in range(8 if count else 0):
            mean = numba.float32(0)
            for k in range(count):
                mean += rows[i, k]
            mean /= numba.float32(count)
            for k in range(count):
                rows[i, k] -= mean
            for j in range(i + 1):
                product = numba.float32(0)
                for k in range(count):
                    product += rows[i, k] * rows[j, k]
                grams[patch, i, j] = grams[patch, j, i] = product
