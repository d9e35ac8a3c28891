"""The options of `vp.pyramid`, and the steps that they ask for."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from volproc import checks
from volproc.errors import InputError
from volproc.graph.volume import Volume
from volproc.ops.pyramid.levels import (
    Factors,
    LevelChunking,
    downsampling_step,
    factors_towards_cubes,
    world_origin,
)
from volproc.storage.meta import Meta

METHODS = ("mean", "gaussian", "mode", "nearest", "max", "min")
_MAX_STEPS = 40
_MAX_FACTOR = 2**16


@dataclass(frozen=True)
class PyramidOptions:
    """The checked options of a pyramid. None stands for the default."""

    factors: tuple[Factors, ...] | None = None
    method: str | None = None
    min_length: int | None = None
    align_to_world: bool = False
    block: tuple[int, ...] | None = None

    @classmethod
    def from_arguments(
        cls, source: Volume, factors: Any, method: Any, min_length: Any, align: Any, block: Any
    ) -> PyramidOptions:
        """Check the arguments of `vp.pyramid`."""
        if factors is not None and min_length is not None:
            raise InputError("min_length= ends the default steps; give it or factors=, not both")
        if factors is not None:
            factors = _check_factors(factors, source)
        if method is not None:
            checks.one_of("method", method, METHODS)
        if min_length is not None:
            min_length = checks.whole("min_length", min_length, 1)
        if align is not None:
            checks.one_of("align", align, ("corner", "world"))
        if block is not None:
            block = checks.per_axis("block", block, source.meta.spatial_axes, source, minimum=1)
        return cls(factors, method, min_length, align == "world", block)

    @property
    def shapes_levels(self) -> bool:
        """Whether the user gave any option that decides the shapes of the levels."""
        return bool(self.factors or self.min_length or self.align_to_world)

    def method_for(self, meta: Meta) -> str:
        """Return the user's method, or the default for labels or for an image."""
        if self.method is not None:
            return self.method
        return "mode" if meta.is_labels else "mean"

    def origin_for(self, finest: Meta) -> NDArray[np.float64] | None:
        """Return the point that the levels are aligned to, or None if they share the corner of `finest`."""
        return world_origin(finest) if self.align_to_world else None

    def remaining_factors(
        self, existing: Sequence[Meta], chunking: LevelChunking, image: object
    ) -> list[Factors]:
        """Return the factors of the steps that follow the `existing` levels. Messages name `image`."""
        if self.factors is None:
            return self._default_factors(existing, chunking)
        for level, wanted in enumerate(self.factors[: len(existing) - 1], 1):
            found = np.divide(existing[level].voxel_size, existing[level - 1].voxel_size)
            # Some writers state the ratio of the lengths, which is not quite the factor if a length is odd.
            if tuple(np.rint(found)) != wanted:
                raise InputError(
                    f"level {level} of {image} is reduced by {tuple(found.round(2).tolist())}, "
                    f"not {wanted}, and only levels that were added in place are replaced; begin factors= "
                    "with the steps that it has, or give an output for the pyramid"
                )
        return list(self.factors[len(existing) - 1 :])

    def _default_factors(self, existing: Sequence[Meta], chunking: LevelChunking) -> list[Factors]:
        """Halve the finest axes until a level fits one chunk, or a halved axis would get too short."""
        origin = self.origin_for(existing[0])
        level = chunking.apply(existing[-1])
        steps: list[Factors] = []
        while level.chunks != level.spatial_shape:
            factors = factors_towards_cubes(level)
            coarser = downsampling_step(level, factors, chunking, origin).coarser
            halved_lengths = np.compress(np.greater(factors, 1), coarser.spatial_shape)
            if halved_lengths.min() < (self.min_length or 1) or coarser.shape == level.shape:
                break
            steps.append(factors)
            level = coarser
        return steps


def _check_factors(factors: Any, source: Volume) -> tuple[Factors, ...]:
    is_list = hasattr(factors, "__len__") and not isinstance(factors, str)
    if not is_list or not 0 < len(factors) <= _MAX_STEPS:
        raise InputError(
            f"factors must be a list of 1 to {_MAX_STEPS} steps, such as [2, 2] or [(1, 2, 2), 2], "
            f"not {factors!r}"
        )
    axes = source.meta.spatial_axes
    steps = tuple(checks.per_axis("factors", step, axes, source, minimum=1) for step in factors)
    for step in steps:
        if not 1 < max(step) <= _MAX_FACTOR:
            raise InputError(
                f"each of the factors is a step to a new level, and must reduce some axis by "
                f"2 to {_MAX_FACTOR}, not {step}; for one step with a factor for each axis, "
                "write [(1, 2, 2)]"
            )
    return steps
