"""Sampling an image through a smooth field of displacements."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from volproc.algorithms.stitching.sampling import Array


@dataclass(frozen=True)
class Lookup:
    """A lattice of voxels, each of which leads to its `own` coordinates plus the `field` at its `nodes`.

    `own` and `nodes` have a vector for each axis, and `field` is (ndim, ...). A voxel's depth is the
    product of its distances to the nearest faces of `box`, which is (2, ndim); it is 0 outside.
    """

    field: Array
    nodes: Sequence[Array]
    own: Sequence[Array]
    box: Array

    def bounds(self) -> tuple[Array, Array]:
        """The least and the greatest coordinates to which the lattice may lead."""
        near = self._near()[0].reshape(len(self.own), -1)
        return near.min(1) + [at[0] for at in self.own], near.max(1) + [at[-1] for at in self.own]

    def linear(self, data: Array, begin: Array) -> tuple[Array, Array]:
        """The interpolated values and the depths. `data` is float, channels first, and starts at `begin`."""
        values, depths, _ = self._follow(np.ascontiguousarray(data), begin)
        return values.reshape(len(data), *depths.shape), depths

    def nearest(self, data: Array, begin: Array) -> tuple[Array, Array]:
        """The values of the nearest voxels, and the depths."""
        _, depths, index = self._follow(np.empty((0, *data.shape[1:]), np.float32), begin)
        return data.reshape(len(data), -1).take(index.reshape(depths.shape), 1), depths

    def _near(self) -> tuple[Array, list[Array]]:
        """The part of the field that is used, and `nodes` within that."""
        nodes = [at.clip(0.0, n - 1) for at, n in zip(self.nodes, self.field.shape[1:], strict=True)]
        spans = [slice(int(at[0]), int(np.ceil(at[-1])) + 1) for at in nodes]
        return self.field[(slice(None), *spans)], [at - int(at[0]) for at in nodes]

    def _follow(self, data: Array, begin: Array) -> tuple[Array, Array, Array]:
        """The kernel's results. For data without channels, it finds the nearest voxels."""
        from volproc.algorithms.stitching.kernels import warp

        (near, nodes), shape, flat = self._near(), data.shape[1:], int(data.ndim == 3)
        field = np.zeros((3, *in_3d(near[0]).shape), np.float32)
        field[flat:] = in_3d(near, 1)
        frame = np.array([[0.0, 0, -1, 1]] * 3)
        frame[flat:] = np.transpose([begin, begin + shape - 1, *self.box])
        vectors = (tuple(np.array(at, float) for at in (*[[0]] * flat, *each)) for each in (nodes, self.own))
        depths = np.empty([len(at) for at in self.own], np.float32)
        values = np.empty((len(data), depths.size), data.dtype)
        index = np.empty(0 if len(data) else depths.size, np.intp)
        scratch = np.zeros(field.shape[3] + 1), np.empty((4, depths.shape[-1]))
        rows = data.reshape(len(data), math.prod(shape))
        warp(rows, frame, field, *vectors, scratch, (values, depths.reshape(-1), index))
        return values, depths, index


def in_3d(data: Array, leading: int = 0) -> Array:
    """A view in which a plane is a volume one voxel deep."""
    return data if data.ndim == leading + 3 else np.expand_dims(data, leading)
