"""Bright, roundish objects that may touch."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from volproc import checks
from volproc.algorithms.segmentation.watershed import Scale, watershed
from volproc.errors import InputError
from volproc.ops.segment.models.base import Model, Patch, Predict, Setting, diameter_halo, require_one_channel

_DIAMETERS = (2, 2000)
_SPECK = 0.05  # the share of a ball of the diameter, below which an object is taken for noise
_BRIGHTEST = 1e30  # keeps sums of infinite values finite in 32 bits


class Watershed(Model):
    """Nuclei or cells above a threshold, divided where the foreground narrows or darkens.

    With a halo of one diameter, the default, blocks give exactly the labels of the whole volume.

    Parameters
    ----------
    diameter
        Of a typical object, in voxels along x. Objects under a twentieth of its volume are dropped.
    threshold
        Foreground is where most voxels are above it. By default, Otsu's threshold of the whole volume.
    """

    def __init__(self, diameter: float | None = None, threshold: float | None = None) -> None:
        if diameter is None:
            raise InputError("Watershed needs diameter=: that of a typical object, in voxels along x")
        self.diameter = checks.real("diameter", diameter)
        if not _DIAMETERS[0] <= self.diameter <= _DIAMETERS[1]:
            raise InputError(
                f"diameter is in voxels along x, from {_DIAMETERS[0]} to {_DIAMETERS[1]}, not {diameter}"
            )
        self.threshold = None if threshold is None else checks.real("threshold", threshold)
        self.wants_threshold = threshold is None

    def __repr__(self) -> str:
        return f"Watershed(diameter={self.diameter:g}, threshold={self.threshold})"

    def halo(self, voxel_size: tuple[float, ...]) -> tuple[int, ...]:
        return diameter_halo(self.diameter, voxel_size)

    def exact(self, setting: Setting) -> bool:
        return bool(np.greater_equal(setting.halo, self.halo(setting.voxel_size)).all())

    def rim(self, setting: Setting) -> tuple[int, ...]:
        return (1,) * len(setting.halo) if self.exact(setting) else super().rim(setting)

    def least_size(self, voxel_size: tuple[float, ...]) -> int:
        ball = (
            math.pi / (2 * len(voxel_size)) * math.prod(max(d, 1) for d in self._scale(voxel_size).diameters)
        )
        return math.ceil(_SPECK * ball)

    def recipe(self) -> dict[str, Any]:
        return {"model": "watershed", "diameter": self.diameter, "threshold": self.threshold}

    def check(self, shape: tuple[int, ...], channels: int | None, owner: object) -> None:
        require_one_channel(self, channels, owner)

    def memory(self, shape: tuple[int, ...], channels: int) -> int:
        return 32 * math.prod(shape)

    def load(self, setting: Setting) -> Iterator[Predict]:
        threshold, scale = setting.threshold(self.threshold), self._scale(setting.voxel_size)
        reach = self.halo(setting.voxel_size)
        # With too small a halo nothing is sure, and the best guess for the whole patch is matched.
        margin = (0,) * len(reach) if self.exact(setting) else reach

        def predict(patch: Patch) -> NDArray[Any]:
            zone = patch.around(reach)
            spans = zip(patch.around(margin), zone, strict=True)
            core = tuple(slice(own.start - at.start, own.stop - at.start) for own, at in spans)
            inside = None if patch.inside is None else patch.inside[zone]
            return patch.embed(watershed(_excess(patch.data[zone], threshold), scale, core, inside), zone)

        yield predict

    def _scale(self, voxel_size: tuple[float, ...]) -> Scale:
        return Scale(tuple(self.diameter * voxel_size[-1] / size for size in voxel_size))


def _excess(data: NDArray[Any], threshold: float) -> NDArray[np.float32]:
    """How far each voxel is above the threshold; 0 if it is not, or is NaN."""
    excess = np.subtract(data, threshold, dtype=np.result_type(data, np.float32))
    return np.minimum(np.fmax(excess, 0, out=excess), _BRIGHTEST, out=excess).astype(np.float32, copy=False)
