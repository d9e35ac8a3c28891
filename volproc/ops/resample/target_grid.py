"""The grid that `resample` writes, and where its voxels lie in the source."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from volproc import checks
from volproc.algorithms.boxes import Box
from volproc.algorithms.resampling.taps import TOLERANCE, Taps, inside_source, taps_for
from volproc.errors import InputError
from volproc.graph.volume import Volume
from volproc.ops.resampling_methods import VOXEL_SIZE_TOLERANCE
from volproc.storage.meta import Meta
from volproc.storage.units import unit_ratio

_MAX_LENGTH = 2**26  # voxels along one axis of the target


@dataclass(frozen=True)
class TargetGrid:
    """The target as the user described it: by another volume, or by any of three numbers for each axis."""

    like: Volume | None
    voxel_size: tuple[float, ...] | None
    shape: tuple[int, ...] | None
    translation: tuple[float, ...] | None
    centred: bool  # align="center": pad or crop about the centre, and do not scale

    @classmethod
    def from_arguments(
        cls, source: Volume, like: Volume | None, voxel_size: Any, shape: Any, translation: Any, align: Any
    ) -> TargetGrid:
        """Check the arguments of `vp.resample` that describe the target."""
        axes = source.meta.spatial_axes
        if align is not None:
            checks.one_of("align", align, ("physical", "center"))
        centred = align == "center"
        has_numbers = any(value is not None for value in (voxel_size, shape, translation))
        if has_numbers == (like is not None):
            raise InputError("give the target either as like=, or as voxel_size=, shape= and translation=")
        if like is not None and like.meta.spatial_axes != axes:
            raise InputError(f"{source} has the spatial axes {axes}, but {like} has {like.meta.spatial_axes}")
        if centred and like is None and shape is None:
            raise InputError("align='center' pads or crops to a shape, so give like= or shape=")
        if not centred:
            _check_both_or_neither_calibrated(source, like, voxel_size)
        if voxel_size is not None:
            voxel_size = checks.reals_per_axis("voxel_size", voxel_size, axes, source, positive=True)
        if shape is not None:
            shape = checks.per_axis("shape", shape, axes, source, minimum=1)
        if translation is not None:
            translation = checks.reals_per_axis("translation", translation, axes, source)
        return cls(like, voxel_size, shape, translation, centred)

    @property
    def only_rescales(self) -> bool:
        """Whether only a voxel size was given, so that the target is meant to cover just the source."""
        return self.like is None and self.shape is None and self.translation is None

    def meta(self, source: Meta) -> Meta:
        """Return the metadata of `source`, with its channels and time points, moved onto this grid."""
        if self.like is None:
            return self._meta_from_numbers(source)
        like = self.like.meta
        return replace(
            source.with_spatial_shape(like.spatial_shape),
            voxel_size=like.voxel_size,
            translation=like.translation,
            unit=(like.unit or source.unit) if like.calibrated else None,
            calibrated=like.calibrated,
        )

    def _meta_from_numbers(self, source: Meta) -> Meta:
        """Fill in the numbers that the user left out, such that the target covers the source."""
        source_corner = source.translation - np.divide(source.voxel_size, 2)
        source_extent = np.multiply(source.spatial_shape, source.voxel_size)

        if self.voxel_size:
            voxel_size = np.array(self.voxel_size)
        elif self.shape and not self.translation and not self.centred:
            voxel_size = source_extent / self.shape
        else:
            voxel_size = np.array(source.voxel_size)

        if self.translation:
            translation = np.array(self.translation)
        else:
            translation = source_corner + voxel_size / 2
            if self.centred and self.shape:
                translation = translation + _centring_offset(source.spatial_shape, self.shape) * voxel_size

        shape: Any = self.shape
        if shape is None:
            voxels_to_far_edge = (source_corner + source_extent - translation) / voxel_size + 0.5
            shape = np.maximum(np.ceil(voxels_to_far_edge - TOLERANCE), 1)
        if max(shape) > _MAX_LENGTH:
            raise InputError(
                f"the target would be {max(shape):.0f} voxels long, over the limit of {_MAX_LENGTH}; "
                f"give voxel_size= in the source's unit ({source.unit or 'it states none'})"
            )
        return replace(
            source.with_spatial_shape(shape),
            voxel_size=tuple(map(float, voxel_size)),
            translation=tuple(map(float, translation)),
            calibrated=source.calibrated or self.voxel_size is not None,
        )


class GridMapping:
    """How a target grid lies over a source. The constructor raises if they do not overlap.

    Attributes
    ----------
    target_grid : TargetGrid
        The target as the user described it.
    method : str
        How the source's voxels are combined into one of the target's.
    target : Meta
        The source's channels and time points on the target grid.
    source_level : Volume
        The level to read: the coarsest one, up to `max_level`, that is fine enough for the target.
    inside : Box
        The target voxels that lie in the source. The others get the fill value.
    """

    def __init__(self, source: Volume, grid: TargetGrid, method: str, max_level: float = math.inf) -> None:
        self.target_grid = grid
        self.method = method
        self.target = grid.meta(source.meta)
        self.source_level = self._choose_level(source, max_level)
        # The finest level says where the source ends, because the last voxels of the others overhang it.
        self.inside = self._find_inside(source.meta)
        if any(part.start == part.stop for part in self.inside):
            raise InputError(
                f"the target ({_describe_extent(self.target)}) does not overlap {source} "
                f"({_describe_extent(source.meta)}); check translation=, voxel_size= and unit= of both, "
                "or pad and crop with align='center'"
            )

    def widths(self, level: Meta) -> NDArray[np.float64]:
        """Return the size of a target voxel along each axis, in voxels of `level`."""
        if self.target_grid.centred:
            return np.ones(len(level.voxel_size))
        return np.divide(self.target.voxel_size, level.voxel_size) * unit_ratio(self.target.unit, level.unit)

    def taps(self) -> list[Taps]:
        """Return, for each axis, the taps in `source_level` of the target voxels that are `inside`."""
        level = self.source_level.meta
        centres = self._centres(level)
        widths = self.widths(level)
        return [
            taps_for(self.method, centres[axis][self.inside[axis]], widths[axis], length)
            for axis, length in enumerate(level.spatial_shape)
        ]

    def _choose_level(self, source: Volume, max_level: float) -> Volume:
        if self.target_grid.centred:
            return source
        # Where the target is finer than the source, a level that has not reduced the axis is as good as any.
        widths = np.maximum(self.widths(source.meta), 1)
        largest_voxel = widths * source.meta.voxel_size * (1 + VOXEL_SIZE_TOLERANCE)
        chosen = source
        for level in source.levels():
            if level.level <= max_level and (level.meta.voxel_size <= largest_voxel).all():
                chosen = level
        return chosen

    def _find_inside(self, source: Meta) -> Box:
        if self.target_grid.only_rescales:
            # The centre of the last voxel may lie beyond the source, and the far edge would then be dark.
            return tuple(slice(0, length) for length in self.target.spatial_shape)
        centres = self._centres(source)
        weighs_by_area = self.method in ("mean", "mode")
        widths = self.widths(source) if weighs_by_area else np.zeros(len(centres))
        return tuple(map(inside_source, centres, source.spatial_shape, widths))

    def _centres(self, level: Meta) -> list[NDArray[np.float64]]:
        """Return, for each axis, the centres of the target voxels, measured in voxels of `level`."""
        shape = self.target.spatial_shape
        if self.target_grid.centred:
            first_centre = _centring_offset(level.spatial_shape, shape)
        else:
            translation = np.multiply(self.target.translation, unit_ratio(self.target.unit, level.unit))
            first_centre = (translation - level.translation) / level.voxel_size
        widths = self.widths(level)
        return [first_centre[axis] + np.arange(length) * widths[axis] for axis, length in enumerate(shape)]


def _check_both_or_neither_calibrated(source: Volume, like: Volume | None, voxel_size: Any) -> None:
    """Raise if only one of the source and the target states a voxel size, since they cannot be aligned."""
    target_states_size = voxel_size is not None if like is None else like.meta.calibrated
    if target_states_size and not source.meta.calibrated:
        problem = f"{source} states no voxel size, but the target has one"
        flag = "--source-voxel-size"
    elif like is not None and source.meta.calibrated and not target_states_size:
        problem = f"{like} states no voxel size, but {source} has one"
        flag = "--like-voxel-size"
    else:
        return
    raise InputError(f"{problem}; open it with voxel_size= ({flag}), or pad and crop with align='center'")


def _centring_offset(source_shape: tuple[int, ...], target_shape: tuple[int, ...]) -> NDArray[np.float64]:
    """Return the source voxel under target voxel 0. An odd voxel is added or dropped at the far end."""
    excess = np.subtract(source_shape, target_shape)
    return np.array([math.trunc(voxels / 2) for voxels in excess], float)


def _describe_extent(meta: Meta) -> str:
    """Return a text such as "y -0.5 to 9.5, x 0 to 20 nanometer"."""
    ranges = []
    for axis, name in enumerate(meta.spatial_axes):
        size = meta.voxel_size[axis]
        begin = meta.translation[axis] - size / 2
        end = meta.translation[axis] + (meta.spatial_shape[axis] - 0.5) * size
        ranges.append(f"{name} {begin:g} to {end:g}")
    return f"{', '.join(ranges)} {meta.unit or ''}".rstrip()
