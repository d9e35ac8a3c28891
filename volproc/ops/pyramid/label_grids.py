"""The grids of the coarser levels of labels, which follow the levels of their image."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from volproc.errors import InputError
from volproc.ops.pyramid.levels import (
    DownsamplingStep,
    LevelChunking,
    downsampling_step,
    factors_towards_cubes,
)
from volproc.ops.resampling_methods import VOXEL_SIZE_TOLERANCE
from volproc.storage.meta import Meta
from volproc.storage.units import unit_ratio

_MAX_SHIFT = 0.01  # of a voxel, between two grids that count as the same


def steps_following_image(
    labels: Meta, image: Sequence[Meta], chunking: LevelChunking
) -> list[DownsamplingStep]:
    """Return the steps that give `labels` as many levels as `image` has.

    The labels take the image's steps, starting from the level of the image that is most like them. If they
    lie exactly on the grid of that level, they get exactly the grids of the levels after it. If the image's
    steps run out, default steps follow.
    """
    if len(image) < 2:
        return []
    if labels.spatial_axes != image[0].spatial_axes:
        raise InputError(
            f"labels with the axes {labels.spatial_axes} cannot overlay an image with "
            f"{image[0].spatial_axes}; store them outside its labels folder"
        )
    image = [_in_unit(level, labels.unit) for level in image]
    start = _most_similar_level(labels, image)
    on_image_grid = _same_grid(image[start], labels)

    steps = []
    finer = labels
    for level in range(start + 1, start + len(image)):
        if level >= len(image):
            step = downsampling_step(finer, factors_towards_cubes(finer), chunking)
        else:
            step = downsampling_step(finer, _factors_between(image[level - 1], image[level]), chunking)
            if on_image_grid:
                # Copy the grid even if the image's writer dropped odd edges or left out the half-voxel shift.
                step = replace(step, coarser=chunking.apply(_on_grid_of(finer, image[level])))
        steps.append(step)
        finer = step.coarser
    return steps


def _most_similar_level(labels: Meta, image: Sequence[Meta]) -> int:
    """Return the level with the grid of the labels, or else the one with the closest voxel size.

    Labels that state no voxel size are matched by their shape, if possible.
    """
    for number, level in enumerate(image):
        if _same_grid(level, labels):
            return number
    if not labels.calibrated:
        for number, level in enumerate(image):
            if level.spatial_shape == labels.spatial_shape:
                return number
    distances = [np.abs(np.log(np.divide(level.voxel_size, labels.voxel_size))).sum() for level in image]
    return int(np.argmin(distances))


def _factors_between(finer: Meta, coarser: Meta) -> list[float]:
    """Return the factors by which one level of an image reduces the level before it."""
    size_ratios = np.divide(coarser.voxel_size, finer.voxel_size)
    nearly_whole = np.isclose(size_ratios, np.rint(size_ratios), rtol=VOXEL_SIZE_TOLERANCE)
    stated = np.where(nearly_whole, np.rint(size_ratios), size_ratios)
    # Where the stated sizes contradict the shapes, trust the shapes, or labels would be cropped, not reduced.
    agrees_with_shapes = np.abs(finer.spatial_shape / stated - coarser.spatial_shape) < 2
    length_ratios = np.divide(finer.spatial_shape, coarser.spatial_shape)
    return np.maximum(np.where(agrees_with_shapes, stated, length_ratios), 1).tolist()


def _on_grid_of(meta: Meta, other: Meta) -> Meta:
    resized = meta.with_spatial_shape(other.spatial_shape)
    return replace(resized, voxel_size=other.voxel_size, translation=other.translation)


def _in_unit(meta: Meta, unit: str | None) -> Meta:
    """Return `meta` with its voxel size and translation converted to `unit`."""
    ratio = unit_ratio(meta.unit, unit)
    return replace(
        meta,
        voxel_size=tuple(size * ratio for size in meta.voxel_size),
        translation=tuple(position * ratio for position in meta.translation),
    )


def _same_grid(one: Meta, other: Meta) -> bool:
    if one.spatial_shape != other.spatial_shape:
        return False
    if not np.allclose(one.voxel_size, other.voxel_size, rtol=VOXEL_SIZE_TOLERANCE, atol=0):
        return False
    shift = np.subtract(one.translation, other.translation) / one.voxel_size
    return bool((np.abs(shift) < _MAX_SHIFT).all())
