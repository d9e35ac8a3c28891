"""Affinities with known labels, and the mutex watershed of a whole volume as their reference."""

import mwatershed
import numpy as np
from scipy import ndimage, spatial
from skimage.metrics import variation_of_information

OFFSETS = [tuple(step * np.eye(3, dtype=int)[axis]) for step in (1, 3, 9) for axis in range(3)]
BIAS = [-0.4] * 3 + [-0.7] * 6
STRIDES = [(1, 1, 1)] * 3 + [(2, 2, 2)] * 6


def smooth_noise(shape, sigma, rng):
    noise = ndimage.gaussian_filter(rng.standard_normal(shape, np.float32), sigma)
    return noise / (noise.std() or 1)


def cells(shape, count, seed=0):
    """Labels from 1 that fill the volume, with cells that are long along the first axis."""
    rng = np.random.default_rng(seed)
    scale = np.r_[0.3, np.ones(len(shape) - 1)]
    seeds = spatial.KDTree(rng.random((count, len(shape))) * shape * scale)
    return seeds.query(np.moveaxis(np.indices(shape), 0, -1) * scale)[1].astype(np.uint32) + 1


def affinities_of(labels, offsets=OFFSETS, noise=0.0, seed=0):
    """Affinities of 0.9 within an object and 0.1 elsewhere, with smooth noise. Label 0 is no object."""
    rng = np.random.default_rng(seed)
    channels = np.empty((len(offsets), *labels.shape), np.float32)
    for channel, offset in zip(channels, offsets, strict=True):
        other = ndimage.shift(labels, np.negative(offset), order=0)
        clean = np.where((labels == other) & (labels != 0), 0.9, 0.1)
        noisy = np.clip(clean + noise * smooth_noise(labels.shape, 1.5, rng), 0, 1)
        channel[...] = 0.999 * noisy + 0.001 * rng.random(labels.shape)  # so that few are equal
    return channels


def whole_volume(affinities, offsets=OFFSETS, bias=BIAS, strides=STRIDES):
    weights = affinities + np.reshape(bias, (-1, *[1] * len(offsets[0]))).astype(np.float64)
    return mwatershed.agglom(weights, offsets, strides=strides)


def distance(labels, others):
    """The variation of information, in bits."""
    return variation_of_information(labels.astype(np.int64), others.astype(np.int64)).sum()
