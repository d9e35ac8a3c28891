"""The model for affinities, as networks predict them for neurons."""

from __future__ import annotations

import importlib.util
import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from volproc import checks
from volproc.algorithms.segmentation.mutex import Neighbourhood, Steps
from volproc.errors import InputError
from volproc.graph.grid import default_block
from volproc.ops.segment.merging import MergeRules
from volproc.ops.segment.models.base import LabelFunction, Model, ModelContext
from volproc.ops.segment.models.patch import Patch
from volproc.ops.segment.mutex.rules import MutexRules
from volproc.storage.meta import Meta

_DIRECT_BIAS = -0.4
_LONG_RANGE_BIAS = -0.7
_HALO_MARGIN = 3
_BLOCK_VOXELS = 64**3  # the watershed takes much memory for each voxel, and slows down as its array grows
_BLOCK_STEP = 32
_BYTES_PER_AFFINITY = 16
_BYTES_PER_EDGE = 40


class MutexWatershed(Model):
    """A model that turns affinities into objects, such as neurons. It needs the package mwatershed.

    Each block is divided into fragments, and the graph of the strongest affinities between all fragments is
    then clustered in the same way. So a repulsive edge in one block keeps objects apart in all others. The
    result is very close to that of the mutex watershed on the whole volume, but not identical.

    The affinities are floats from 0 to 1, or uint8 from 0 to 255. A voxel that nothing attracts is
    background.

    Parameters
    ----------
    offsets : sequence of sequence of int
        For each channel, a step in voxels along the spatial axes. Channel `i` at voxel `p` is high if `p` and
        `p + offsets[i]` belong together.
    bias : float or sequence of float, optional
        What is added to affinities that are scaled from 0 to 1, for all offsets or for each. A positive sum
        attracts, and any other repels. By default -0.4 for direct neighbours, and -0.7 for the others.
    strides : sequence of sequence of int, optional
        For each offset, a step along each spatial axis, or one number for all axes. Only the affinities on
        that grid are used, which starts at the volume's origin. By default, all are.

    Examples
    --------
    >>> import numpy as np
    >>> import volproc as vp
    >>> affinities = np.ones((2, 4, 6))
    >>> affinities[1, :, 2] = 0  # columns 2 and 3 do not belong together
    >>> model = vp.MutexWatershed([(1, 0), (0, 1)], bias=-0.5)
    >>> cells = vp.segment(vp.open(affinities, axes="cyx"), "cells.ome.zarr", model=model, block=2)
    >>> report = vp.run(cells, workers=0, progress=False)
    >>> cells[0].tolist()
    [1, 1, 1, 2, 2, 2]
    """

    def __init__(
        self,
        offsets: Sequence[Sequence[int]],
        bias: float | Sequence[float] | None = None,
        strides: int | Sequence[checks.PerAxis] | None = None,
    ) -> None:
        steps = _checked_offsets(offsets)
        if bias is None:
            bias = [_DIRECT_BIAS if np.abs(step).sum() == 1 else _LONG_RANGE_BIAS for step in steps]
        axes = "zyx"[-len(steps[0]) :]
        self.neighbourhood = Neighbourhood(
            offsets=steps,
            bias=tuple(checks.real("bias", each) for each in _for_each_offset("bias", bias, len(steps))),
            strides=tuple(
                checks.per_axis("a stride", each, axes, "an offset", minimum=1)
                for each in _for_each_offset("strides", 1 if strides is None else strides, len(steps))
            ),
        )

    def __repr__(self) -> str:
        return f"MutexWatershed({len(self.neighbourhood.offsets)} offsets)"

    def __call__(
        self, image: ArrayLike, voxel_size: float | Sequence[float] | None = None
    ) -> NDArray[np.uint32]:
        """Segment a whole array of affinities in memory.

        Parameters
        ----------
        image : array_like
            Its axes are cyx or czyx.
        voxel_size : float or sequence of float, optional
            It has no effect, since offsets count voxels.

        Returns
        -------
        numpy.ndarray of uint32
            The objects as 1..N, in the raster order of their first voxels, with 0 as background.
        """
        return super().__call__(image, (1,) * len(self._reach))

    def arguments(self) -> dict[str, Any]:
        return asdict(self.neighbourhood)

    def halo(self, voxel_size: tuple[float, ...]) -> tuple[int, ...]:
        self._require_axes(len(voxel_size), "the volume")
        return tuple(reach + _HALO_MARGIN for reach in self._reach)

    def default_block(self, meta: Meta, halo: Steps, step: Steps | None) -> Steps:
        return default_block(meta, self._reach, step or (_BLOCK_STEP,) * len(halo), _BLOCK_VOXELS)

    def recipe(self) -> dict[str, Any]:
        return {"model": "mutex watershed", **self.arguments()}

    def check(self, shape: tuple[int, ...], channels: int | None, owner: object) -> None:
        self._require_axes(len(shape), owner)
        count = len(self.neighbourhood.offsets)
        if channels not in (None, count):
            raise InputError(
                f"MutexWatershed needs a channel for each of its {count} offsets, but {owner} has "
                f"{channels}; pick them with channel=[...]"
            )

    def preflight(self) -> None:
        if importlib.util.find_spec("mwatershed") is None:
            raise InputError("MutexWatershed needs volproc's extra mwatershed: pip install mwatershed")

    def load(self, context: ModelContext) -> Iterator[LabelFunction]:
        def label(patch: Patch) -> NDArray[Any]:
            begin = tuple(part.start for part in patch.crop)
            return self.neighbourhood.label(patch.by_channel(), begin, patch.inside)

        yield label

    def merge_rules(self, voxel_size: tuple[float, ...], halo: tuple[int, ...]) -> MergeRules:
        return MutexRules(overlap_width=(1,) * len(halo))

    def memory(self, shape: tuple[int, ...], channels: int) -> int:
        edges_per_voxel = sum(1 / math.prod(stride) for stride in self.neighbourhood.strides)
        return int(math.prod(shape) * (_BYTES_PER_AFFINITY * channels + _BYTES_PER_EDGE * edges_per_voxel))

    @property
    def _reach(self) -> Steps:
        """The longest offset along each axis."""
        return tuple(np.abs(self.neighbourhood.offsets).max(axis=0).tolist())

    def _require_axes(self, count: int, owner: object) -> None:
        if count != len(self._reach):
            raise InputError(
                f"the offsets have {len(self._reach)} numbers each, but {owner} has {count} spatial axes; "
                "if its channels were taken for an axis of space, open it with axes="
            )


def _checked_offsets(offsets: Any) -> tuple[Steps, ...]:
    refusal = InputError(
        "offsets must be steps of 2 or 3 whole numbers that are not all 0, such as "
        f"[(1, 0, 0), (0, 1, 0), (0, 0, 1)], not {offsets!r}"
    )
    try:
        table = np.array(offsets)
    except ValueError:  # they differ in length
        raise refusal from None
    is_table = table.ndim == 2 and len(table) > 0 and table.shape[1] in (2, 3)
    if not is_table or table.dtype.kind not in "iu" or not table.any(axis=1).all():
        raise refusal
    return tuple(map(tuple, table.tolist()))


def _for_each_offset(name: str, value: Any, count: int) -> Sequence[Any]:
    if isinstance(value, str) or not hasattr(value, "__len__"):
        return [value] * count
    if len(value) != count:
        raise InputError(f"{name} has {len(value)} entries, but there are {count} offsets")
    return value
