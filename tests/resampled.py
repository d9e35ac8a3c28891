"""What resampling should give, computed the slow and obvious way on whole arrays."""

import numpy as np
from scipy import ndimage

IDS = np.array([0, 7, 1000, 2**60 + 1001], np.uint64)


def most_common(values, weights):
    """Of values with equal shares, the smallest."""
    distinct = np.unique(values)
    shares = np.array([weights[values == value].sum() for value in distinct])
    return distinct[np.argmax(shares >= shares.max() - 1e-9)]


REDUCERS = {
    "mean": lambda values, weights: np.average(values.astype(float), weights=weights),
    "mode": most_common,
    "max": lambda values, _: values.max(),
    "min": lambda values, _: values.min(),
}


def by_area(data, centres, widths, method):
    """Reduce the source voxels that each target voxel overlaps. NaNs are left out."""
    shares = []
    for at, width, n in zip(centres, widths, data.shape, strict=True):
        edges = np.arange(n) - 0.5
        shares.append(
            np.minimum(at[:, None] + width / 2, edges + 1) - np.maximum(at[:, None] - width / 2, edges)
        )
    out = np.empty([len(at) for at in centres], float if method == "mean" else data.dtype)
    for index in np.ndindex(out.shape):
        weights = np.ones(())
        for share, i in zip(shares, index, strict=True):
            weights = np.multiply.outer(weights, np.where(share[i] > 1e-9, share[i], 0))
        used = (weights > 0) & (data == data)
        out[index] = REDUCERS[method](data[used], weights[used]) if used.any() else np.nan
    return out


def interpolated(data, centres, order):
    points = np.meshgrid(*centres, indexing="ij")
    return ndimage.map_coordinates(data.astype(float), points, order=order, mode="nearest")


def smoothed(data, centres, widths):
    """Gaussians of a third of the target voxel, cut off at 4 sigma, over the voxels that exist."""
    data = data.astype(float)
    for axis, (at, width) in enumerate(zip(centres, widths, strict=True)):
        if width > 1:
            sigmas = (np.arange(data.shape[axis]) - at[:, None]) / (width / 3)
            weights = np.exp(-(sigmas**2) / 2) * (abs(sigmas) <= 4 + 1e-9)
            weights /= weights.sum(axis=1, keepdims=True)
            data = np.moveaxis(np.tensordot(weights, data, (1, axis)), 0, axis)
    return data


def coarser(data, factors, method):
    """The next level of a pyramid, unrounded."""
    centres = [np.arange(0, n, f) + (f - 1) / 2 for n, f in zip(data.shape, factors, strict=True)]
    if method == "gaussian":
        return smoothed(data, centres, factors)
    if method == "nearest":
        picks = [
            np.minimum(np.floor(at + 0.5), n - 1).astype(int)
            for at, n in zip(centres, data.shape, strict=True)
        ]
        return data[np.ix_(*picks)]
    return by_area(data, centres, factors, method)
