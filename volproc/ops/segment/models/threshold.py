"""Connected components above a threshold."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from volproc import checks
from volproc.algorithms.labels import components
from volproc.errors import InputError
from volproc.ops.segment.models.base import Model, Patch, Predict, Setting, require_one_channel


class Threshold(Model):
    """Each connected set of voxels above a threshold is an object, however far it extends.

    Parameters
    ----------
    threshold
        Foreground is strictly above it. By default, Otsu's threshold of the whole volume.
    connectivity
        Along how many axes a neighbour may lie off: 1 for faces, 2 adds edges, 3 adds corners.
    """

    merge = "any"

    def __init__(self, threshold: float | None = None, connectivity: int = 1) -> None:
        self.threshold = None if threshold is None else checks.real("threshold", threshold)
        self.connectivity = checks.whole("connectivity", connectivity, 1)
        self.wants_threshold = threshold is None
        self.joins_by_faces = self.connectivity == 1
        if self.connectivity > 3:
            raise InputError(f"connectivity must be 1 (faces), 2 (edges) or 3 (corners), not {connectivity}")

    def __repr__(self) -> str:
        return f"Threshold({self.threshold}, connectivity={self.connectivity})"

    def halo(self, voxel_size: tuple[float, ...]) -> tuple[int, ...]:
        return (1,) * len(voxel_size)

    def rim(self, setting: Setting) -> tuple[int, ...]:
        """A wider halo is there for preprocessing, whose outer voxels could bridge two objects."""
        return self.halo(setting.voxel_size)

    def exact(self, setting: Setting) -> bool:
        return True

    def recipe(self) -> dict[str, Any]:
        return {"model": "threshold", "threshold": self.threshold, "connectivity": self.connectivity}

    def check(self, shape: tuple[int, ...], channels: int | None, owner: object) -> None:
        require_one_channel(self, channels, owner)
        if self.connectivity > len(shape):
            raise InputError(f"connectivity={self.connectivity} needs a z axis, but {owner} has none; use 2")

    def memory(self, shape: tuple[int, ...], channels: int) -> int:
        return 6 * math.prod(shape)

    def load(self, setting: Setting) -> Iterator[Predict]:
        threshold = setting.threshold(self.threshold)

        def predict(patch: Patch) -> NDArray[Any]:
            zone = patch.around(self.rim(setting))
            foreground = _above(patch.data[zone], threshold)
            if patch.inside is not None:
                foreground &= patch.inside[zone]
            return patch.embed(components(foreground, self.connectivity), zone)

        yield predict


def _above(data: NDArray[Any], threshold: float) -> NDArray[np.bool_]:
    """Integers are compared as integers, which is quicker, and exact past 2**53."""
    return data > (math.floor(threshold) if data.dtype.kind in "iu" else threshold)
