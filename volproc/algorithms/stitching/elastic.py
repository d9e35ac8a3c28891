"""Fitting smooth meshes that bring the matched patches of all tiles together.

A patch's *gap* is the distance between the places where its two tiles put it. `nodes` holds the
displacements at the nodes of all tiles' meshes, as one array (nodes, ndim).
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np
from scipy import sparse
from scipy.sparse import linalg

from volproc.algorithms.stitching.lens import Lens
from volproc.algorithms.stitching.patches import Patches
from volproc.algorithms.stitching.sampling import Array
from volproc.algorithms.stitching.solve import connected_groups, fit_moves, group_means
from volproc.algorithms.stitching.warping import node_counts, node_points, node_weights

# What is expected of a warp, in voxels.
_USUAL_BEND = 0.15  # its second differences between nodes
_USUAL_STRETCH = 1.0  # its first differences between nodes
_USUAL_DISPLACEMENT = 10.0

_HELD_OUT_FRACTION = 0.2
_MIN_HELD_OUT = 8  # patches
_SOFTENING = 8  # each softer fit divides the stiffness by this
_MAX_SOFTENINGS = 3
_REWEIGHTING_STEPS = 4
_NO_PROGRESS = 0.95  # a fit that leaves more than this fraction of the error is not pursued

# Meshes are kept if they leave at most this fraction of the error, and remove at least this many voxels of
# it. For a smaller gain, a mesh adds more noise than it takes away.
_MAX_ERROR_LEFT = 0.85
_MIN_GAIN = 0.05


def fit_meshes(
    shapes: Array,
    positions: Array,
    matches: Sequence[tuple[Array, Patches]],
    spacing: Array,
    *,
    always_keep: bool,
    lens: Lens | None = None,
) -> tuple[dict[int, Array], float | None, float | None]:
    """Fit a mesh to each tile, with nodes at most `spacing` apart.

    Each of `matches` is a pair of tiles, and patches that lead from points of the first to the second.
    Unless `always_keep`, the meshes are kept only if they clearly help patches that the fit has not seen.
    A `lens` is kept in any case. It goes into every mesh, and only the gaps that it leaves are fitted.

    Returns
    -------
    meshes
        The mesh of each warped tile, by the tile's index. It is empty if the meshes are not kept.
    rigid_error, elastic_error
        The median gap of the held-out patches without and with meshes, in voxels, or None if not measured.
    """
    if not any(len(patches.points) for _, patches in matches):
        return {}, None, None
    problem = _MeshProblem(shapes, positions, matches, spacing)
    n_patches = len(problem.gaps)
    held_out = np.random.default_rng(0).random(n_patches) < _HELD_OUT_FRACTION
    nodes = np.zeros((problem.first_nodes[-1], shapes.shape[1]))

    can_validate = held_out.sum() >= _MIN_HELD_OUT
    rigid_error = problem.median_gap(nodes, held_out) if can_validate else None
    lens_nodes = np.zeros_like(nodes) if lens is None else problem.take_out(lens)

    elastic_error = None
    helps = False
    if can_validate:
        error_before = problem.median_gap(nodes, held_out)
        if error_before > _MIN_GAIN:
            nodes, elastic_error = _cross_validate(problem, nodes, held_out, error_before)
            helps = elastic_error < min(_MAX_ERROR_LEFT * error_before, error_before - _MIN_GAIN)
        if lens is not None and (elastic_error is None or not (always_keep or helps)):
            elastic_error = error_before
    if not (always_keep or helps):
        return problem.meshes(lens_nodes), rigid_error, elastic_error

    for iterations in (40, 120):  # the patches are weighted anew between the two
        nodes = problem.fit(nodes, np.ones(n_patches, bool), iterations)
    return problem.meshes(lens_nodes + nodes), rigid_error, elastic_error


def _cross_validate(
    problem: _MeshProblem, nodes: Array, held_out: Array, rigid_error: float
) -> tuple[Array, float]:
    """Fit without the `held_out` patches. Return the nodes, and the error of those patches.

    This also leaves `problem` with the stiffness that suits the held-out patches best.
    """
    training = ~held_out
    nodes = problem.fit(nodes, training, iterations=30)
    error = problem.median_gap(nodes, held_out)
    if error > _NO_PROGRESS * rigid_error:
        return nodes, error
    nodes = problem.fit(nodes, training, iterations=40)
    error = problem.median_gap(nodes, held_out)
    for _ in range(_MAX_SOFTENINGS):
        problem.stiffness /= _SOFTENING
        softer_nodes = problem.fit(nodes, training, iterations=40)
        softer_error = problem.median_gap(softer_nodes, held_out)
        if softer_error > _NO_PROGRESS * error:
            problem.stiffness *= _SOFTENING
            break
        nodes, error = softer_nodes, softer_error
    return nodes, error


class _MeshProblem:
    """Regularised least squares over the nodes of all tiles: `design @ nodes` should equal the `gaps`."""

    def __init__(
        self, shapes: Array, positions: Array, matches: Sequence[tuple[Array, Patches]], spacing: Array
    ) -> None:
        self.shapes = shapes
        self.pairs = np.array([pair for pair, _ in matches])
        self.pair_of_patch = np.repeat(np.arange(len(matches)), [len(each.points) for _, each in matches])
        self.counts = node_counts(shapes, spacing)
        # Where each tile's nodes begin in `nodes`, and last the number of all nodes.
        self.first_nodes = np.concatenate([[0], self.counts.prod(1).cumsum()])

        # A patch's row interpolates the first tile's mesh, and subtracts the second tile's.
        columns, values, gaps = [], [], []
        for (i, j), patches in matches:
            nodes_i, weights_i = node_weights(patches.points, shapes[i], self.counts[i])
            nodes_j, weights_j = node_weights(
                patches.points + patches.displacements, shapes[j], self.counts[j]
            )
            both = np.hstack([nodes_i + self.first_nodes[i], nodes_j + self.first_nodes[j]])
            columns.append(both.astype(np.int32))
            values.append(np.hstack([weights_i, -weights_j]))
            gaps.append(patches.displacements + positions[j] - positions[i])
        self.gaps = np.concatenate(gaps)
        self.information = np.concatenate([patches.information for _, patches in matches])
        row_starts = np.arange(len(self.gaps) + 1) * columns[0].shape[1]
        self.design = sparse.csr_array(
            (np.concatenate(values).ravel(), np.concatenate(columns).ravel(), row_starts),
            shape=(len(self.gaps), self.first_nodes[-1]),
        )
        stiffness_for = functools.cache(_stiffness_matrix)  # most tiles have the same shape
        self.stiffness = sparse.block_diag([stiffness_for(*counts) for counts in self.counts], "csr")

    def take_out(self, lens: Lens) -> Array:
        """Return nodes that undo the lens, and keep only the gaps that those leave.

        The nodes also move each tile as a whole, since the distortion has misled the rigid registration.
        """
        nodes = np.concatenate(
            [lens.displacements(node_points(*tile)) for tile in zip(self.shapes, self.counts, strict=True)]
        )
        n_tiles = len(self.shapes)
        precisions = self.information.diagonal(axis1=1, axis2=2) + 1e-9
        residuals = self.gaps - self.design @ nodes
        has_patches = np.bincount(self.pair_of_patch, minlength=len(self.pairs)) > 0
        pairs = self.pairs[has_patches]

        def sum_by_pair(values: Array) -> Array:
            return np.stack([np.bincount(self.pair_of_patch, each, len(self.pairs)) for each in values.T], 1)[
                has_patches
            ]

        moved = nodes
        for _ in range(_REWEIGHTING_STEPS):
            misfits = self._misfits(moved)
            weights = precisions / (1 + misfits / max(9 * np.median(misfits), 9))[:, None] ** 2
            totals = sum_by_pair(weights)
            moves = fit_moves(n_tiles, pairs, -sum_by_pair(weights * residuals) / totals, totals)
            moves -= group_means(moves, connected_groups(n_tiles, pairs))
            moved = nodes + np.repeat(moves, np.diff(self.first_nodes), axis=0)
        self.gaps = self.gaps - self.design @ moved
        return moved

    def median_gap(self, nodes: Array, selected: Array) -> float:
        """Return the median gap left in the `selected` patches, in voxels, along directions that they see."""
        mean_information = np.trace(self.information, axis1=1, axis2=2) / nodes.shape[1]
        squared_gaps = self._misfits(nodes) / mean_information
        return float(np.sqrt(np.median(squared_gaps[selected])))

    def fit(self, nodes: Array, selected: Array, iterations: int) -> Array:
        """Return `nodes` improved to fit the `selected` patches.

        A patch that is far from what `nodes` says counts for little.
        """
        misfits = self._misfits(nodes)
        scale = max(9 * np.median(misfits[selected]), 9)  # three standard deviations, squared
        power = 2 if nodes.any() else 1  # before the first fit, a large gap may well be the warp itself
        weights = selected / (1 + misfits / scale) ** power
        return self._solve(nodes, self.information * weights[:, None, None], iterations)

    def meshes(self, nodes: Array) -> dict[int, Array]:
        """Return the mesh of each tile that is warped at all."""
        meshes = {}
        for tile, part in enumerate(np.split(nodes.astype(np.float32), self.first_nodes[1:-1])):
            if part.any():
                meshes[tile] = np.ascontiguousarray(part.T).reshape(-1, *self.counts[tile])
        return meshes

    def _misfits(self, nodes: Array) -> Array:
        """Return the square of the gap that is left in each patch, in its own standard deviations."""
        residuals = self.gaps - self.design @ nodes
        return np.einsum("ni,nij,nj->n", residuals, self.information, residuals).clip(0)

    def _solve(self, nodes: Array, information: Array, iterations: int) -> Array:
        """Solve the normal equations by conjugate gradients, starting from `nodes`."""
        transposed_design = self.design.T.tocsr()

        def to_nodes(gaps: Array) -> Array:
            return _product(transposed_design, np.einsum("nij,nj->ni", information, gaps))

        def multiply(flat_nodes: Array) -> Array:
            trial = flat_nodes.reshape(nodes.shape)
            return (to_nodes(_product(self.design, trial)) + _product(self.stiffness, trial)).ravel()

        diagonal = self.design.power(2).T @ information.diagonal(axis1=1, axis2=2)
        preconditioner = sparse.diags_array(1 / (diagonal + self.stiffness.diagonal()[:, None]).ravel())
        operator = linalg.LinearOperator(preconditioner.shape, multiply, dtype=float)
        # What has not converged after these iterations is a slow drift far from any seam.
        solution, _ = linalg.cg(
            operator,
            to_nodes(self.gaps).ravel(),
            nodes.ravel(),
            rtol=1e-4,
            maxiter=iterations,
            M=preconditioner,
        )
        return solution.reshape(nodes.shape)


def _product(matrix: sparse.csr_array, vectors: Array) -> Array:
    """Return `matrix @ vectors` for (n, ndim) vectors. With so few columns, scipy takes far longer."""
    from volproc.algorithms.stitching.kernels import multiply_sparse

    out = np.empty((matrix.shape[0], vectors.shape[1]))
    multiply_sparse(matrix.indptr, matrix.indices, matrix.data, np.ascontiguousarray(vectors, float), out)
    return out


def _stiffness_matrix(*counts: int) -> sparse.csr_array:
    """Return the cost of bending, stretching and moving one tile's nodes, as a quadratic form."""

    def squared_differences(orders: Array) -> sparse.csr_array:
        """Return the form for the sum of squared differences that have the given order along each axis."""
        factors = []
        for count, order in zip(counts, orders, strict=True):
            difference = np.diff(np.eye(count), order, axis=0)
            factors.append(sparse.csr_array(difference.T @ difference))
        return functools.reduce(functools.partial(sparse.kron, format="csr"), factors)

    axes = np.eye(len(counts), dtype=int)
    bend = sum(squared_differences(first + second) for first in axes for second in axes)
    stretch = sum(squared_differences(axis) for axis in axes)
    move = squared_differences(np.zeros(len(counts), int))
    return sparse.csr_array(
        bend / _USUAL_BEND**2 + stretch / _USUAL_STRETCH**2 + move / _USUAL_DISPLACEMENT**2
    )
