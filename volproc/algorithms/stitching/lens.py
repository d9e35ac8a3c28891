"""Fitting the distortion of the lens, which is the same in every tile.

It is a polynomial in y and x, and moves nothing at the centre of a tile. Each overlap is free to shift as a
whole, so only the way in which its gaps vary counts. `elastic` explains the word gap.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from volproc.algorithms.stitching.patches import Patches
from volproc.algorithms.stitching.sampling import Array

_MOST_OVERLAPS = 200
_MOST_PATCHES = 400  # of each overlap
_FEWEST_PATCHES = 8
_INDEPENDENT_PATCHES = 40  # the errors of neighbours are alike, so an overlap counts as at most this many
_REWEIGHTING_STEPS = 4

# What is expected of each term, as a fraction of the distance from the centre to a corner.
_USUAL_BARREL = 0.03
_USUAL_MOUSTACHE = 0.005  # the radial term of the next order
_USUAL_OTHER = 0.002  # from a lens that is off centre, or from a scanner
_OTHER_POWERS = ((2, 0), (1, 1), (0, 2), (3, 0), (2, 1), (1, 2), (0, 3))  # of y and x

# The lens is kept if it leaves at most this fraction of the squared gaps of held-out overlaps, and changes
# them by at least this many voxels.
_MAX_ERROR_LEFT = 0.8
_MIN_EFFECT = 0.04


@dataclass(frozen=True)
class Lens:
    """The distortion of tiles whose planes have `shape`."""

    shape: Array
    coefficients: Array

    def displacements(self, points: Array) -> Array:
        """Return how far the distortion has to be undone at (k, ndim) voxel coordinates. It is 0 along z."""
        displacements = np.zeros(points.shape)
        displacements[:, -2:] = _terms(points, self.shape) @ self.coefficients
        return displacements

    def corner_shift(self) -> float:
        """Return the largest displacement of a corner, in voxels."""
        corners = np.array([[0, 0], [0, 1], [1, 0], [1, 1]]) * (self.shape - 1.0)
        return float(np.linalg.norm(self.displacements(corners), axis=1).max())


def fit_lens(shapes: Array, matches: Sequence[tuple[Array, Patches]]) -> Lens | None:
    """Return the distortion, or None unless it clearly helps each overlap when fitted to the others."""
    shape = shapes[0, -2:]
    usable = [patches for _, patches in matches if len(patches.points) >= _FEWEST_PATCHES]
    if len(usable) < 2 or (shapes[:, -2:] != shape).any():
        return None
    overlaps = [_Overlap(patches, shape) for patches in usable[:: -(-len(usable) // _MOST_OVERLAPS)]]

    prior = np.eye(overlaps[0].design.shape[-1])  # the terms are scaled to their usual sizes
    coefficients = np.zeros(len(prior))
    for _ in range(_REWEIGHTING_STEPS):
        equations = [overlap.normal_equations(coefficients) for overlap in overlaps]
        matrix = prior + sum(own_matrix for own_matrix, _ in equations)
        vector = sum(own_vector for _, own_vector in equations)
        coefficients = np.linalg.solve(matrix, vector)

    before, after = [], []
    for overlap, (own_matrix, own_vector) in zip(overlaps, equations, strict=True):
        from_the_others = np.linalg.solve(matrix - own_matrix, vector - own_vector)
        before.append(overlap.squared_gaps(np.zeros(len(prior))))
        after.append(overlap.squared_gaps(from_the_others))
    error_before, error_after = (_mean_without_outliers(np.concatenate(gaps)) for gaps in (before, after))
    helps = error_after < min(_MAX_ERROR_LEFT * error_before, error_before - _MIN_EFFECT**2)
    return Lens(shape, coefficients) if helps else None


class _Overlap:
    """The patches of two tiles, along y and x: `design @ coefficients` plus a shift should be the `gaps`."""

    def __init__(self, patches: Patches, shape: Array) -> None:
        chosen = np.random.default_rng(0).permutation(len(patches.points))[:_MOST_PATCHES]
        points = patches.points[chosen].astype(float)
        displacements = patches.displacements[chosen].astype(float)
        self.design = _terms(points, shape) - _terms(points + displacements, shape)
        self.gaps = displacements[:, -2:]
        self.information = patches.information[chosen][:, -2:, -2:].astype(float)

    def normal_equations(self, coefficients: Array) -> tuple[Array, Array]:
        """Return the matrix and the vector of least squares. Patches far from `coefficients` count little."""
        misfits = self._misfits(coefficients)
        scatter = max(float(np.median(misfits)), 1)
        weights = min(_INDEPENDENT_PATCHES / len(misfits), 1) / scatter / (1 + misfits / (9 * scatter)) ** 2
        information = self.information * weights[:, None, None]
        design = _centred(self.design, information)
        weighted = information @ design
        return np.einsum("nik,nil->kl", design, weighted), np.einsum(
            "nik,ni->k", weighted, self.gaps - self.gaps.mean(0)
        )

    def squared_gaps(self, coefficients: Array) -> Array:
        """Return the square of the gap that is left in each patch, along the directions that it sees."""
        mean_information = np.trace(self.information, axis1=1, axis2=2) / 2
        return self._misfits(coefficients) / (mean_information + 1e-12)

    def _misfits(self, coefficients: Array) -> Array:
        residuals = self.gaps - self.design @ coefficients
        residuals = _centred((residuals - np.median(residuals, 0))[..., None], self.information)[..., 0]
        return np.einsum("ni,nij,nj->n", residuals, self.information, residuals).clip(0)


def _centred(values: Array, information: Array) -> Array:
    """Return (patches, 2, columns) `values` less their mean, which is weighted by `information`."""
    total = information.sum(0) + 1e-9 * np.eye(2)
    return values - np.linalg.solve(total, (information @ values).sum(0))


def _mean_without_outliers(values: Array) -> float:
    return float(np.minimum(values, np.quantile(values, 0.9)).mean())


def _terms(points: Array, shape: Array) -> Array:
    """Return the displacement along y and x that each term gives each point, as (points, 2, terms)."""
    centre = (shape - 1) / 2
    radius = max(float(np.linalg.norm(centre)), 1)
    relative = (points[:, -2:] - centre) / radius
    squared_radius = np.square(relative).sum(1, keepdims=True)
    terms = [_USUAL_BARREL * relative * squared_radius, _USUAL_MOUSTACHE * relative * squared_radius**2]
    for powers in _OTHER_POWERS:
        monomial = np.power(relative, powers).prod(1, keepdims=True)
        terms += [_USUAL_OTHER * monomial * direction for direction in np.eye(2)]
    return radius * np.stack(terms, -1)
