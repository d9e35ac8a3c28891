"""Estimating the flat field, the shading that the optics give every tile, from the overlaps.

Two tiles see the same part of the specimen at different places of the camera, so the ratio of their values is
the ratio of the field at those places, whatever the specimen is. The field's logarithm is a polynomial in
y and x, which run from -1 to 1 across a tile.

A field that is tilted gives the same ratios as tiles that get brighter along the scan. So each tile also has
a gain, and the evidence decides how much the gains vary.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.polynomial import polynomial

from volproc.algorithms.stitching.sampling import Array

DEGREE = 4
_MEAN_SAMPLES = 256  # along each axis, at which the field's mean is taken

# What is expected of each term of the field's logarithm. A regular grid hides much of the higher ones.
_USUAL_VIGNETTING = 0.2  # the square of the distance from the centre, which is 1 in a corner
_USUAL_STEEPENING = 0.05  # its fourth power
_USUAL_BY_DEGREE = {2: 0.03, 3: 0.004, 4: 0.004}
# How much the logarithms of the tiles' gains vary, and how much tilt is expected then. Where the gains vary,
# a few tiles say little about the tilt, and it is safer to assume a small one.
_SCENARIOS = ((0.001, 0.08), (0.001, 0.03), (0.01, 0.03), (0.04, 0.02), (0.12, 0.02))

_MIN_ERROR = 0.002  # no cell's ratio is trusted more than this
_MAX_ERROR = 0.25  # the logarithm of a noisier ratio is biased
_FEWEST_CELLS = 24
_ALIKE_CELLS = 1.5  # the errors of about this many neighbouring cells are alike
_REWEIGHTING_STEPS = 5
_CLEAR_EVIDENCE = 1.5  # the logarithm of how much likelier than a flat field the estimate must be
_NEGLIGIBLE = 0.003  # the mean deviation from 1 of a field that is not worth applying


@dataclass(frozen=True)
class Cells:
    """Small parts of the overlaps, as their two tiles show them. Each array has a row for each cell."""

    tiles: Array  # (cells, 2)
    points: Array  # (cells, 2, 2): the cell's y and x in each of the two tiles
    means: Array  # (cells, 2, channels)
    variances: Array  # (cells, channels): of the logarithm of the ratio of the two means

    @classmethod
    def joined(cls, parts: Sequence[Cells]) -> Cells:
        return cls(*map(np.concatenate, zip(*(vars(part).values() for part in parts), strict=True)))


def cell_sums(a: Array, b: Array, valid: Array, starts: Sequence[Array]) -> Array:
    """Return the sums of 1, a, b, aa, bb and ab over the valid voxels of each cell, as (6, channels, y, x).

    The images have the axes channel, z, y and x. `starts` has where the cells begin along y and along x.
    """
    a, b = (np.where(valid, image, 0).astype(float) for image in (a, b))
    sums = np.stack(
        [values.sum(1) for values in (np.broadcast_to(valid, a.shape), a, b, a * a, b * b, a * b)]
    )
    return np.add.reduceat(np.add.reduceat(sums, starts[0], -2), starts[1], -1)


def cell_statistics(sums: Array) -> tuple[Array, Array]:
    """Return `Cells.means` and `Cells.variances` for sums from `cell_sums`, with the cells in C order.

    The variance comes from how much the two tiles differ within the cell, by noise or by misplacement.
    """
    count, a, b, aa, bb, ab = sums.reshape(*sums.shape[:2], -1).mT
    with np.errstate(all="ignore"):
        variances = aa / a**2 + bb / b**2 - 2 * ab / (a * b)
        means = np.stack([a / count, b / count], 1)
    is_usable = (a > 0) & (b > 0) & (count > 4)
    return np.nan_to_num(means), np.where(is_usable, variances.clip(0), np.inf)


def field_at(coefficients: Array, y: Array, x: Array) -> Array:
    """Return the field of each channel on a lattice, as (channels, y, x), for a result of `fit_field`."""
    along_y, along_x = (polynomial.polyvander(vector, DEGREE) for vector in (y, x))
    return np.exp(along_y @ coefficients @ along_x.T).astype(np.float32)


def tile_coordinates(voxels: Array, length: Array | int) -> Array:
    """Convert voxel coordinates to those that are -1 and 1 at the faces of a tile."""
    return (2 * voxels + 1) / length - 1


def mismatch(means: Array) -> Array:
    """Return for each channel by which fraction the two tiles differ in the average cell of `Cells.means`."""
    differences = np.abs(means[:, 0] - means[:, 1]).sum(0)
    return differences / np.maximum(np.abs(means).mean(1).sum(0), 1e-30)


def fit_field(cells: Cells, channel: int, extent: Array) -> Array | None:
    """Return a channel's polynomial, as coefficients by the powers of y and x. The field's mean is 1.

    They are all 0 if the tiles are flat. Return None if too few cells hold any light. `extent` is a tile's
    physical height and width.
    """
    usable = cells.variances[:, channel] < _MAX_ERROR**2
    if usable.sum() < _FEWEST_CELLS:
        return None
    terms = _terms(extent)
    y, x = np.moveaxis(cells.points[usable], -1, 0)
    powers = polynomial.polyvander2d(y, x, [DEGREE, DEGREE])
    field_design = (powers[:, 0] - powers[:, 1]) @ terms.reshape(len(terms), -1).T
    tiles, numbers = np.unique(cells.tiles[usable], return_inverse=True)
    gain_of = np.eye(len(tiles))
    first, second = numbers.reshape(-1, 2).T
    design = np.hstack([field_design, gain_of[first] - gain_of[second]])
    ratios = np.log(cells.means[usable, 0, channel] / cells.means[usable, 1, channel])

    def sizes(tilt: float, others: float, gain_spread: float) -> Array:
        return np.repeat([tilt, others, gain_spread], [2, len(terms) - 2, len(tiles)])

    loosest = sizes(1, 1, 1)
    weights = _robust_weights(design, ratios, cells.variances[usable, channel], loosest)
    matrix = (design.T * weights) @ design
    vector = design.T @ (weights * ratios)
    fits = [_posterior(matrix, vector, sizes(tilt, 1, spread)) for spread, tilt in _SCENARIOS]
    evidence = np.array([log_evidence for _, log_evidence in fits])
    evidence_if_flat = max(_posterior(matrix, vector, sizes(0, 0, spread))[1] for spread, _ in _SCENARIOS)
    solution = np.average([mean for mean, _ in fits], 0, np.exp(evidence - evidence.max()))

    coefficients = np.tensordot(solution[: len(terms)], terms, 1)
    lattice = tile_coordinates(np.arange(_MEAN_SAMPLES), _MEAN_SAMPLES)
    field = field_at(coefficients, lattice, lattice).astype(float)
    is_negligible = np.abs(field / field.mean() - 1).mean() < _NEGLIGIBLE
    if is_negligible or evidence.max() < evidence_if_flat + _CLEAR_EVIDENCE:
        return np.zeros_like(coefficients)
    coefficients[0, 0] -= np.log(field.mean())
    return coefficients


def _terms(extent: Array) -> Array:
    """Return the polynomials that the field's logarithm is made of: y, x, and others at their usual sizes."""

    def monomial(y_power: int, x_power: int) -> Array:
        return np.outer(*np.eye(DEGREE + 1)[[y_power, x_power]])

    y_share, x_share = np.square(extent) / np.square(extent).sum()
    radius_2 = y_share * monomial(2, 0) + x_share * monomial(0, 2)
    radius_4 = (
        y_share**2 * monomial(4, 0) + 2 * y_share * x_share * monomial(2, 2) + x_share**2 * monomial(0, 4)
    )
    terms = [monomial(1, 0), monomial(0, 1), _USUAL_VIGNETTING * radius_2, _USUAL_STEEPENING * radius_4]
    for degree, size in _USUAL_BY_DEGREE.items():
        terms += [size * monomial(y_power, degree - y_power) for y_power in range(degree + 1)]
    return np.array(terms)


def _robust_weights(design: Array, ratios: Array, variances: Array, sizes: Array) -> Array:
    """Return each cell's weight: its precision, scaled to the true scatter, and less for an outlier."""
    precisions = 1 / (variances + _MIN_ERROR**2)
    weights = precisions
    for _ in range(_REWEIGHTING_STEPS):
        solution, _ = _posterior((design.T * weights) @ design, design.T @ (weights * ratios), sizes)
        misfits = np.square(ratios - design @ solution) * precisions
        scatter = max(2.2 * np.median(misfits), 0.25)  # for normal errors, the median square is 1 / 2.2
        weights = precisions / (_ALIKE_CELLS * scatter * (1 + misfits / (9 * scatter)) ** 2)
    return weights


def _posterior(matrix: Array, vector: Array, sizes: Array) -> tuple[Array, float]:
    """Solve normal equations whose unknowns are expected to be 0, give or take `sizes`.

    Return the solution, and up to a constant the logarithm of the likelihood of the data given those sizes.
    """
    scaled_matrix = np.eye(len(sizes)) + matrix * np.outer(sizes, sizes)
    scaled_solution = np.linalg.solve(scaled_matrix, vector * sizes)
    log_evidence = (scaled_solution @ (vector * sizes) - np.linalg.slogdet(scaled_matrix)[1]) / 2
    return scaled_solution * sizes, float(log_evidence)
