"""The compiled loops, all in 3D. They have a module of their own because numba is slow to import.

They allocate nothing and call little, which shortens the time that the first run spends compiling.
"""

from __future__ import annotations

from typing import Any

import numba
from numba import uint64
from numpy.typing import NDArray

Array = NDArray[Any]
Vectors = tuple[Array, Array, Array]
_OPTIONS: dict[str, Any] = {"cache": True, "nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}


@numba.njit(**_OPTIONS)
def warp(
    data: Array,
    frame: Array,
    field: Array,
    nodes: Vectors,
    own: Vectors,
    scratch: tuple[Array, Array],
    results: tuple[Array, Array, Array],
) -> None:
    """Follow a `Lookup` into `data`, which is (channels, voxels). Beyond the data, its edge holds.

    `frame` has a row for each axis: the data's first and last coordinate, then the box's two faces.
    `results` are the interpolated values, the depths and, unless it is empty, the nearest voxel's index.
    """
    (line, at), (values, depths, nearest) = scratch, results
    width, done = len(own[2]), 0
    row = int(frame[2, 1] - frame[2, 0]) + 1
    plane = (int(frame[1, 1] - frame[1, 0]) + 1) * row
    for z in range(len(own[0])):
        for y in range(len(own[1])):
            z0, y0 = int(nodes[0][z]), int(nodes[1][y])
            fz, fy = nodes[0][z] - z0, nodes[1][y] - y0
            z1, y1 = z0 + (fz > 0), y0 + (fy > 0)
            for x in range(width):
                at[3, x] = 1.0
            for axis in range(3):
                first, last, low, high = frame[axis, 0], frame[axis, 1], frame[axis, 2], frame[axis, 3]
                for k in range(field.shape[3]):
                    near = field[axis, z0, y0, k] * (1 - fy) + field[axis, z0, y1, k] * fy
                    far = field[axis, z1, y0, k] * (1 - fy) + field[axis, z1, y1, k] * fy
                    line[k] = near * (1 - fz) + far * fz
                across = own[0][z] if axis == 0 else own[1][y]
                for x in range(width):
                    k = int(nodes[2][x])
                    # Unsigned indices spare numba its test for negative ones.
                    moved = line[uint64(k)] + (line[uint64(k + 1)] - line[uint64(k)]) * (nodes[2][x] - k)
                    at[axis, x] = moved + (own[2][x] if axis == 2 else across)
                for x in range(width):
                    p = at[axis, x]
                    depth = p - low if p - low < high - p else high - p
                    at[3, x] *= depth if depth > 0 else 0.0
                    p = p if p > first else first
                    at[axis, x] = (p if p < last else last) - first
            for x in range(width):
                iz, iy, ix = int(at[0, x]), int(at[1, x]), int(at[2, x])
                fz, fy, fx = at[0, x] - iz, at[1, x] - iy, at[2, x] - ix
                i, n = iz * plane + iy * row + ix, uint64(done + x)
                depths[n] = at[3, x]
                if len(nearest):
                    nearest[n] = i + (fz >= 0.5) * plane + (fy >= 0.5) * row + (fx >= 0.5)
                dz, dy, dx, j = uint64((fz > 0) * plane), uint64((fy > 0) * row), uint64(fx > 0), uint64(i)
                for c in range(len(values)):
                    a = data[c, j] * (1 - fx) + data[c, j + dx] * fx
                    b = data[c, j + dy] * (1 - fx) + data[c, j + dy + dx] * fx
                    e = data[c, j + dz] * (1 - fx) + data[c, j + dz + dx] * fx
                    f = data[c, j + dz + dy] * (1 - fx) + data[c, j + dz + dy + dx] * fx
                    values[c, n] = (a * (1 - fy) + b * fy) * (1 - fz) + (e * (1 - fy) + f * fy) * fz
            done += width


@numba.njit(fastmath=True, **_OPTIONS)
def patch_grams(images: Array, inside: Array, boxes: Array, rows: Array, grams: Array, voxels: Array) -> None:
    """For each of `boxes`: the centred products of two images and their gradients, over the voxels `inside`.

    `rows` is scratch space for those eight.
    """
    nz, ny, nx = inside.shape
    for patch in range(len(boxes)):
        n = 0
        for z in range(boxes[patch, 0], boxes[patch, 3]):
            z0, z1 = z - (z > 0), z + (z < nz - 1)
            for y in range(boxes[patch, 1], boxes[patch, 4]):
                y0, y1 = y - (y > 0), y + (y < ny - 1)
                per_z, per_y = 0.5 if z1 - z0 == 2 else 1.0, 0.5 if y1 - y0 == 2 else 1.0
                for x in range(boxes[patch, 2], boxes[patch, 5]):
                    if inside[z, y, x]:
                        x0, x1 = x - (x > 0), x + (x < nx - 1)
                        per_x = 0.5 if x1 - x0 == 2 else 1.0
                        for i in range(2):
                            rows[i, n] = images[i, z, y, x]
                            rows[2 + 3 * i, n] = (images[i, z1, y, x] - images[i, z0, y, x]) * per_z
                            rows[3 + 3 * i, n] = (images[i, z, y1, x] - images[i, z, y0, x]) * per_y
                            rows[4 + 3 * i, n] = (images[i, z, y, x1] - images[i, z, y, x0]) * per_x
                        n += 1
        voxels[patch] = n
        for i in range(8 if n else 0):
            total = numba.float32(0)
            for k in range(n):
                total += rows[i, k]
            total /= numba.float32(n)
            for k in range(n):
                rows[i, k] -= total
            for j in range(i + 1):
                total = numba.float32(0)
                for k in range(n):
                    total += rows[i, k] * rows[j, k]
                grams[patch, i, j] = grams[patch, j, i] = total
