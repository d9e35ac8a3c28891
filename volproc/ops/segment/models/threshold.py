"""The model that labels the connected components above a threshold."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from volproc import checks
from volproc.algorithms.labels import components
from volproc.errors import InputError
from volproc.ops.segment.merging import MergeRules
from volproc.ops.segment.models.base import LabelFunction, Model, ModelContext, require_one_channel
from volproc.ops.segment.models.patch import Patch
from volproc.ops.segment.models.statistics import (
    Statistics,
    StatisticsFunction,
    automatic_threshold,
    chosen_threshold,
    lowest_threshold,
)

_BYTES_PER_VOXEL = 6


class Threshold(Model):
    """A model in which each connected set of voxels above a threshold is an object.

    Blocks give exactly the labels of the whole volume, however far an object extends. Pass the model to
    `segment`, or call it on an array as ``model(image, voxel_size=None)``.

    Parameters
    ----------
    threshold : float, optional
        Foreground is strictly above this value. By default, Otsu's threshold of the whole volume.
    connectivity : int, default 1
        Which voxels are neighbours: 1 for those that share a face, 2 to add edges, and 3 to add corners.

    Examples
    --------
    >>> import numpy as np
    >>> import volproc as vp
    >>> image = np.array([[9, 0, 0], [0, 9, 9]])
    >>> vp.Threshold(5)(image).tolist()
    [[1, 0, 0], [0, 2, 2]]
    >>> vp.Threshold(5, connectivity=2)(image).tolist()
    [[1, 0, 0], [0, 1, 1]]
    """

    def __init__(self, threshold: float | None = None, connectivity: int = 1) -> None:
        # These attributes are part of the recipe of any function that captures the model: keep their names.
        self.threshold = None if threshold is None else checks.real("threshold", threshold)
        self.connectivity = checks.whole("connectivity", connectivity, 1)
        self.wants_threshold = threshold is None
        self.joins_by_faces = self.connectivity == 1
        if self.connectivity > 3:
            raise InputError(f"connectivity must be 1 (faces), 2 (edges) or 3 (corners), not {connectivity}")

    def __repr__(self) -> str:
        return f"Threshold({self.threshold}, connectivity={self.connectivity})"

    def arguments(self) -> dict[str, Any]:
        return {"threshold": self.threshold, "connectivity": self.connectivity}

    def halo(self, voxel_size: tuple[float, ...]) -> tuple[int, ...]:
        return (1,) * len(voxel_size)

    def recipe(self) -> dict[str, Any]:
        return {"model": "threshold", "threshold": self.threshold, "connectivity": self.connectivity}

    def load(self, context: ModelContext) -> Iterator[LabelFunction]:
        overlap_width = self.merge_rules(context.voxel_size, context.halo).overlap_width

        def label(patch: Patch) -> NDArray[Any]:
            threshold = chosen_threshold(self.threshold, context.statistics, patch.time)
            box = patch.core_box(overlap_width)
            foreground = _above(patch.data[box], threshold)
            if patch.inside is not None:
                foreground &= patch.inside[box]
            return patch.embed(components(foreground, self.connectivity), box)

        yield label

    def check(self, shape: tuple[int, ...], channels: int | None, owner: object) -> None:
        require_one_channel(self, channels, owner)
        if self.connectivity > len(shape):
            raise InputError(f"connectivity={self.connectivity} needs a z axis, but {owner} has none; use 2")

    def statistics(self) -> StatisticsFunction | None:
        return automatic_threshold if self.wants_threshold else None

    def finds_nothing_in_zeros(self, statistics: Statistics) -> bool:
        return lowest_threshold(self.threshold, statistics) >= 0

    def merge_rules(self, voxel_size: tuple[float, ...], halo: tuple[int, ...]) -> MergeRules:
        # Only one voxel of the halo is labelled. A wider halo is there for preprocessing, and its outer
        # voxels, which preprocessing gets wrong, could bridge two objects.
        overlap_width = (1,) * len(halo)
        return MergeRules(overlap_width, merge="any", exact=True, joins_by_faces=self.joins_by_faces)

    def memory(self, shape: tuple[int, ...], channels: int) -> int:
        return _BYTES_PER_VOXEL * math.prod(shape)


def _above(data: NDArray[Any], threshold: float) -> NDArray[np.bool_]:
    """Return which voxels are above the threshold."""
    if data.dtype.kind in "iu":
        return data > math.floor(threshold)  # comparing integers is quicker, and exact beyond 2**53
    return data > threshold
