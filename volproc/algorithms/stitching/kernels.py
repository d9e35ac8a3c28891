"""The compiled loops, all in 3D. They have a module of their own because numba is slow to import.

They allocate nothing and call no helpers, which shortens the time that the first run spends compiling.
So they are long, and the caller gives them arrays for scratch space and for their results.
"""

from __future__ import annotations

from typing import Any

import numba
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
    scratch: tuple[Array, Array],
    results: tuple[Array, Array, Array],
) -> None:
    """Do the work of a `FieldSampler`, one row of its lattice at a time.

    `data` is (channels, voxels). Beyond it, the value at its edge is repeated. `limits` has a row for each
    axis: the data's first and last coordinate, then the two faces of the box. `results` receives the
    interpolated values, the depths and, unless its third array is empty, the nearest voxels' indices.
    """
    field_row, points = scratch  # `points` has the z, y, x and depth of each point in a row
    values, depths, nearest = results
    width = len(coordinates[2])
    row_stride = int(limits[2, 1] - limits[2, 0]) + 1
    plane_stride = (int(limits[1, 1] - limits[1, 0]) + 1) * row_stride
    done = 0
    for z in range(len(coordinates[0])):
        for y in range(len(coordinates[1])):
            # The nodes on either side of this row, and the fractions of the way between them.
            z0, y0 = int(node_coordinates[0][z]), int(node_coordinates[1][y])
            fz, fy = node_coordinates[0][z] - z0, node_coordinates[1][y] - y0
            z1, y1 = z0 + (fz > 0), y0 + (fy > 0)
            for x in range(width):
                points[3, x] = 1.0

            for axis in range(3):
                # Interpolate the field in z and y, then along the row, and move the points.
                for node in range(field.shape[3]):
                    near = field[axis, z0, y0, node] * (1 - fy) + field[axis, z0, y1, node] * fy
                    far = field[axis, z1, y0, node] * (1 - fy) + field[axis, z1, y1, node] * fy
                    field_row[node] = near * (1 - fz) + far * fz
                row_coordinate = coordinates[0][z] if axis == 0 else coordinates[1][y]
                for x in range(width):
                    node = int(node_coordinates[2][x])
                    left = field_row[uint64(node)]
                    right = field_row[uint64(node + 1)]
                    displacement = left + (right - left) * (node_coordinates[2][x] - node)
                    points[axis, x] = displacement + (coordinates[2][x] if axis == 2 else row_coordinate)

                # Measure each point's depth in the box, then clip the point to the data.
                first, last = limits[axis, 0], limits[axis, 1]
                low, high = limits[axis, 2], limits[axis, 3]
                for x in range(width):
                    point = points[axis, x]
                    depth = point - low if point - low < high - point else high - point
                    points[3, x] *= depth if depth > 0 else 0.0
                    point = point if point > first else first
                    point = point if point < last else last
                    points[axis, x] = point - first

            # Interpolate the data between the eight voxels around each point.
            for x in range(width):
                iz, iy, ix = int(points[0, x]), int(points[1, x]), int(points[2, x])
                fz, fy, fx = points[0, x] - iz, points[1, x] - iy, points[2, x] - ix
                corner = iz * plane_stride + iy * row_stride + ix
                out = uint64(done + x)
                depths[out] = points[3, x]
                if len(nearest):
                    nearest[out] = (
                        corner + (fz >= 0.5) * plane_stride + (fy >= 0.5) * row_stride + (fx >= 0.5)
                    )
                dz, dy, dx = uint64((fz > 0) * plane_stride), uint64((fy > 0) * row_stride), uint64(fx > 0)
                i = uint64(corner)
                for channel in range(len(values)):
                    z0y0 = data[channel, i] * (1 - fx) + data[channel, i + dx] * fx
                    z0y1 = data[channel, i + dy] * (1 - fx) + data[channel, i + dy + dx] * fx
                    z1y0 = data[channel, i + dz] * (1 - fx) + data[channel, i + dz + dx] * fx
                    z1y1 = data[channel, i + dz + dy] * (1 - fx) + data[channel, i + dz + dy + dx] * fx
                    near_plane = z0y0 * (1 - fy) + z0y1 * fy
                    far_plane = z1y0 * (1 - fy) + z1y1 * fy
                    values[channel, out] = near_plane * (1 - fz) + far_plane * fz
            done += width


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
