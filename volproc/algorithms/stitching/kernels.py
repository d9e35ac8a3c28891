"""The compiled loops, all in 3D. They have a module of their own because numba is slow to import."""

from __future__ import annotations

from typing import Any

import numba
import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Vectors = tuple[Array, Array, Array]


@numba.njit(cache=True, nogil=True)
def trace_row(
    field: Array, nodes: Vectors, own: Vectors, z: int, y: int, box: Array, at: Array, depth: Array
) -> None:
    """Where one row of a lattice leads: `at` is (3, x). `depth` is how far within `box`, and 0 outside."""
    z0, y0, first = int(nodes[0][z]), int(nodes[1][y]), int(nodes[2][0])
    fz, fy = nodes[0][z] - z0, nodes[1][y] - y0
    z1, y1 = z0 + (fz > 0), y0 + (fy > 0)
    line = np.empty(int(nodes[2][-1]) - first + 2)
    depth[:] = 1
    for axis in range(3):
        part, low, high = field[axis], box[0, axis], box[1, axis]
        for k in range(len(line)):
            x = min(first + k, part.shape[2] - 1)
            near = part[z0, y0, x] * (1 - fy) + part[z0, y1, x] * fy
            line[k] = near * (1 - fz) + (part[z1, y0, x] * (1 - fy) + part[z1, y1, x] * fy) * fz
        across = own[0][z] if axis == 0 else own[1][y]
        for x in range(len(depth)):
            node = int(nodes[2][x])
            k = np.uint64(node - first)
            moved = line[k] + (line[k + np.uint64(1)] - line[k]) * (nodes[2][x] - node)
            at[axis, x] = moved + (own[2][x] if axis == 2 else across)
        for x in range(len(depth)):
            depth[x] *= max(min(at[axis, x] - low, high - at[axis, x]), 0.0)


@numba.njit(cache=True, nogil=True)
def warp_linear(
    data: Array,
    begin: Array,
    field: Array,
    nodes: Vectors,
    own: Vectors,
    box: Array,
    out: Array,
    depth: Array,
) -> None:
    """Interpolate (c, z, y, x) `data`, whose first voxel is at `begin`. Beyond it, its edge holds."""
    at, (_, nz, ny, nx) = np.empty((3, out.shape[3])), data.shape
    flat, size = data.reshape(-1), nz * ny * nx
    for z in range(out.shape[1]):
        for y in range(out.shape[2]):
            trace_row(field, nodes, own, z, y, box, at, depth[z, y])
            for x in range(out.shape[3]):
                pz = min(max(at[0, x] - begin[0], 0.0), nz - 1)
                py = min(max(at[1, x] - begin[1], 0.0), ny - 1)
                px = min(max(at[2, x] - begin[2], 0.0), nx - 1)
                fz, fy, fx = pz - int(pz), py - int(py), px - int(px)
                # Unsigned indices spare numba its test for negative ones.
                dz, dy, dx = np.uint64((fz > 0) * ny * nx), np.uint64((fy > 0) * nx), np.uint64(fx > 0)
                for channel in range(len(data)):
                    i = np.uint64(channel * size + (int(pz) * ny + int(py)) * nx + int(px))
                    a = flat[i] * (1 - fx) + flat[i + dx] * fx
                    b = flat[i + dy] * (1 - fx) + flat[i + dy + dx] * fx
                    c = flat[i + dz] * (1 - fx) + flat[i + dz + dx] * fx
                    d = flat[i + dz + dy] * (1 - fx) + flat[i + dz + dy + dx] * fx
                    out[channel, z, y, x] = (a * (1 - fy) + b * fy) * (1 - fz) + (c * (1 - fy) + d * fy) * fz


@numba.njit(cache=True, nogil=True)
def warp_nearest(
    shape: Array,
    begin: Array,
    field: Array,
    nodes: Vectors,
    own: Vectors,
    box: Array,
    out: Array,
    depth: Array,
) -> None:
    """The raveled index of the nearest voxel, in data of `shape` whose first voxel is at `begin`."""
    at = np.empty((3, out.shape[2]))
    for z in range(out.shape[0]):
        for y in range(out.shape[1]):
            trace_row(field, nodes, own, z, y, box, at, depth[z, y])
            for x in range(out.shape[2]):
                index = 0
                for axis in range(3):
                    nearest = int(np.floor(at[axis, x] + 0.5)) - begin[axis]
                    index = index * shape[axis] + min(max(nearest, 0), shape[axis] - 1)
                out[z, y, x] = index


@numba.njit(cache=True, nogil=True, fastmath=True)
def patch_grams(a: Array, b: Array, inside: Array, size: Array, grams: Array, voxels: Array) -> None:
    """For each patch of `size`: the centred products of a, b and their gradients over the voxels `inside`."""
    nz, ny, nx = a.shape
    rows = np.empty((8, size[0] * size[1] * size[2]), np.float32)
    for pz, py, px in np.ndindex(voxels.shape):
        n = 0
        for z in range(pz * size[0], min((pz + 1) * size[0], nz)):
            z0, z1 = max(z - 1, 0), min(z + 1, nz - 1)
            for y in range(py * size[1], min((py + 1) * size[1], ny)):
                y0, y1 = max(y - 1, 0), min(y + 1, ny - 1)
                per_z, per_y = np.float32(1 / max(z1 - z0, 1)), np.float32(1 / max(y1 - y0, 1))
                for x in range(px * size[2], min((px + 1) * size[2], nx)):
                    if inside[z, y, x]:
                        x0, x1 = max(x - 1, 0), min(x + 1, nx - 1)
                        per_x = np.float32(0.5 if x1 - x0 == 2 else 1)
                        rows[0, n], rows[1, n] = a[z, y, x], b[z, y, x]
                        rows[2, n] = (a[z1, y, x] - a[z0, y, x]) * per_z
                        rows[3, n] = (a[z, y1, x] - a[z, y0, x]) * per_y
                        rows[4, n] = (a[z, y, x1] - a[z, y, x0]) * per_x
                        rows[5, n] = (b[z1, y, x] - b[z0, y, x]) * per_z
                        rows[6, n] = (b[z, y1, x] - b[z, y0, x]) * per_y
                        rows[7, n] = (b[z, y, x1] - b[z, y, x0]) * per_x
                        n += 1
        voxels[pz, py, px] = n
        for i in range(8):
            total = np.float32(0)
            for k in range(n):
                total += rows[i, k]
            mean = total / np.float32(max(n, 1))
            for k in range(n):
                rows[i, k] -= mean
            for j in range(i + 1):
                total = np.float32(0)
                for k in range(n):
                    total += rows[i, k] * rows[j, k]
                grams[pz, py, px, i, j] = grams[pz, py, px, j, i] = total
