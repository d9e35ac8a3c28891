"""Reading a few blocks in place of all: to find one with signal, and to estimate the volume's statistics."""

from __future__ import annotations

import copy
import math
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from funlib.geometry import Roi
from numpy.typing import NDArray

from volproc.algorithms.histogram import Histogram
from volproc.errors import InputError
from volproc.graph.block import read_region
from volproc.graph.grid import Grid
from volproc.graph.survey import surveyed
from volproc.graph.volume import Volume
from volproc.ops.mask import Mask
from volproc.ops.segment.models.base import Model
from volproc.ops.segment.models.patch import Patch
from volproc.ops.segment.models.statistics import Statistics, add_histograms
from volproc.ops.segment.segmenter import Segmenter

SAMPLE_VOXELS = 2**26
MIN_SAMPLE_BLOCKS = 8
MAX_SAMPLE_BLOCKS = 512
_MAX_OVERVIEW_VOXELS = 2**23  # a coarse level up to this size is read whole


@dataclass(frozen=True)
class Sample:
    """What a sample of blocks tells about a segmentation."""

    index: int  # the block to show
    blocks: int  # the number of blocks that the mask may reach into
    histograms: Sequence[Histogram] = ()  # of each channel, if the model needs statistics
    statistics_seconds: float = 0  # how long a run's pass for the statistics would take
    notes: tuple[str, ...] = ()

    def statistics(self, model: Model) -> Statistics:
        """Return what a model makes of the sampled intensities."""
        summarize = model.statistics()
        return summarize(self.histograms) if summarize else Statistics()


def sample_blocks(
    segmenter: Segmenter, grid: Grid, index: int | None = None, *, read_all: bool = False
) -> Sample:
    """Read a sample of the blocks inside the mask, or all of them, and return what they tell.

    `index` is the block to show. By default, it is the sampled block whose voxels vary most.
    """
    wanted = np.flatnonzero(wanted_blocks(segmenter.open_mask(), grid))
    summarize = segmenter.model.statistics()
    if index is not None and summarize is None:
        return Sample(index, len(wanted))

    counted = wanted  # the blocks that share their statistics
    if segmenter.counts_each_time:
        pooled = copy.copy(segmenter)
        pooled.scope = "all"
        index = sample_blocks(pooled, grid).index if index is None else index
        blocks_per_time = grid.count // grid.times
        counted = wanted[wanted // blocks_per_time == index // blocks_per_time]
    count = len(counted) if read_all else min(_sample_size(grid), len(counted))
    picks = set(np.random.default_rng(0).choice(counted, count, replace=False).tolist())
    is_partial = count < len(counted)
    if is_partial:
        # In a sparse volume, a random sample may hold only noise.
        promising = _busiest_block(segmenter.source, grid, wanted) if index is None else index
        if promising is not None:
            picks.add(promising)

    read_patch = segmenter.patch_reader()
    halo = segmenter.halo if segmenter.preprocess else None  # only preprocessing looks beyond the block
    signals: dict[int, float] = {}
    histograms: list[Histogram] = []
    started = time.perf_counter()
    for pick in sorted(picks):
        patch = read_patch(grid.cell(pick)[0], grid.roi(pick, halo), grid.roi(pick))
        if patch is None:
            continue
        signals[pick] = _signal(patch) if index is None else 0
        if summarize:
            histograms = add_histograms(histograms, patch.histograms())
    seconds = time.perf_counter() - started
    if not signals:
        raise InputError(f"the mask covers none of the sampled blocks of {segmenter.source}")

    if index is None:
        index = max(signals, key=signals.__getitem__)
    if summarize is None:
        return Sample(index, len(wanted))
    note = f"intensities are judged from {len(signals)} of {len(counted):,} blocks; a run reads all"
    return Sample(
        index,
        len(wanted),
        histograms=histograms,
        statistics_seconds=seconds * len(wanted) / len(signals),
        notes=(note,) if is_partial else (),
    )


def wanted_blocks(mask: Mask | None, grid: Grid) -> NDArray[np.bool_]:
    """Return, for each block, whether the mask may reach into it."""
    wanted = None
    if mask is not None:
        with tempfile.TemporaryDirectory() as folder:
            mask.survey(grid, Path(folder))
            wanted = surveyed(Path(folder))
    return np.ones(grid.count, bool) if wanted is None else wanted


def _sample_size(grid: Grid) -> int:
    """Return the number of blocks in a sample."""
    count = SAMPLE_VOXELS // math.prod(grid.block)
    return min(max(count, MIN_SAMPLE_BLOCKS), MAX_SAMPLE_BLOCKS)


def _busiest_block(source: Volume, grid: Grid, wanted: NDArray[np.intp]) -> int | None:
    """Return the wanted block that stands out most in a coarse level, at the first time point.

    Return None if the source has no level that is small enough, or no such block is wanted.
    """
    small_levels = [
        level
        for level in source.levels()[1:]
        if math.prod(level.meta.shape) <= _MAX_OVERVIEW_VOXELS * level.meta.n_times
    ]
    candidates = wanted[wanted < grid.count // grid.times]
    if not small_levels or not len(candidates):
        return None

    level = small_levels[0]
    shape = level.meta.spatial_shape
    channels = read_region(level.reader(), 0, Roi((0,) * len(shape), shape)).astype(np.float32)
    overview = np.nan_to_num(channels, posinf=0, neginf=0).reshape(-1, *shape).sum(axis=0)

    cells = []  # along each axis: the block that holds the centre of each coarse voxel
    for coarse_length, length, block_length in zip(shape, grid.shape, grid.block, strict=True):
        doubled_centres = 2 * np.arange(coarse_length) + 1
        cells.append(doubled_centres * length // (2 * coarse_length * block_length))
    block_of_voxel = np.ravel_multi_index(np.ix_(*cells), grid.counts[1:])
    contrast = (overview - np.median(overview)) ** 2
    block_contrast = np.bincount(block_of_voxel.ravel(), contrast.ravel(), grid.count)
    return int(candidates[np.argmax(block_contrast[candidates])])


def _signal(patch: Patch) -> float:
    """Return the variance of the core times its voxels, so that small blocks at the border count less."""
    channels = np.array(patch.core_values(), np.float64).reshape(patch.channels, -1)
    finite = np.nan_to_num(channels, copy=False, posinf=0, neginf=0)
    return float(finite.var(axis=1).sum() * finite.shape[1])
