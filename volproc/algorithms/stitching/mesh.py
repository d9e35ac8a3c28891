"""A tile's warp: displacements on a lattice of nodes from its first voxel to its last."""

from __future__ import annotations

import itertools

import numpy as np

from volproc.algorithms.stitching.sampling import Array


def node_counts(shape: Array, spacing: Array) -> Array:
    return np.ceil((shape - 1) / spacing).astype(int) + 1


def in_nodes(shape: Array, counts: Array) -> Array:
    """Node steps for each voxel."""
    return (counts - 1) / np.maximum(shape - 1, 1)


def node_weights(points: Array, shape: Array, counts: Array) -> tuple[Array, Array]:
    """For each point, the raveled nodes around it, and their weights. Beyond the tile, its edge holds."""
    at = (points * in_nodes(shape, counts)).clip(0, counts - 1)
    below = np.floor(at).astype(np.intp)
    corners = np.array(list(itertools.product((0, 1), repeat=len(shape))))
    nodes = np.minimum(below[:, None] + corners, counts - 1)
    weights = np.where(corners, (at - below)[:, None], 1 - (at - below)[:, None]).prod(2)
    return np.ravel_multi_index(tuple(np.moveaxis(nodes, 2, 0)), tuple(counts)), weights


def displacement(mesh: Array, shape: Array, points: Array) -> Array:
    """The warp at (k, ndim) points. `mesh` is (ndim, *nodes)."""
    from scipy import ndimage

    at = (points * in_nodes(shape, np.array(mesh.shape[1:]))).T
    return np.stack([ndimage.map_coordinates(part, at, float, order=1, mode="nearest") for part in mesh], 1)


def node_points(shape: Array, counts: Array) -> Array:
    """The (k, ndim) voxel coordinates of the nodes, raveled."""
    vectors = [np.linspace(0, n - 1, count) for n, count in zip(shape, counts, strict=True)]
    return np.stack(np.meshgrid(*vectors, indexing="ij"), -1).reshape(-1, len(shape))
