"""Running a segmentation in the test's own process, and judging it."""

import tempfile
from pathlib import Path

import numpy as np
from hypothesis import strategies as st
from scipy import ndimage

import volproc as vp


def segmented(source, **options):
    """The labels of a run in a folder that is gone afterwards."""
    with tempfile.TemporaryDirectory() as folder:
        result = vp.segment(source, Path(folder, "cells.ome.zarr"), **options)
        vp.run(result, workers=0, progress=False)
        return result.read()


def known(labels):
    """A model that returns the true labels."""
    return lambda image, crop: labels[crop]


def in_raster_order(labels):
    """The same objects as 1..N, in the order of their first voxels."""
    _, first, inverse = np.unique(np.append(labels.dtype.type(0), labels), True, True)
    return np.argsort(np.argsort(first))[inverse[1:]].reshape(labels.shape)


def ball(shape, centre, radius):
    return sum((axis - at) ** 2 for axis, at in zip(np.indices(shape), centre, strict=True)) <= radius**2


def blocky(rng, shape, block):
    """A mask that leaves out some blocks wholly, and parts of the others."""
    chosen = rng.random([-(-n // b) for n, b in zip(shape, block, strict=True)]) < 0.65
    inside = np.kron(chosen, np.ones(block, bool))[tuple(map(slice, shape))]
    return inside & (ndimage.gaussian_filter(rng.normal(size=shape), 2) > -0.1)


@st.composite
def grids(draw):
    """A 2D or 3D shape, a block that makes at most 27 pieces of it, and a seeded generator."""
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    ndim, longest, pieces = draw(st.sampled_from([(2, 80, 5), (3, 32, 3)]))
    shape = rng.integers(6, longest, ndim)
    return tuple(shape.tolist()), tuple(rng.integers(-(-shape // pieces), shape).tolist()), rng
