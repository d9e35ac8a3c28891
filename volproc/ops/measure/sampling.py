"""Reading labels together with volumes on other grids, without a resampled copy.

Along each axis, the samples are the voxel centres of the finest grid. Each sample takes the nearest voxel of
every volume. Samples beyond the edge of any volume are left out.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from volproc.algorithms.boxes import Box, roi_of, whole_box
from volproc.algorithms.resampling.reductions import take_voxels
from volproc.errors import InputError
from volproc.graph.block import Block
from volproc.graph.volume import Volume
from volproc.storage.units import unit_ratio

Indices = list[NDArray[np.int64]]  # for each axis, the voxel that each sample takes

_MAX_SHIFT = 0.1  # voxels between two volumes on the same grid, anywhere; files round their voxel sizes
_TIE = 1e-6  # a sample on the face between two voxels takes the later one, whatever the rounding


@dataclass(frozen=True)
class Placed:
    """A volume whose voxel `j` has its centre at `shift + j * scale`, counted in voxels of the labels."""

    volume: Volume
    shape: tuple[int, ...]
    scale: tuple[float, ...]
    shift: tuple[float, ...]
    on_same_grid: bool = False

    @property
    def samples_per_voxel(self) -> float:
        """The number of samples in a voxel of the labels."""
        return 1 / math.prod(min(scale, 1) for scale in self.scale)

    def read(self, block: Block, indices: Indices) -> NDArray[Any]:
        """Return the value of each sample, with the channels first."""
        shape = tuple(map(len, indices))
        if 0 in shape:
            return np.zeros((self.volume.meta.n_channels, *shape), self.volume.dtype)
        roi = roi_of([slice(int(along[0]), int(along[-1]) + 1) for along in indices])
        voxels = block.read(self.volume, roi).reshape(-1, *roi.shape)
        return take_voxels(voxels, [along - along[0] for along in indices])


def place(volume: Volume, labels: Volume, role: str) -> Placed:
    """Return where `volume` lies among the voxels of `labels`. Messages call it by its `role`."""
    meta = volume.meta
    target = labels.meta
    if meta.n_times not in (1, target.n_times):
        raise InputError(
            f"{volume} has {meta.n_times} time points, but {labels} has {target.n_times}; pick one with time="
        )
    shape = meta.spatial_shape
    same_grid = Placed(volume, shape, (1.0,) * len(shape), (0.0,) * len(shape), on_same_grid=True)
    if not (meta.calibrated and target.calibrated and meta.spatial_axes == target.spatial_axes):
        if shape == target.spatial_shape:
            return same_grid
        raise InputError(
            f"the {role}, {volume}, is not on the grid of {labels}: shape {shape} against "
            f"{target.spatial_shape}. Give both the same axes and their voxel_size=, pick its level=, "
            f"or put it there with vp.resample({role}, out, like=labels)"
        )

    ratio = unit_ratio(meta.unit, target.unit)
    scale = np.multiply(meta.voxel_size, ratio) / target.voxel_size
    shift = (np.multiply(meta.translation, ratio) - target.translation) / target.voxel_size
    corners = np.outer([0, 1], shape) - 0.5  # the first and the last, in voxels
    if shape == target.spatial_shape and (np.abs(shift + corners * scale - corners) < _MAX_SHIFT).all():
        return same_grid
    placed = Placed(volume, shape, tuple(scale.tolist()), tuple(shift.tolist()))
    in_labels, _ = sample(whole_box(target.spatial_shape), [placed])
    if not all(map(len, in_labels)):
        raise InputError(
            f"the {role}, {volume}, does not overlap {labels}: it has voxels of {meta.voxel_size} from "
            f"{meta.translation}, against {target.voxel_size} from {target.translation}; check translation="
        )
    return placed


def covers(placed: Placed, shape: tuple[int, ...]) -> bool:
    """Return whether every voxel of labels of this shape has a sample in the volume."""
    if placed.on_same_grid:
        return True
    in_labels, _ = sample(whole_box(shape), [placed])
    return tuple(len(np.unique(along)) for along in in_labels) == shape


def sample(box: Box, volumes: Sequence[Placed], *, at_labels: bool = False) -> tuple[Indices, list[Indices]]:
    """Return the samples within a box of the labels: their voxels in that box, and in each of `volumes`.

    With `at_labels`, the samples are the voxels of the labels, even if another grid is finer.
    """
    in_box = []
    in_volumes: list[Indices] = [[] for _ in volumes]
    for axis, part in enumerate(box):
        step, origin = 1.0, 0.0
        for placed in () if at_labels else volumes:
            if placed.scale[axis] < step - _TIE:
                step, origin = placed.scale[axis], placed.shift[axis]
        first = math.floor((part.start - 1 - origin) / step)
        last = math.ceil((part.stop - origin) / step)
        positions = origin + step * np.arange(first, last + 1)

        own = _nearest(positions)
        others = [_nearest((positions - each.shift[axis]) / each.scale[axis]) for each in volumes]
        keep = (own >= part.start) & (own < part.stop)
        for placed, voxels in zip(volumes, others, strict=True):
            keep &= (voxels >= 0) & (voxels < placed.shape[axis])
        in_box.append(own[keep] - part.start)
        for indices, voxels in zip(in_volumes, others, strict=True):
            indices.append(voxels[keep])
    return in_box, in_volumes


class Window:
    """The samples within a box of the labels, of which `voxels` holds all.

    Attributes
    ----------
    labels : numpy.ndarray
        The label of each sample.
    images : list of numpy.ndarray
        Its values in each of `volumes`, with the channels first.
    """

    def __init__(self, block: Block, box: Box, voxels: NDArray[Any], volumes: Sequence[Placed]) -> None:
        in_box, in_volumes = sample(box, volumes)
        self._in_labels = [along + part.start for along, part in zip(in_box, box, strict=True)]
        self.labels = take_voxels(voxels[None], in_box)[0]
        self.images = [each.read(block, indices) for each, indices in zip(volumes, in_volumes, strict=True)]

    def crop(self, label: Any, box: Box) -> tuple[NDArray[np.bool_], list[NDArray[Any]]]:
        """Return the mask of an object and views of the images, within its box in the labels."""
        axes = zip(self._in_labels, box, strict=True)
        index = tuple(slice(*along.searchsorted((part.start, part.stop))) for along, part in axes)
        return self.labels[index] == label, [image[:, *index] for image in self.images]


def _nearest(positions: NDArray[Any]) -> NDArray[np.int64]:
    return np.floor(positions + 0.5 + _TIE).astype(np.int64)
