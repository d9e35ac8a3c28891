"""Reading a few blocks in place of all: to find one with signal, and for the volume's statistics."""

from __future__ import annotations

import math
import tempfile
import time
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np
from funlib.geometry import Roi
from numpy.typing import NDArray

from volproc.algorithms.histogram import Histogram
from volproc.errors import InputError
from volproc.graph.block import read_region
from volproc.graph.grid import Grid
from volproc.ops.mask import Mask, surveyed
from volproc.ops.segment.models.base import Patch, Statistics
from volproc.ops.segment.segmenter import Segmenter

_VOXELS, _FEWEST, _MOST = 2**26, 8, 512  # a sample's voxels, and the limits on its blocks
_OVERVIEW = 2**23  # voxels of a coarse level that is read whole


@dataclass(frozen=True)
class Sample:
    index: int  # the block to show
    statistics: Statistics = field(default_factory=Statistics)
    pass_seconds: float = 0  # what a run's pass for the statistics would take
    notes: tuple[str, ...] = ()


class Sampler:
    """The blocks of a segmentation, outside a run."""

    def __init__(self, segmenter: Segmenter, grid: Grid) -> None:
        self._segmenter, self._grid = segmenter, grid
        self._reader, self._mask = segmenter.source.source(), segmenter.open_mask()
        self.wanted = np.flatnonzero(wanted_blocks(self._mask, grid))
        self.share = len(self.wanted) / grid.count

    def patch(self, index: int, halo: bool = True) -> Patch | None:
        grid = self._grid
        when, roi = grid.cell(index)[0], grid.roi(index, self._segmenter.halo if halo else None)
        read = partial(read_region, self._reader, when, roi)
        return self._segmenter.patch(read, self._mask, when, roi, grid.roi(index))

    def sample(self, index: int | None = None, *, whole: bool = False) -> Sample:
        """Without an `index`, it picks the sampled block whose voxels vary most. `whole` reads all."""
        model = self._segmenter.model
        if index is not None and not model.wants_statistics:
            return Sample(index)
        count = min(max(_VOXELS // math.prod(self._grid.block), _FEWEST), _MOST)
        count = len(self.wanted) if whole else min(count, len(self.wanted))
        picks = np.random.default_rng(0).choice(self.wanted, count, replace=False).tolist()
        if count < len(self.wanted):  # in a sparse volume, a random sample may hold only noise
            picks += self._busiest() if index is None else [index]
        signal: dict[int, float] = {}
        total: list[Histogram] = []
        started = time.perf_counter()
        for pick in sorted(set(picks)):
            if (patch := self.patch(pick, halo=bool(self._segmenter.preprocess))) is None:
                continue
            signal[pick] = _signal(patch) if index is None else 0
            if model.wants_statistics:
                part = patch.histograms()
                total = [ours + theirs for ours, theirs in zip(total, part, strict=True)] if total else part
        if not signal:
            raise InputError(f"the mask covers none of the sampled blocks of {self._segmenter.source}")
        index = max(signal, key=signal.__getitem__) if index is None else index
        if not model.wants_statistics:
            return Sample(index)
        seconds = (time.perf_counter() - started) * len(self.wanted) / len(signal)
        note = f"intensities are judged from {len(signal)} of {len(self.wanted):,} blocks; a run reads all"
        return Sample(index, model.statistics(total), seconds, (note,) * (count < len(self.wanted)))

    def _busiest(self) -> list[int]:
        """The block that stands out most in a coarse level at the first time point, if there is one."""
        grid, levels = self._grid, self._segmenter.source.levels()[1:]
        small = [level for level in levels if math.prod(level.meta.shape) <= _OVERVIEW * level.meta.n_times]
        if not small or not len(first := self.wanted[self.wanted < grid.count // grid.times]):
            return []
        shape = small[0].meta.spatial_shape
        data = read_region(small[0].source(), 0, Roi((0,) * len(shape), shape)).astype(np.float32)
        data = np.nan_to_num(data, posinf=0, neginf=0).reshape(-1, *shape).sum(axis=0)
        spans = zip(shape, grid.shape, grid.block, strict=True)
        cells = np.ix_(*[(2 * np.arange(m) + 1) * n // (2 * m * b) for m, n, b in spans])
        blocks = np.ravel_multi_index(cells, grid.counts[1:]).ravel()
        weight = np.bincount(blocks, ((data - np.median(data)) ** 2).ravel(), grid.count)
        return [int(first[np.argmax(weight[first])])]


def wanted_blocks(mask: Mask | None, grid: Grid) -> NDArray[np.bool_]:
    """For each block, whether the mask may reach into it."""
    wanted = None
    if mask is not None:
        with tempfile.TemporaryDirectory() as folder:
            mask.survey(grid, Path(folder))
            wanted = surveyed(Path(folder))
    return np.ones(grid.count, bool) if wanted is None else wanted


def _signal(patch: Patch) -> float:
    """The summed variation of the core, so that a small block at the border counts for less."""
    core = patch.around((0,) * len(patch.crop))
    channels = patch.data[(..., *core)].reshape(patch.channels, -1)
    if patch.inside is not None:
        channels = channels[:, patch.inside[core].ravel()]
    finite = np.nan_to_num(channels.astype(np.float64), copy=False, posinf=0, neginf=0)
    return float(finite.var(axis=1).sum() * finite.shape[1])
