"""Meshes, and sampling an image through a smooth field of displacements.

A mesh is a tile's warp. It is an array (ndim, *node counts) of displacements, on a lattice of nodes that
reaches from the tile's first voxel to its last. Between the nodes it is interpolated linearly, and beyond
the tile the displacement at the edge is repeated.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from volproc.algorithms.stitching.sampling import Array


def node_counts(shape: Array, spacing: Array) -> Array:
    """Return the number of nodes along each axis, for nodes at most `spacing` voxels apart."""
    return np.ceil((shape - 1) / spacing).astype(int) + 1


def nodes_per_voxel(shape: Array, counts: Array) -> Array:
    """Return the factor that converts voxel coordinates to node coordinates."""
    return (counts - 1) / np.maximum(shape - 1, 1)


def node_points(shape: Array, counts: Array) -> Array:
    """Return the voxel coordinates of all nodes, as an array (nodes, ndim) in C order."""
    vectors = [np.linspace(0, length - 1, count) for length, count in zip(shape, counts, strict=True)]
    return np.stack(np.meshgrid(*vectors, indexing="ij"), -1).reshape(-1, len(shape))


def node_weights(points: Array, shape: Array, counts: Array) -> tuple[Array, Array]:
    """Return the flat indices of the 2**ndim nodes around each point, and their interpolation weights."""
    coordinates = (points * nodes_per_voxel(shape, counts)).clip(0, counts - 1)
    below = np.floor(coordinates).astype(np.intp)
    fractions = (coordinates - below)[:, None]
    corners = np.array(list(itertools.product((0, 1), repeat=len(shape))))
    nodes = np.minimum(below[:, None] + corners, counts - 1)
    weights = np.where(corners, fractions, 1 - fractions).prod(2)
    return np.ravel_multi_index(tuple(np.moveaxis(nodes, 2, 0)), tuple(counts)), weights


def displacements_at(mesh: Array, shape: Array, points: Array) -> Array:
    """Return the displacements that the mesh of a tile of `shape` gives to (k, ndim) points."""
    from scipy import ndimage

    coordinates = (points * nodes_per_voxel(shape, np.array(mesh.shape[1:]))).T
    components = [ndimage.map_coordinates(part, coordinates, float, order=1, mode="nearest") for part in mesh]
    return np.stack(components, 1)


def as_3d(data: Array, leading_axes: int = 0) -> Array:
    """Return a view in which a plane is a volume one voxel deep. `leading_axes` are not spatial."""
    if data.ndim == leading_axes + 3:
        return data
    return np.expand_dims(data, leading_axes)


@dataclass(frozen=True)
class FieldSampler:
    """Samples an image at a lattice of points, each of which is moved by a field of displacements.

    It also gives the depth of each moved point in a box: the product, over the axes, of its distance to
    the nearer face. Outside the box the depth is 0.
    """

    field: Array  # (ndim, *node counts)
    node_coordinates: Sequence[Array]  # for each axis, where the lattice lies among the field's nodes
    coordinates: Sequence[Array]  # for each axis, where the lattice lies in the image before it is moved
    faces: Array  # (2, ndim): the low and the high faces of the box

    def bounds(self) -> tuple[Array, Array]:
        """Return the lowest and the highest coordinates to which a point may be moved."""
        field, _ = self._used_field()
        displacements = field.reshape(len(self.coordinates), -1)
        first = [vector[0] for vector in self.coordinates]
        last = [vector[-1] for vector in self.coordinates]
        return displacements.min(1) + first, displacements.max(1) + last

    def linear(self, data: Array, begin: Array) -> tuple[Array, Array]:
        """Return the interpolated values, and the depths.

        `data` is float, has the channels first, and is the part of the image from `begin` on.
        """
        values, depths, _ = self._run_kernel(np.ascontiguousarray(data), begin)
        return values.reshape(len(data), *depths.shape), depths

    def nearest(self, data: Array, begin: Array) -> tuple[Array, Array]:
        """Return the values of the nearest voxels, and the depths. Here `data` may have any type."""
        no_channels = np.empty((0, *data.shape[1:]), np.float32)
        _, depths, nearest = self._run_kernel(no_channels, begin)
        return data.reshape(len(data), -1).take(nearest.reshape(depths.shape), 1), depths

    def _used_field(self) -> tuple[Array, list[Array]]:
        """Return the part of the field that the lattice touches, and the node coordinates within it."""
        box, node_coordinates = [], []
        for vector, count in zip(self.node_coordinates, self.field.shape[1:], strict=True):
            clipped = vector.clip(0.0, count - 1)
            first = int(clipped[0])
            box.append(slice(first, int(np.ceil(clipped[-1])) + 1))
            node_coordinates.append(clipped - first)
        return self.field[(slice(None), *box)], node_coordinates

    def _run_kernel(self, data: Array, begin: Array) -> tuple[Array, Array, Array]:
        """Return the values, the depths and, only if `data` has no channels, the nearest voxels' indices."""
        from volproc.algorithms.stitching.kernels import sample_through_field

        shape = data.shape[1:]
        used_field, node_coordinates = self._used_field()

        # The kernel is 3D. A plane gets a z axis on which nothing moves, and every point has depth 1.
        added_axes = 3 - len(shape)
        field = np.zeros((3, *as_3d(used_field[0]).shape), np.float32)
        field[added_axes:] = as_3d(used_field, 1)
        limits = np.array([[0.0, 0, -1, 1]] * 3)
        limits[added_axes:] = np.transpose([begin, begin + shape - 1, *self.faces])

        depths = np.empty([len(vector) for vector in self.coordinates], np.float32)
        values = np.empty((len(data), depths.size), data.dtype)
        nearest = np.empty(0 if len(data) else depths.size, np.intp)
        width = depths.shape[-1]
        scratch = np.zeros(field.shape[3] + 1), np.empty((5, width), np.uint64), np.empty((6, width))
        sample_through_field(
            data.reshape(len(data), math.prod(shape)),
            limits,
            field,
            _three_vectors(node_coordinates),
            _three_vectors(self.coordinates),
            scratch,
            (values, depths.reshape(-1), nearest),
        )
        return values, depths, nearest


def _three_vectors(vectors: Sequence[Array]) -> tuple[Array, Array, Array]:
    """Return the coordinates of a lattice as float vectors for z, y and x. A plane lies at z = 0."""
    if len(vectors) == 2:
        vectors = [np.zeros(1), *vectors]
    z, y, x = (np.array(vector, float) for vector in vectors)
    return z, y, x
