"""The model for bright, roundish objects that may touch."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from volproc import checks
from volproc.algorithms.boxes import box_within
from volproc.algorithms.segmentation.watershed import watershed
from volproc.errors import InputError
from volproc.ops.segment.merging import MergeRules, default_overlap_width
from volproc.ops.segment.models.base import (
    LabelFunction,
    Model,
    ModelContext,
    diameter_halo,
    require_one_channel,
)
from volproc.ops.segment.models.patch import Patch
from volproc.ops.segment.models.statistics import (
    Statistics,
    StatisticsFunction,
    automatic_threshold,
    chosen_threshold,
    lowest_threshold,
)

_MIN_DIAMETER = 2
_MAX_DIAMETER = 2000
_NOISE_FRACTION = 0.05  # an object smaller than this fraction of a ball of the diameter counts as noise
_MAX_BRIGHTNESS = 1e30  # infinite voxels are clipped to this, so that their sums stay finite in 32 bits
_BYTES_PER_VOXEL = 32


class Watershed(Model):
    """A model for nuclei or cells above a threshold. It divides them where the foreground narrows or darkens.

    With the default halo of one diameter, blocks give exactly the labels of the whole volume. Pass the model
    to `segment`, or call it on an array as ``model(image, voxel_size=None)``.

    Parameters
    ----------
    diameter : float
        The diameter of a typical object, in voxels along x. Objects under a twentieth of the volume of such
        a ball are dropped.
    threshold : float, optional
        Foreground is where most nearby voxels are above this value. By default, Otsu's threshold of the
        whole volume.

    Examples
    --------
    Two discs that overlap are divided at their neck:

    >>> import numpy as np
    >>> import volproc as vp
    >>> y, x = np.indices((32, 48))
    >>> image = (np.hypot(y - 16, x - 15.5) < 10) | (np.hypot(y - 16, x - 32.5) < 10)
    >>> labels = vp.Watershed(diameter=20)(image)
    >>> labels[16, [15, 32]].tolist()
    [1, 2]
    """

    def __init__(self, diameter: float | None = None, threshold: float | None = None) -> None:
        if diameter is None:
            raise InputError("Watershed needs diameter=: the width of a typical object, in voxels along x")
        # These attributes are part of the recipe of any function that captures the model: keep their names.
        self.diameter = checks.real("diameter", diameter)
        if not _MIN_DIAMETER <= self.diameter <= _MAX_DIAMETER:
            raise InputError(
                f"diameter is in voxels along x, from {_MIN_DIAMETER} to {_MAX_DIAMETER}, not {diameter}"
            )
        self.threshold = None if threshold is None else checks.real("threshold", threshold)
        self.wants_threshold = threshold is None

    def __repr__(self) -> str:
        return f"Watershed(diameter={self.diameter:g}, threshold={self.threshold})"

    def arguments(self) -> dict[str, Any]:
        return {"diameter": self.diameter, "threshold": self.threshold}

    def halo(self, voxel_size: tuple[float, ...]) -> tuple[int, ...]:
        return diameter_halo(self.diameter, voxel_size)

    def recipe(self) -> dict[str, Any]:
        return {"model": "watershed", "diameter": self.diameter, "threshold": self.threshold}

    def load(self, context: ModelContext) -> Iterator[LabelFunction]:
        diameters = self._diameters(context.voxel_size)
        one_diameter = self.halo(context.voxel_size)
        exact = self.merge_rules(context.voxel_size, context.halo).exact

        def label(patch: Patch) -> NDArray[Any]:
            threshold = chosen_threshold(self.threshold, context.statistics, patch.time)
            visible = patch.core_box(one_diameter)
            # With too small a halo no label is certain. Then all visible voxels get the best guess, so
            # that the guesses of neighbouring blocks can be matched.
            to_label = patch.core_box() if exact else visible
            brightness = _excess(patch.data[visible], threshold)
            inside = None if patch.inside is None else patch.inside[visible]
            labels = watershed(brightness, diameters, box_within(to_label, visible), inside)
            return patch.embed(labels, visible)

        yield label

    def check(self, shape: tuple[int, ...], channels: int | None, owner: object) -> None:
        require_one_channel(self, channels, owner)

    def statistics(self) -> StatisticsFunction | None:
        return automatic_threshold if self.wants_threshold else None

    def finds_nothing_in_zeros(self, statistics: Statistics) -> bool:
        return lowest_threshold(self.threshold, statistics) >= 0

    def merge_rules(self, voxel_size: tuple[float, ...], halo: tuple[int, ...]) -> MergeRules:
        exact = bool(np.greater_equal(halo, self.halo(voxel_size)).all())
        overlap_width = (1,) * len(halo) if exact else default_overlap_width(halo)
        return MergeRules(overlap_width, exact=exact, min_size=self._min_size(voxel_size))

    def memory(self, shape: tuple[int, ...], channels: int) -> int:
        return _BYTES_PER_VOXEL * math.prod(shape)

    def _diameters(self, voxel_size: tuple[float, ...]) -> tuple[float, ...]:
        """Return the diameter in voxels along each spatial axis."""
        return tuple(self.diameter * voxel_size[-1] / size for size in voxel_size)

    def _min_size(self, voxel_size: tuple[float, ...]) -> int:
        """Return the number of voxels below which an object counts as noise."""
        box_volume = math.prod(max(diameter, 1) for diameter in self._diameters(voxel_size))
        ball_volume = math.pi / (2 * len(voxel_size)) * box_volume  # pi/4 for a disc, pi/6 for a ball
        return math.ceil(_NOISE_FRACTION * ball_volume)


def _excess(data: NDArray[Any], threshold: float) -> NDArray[np.float32]:
    """Return how far each voxel is above the threshold. Voxels below it, and NaN, give 0."""
    excess = np.subtract(data, threshold, dtype=np.result_type(data, np.float32))
    np.fmax(excess, 0, out=excess)
    np.minimum(excess, _MAX_BRIGHTNESS, out=excess)
    return excess.astype(np.float32, copy=False)
