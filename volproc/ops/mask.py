"""A foreground mask of any resolution, seen on the grid of the volume that it masks."""

from __future__ import annotations

import io
import math
from pathlib import Path
from typing import Any

import numpy as np
from funlib.geometry import Roi
from numpy.typing import NDArray

from volproc.errors import InputError
from volproc.graph.block import read_region
from volproc.graph.grid import Grid
from volproc.graph.volume import Volume
from volproc.storage.fs.atomic import write_bytes
from volproc.storage.reader import Reader
from volproc.storage.units import unit_ratio

_SURVEY_LIMIT = 2**28  # voxels of a mask that the driver reads; with more, each block looks for itself
_READ_LIMIT = 2**25


class Mask:
    """A source voxel is inside if the mask voxel that holds its centre is not 0."""

    def __init__(self, volume: Volume, source: Volume) -> None:
        self.volume = volume
        self._reader: Reader | None = None
        mask, meta = volume.meta, source.meta
        if mask.spatial_axes != meta.spatial_axes or mask.n_channels > 1:
            raise InputError(
                f"the mask has axes {mask.axes} and shape {mask.shape}, but needs one channel "
                f"and the spatial axes of {source} ({meta.spatial_axes})"
            )
        if mask.n_times not in (1, meta.n_times):
            raise InputError(f"the mask has {mask.n_times} time points, but {source} has {meta.n_times}")
        ratio = unit_ratio(meta.unit, mask.unit)
        self._nearest = []  # for each axis and source voxel: the mask voxel, or -1 beyond the mask
        for axis, (n, m) in enumerate(zip(meta.spatial_shape, mask.spatial_shape, strict=True)):
            if mask.calibrated and meta.calibrated:
                centres = (meta.translation[axis] + np.arange(n) * meta.voxel_size[axis]) * ratio
                at = np.floor((centres - mask.translation[axis]) / mask.voxel_size[axis] + 0.5 + 1e-6)
            else:
                at = (2 * np.arange(n) + 1) * m // (2 * n)
            self._nearest.append(np.where((at >= 0) & (at < m), at, -1).astype(np.int64))
        if any((nearest < 0).all() for nearest in self._nearest):
            raise InputError(f"the mask lies wholly outside {source}; check voxel_size= and translation=")

    def read(self, time: int, roi: Roi) -> NDArray[np.bool_]:
        """For each source voxel of `roi`, whether it is inside."""
        picks = [nearest[b:e] for nearest, b, e in zip(self._nearest, roi.begin, roi.end, strict=True)]
        inside = np.zeros(tuple(roi.shape), bool)
        covered = [np.flatnonzero(pick >= 0) for pick in picks]
        if all(len(part) for part in covered):
            box = tuple(slice(part[0], part[-1] + 1) for part in covered)
            inside[box] = self._sample(time, [pick[part] for pick, part in zip(picks, box, strict=True)])
        return inside

    def survey(self, grid: Grid, folder: Path) -> None:
        """Store in `folder` which blocks hold a voxel that is inside, unless the mask is too large."""
        meta = self.volume.meta
        if math.prod(meta.shape) > _SURVEY_LIMIT:
            return
        wanted = np.zeros(grid.counts, bool)
        for time in range(meta.n_times):
            used = [np.unique(nearest[nearest >= 0]) for nearest in self._nearest]
            inside = self._sample(time, used)
            for axis, (nearest, size) in enumerate(zip(self._nearest, grid.block, strict=True)):
                planes = []
                for begin in range(0, len(nearest), size):
                    picks = np.unique(nearest[begin : begin + size])
                    planes.append(inside.take(np.searchsorted(used[axis], picks[picks >= 0]), axis).any(axis))
                inside = np.stack(planes, axis)
            wanted[time if meta.n_times > 1 else ...] = inside
        np.save(buffer := io.BytesIO(), wanted.ravel())
        write_bytes(folder / "wanted.npy", buffer.getvalue())

    def _sample(self, time: int, picks: list[NDArray[Any]]) -> NDArray[np.bool_]:
        roi = Roi([int(p[0]) for p in picks], [int(p[-1] - p[0]) + 1 for p in picks])
        axis = int(np.argmax(roi.shape))
        if math.prod(roi.shape) > _READ_LIMIT:  # a mask much finer than the source
            halves = np.split(picks[axis], [np.searchsorted(picks[axis], roi.center[axis])])
            parts = [self._sample(time, [*picks[:axis], half, *picks[axis + 1 :]]) for half in halves]
            return np.concatenate(parts, axis)
        self._reader = self._reader or self.volume.source()
        inside = read_region(self._reader, time, roi) != 0
        for axis, pick in enumerate(picks):
            inside = inside.take(pick - pick[0], axis)
        return inside


def mask_notes(mask: Volume | None, source: Volume) -> list[str]:
    """A mask of the whole volume, given for a region of it, would be squeezed into that region."""
    if mask is None or (mask.meta.calibrated and source.meta.calibrated):
        return []
    cropped = [any(view.roi is not None for view in volume.views) for volume in (source, mask)]
    if cropped != [True, False] or mask.meta.spatial_shape == source.meta.spatial_shape:
        return []
    return [
        f"the whole mask is stretched over the roi of {source}, since they do not both state a voxel size; "
        "if it covers more than that region, open it with a roi= of its own"
    ]


def surveyed(folder: Path) -> NDArray[np.bool_] | None:
    """What `Mask.survey` stored in `folder`, for `Stage.wanted`."""
    path = folder / "wanted.npy"
    return np.load(path) if path.exists() else None
