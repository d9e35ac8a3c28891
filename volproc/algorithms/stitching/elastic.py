"""Smooth meshes that bring the matched patches of all tiles together."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import sparse
from scipy.sparse import linalg

from volproc.algorithms.stitching.mesh import node_counts, node_weights
from volproc.algorithms.stitching.patches import Patches
from volproc.algorithms.stitching.sampling import Array

# What is expected of a warp, in voxels: its second and first differences between nodes, and its size.
_BEND, _STRETCH, _SIZE = 0.15, 1.0, 10.0
_FEWEST_HELD_OUT = 8
_WORTH_IT = 0.05  # voxels; below this, a mesh adds more noise than it takes away


@dataclass(frozen=True)
class Fit:
    """Meshes by tile, if they are kept, and the error of held-out patches without and with them."""

    meshes: dict[int, Array]
    rigid_error: float | None
    elastic_error: float | None


def fit_meshes(
    shapes: Array,
    positions: Array,
    matches: Sequence[tuple[Array, Patches]],
    spacing: Array,
    *,
    always: bool,
) -> Fit:
    """Fit a mesh to each tile. `matches` hold a pair, with points of one and displacements to the other's.

    Unless `always`, the meshes are kept only if they clearly help patches that the fit has not seen.
    """
    if not any(len(patches.points) for _, patches in matches):
        return Fit({}, None, None)
    system = _System(shapes, positions, matches, spacing)
    held_out, everything = (
        np.random.default_rng(0).random(len(system.gaps)) < 0.2,
        np.ones(len(system.gaps), bool),
    )
    nodes = np.zeros((system.spread.shape[1], shapes.shape[1]))
    rigid = elastic = None
    if held_out.sum() >= _FEWEST_HELD_OUT and (rigid := system.error(nodes, held_out)) > _WORTH_IT:
        nodes, elastic = _validated(system, nodes, held_out)
    if not (always or (rigid and elastic is not None and elastic < min(0.85 * rigid, rigid - _WORTH_IT))):
        return Fit({}, rigid, elastic)
    for steps in (40, 120):
        nodes = system.fit(nodes, everything, steps)
    parts = np.split(nodes.astype(np.float32), system.starts[1:-1])
    meshes = [
        np.ascontiguousarray(part.T).reshape(-1, *n) for part, n in zip(parts, system.counts, strict=True)
    ]
    return Fit({tile: mesh for tile, mesh in enumerate(meshes) if mesh.any()}, rigid, elastic)


def _validated(system: _System, rigid: Array, held_out: Array) -> tuple[Array, float]:
    """A fit without the patches `held_out`, as stiff as suits those best, and their error."""
    nodes = system.fit(rigid, ~held_out, 30)
    if (error := system.error(nodes, held_out)) > 0.95 * system.error(rigid, held_out):
        return nodes, error
    nodes = system.fit(nodes, ~held_out, 40)
    error = system.error(nodes, held_out)
    for _ in range(3):
        system.stiffness /= 8
        softer = system.fit(nodes, ~held_out, 40)
        if system.error(softer, held_out) > 0.95 * error:
            system.stiffness *= 8
            break
        nodes, error = softer, system.error(softer, held_out)
    return nodes, error


class _System:
    """Least squares over the nodes of all tiles: `spread @ nodes` should close the `gaps`."""

    def __init__(
        self, shapes: Array, positions: Array, matches: Sequence[tuple[Array, Patches]], spacing: Array
    ) -> None:
        self.counts = node_counts(shapes, spacing)
        self.starts = np.concatenate([[0], self.counts.prod(1).cumsum()])
        columns, values, gaps = [], [], []
        for (i, j), patches in matches:
            here, weights = node_weights(patches.points, shapes[i], self.counts[i])
            there, others = node_weights(patches.points + patches.displacements, shapes[j], self.counts[j])
            columns.append(np.hstack([here + self.starts[i], there + self.starts[j]]).astype(np.int32))
            values.append(np.hstack([weights, -others]))
            gaps.append(patches.displacements + positions[j] - positions[i])
        self.gaps = np.concatenate(gaps)
        self.information = np.concatenate([patches.information for _, patches in matches])
        rows = np.arange(len(self.gaps) + 1) * columns[0].shape[1]
        self.spread = sparse.csr_array(
            (np.concatenate(values).ravel(), np.concatenate(columns).ravel(), rows),
            (len(self.gaps), self.starts[-1]),
        )
        stiffness = functools.cache(_stiffness)
        self.stiffness = sparse.block_diag([stiffness(*counts) for counts in self.counts], "csr")

    def error(self, nodes: Array, which: Array) -> float:
        """The median gap that is left, in voxels, along the directions that the patches can see."""
        trace = np.trace(self.information, axis1=1, axis2=2) / nodes.shape[1]
        return float(np.sqrt(np.median((self._misfit(nodes) / trace)[which])))

    def fit(self, nodes: Array, which: Array, steps: int) -> Array:
        """Reweighted from `nodes`, so that patches far from the others' consensus count for little."""
        misfit = self._misfit(nodes)
        scale = max(9 * np.median(misfit[which]), 9)
        weights = which / (1 + misfit / scale) ** (2 if nodes.any() else 1)
        return self._solve(nodes, self.information * weights[:, None, None], steps)

    def _misfit(self, nodes: Array) -> Array:
        left = self.gaps - self.spread @ nodes
        return np.einsum("ni,nij,nj->n", left, self.information, left).clip(0)

    def _solve(self, nodes: Array, information: Array, steps: int) -> Array:
        def gathered(gaps: Array) -> Array:
            return self.spread.T @ np.einsum("nij,nj->ni", information, gaps)

        def apply(flat: Array) -> Array:
            trial = flat.reshape(nodes.shape)
            return (gathered(self.spread @ trial) + self.stiffness @ trial).ravel()

        diagonal = self.spread.power(2).T @ information.diagonal(axis1=1, axis2=2)
        jacobi = sparse.diags_array(1 / (diagonal + self.stiffness.diagonal()[:, None]).ravel())
        operator = linalg.LinearOperator(jacobi.shape, apply, dtype=float)
        # What is still unsettled after these many steps is a slow drift far from any seam.
        found, _ = linalg.cg(
            operator, gathered(self.gaps).ravel(), nodes.ravel(), rtol=1e-4, maxiter=steps, M=jacobi
        )
        return found.reshape(nodes.shape)


def _stiffness(*counts: int) -> sparse.csr_array:
    """The cost of bending, stretching and moving one tile's nodes, as a quadratic form."""

    def squared(orders: Array) -> sparse.csr_array:
        factors = [np.diff(np.eye(n), order, axis=0) for n, order in zip(counts, orders, strict=True)]
        return functools.reduce(sparse.kron, [sparse.csr_array(f.T @ f) for f in factors])

    steps = np.eye(len(counts), dtype=int)
    bend = sum(squared(first + second) for first in steps for second in steps)
    stretch = sum(squared(step) for step in steps)
    return sparse.csr_array(bend / _BEND**2 + stretch / _STRETCH**2 + squared(0 * steps[0]) / _SIZE**2)
