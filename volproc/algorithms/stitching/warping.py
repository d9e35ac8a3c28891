"""Sampling an image through a smooth field of displacements."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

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
        spans = [slice(int(at[0]), int(np.ceil(at[-1])) + 1) for at in self._clipped()]
        near = self.field[(slice(None), *spans)].reshape(len(spans), -1)
        return near.min(1) + [at[0] for at in self.own], near.max(1) + [at[-1] for at in self.own]

    def linear(self, data: Array, begin: Array) -> tuple[Array, Array]:
        """The interpolated values and the depths. `data` is float, channels first, and starts at `begin`."""
        from volproc.algorithms.stitching.kernels import warp_linear

        depth = np.empty([len(at) for at in self.own], np.float32)
        out = np.empty((len(data), *depth.shape), data.dtype)
        solid = in_3d(np.ascontiguousarray(data), 1)
        warp_linear(solid, *self._arguments(begin), in_3d(out, 1), in_3d(depth))
        return out, depth

    def nearest(self, data: Array, begin: Array) -> tuple[Array, Array]:
        """The values of the nearest voxels, and the depths."""
        from volproc.algorithms.stitching.kernels import warp_nearest

        depth = np.empty([len(at) for at in self.own], np.float32)
        index = np.empty(depth.shape, np.intp)
        warp_nearest(np.array(in_3d(data[0]).shape), *self._arguments(begin), in_3d(index), in_3d(depth))
        return data.reshape(len(data), -1).take(index, 1), depth

    def _clipped(self) -> list[Array]:
        return [at.clip(0.0, n - 1) for at, n in zip(self.nodes, self.field.shape[1:], strict=True)]

    def _arguments(self, begin: Array) -> tuple[Any, ...]:
        flat = len(self.own) == 2
        field = np.zeros((3, *in_3d(self.field[0]).shape), np.float32)
        field[flat:] = in_3d(self.field, 1)
        box = np.array([[-1.0] * 3, [1.0] * 3])
        box[:, flat:] = self.box
        nodes, own = (
            tuple(np.array(at, float) for at in (*[[0]] * flat, *vectors))
            for vectors in (self._clipped(), self.own)
        )
        return np.array([0] * flat + begin.tolist()), field, nodes, own, box


def in_3d(data: Array, leading: int = 0) -> Array:
    """A view in which a plane is a volume one voxel deep."""
    return data if data.ndim == leading + 3 else np.expand_dims(data, leading)
