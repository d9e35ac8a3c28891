"""A foreground mask of any resolution, seen on the grid of the volume that it masks.

A stage with a mask calls `Mask.survey` once, to find the blocks that have any foreground, and skips the
other blocks. Each remaining block then calls `Mask.read`.
"""

from __future__ import annotations

import functools
import math
from pathlib import Path

import numpy as np
from funlib.geometry import Roi
from numpy.typing import NDArray

from volproc.algorithms.boxes import box_of
from volproc.algorithms.resampling.taps import TOLERANCE
from volproc.errors import InputError
from volproc.graph.block import read_region
from volproc.graph.grid import Grid
from volproc.graph.survey import Spans, store_survey
from volproc.graph.volume import Volume
from volproc.storage.meta import Meta
from volproc.storage.reader import Reader
from volproc.storage.units import unit_ratio

_SURVEY_LIMIT = 2**28  # voxels of a mask that the driver reads; with more, each block looks for itself
_READ_LIMIT = 2**25  # voxels of a mask that are read at once
_BEYOND_MASK = -1

Indices = NDArray[np.int64]  # of voxels along one axis


class Mask:
    """The mask `volume`, laid over `source`.

    A source voxel is inside if the mask voxel that holds its centre is not 0. If both volumes state a voxel
    size, they are aligned in physical space. Otherwise the mask is stretched over the whole source.
    """

    def __init__(self, volume: Volume, source: Volume) -> None:
        mask = volume.meta
        meta = source.meta
        if mask.spatial_axes != meta.spatial_axes or mask.n_channels > 1:
            raise InputError(
                f"the mask has axes {mask.axes} and shape {mask.shape}, but needs one channel "
                f"and the spatial axes of {source} ({meta.spatial_axes})"
            )
        if mask.n_times not in (1, meta.n_times):
            raise InputError(f"the mask has {mask.n_times} time points, but {source} has {meta.n_times}")
        self.volume = volume
        self._reader: Reader | None = None
        self._mask_voxels = [_mask_voxels(mask, meta, axis) for axis in range(len(meta.spatial_axes))]
        if any((voxels == _BEYOND_MASK).all() for voxels in self._mask_voxels):
            raise InputError(f"the mask lies wholly outside {source}; check voxel_size= and translation=")

    def read(self, time: int, roi: Roi) -> NDArray[np.bool_]:
        """Return, for each source voxel of `roi`, whether it is inside."""
        inside = np.zeros(tuple(roi.shape), bool)
        covered_box = []  # the part of `roi` that the mask reaches
        indices = []
        for all_voxels, part in zip(self._mask_voxels, box_of(roi), strict=True):
            voxels = all_voxels[part]
            covered = np.flatnonzero(voxels != _BEYOND_MASK)
            if len(covered) == 0:
                return inside
            covered_box.append(slice(covered[0], covered[-1] + 1))
            indices.append(voxels[covered])
        inside[tuple(covered_box)] = self._read_voxels(time, indices)
        return inside

    def survey(self, grid: Grid, folder: Path, spans: Spans | None = None) -> None:
        """Store in `folder` which blocks hold a voxel that is inside, unless the mask is too large.

        `spans` has the source voxels that count for the blocks along each axis, if not those of `grid`.
        """
        mask = self.volume.meta
        if math.prod(mask.shape) > _SURVEY_LIMIT:
            return
        if spans is None:
            spans = grid.spans()
        wanted = np.zeros(grid.counts, bool)
        # A mask with a single time point serves for all the time points of the source.
        wanted[...] = [self.any_inside(time, spans) for time in range(mask.n_times)]
        store_survey(folder, wanted)

    def any_inside(self, time: int, spans: Spans) -> NDArray[np.bool_]:
        """Return for each combination of one span of each axis whether any source voxel in it is inside."""
        under_spans = [
            [_distinct_in_mask(voxels[span]) for span in along_axis]
            for voxels, along_axis in zip(self._mask_voxels, spans, strict=True)
        ]
        used = [np.unique(np.concatenate([np.empty(0, np.int64), *each])) for each in under_spans]
        if not all(map(len, used)):
            return np.zeros(tuple(map(len, spans)), bool)

        def reduced(inside: NDArray[np.bool_], axis: int) -> NDArray[np.bool_]:
            """Reduce the mask voxels under each span of an axis to a single plane."""
            positions = [np.searchsorted(used[axis], voxels) for voxels in under_spans[axis]]
            return np.stack([inside.take(each, axis).any(axis) for each in positions], axis)

        slab_count = min(math.ceil(math.prod(map(len, used)) / _READ_LIMIT), len(used[0]))
        slabs = []
        for slab in np.array_split(used[0], slab_count):
            inside = self._read_voxels(time, [slab, *used[1:]])
            slabs.append(functools.reduce(reduced, range(1, len(used)), inside))
        return reduced(np.concatenate(slabs), 0)

    def _read_voxels(self, time: int, indices: list[Indices]) -> NDArray[np.bool_]:
        """Return whether the mask is not 0 at each combination of the sorted `indices` of its axes."""
        begin = [int(along[0]) for along in indices]
        shape = [int(along[-1] - along[0]) + 1 for along in indices]
        roi = Roi(begin, shape)
        if math.prod(shape) > _READ_LIMIT:  # the mask is much finer than the source
            axis = int(np.argmax(shape))
            middle = np.searchsorted(indices[axis], roi.center[axis])
            halves = [
                self._read_voxels(time, [*indices[:axis], half, *indices[axis + 1 :]])
                for half in np.split(indices[axis], [middle])
            ]
            return np.concatenate(halves, axis)
        if self._reader is None:
            self._reader = self.volume.reader()
        inside = read_region(self._reader, time, roi) != 0
        for axis, along in enumerate(indices):
            inside = inside.take(along - along[0], axis)
        return inside


def mask_notes(mask: Volume | None, source: Volume) -> list[str]:
    """Return a warning if a mask of a whole volume seems about to be squeezed into a region of it."""
    if mask is None or (mask.meta.calibrated and source.meta.calibrated):
        return []
    only_source_is_region = _is_region(source) and not _is_region(mask)
    if not only_source_is_region or mask.meta.spatial_shape == source.meta.spatial_shape:
        return []
    return [
        f"the whole mask is stretched over the roi of {source}, since they do not both state a voxel size; "
        "if it covers more than that region, open it with a roi= of its own"
    ]


def _is_region(volume: Volume) -> bool:
    return any(view.roi is not None for view in volume.views)


def _mask_voxels(mask: Meta, source: Meta, axis: int) -> Indices:
    """Return, for each source voxel along `axis`, the mask voxel that holds its centre, or `_BEYOND_MASK`."""
    length = source.spatial_shape[axis]
    mask_length = mask.spatial_shape[axis]
    if mask.calibrated and source.calibrated:
        centres = source.translation[axis] + np.arange(length) * source.voxel_size[axis]
        centres = centres * unit_ratio(source.unit, mask.unit)
        voxels = np.floor((centres - mask.translation[axis]) / mask.voxel_size[axis] + 0.5 + TOLERANCE)
    else:
        voxels = (2 * np.arange(length) + 1) * mask_length // (2 * length)
    return np.where((voxels >= 0) & (voxels < mask_length), voxels, _BEYOND_MASK).astype(np.int64)


def _distinct_in_mask(voxels: Indices) -> Indices:
    return np.unique(voxels[voxels != _BEYOND_MASK])
