"""The grid that `resample` writes, and where its voxels lie in the source."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from volproc import checks
from volproc.algorithms.resampling.taps import TOLERANCE, Taps, inside, taps_for
from volproc.errors import InputError
from volproc.graph.volume import Volume
from volproc.storage.meta import Meta
from volproc.storage.units import unit_ratio

_LONGEST = 2**26  # voxels along one axis of the target
_SAME_SIZE = 1e-4  # files round their voxel sizes


@dataclass(frozen=True)
class Target:
    """The target grid, as the user gave it."""

    like: Volume | None
    voxel_size: tuple[float, ...] | None
    shape: tuple[int, ...] | None
    translation: tuple[float, ...] | None
    centred: bool

    @classmethod
    def checked(
        cls, source: Volume, like: Volume | None, voxel_size: Any, shape: Any, translation: Any, align: Any
    ) -> Target:
        axes, meta = source.meta.spatial_axes, source.meta
        centred = align is not None and checks.one_of("align", align, ("physical", "center")) == "center"
        if (like is None) == all(value is None for value in (voxel_size, shape, translation)):
            raise InputError("give the target either as like=, or as voxel_size=, shape= and translation=")
        if like is not None and like.meta.spatial_axes != axes:
            raise InputError(f"{source} has the spatial axes {axes}, but {like} has {like.meta.spatial_axes}")
        if centred and like is None and shape is None:
            raise InputError("align='center' pads or crops to a shape, so give like= or shape=")
        calibrated = like.meta.calibrated if like is not None else voxel_size is not None or meta.calibrated
        if not centred and calibrated != meta.calibrated:
            lacking, other = (source, "the target") if calibrated else (like, source)
            raise InputError(
                f"{lacking} states no voxel size, but {other} has one; open it with voxel_size= "
                f"({'--source' if calibrated else '--like'}-voxel-size), or pad and crop with align='center'"
            )
        if voxel_size is not None:
            voxel_size = checks.reals_per_axis("voxel_size", voxel_size, axes, source, positive=True)
        if shape is not None:
            shape = checks.per_axis("shape", shape, axes, source, minimum=1)
        if translation is not None:
            translation = checks.reals_per_axis("translation", translation, axes, source)
        return cls(like, voxel_size, shape, translation, centred)

    def grid(self, source: Meta) -> Meta:
        """The source's channels and time points, on the target grid."""
        if self.like is not None:
            like = self.like.meta
            placed = replace(source, voxel_size=like.voxel_size, translation=like.translation)
            unit = (like.unit or source.unit) if like.calibrated else None
            return replace(
                placed.with_spatial_shape(like.spatial_shape), unit=unit, calibrated=like.calibrated
            )
        size: Any = self.voxel_size or source.voxel_size
        extent = np.multiply(source.spatial_shape, source.voxel_size)
        if self.shape and not (self.voxel_size or self.translation or self.centred):
            size = extent / self.shape
        corner = source.translation - np.divide(source.voxel_size, 2)
        first: Any = self.translation or corner + np.divide(size, 2)
        if self.centred and self.shape and not self.translation:
            first = first + _centred(source.spatial_shape, self.shape) * size
        shape: Any = self.shape or np.maximum(np.ceil((corner + extent - first) / size + 0.5 - TOLERANCE), 1)
        if max(shape) > _LONGEST:
            raise InputError(
                f"the target would be {max(shape):.0f} voxels long, over the limit of {_LONGEST}; "
                f"give voxel_size= in the source's unit ({source.unit or 'it states none'})"
            )
        return replace(
            source.with_spatial_shape(shape),
            voxel_size=tuple(map(float, size)),
            translation=tuple(map(float, first)),
            calibrated=source.calibrated or self.voxel_size is not None,
        )


class Placement:
    """The level of the source to read, and for each axis the target voxels that it reaches."""

    def __init__(self, source: Volume, target: Target, method: str, last_level: float = math.inf) -> None:
        self._target, self._method = target, method
        finest = source.meta
        self.grid = target.grid(finest)
        self.level = source
        for level in () if target.centred else source.levels():
            # Along an axis that a level has not reduced, no other would do better.
            allowed = np.maximum(self.widths(finest), 1) * finest.voxel_size * (1 + _SAME_SIZE)
            if level.level <= last_level and (level.meta.voxel_size <= allowed).all():
                self.level = level
        # The finest level says where the source ends: the last voxels of the others overhang it.
        areas = self.widths(finest) * (method in ("mean", "mode"))
        spans = zip(self._centres(finest), finest.spatial_shape, areas, strict=True)
        self.inside = tuple(inside(*span) for span in spans)
        if target.like is None and target.shape is None and target.translation is None:
            self.inside = tuple(slice(0, n) for n in self.grid.spatial_shape)  # or the far edge could be dark
        if any(span.start == span.stop for span in self.inside):
            raise InputError(
                f"the target ({_extent(self.grid)}) does not overlap {source} ({_extent(finest)}); check "
                "translation=, voxel_size= and unit= of both, or pad and crop with align='center'"
            )

    def widths(self, meta: Meta) -> NDArray[np.float64]:
        """The size of a target voxel, in voxels of `meta`."""
        if self._target.centred:
            return np.ones(len(meta.voxel_size))
        return np.divide(self.grid.voxel_size, meta.voxel_size) * unit_ratio(self.grid.unit, meta.unit)

    def taps(self) -> list[Taps]:
        """For the target voxels that are `inside`."""
        meta = self.level.meta
        axes = zip(self._centres(meta), self.inside, self.widths(meta), meta.spatial_shape, strict=True)
        return [taps_for(self._method, centres[span], width, n) for centres, span, width, n in axes]

    def _centres(self, meta: Meta) -> list[NDArray[np.float64]]:
        shape = self.grid.spatial_shape
        first = np.multiply(self.grid.translation, unit_ratio(self.grid.unit, meta.unit))
        first = (first - meta.translation) / meta.voxel_size
        if self._target.centred:
            first = _centred(meta.spatial_shape, shape)
        return [
            at + np.arange(n) * width for at, n, width in zip(first, shape, self.widths(meta), strict=True)
        ]


def _centred(source: tuple[int, ...], target: tuple[int, ...]) -> NDArray[np.float64]:
    """The source voxel under target voxel 0. An odd voxel is added or dropped at the far end."""
    return np.array([math.trunc((n - m) / 2) for n, m in zip(source, target, strict=True)], float)


def _extent(meta: Meta) -> str:
    spans = zip(meta.spatial_axes, meta.translation, meta.voxel_size, meta.spatial_shape, strict=True)
    text = ", ".join(f"{axis} {at - size / 2:g} to {at + (n - 0.5) * size:g}" for axis, at, size, n in spans)
    return f"{text} {meta.unit or ''}".rstrip()
