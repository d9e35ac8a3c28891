"""Small displacements between two images of one shape that are nearly aligned, from their gradients.

A displacement r says that `a[p]` shows what `b[p + r]` does. Each comes with its information: the
inverse of its covariance, which is 0 along an edge and where there is nothing to see.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from volproc.algorithms.stitching.sampling import Array, along, binned, sample_lattice
from volproc.algorithms.stitching.warping import Lookup, in_3d

_BEST_PRECISION = 0.03  # voxels; no patch is trusted more, however clean
_MIN_SCORE = 0.5
_MAX_STRAY = 2.0  # voxels from what the neighbours say
_UNEVEN = 0.15  # standard deviations of an image; a smaller difference in shading may be the specimen's
_SHADED = 12  # voxels; along a thinner axis, a parabola would take the specimen with it
_COARSEST = 96  # voxels along the longest axis at which the pyramid ends


@dataclass(frozen=True)
class Patches:
    """Displacements at points. Shapes are (..., ndim), and (..., ndim, ndim) for the information."""

    points: Array
    displacements: Array
    information: Array


def refine_shift(a: Array, b: Array, shift: Array) -> tuple[Array, Array]:
    """Gauss-Newton from a displacement of under a voxel or so: the best common one, and its information."""
    a, b = _prepared(a, b)
    counts, eye = _counts(a.shape, 16), np.eye(a.ndim)
    for _ in range(8):
        step = _measure(a, b, along(shift, 0, a.ndim + 1), [np.zeros(n) for n in a.shape], counts)
        information = step.information.reshape(-1, *eye.shape).sum(0)
        pull = _times(step.information, step.displacements).reshape(-1, a.ndim).sum(0)
        change = np.linalg.solve(information + eye, pull).clip(-1, 1)
        shift = shift + change
        # What is left is about a tenth of the last step; and of a warped overlap, no shift is exact.
        if np.abs(change).max() < max(0.03, 0.2 * _rms(step.displacements - change, step.information)):
            break
    return shift, information


def match_patches(a: Array, b: Array, shift: Array, stride: Array) -> Patches:
    """The displacement of each patch of about `stride` voxels that can be trusted, from coarse to fine."""
    counts = _counts(a.shape, stride)
    centres = _centres(a.shape, counts)
    field = np.zeros((a.ndim, *counts), np.float32) + along(shift, 0, a.ndim + 1).astype(np.float32)
    for bins in _pyramid(np.array(a.shape)):
        small_a, small_b = _prepared(binned(a, bins), binned(b, bins))
        finest = bins.max() == 1
        here = counts if finest else _counts(small_a.shape, np.maximum(stride / bins, 8))
        scale = along(bins, 0, a.ndim + 1).astype(np.float32)
        voxels = [np.arange(n) * size + (size - 1) / 2 for n, size in zip(small_a.shape, bins, strict=True)]
        nodes = [(at - (size - 1) / 2) / size for at, size in zip(centres, bins, strict=True)]
        for turns_left in (3, 2, 1, 0):
            step = _measure(small_a, small_b, field / scale, _in_patches(voxels, a.shape, counts), here)
            change = _consensus(step.displacements.clip(-2, 2), step.information)
            settled = _rms(change, step.information) < 0.25
            if finest and (settled or not turns_left):
                break
            field += scale * sample_lattice(
                np.moveaxis(change, -1, 0), _in_patches(nodes, small_a.shape, here)
            )
            if settled:
                break
    stray = step.displacements - change
    trace = np.trace(step.information, axis1=-2, axis2=-1)
    keep = (trace > 0) & ((stray * _times(step.information, stray)).sum(-1) <= _MAX_STRAY**2 * trace / a.ndim)
    displacements = np.moveaxis(field, 0, -1) + step.displacements
    return Patches(step.points[keep], displacements[keep], step.information[keep])


def _pyramid(shape: Array) -> list[Array]:
    """Bins from coarse to fine. A thin axis stops early."""
    levels = [np.ones(len(shape), int)]
    while (shape // levels[0]).max() > _COARSEST:
        levels.insert(0, levels[0] * np.where(shape // levels[0] >= 24, 2, 1))
    return levels


def _prepared(a: Array, b: Array) -> tuple[Array, Array]:
    """With less noise, and without shading if theirs differs: it would outweigh a faint specimen."""
    a, b = _smoothed(a), _smoothed(b)
    of_a, of_b = _shading(a), _shading(b)
    spread_a, spread_b = a.std() + 1e-20, b.std() + 1e-20
    if sum((x / spread_a - y / spread_b).var() for x, y in zip(of_a, of_b, strict=True)) > _UNEVEN**2:
        return a - sum(of_a), b - sum(of_b)
    return a, b


def _smoothed(data: Array) -> Array:
    data = data - np.float32(data.mean())
    return ndimage.gaussian_filter(data / (np.abs(data).max() or 1), 1, radius=2)


def _shading(data: Array) -> list[Array]:
    """A parabola along each axis, through medians, which sparse objects do not move."""
    parabolas, usual = [], 64 if data.ndim == 2 else 12  # samples along each axis of a plane
    for axis in np.flatnonzero(np.greater_equal(data.shape, _SHADED)).tolist():
        planes, at = np.moveaxis(data, axis, 0), np.arange(data.shape[axis])
        few = planes[(..., *(slice(None, None, 1 + n // usual) for n in planes.shape[1:]))]
        fit = np.polynomial.Polynomial.fit(at, np.median(few.reshape(len(at), -1), 1), 2)
        parabolas.append(along(fit(at).astype(np.float32), axis, data.ndim))
    return parabolas


def _counts(shape: tuple[int, ...], stride: Array | int) -> tuple[int, ...]:
    """How many patches of equal size, none of them empty, cover `shape`."""
    size = np.ceil(shape / np.maximum(np.round(np.divide(shape, stride)), 1))
    return tuple(np.ceil(shape / size).astype(int).tolist())


def _centres(shape: tuple[int, ...], counts: tuple[int, ...]) -> list[Array]:
    return [(np.arange(k) + 0.5) * -(-n // k) - 0.5 for n, k in zip(shape, counts, strict=True)]


def _in_patches(voxels: list[Array], shape: tuple[int, ...], counts: tuple[int, ...]) -> list[Array]:
    """Voxel coordinates as coordinates on the lattice of patch centres."""
    return [(at + 0.5) / -(-n // k) - 0.5 for at, n, k in zip(voxels, shape, counts, strict=True)]


def _measure(a: Array, b: Array, field: Array, nodes: list[Array], counts: tuple[int, ...]) -> Patches:
    """One Gauss-Newton step from `field` for each patch, with its own offset and its neighbourhood's gain."""
    gram, voxels = _grams(a, *_displaced(b, field, nodes), counts)
    of_a, of_b = slice(2, 2 + a.ndim), slice(2 + a.ndim, None)
    aa, bb, ab = gram[..., 0, 0] + 1e-20, gram[..., 1, 1] + 1e-20, gram[..., 0, 1]
    box = np.ones((3,) * a.ndim)
    gain = np.sqrt(ndimage.correlate(aa, box, mode="constant") / ndimage.correlate(bb, box, mode="constant"))
    g = gain[..., None, None]
    # The product of the two images' gradients leaves out their noise, which would pass for structure.
    hessian = g * (gram[..., of_a, of_b] + gram[..., of_b, of_a]) / 2
    with_noise = (gram[..., of_a, of_a] + g**2 * gram[..., of_b, of_b] + 2 * hessian) / 4
    slopes = (gram[..., of_a, :2] + g * gram[..., of_b, :2]) / 2
    strength, directions = np.linalg.eigh(hessian)
    pull = np.einsum("...ij,...i->...j", directions, slopes[..., 0] - gain[..., None] * slopes[..., 1])
    spread = np.einsum("...ik,...ij,...jk->...k", directions, with_noise, directions)
    seen = (strength > 0.25 * spread) & (strength > 1e-4 * strength[..., -1:]) & (strength > 1e-12)
    seen &= ((ab > _MIN_SCORE * np.sqrt(aa * bb)) & (voxels >= 3**a.ndim))[..., None]
    step = np.divide(pull, strength, out=np.zeros_like(pull), where=seen)
    unexplained = aa - 2 * gain * ab + gain**2 * bb - (step * pull).sum(-1)
    # Smoothed noise is alike over about 3.5 voxels along each axis.
    noise = (np.maximum(unexplained, 1e-6 * aa) / np.maximum(voxels, 1) * 3.5**a.ndim)[..., None]
    variance = np.divide(noise * spread, strength**2, out=np.full_like(pull, np.inf), where=seen)
    weight = 1 / (variance + _BEST_PRECISION**2)
    points = np.stack(np.meshgrid(*_centres(a.shape, counts), indexing="ij"), -1)
    return Patches(points, _times(directions, step), (directions * weight[..., None, :]) @ directions.mT)


def _displaced(b: Array, field: Array, nodes: list[Array]) -> tuple[Array, Array]:
    """`b` seen through `field`, and where neither image is near its edge, which smoothing distorts."""
    last = np.subtract(b.shape, 1)
    margin = np.minimum(2, last // 4)
    box = np.array([margin - 0.5, last - margin + 0.5])
    values, depth = Lookup(field, nodes, [np.arange(n) for n in b.shape], box).linear(b[None], 0 * last)
    inside, core = np.zeros(b.shape, bool), tuple(map(slice, margin, last - margin + 1))
    inside[core] = depth[core] > 0
    return values[0], inside


def _grams(a: Array, b: Array, inside: Array, counts: tuple[int, ...]) -> tuple[Array, Array]:
    """For each patch, the centred products of (a, b, a's gradient, b's gradient), and its voxels."""
    from volproc.algorithms.stitching.kernels import patch_grams

    shape, lattice = np.array(in_3d(a).shape), (1, *counts)[-3:]
    size = -(-shape // lattice)
    begin = np.indices(lattice).reshape(3, -1).T * size
    boxes = np.ascontiguousarray(np.hstack([begin, np.minimum(begin + size, shape)]))
    grams, voxels = np.zeros((len(boxes), 8, 8)), np.empty(len(boxes))
    patch_grams(
        in_3d(np.stack([a, b]), 1), in_3d(inside), boxes, np.empty((8, size.prod() + 24), "f4"), grams, voxels
    )
    if a.ndim == 2:
        in_plane = [0, 1, 3, 4, 6, 7]
        grams = grams[:, in_plane][:, :, in_plane]
    return grams.reshape(*counts, *grams.shape[1:]), voxels.reshape(counts)


def _consensus(displacements: Array, information: Array) -> Array:
    """A smooth field through the displacements. Where there are none, those further off decide."""
    ndim = displacements.shape[-1]
    pull, field = _times(information, displacements), np.zeros_like(displacements)
    for sigma in (4, 0.8):
        near = ndimage.gaussian_filter(information, sigma, axes=range(ndim), truncate=2.5) + np.eye(ndim)
        towards = ndimage.gaussian_filter(pull, sigma, axes=range(ndim), truncate=2.5) + field
        field = np.linalg.solve(near, towards[..., None])[..., 0]
    return field.astype(np.float32)


def _times(matrices: Array, vectors: Array) -> Array:
    return np.einsum("...ij,...j->...i", matrices, vectors)


def _rms(vectors: Array, information: Array) -> float:
    weight = np.trace(information, axis1=-2, axis2=-1) > 0
    return float(np.sqrt(np.square(vectors[weight]).sum() / max(weight.sum(), 1)))
