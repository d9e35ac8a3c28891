"""Small displacements between two nearly aligned images of one shape, from their gradients (Lucas-Kanade).

A displacement r says that `a[p]` shows the same thing as `b[p + r]`. Each comes with its information: the
inverse of its covariance, which is 0 along an edge and where there is nothing to see.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from volproc.algorithms.stitching.blurring import blur, gaussian_weights
from volproc.algorithms.stitching.sampling import MIN_BINNED_LENGTH, Array, along, bin_means, sample_lattice
from volproc.algorithms.stitching.warping import FieldSampler, as_3d

_MIN_ERROR = 0.03  # voxels; no patch is trusted more than this, however clean it is
_MIN_SCORE = 0.5  # a patch that correlates less has no information
_MAX_DEVIATION = 2.0  # voxels between a patch's displacement and the consensus of its neighbours
_NOISE_LENGTH = 3.5  # voxels along each axis over which smoothed noise is alike

_REFINING_STRIDE = 16  # voxels
_REFINING_STEPS = 8
_STEPS_PER_LEVEL = 4
_CONVERGED = 0.25  # voxels; after a smaller step, matching goes on to the next level of the pyramid
_COARSEST_LENGTH = 96  # voxels along the longest axis at which the pyramid ends
_MIN_COARSE_STRIDE = 8  # voxels of a coarse level

_MIN_SHADING = 0.15  # standard deviations of an image; a smaller difference in shading may be the specimen's
_MIN_SHADED_LENGTH = 12  # voxels; along a thinner axis, a parabola would remove the specimen too

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Patches:
    """The displacements of patches. The leading axes are a list of patches, or a lattice of them."""

    points: Array  # (..., ndim): the centres of the patches
    displacements: Array  # (..., ndim)
    information: Array  # (..., ndim, ndim)


def refine_displacement(a: Array, b: Array, displacement: Array) -> tuple[Array, Array]:
    """Return the one displacement that aligns the images best, and its information.

    The Gauss-Newton steps start from `displacement`, which must be right to within a voxel or so.
    """
    a, b = _preprocess(a, b)
    ndim = a.ndim
    counts = _patch_counts(a.shape, _REFINING_STRIDE)
    at_first_node = [np.zeros(length) for length in a.shape]  # the field has a single node
    for _ in range(_REFINING_STEPS):
        step = _gauss_newton_step(a, b, along(displacement, 0, ndim + 1), at_first_node, counts)
        information = step.information.reshape(-1, ndim, ndim).sum(0)
        weighted_sum = _matvec(step.information, step.displacements).reshape(-1, ndim).sum(0)
        change = np.linalg.solve(information + np.eye(ndim), weighted_sum).clip(-1, 1)
        displacement = displacement + change
        # The error that is left is about a tenth of the last step. In a warped overlap the patches
        # scatter and no one displacement is exact, so a larger step counts as converged.
        scatter = _rms(step.displacements - change, step.information)
        if np.abs(change).max() < max(_MIN_ERROR, 0.2 * scatter):
            break
    return displacement, information


def match_patches(a: Array, b: Array, displacement: Array, stride: Array) -> Patches:
    """Return the displacements of the patches that can be trusted. Patches are about `stride` voxels wide.

    A smooth field starts as `displacement` everywhere, and is improved from coarse to fine.
    """
    ndim = a.ndim
    counts = _patch_counts(a.shape, stride)
    centres = _patch_centres(a.shape, counts)
    field = np.zeros((ndim, *counts), np.float32) + along(displacement, 0, ndim + 1).astype(np.float32)
    for bins in _pyramid_bins(np.array(a.shape)):
        level_a, level_b = _preprocess(bin_means(a, bins), bin_means(b, bins))
        is_finest = bins.max() == 1
        level_counts = counts
        if not is_finest:
            level_counts = _patch_counts(level_a.shape, np.maximum(stride / bins, _MIN_COARSE_STRIDE))
        scale = along(bins, 0, ndim + 1).astype(np.float32)

        # Where the level's voxels lie among the field's nodes, and those nodes among the level's patches.
        to_first_centre = (bins - 1) / 2
        voxels = [np.arange(level_a.shape[axis]) * bins[axis] + to_first_centre[axis] for axis in range(ndim)]
        nodes = [(centres[axis] - to_first_centre[axis]) / bins[axis] for axis in range(ndim)]
        voxels_in_field = _to_patch_lattice(voxels, a.shape, counts)
        nodes_in_level = _to_patch_lattice(nodes, level_a.shape, level_counts)

        for number in range(1, _STEPS_PER_LEVEL + 1):
            step = _gauss_newton_step(level_a, level_b, field / scale, voxels_in_field, level_counts)
            consensus = _smooth_field(step.displacements.clip(-2, 2), step.information)
            converged = _rms(consensus, step.information) < _CONVERGED
            if is_finest and (converged or number == _STEPS_PER_LEVEL):
                break  # the very last step is added below, patch by patch and not smoothed
            field += scale * sample_lattice(np.moveaxis(consensus, -1, 0), nodes_in_level)
            if converged:
                break
    displacements = np.moveaxis(field, 0, -1) + step.displacements
    trusted = _agrees_with(consensus, step)
    return Patches(step.points[trusted], displacements[trusted], step.information[trusted])


def _agrees_with(consensus: Array, patches: Patches) -> Array:
    """Return which patches have information, and are near `consensus` along the directions that they see."""
    ndim = consensus.shape[-1]
    deviation = patches.displacements - consensus
    weighted_square = (deviation * _matvec(patches.information, deviation)).sum(-1)
    trace = np.trace(patches.information, axis1=-2, axis2=-1)
    return (trace > 0) & (weighted_square <= _MAX_DEVIATION**2 * trace / ndim)


def _pyramid_bins(shape: Array) -> list[Array]:
    """Return the bin shape of each level, from coarse to fine. A thin axis is halved less often."""
    levels = [np.ones(len(shape), int)]
    while (shape // levels[-1]).max() > _COARSEST_LENGTH:
        is_thick = shape // levels[-1] >= MIN_BINNED_LENGTH
        levels.append(levels[-1] * np.where(is_thick, 2, 1))
    return levels[::-1]


def _preprocess(a: Array, b: Array) -> tuple[Array, Array]:
    """Return both images with less noise, and without shading if their shading differs.

    A difference in shading would outweigh a faint specimen.
    """
    a, b = _smooth(a), _smooth(b)
    shading_a, shading_b = _fit_shading(a), _fit_shading(b)
    std_a, std_b = a.std() + 1e-20, b.std() + 1e-20
    difference = sum(
        (parabola_a / std_a - parabola_b / std_b).var()
        for parabola_a, parabola_b in zip(shading_a, shading_b, strict=True)
    )
    if difference > _MIN_SHADING**2:
        return a - sum(shading_a), b - sum(shading_b)
    return a, b


def _smooth(data: Array) -> Array:
    """Return `data` centred, scaled to at most 1, and blurred a little."""
    data = data - np.float32(data.mean())
    data /= np.abs(data).max() or 1
    return blur(data, gaussian_weights(1, radius=2))


def _fit_shading(data: Array) -> list[Array]:
    """Return a parabola along each long axis. It is fitted to medians, which sparse objects do not move."""
    samples = 64 if data.ndim == 2 else 12  # along each axis of a plane
    parabolas = []
    for axis, length in enumerate(data.shape):
        if length < _MIN_SHADED_LENGTH:
            continue
        planes = np.moveaxis(data, axis, 0)
        subsample = [slice(None, None, 1 + width // samples) for width in planes.shape[1:]]
        ordered = np.sort(planes[(..., *subsample)].reshape(length, -1))  # far quicker than np.median
        medians = (ordered[:, ordered.shape[1] // 2] + ordered[:, (ordered.shape[1] - 1) // 2]) / 2
        powers = np.vander(np.linspace(-1, 1, length), 3)
        parabola = powers @ np.linalg.solve(powers.T @ powers, powers.T @ medians)
        parabolas.append(along(parabola.astype(np.float32), axis, data.ndim))
    return parabolas


def _patch_counts(shape: Shape, stride: Array | int) -> Shape:
    """Return how many patches cover each axis, if all are about `stride` wide and none is empty."""
    roughly = np.maximum(np.round(np.divide(shape, stride)), 1)
    widths = np.ceil(shape / roughly)
    return tuple(np.ceil(shape / widths).astype(int).tolist())


def _patch_shape(shape: Shape, counts: Shape) -> Array:
    return np.ceil(np.divide(shape, counts)).astype(int)


def _patch_centres(shape: Shape, counts: Shape) -> list[Array]:
    """Return the voxel coordinates of the patches' centres, as a vector for each axis."""
    widths = _patch_shape(shape, counts)
    return [(np.arange(count) + 0.5) * width - 0.5 for count, width in zip(counts, widths, strict=True)]


def _to_patch_lattice(voxels: list[Array], shape: Shape, counts: Shape) -> list[Array]:
    """Convert voxel coordinates, a vector for each axis, to coordinates in which patch i's centre is i."""
    widths = _patch_shape(shape, counts)
    return [(vector + 0.5) / width - 0.5 for vector, width in zip(voxels, widths, strict=True)]


def _gauss_newton_step(a: Array, b: Array, field: Array, nodes: list[Array], counts: Shape) -> Patches:
    """Return the displacement that each patch needs in addition to `field`.

    `nodes` says where the voxels lie among the field's nodes. The images may differ in brightness: each
    patch has its own offset, and the gain of its neighbourhood.
    """
    ndim = a.ndim
    warped_b, inside = _warp(b, field, nodes)
    gram, voxels = _gram_matrices(a, warped_b, inside, counts)
    grad_a = slice(2, 2 + ndim)
    grad_b = slice(2 + ndim, None)
    aa = gram[..., 0, 0] + 1e-20
    bb = gram[..., 1, 1] + 1e-20
    ab = gram[..., 0, 1]
    gain = np.sqrt(_neighbourhood_sums(aa) / _neighbourhood_sums(bb))
    matrix_gain = gain[..., None, None]

    # The product of the two images' gradients leaves out their noise, which would pass for structure.
    hessian = matrix_gain * (gram[..., grad_a, grad_b] + gram[..., grad_b, grad_a]) / 2
    noisy_hessian = (gram[..., grad_a, grad_a] + matrix_gain**2 * gram[..., grad_b, grad_b] + 2 * hessian) / 4
    gradient_by_image = (gram[..., grad_a, :2] + matrix_gain * gram[..., grad_b, :2]) / 2
    gradient_by_residual = gradient_by_image[..., 0] - gain[..., None] * gradient_by_image[..., 1]

    # Along the Hessian's eigenvectors the problem separates, and a direction without structure is left out.
    structure, directions = np.linalg.eigh(hessian)
    slope = np.einsum("...ij,...i->...j", directions, gradient_by_residual)
    with_noise = np.einsum("...ik,...ij,...jk->...k", directions, noisy_hessian, directions)
    above_noise = structure > 0.25 * with_noise
    above_rounding = (structure > 1e-4 * structure[..., -1:]) & (structure > 1e-12)
    patch_matches = (ab > _MIN_SCORE * np.sqrt(aa * bb)) & (voxels >= 3**ndim)
    visible = above_noise & above_rounding & patch_matches[..., None]
    step = np.divide(slope, structure, out=np.zeros_like(slope), where=visible)

    unexplained = aa - 2 * gain * ab + gain**2 * bb - (step * slope).sum(-1)
    noise = (np.maximum(unexplained, 1e-6 * aa) / np.maximum(voxels, 1) * _NOISE_LENGTH**ndim)[..., None]
    variance = np.divide(noise * with_noise, structure**2, out=np.full_like(slope, np.inf), where=visible)
    precision = 1 / (variance + _MIN_ERROR**2)
    return Patches(
        points=np.stack(np.meshgrid(*_patch_centres(a.shape, counts), indexing="ij"), -1),
        displacements=_matvec(directions, step),
        information=(directions * precision[..., None, :]) @ directions.mT,
    )


def _warp(image: Array, field: Array, nodes: list[Array]) -> tuple[Array, Array]:
    """Return `image` sampled through `field`, and a mask of the voxels that can be compared.

    Smoothing distorts the edge of an image, so the mask leaves out voxels that lie or lead there.
    """
    last = np.subtract(image.shape, 1)
    margin = np.minimum(2, last // 4)
    faces = np.array([margin - 0.5, last - margin + 0.5])
    sampler = FieldSampler(field, nodes, [np.arange(length) for length in image.shape], faces)
    values, depths = sampler.linear(image[None], np.zeros_like(last))
    interior = tuple(map(slice, margin, last - margin + 1))
    inside = np.zeros(image.shape, bool)
    inside[interior] = depths[interior] > 0
    return values[0], inside


def _gram_matrices(a: Array, b: Array, inside: Array, counts: Shape) -> tuple[Array, Array]:
    """Return each patch's centred products of (a, b, a's gradient, b's gradient), and its voxels `inside`."""
    from volproc.algorithms.stitching.kernels import patch_grams

    shape = as_3d(a).shape
    counts_3d = (1, *counts)[-3:]
    patch_shape = _patch_shape(shape, counts_3d)
    begin = np.indices(counts_3d).reshape(3, -1).T * patch_shape
    boxes = np.ascontiguousarray(np.hstack([begin, np.minimum(begin + patch_shape, shape)]))
    grams = np.zeros((len(boxes), 8, 8))
    voxels = np.empty(len(boxes))
    scratch = np.empty((8, patch_shape.prod() + 24), np.float32)
    patch_grams(as_3d(np.stack([a, b]), 1), as_3d(inside), boxes, scratch, grams, voxels)
    if a.ndim == 2:
        without_z = [0, 1, 3, 4, 6, 7]
        grams = grams[:, without_z][:, :, without_z]
    return grams.reshape(*counts, *grams.shape[1:]), voxels.reshape(counts)


def _smooth_field(displacements: Array, information: Array) -> Array:
    """Return a smooth field through the displacements. Where patches see nothing, distant ones decide."""
    ndim = displacements.shape[-1]
    weighted = _matvec(information, displacements)
    field = np.zeros_like(displacements)
    for sigma in (4, 0.8):  # in patches; the wide average is the prior of the narrow one
        total_weight = ndimage.gaussian_filter(information, sigma, axes=range(ndim), truncate=2.5)
        weighted_sum = ndimage.gaussian_filter(weighted, sigma, axes=range(ndim), truncate=2.5)
        field = np.linalg.solve(total_weight + np.eye(ndim), (weighted_sum + field)[..., None])[..., 0]
    return field.astype(np.float32)


def _neighbourhood_sums(values: Array) -> Array:
    """Return the sum over each patch and the patches that touch it."""
    return ndimage.correlate(values, np.ones((3,) * values.ndim), mode="constant")


def _matvec(matrices: Array, vectors: Array) -> Array:
    """Return the product of each matrix with its vector."""
    return np.einsum("...ij,...j->...i", matrices, vectors)


def _rms(vectors: Array, information: Array) -> float:
    """Return the root mean square length of the vectors that have any information."""
    informative = np.trace(information, axis1=-2, axis2=-1) > 0
    return float(np.sqrt(np.square(vectors[informative]).sum() / max(informative.sum(), 1)))
