"""Seeded volumes of touching cells with known labels. Axes are (z,) y, x."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage
from scipy.spatial import cKDTree


def cells(shape: Sequence[int], diameter: float = 19, keep: float = 1, seed: int = 0) -> NDArray[np.uint32]:
    """Convex cells on a jittered lattice. Neighbours touch; `keep` below 1 thins them out."""
    rng = np.random.default_rng(seed)
    step = 0.9 * diameter
    lattice = np.mgrid[tuple(slice(0, n + step, step) for n in shape)].reshape(len(shape), -1).T
    centres = lattice + rng.uniform(-0.25, 0.25, lattice.shape) * step - rng.uniform(0, step, len(shape))
    centres = centres[rng.random(len(centres)) < keep]
    voxels = np.indices(shape, np.float32).reshape(len(shape), -1).T
    distance, nearest = cKDTree(centres).query(voxels, distance_upper_bound=0.55 * diameter)
    return np.where(np.isfinite(distance), nearest + 1, 0).astype(np.uint32).reshape(shape)


def render(labels: NDArray[Any], noise: float = 14, seed: int = 0) -> NDArray[np.uint8]:
    """A noisy image of `labels`: bright cells, darker where two of them meet."""
    rng = np.random.default_rng(seed)
    border = ndimage.maximum_filter(labels, 3) != ndimage.minimum_filter(labels, 3)
    brightness = rng.uniform(130, 200, int(labels.max()) + 1).astype(np.float32)
    brightness[0] = 0
    light = ndimage.gaussian_filter(brightness[labels] * np.where(border, 0.45, 1), 0.8)
    return (20 + light + rng.normal(0, noise, labels.shape)).clip(0, 255).astype(np.uint8)
