"""Generated volumes of touching cells whose true labels are known. The axes are yx or zyx."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage
from scipy.spatial import cKDTree

_SPACING = 0.9  # of the lattice of cell centres, in diameters
_JITTER = 0.25  # the furthest that a centre moves from its lattice point along an axis, in spacings
_RADIUS = 0.55  # of a cell that has no neighbour, in diameters

_BACKGROUND = 20  # the grey level between cells
_BRIGHTNESS = (130, 200)  # the range of a cell's grey level above the background
_BORDER_DIMMING = 0.45
_BLUR_SIGMA = 0.8  # voxels


def cells(shape: Sequence[int], diameter: float = 19, keep: float = 1, seed: int = 0) -> NDArray[np.uint32]:
    """Return the labels of convex cells whose centres lie on a jittered lattice.

    Neighbouring cells touch. `keep` is the share of the lattice points that get a cell.
    """
    rng = np.random.default_rng(seed)
    ndim = len(shape)
    spacing = _SPACING * diameter
    lattice = np.mgrid[tuple(slice(0, size + spacing, spacing) for size in shape)].reshape(ndim, -1).T
    jitter = rng.uniform(-_JITTER, _JITTER, lattice.shape) * spacing
    offset = rng.uniform(0, spacing, ndim)
    centres = lattice + jitter - offset
    centres = centres[rng.random(len(centres)) < keep]

    # Each voxel belongs to the nearest centre, if one is near enough.
    voxels = np.indices(shape, np.float32).reshape(ndim, -1).T
    distance, nearest = cKDTree(centres).query(voxels, distance_upper_bound=_RADIUS * diameter)
    return np.where(np.isfinite(distance), nearest + 1, 0).astype(np.uint32).reshape(shape)


def render(labels: NDArray[Any], noise: float = 14, seed: int = 0) -> NDArray[np.uint8]:
    """Return a noisy image of `labels`, in which the cells are bright and their borders are darker.

    `noise` is the standard deviation of the noise, in grey levels.
    """
    rng = np.random.default_rng(seed)
    is_border = ndimage.maximum_filter(labels, 3) != ndimage.minimum_filter(labels, 3)
    brightness = rng.uniform(*_BRIGHTNESS, int(labels.max()) + 1).astype(np.float32)
    brightness[0] = 0
    sharp = brightness[labels] * np.where(is_border, _BORDER_DIMMING, 1)
    blurred = ndimage.gaussian_filter(sharp, _BLUR_SIGMA)
    image = _BACKGROUND + blurred + rng.normal(0, noise, labels.shape)
    return image.clip(0, 255).astype(np.uint8)
