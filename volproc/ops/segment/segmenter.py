"""Mask, preprocessing and model on one region: the part of a segmentation that needs no run."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
from funlib.geometry import Roi
from numpy.typing import NDArray

from volproc import checks
from volproc.algorithms.boxes import box_of
from volproc.errors import InputError, VolprocError
from volproc.graph.volume import Volume, open
from volproc.ops.mask import Mask
from volproc.ops.segment.models.base import Model, Patch, Predict, Setting, Statistics
from volproc.ops.user_function import UserFunction

Step = Callable[..., Any] | tuple[Callable[..., Any], Mapping[str, Any]]


class Segmenter:
    """The checked options of `segment` that decide one block's labels. It can be pickled."""

    def __init__(
        self,
        source: Any,
        model: Model | Callable[..., Any],
        *,
        halo: checks.PerAxis | None = None,
        mask: Any = None,
        preprocess: Sequence[Step] = (),
        version: object = None,
    ) -> None:
        self.source, self.version = open(source), version
        self.mask = None if mask is None else open(mask)
        self.model = model if isinstance(model, Model) else _Function(model, version)
        self.preprocess = _steps(preprocess)
        meta = self.source.meta
        self.halo_given = halo is not None
        self.halo = self.model.halo(meta.voxel_size) if halo is None else _halo(halo, self.source)
        self.model.check(meta.spatial_shape, None if self.preprocess else meta.n_channels, self.source)
        self.open_mask()

    @property
    def setting(self) -> Setting:
        """Without the statistics."""
        return Setting(self.source.meta.spatial_shape, self.source.meta.voxel_size, self.halo)

    def open_mask(self) -> Mask | None:
        """The mask on the source's grid, which is final only when the operations before are settled."""
        return None if self.mask is None else Mask(self.mask, self.source)

    def patch_recipe(self) -> dict[str, Any]:
        """All that decides what the model is shown."""
        return {"mask": self.mask, "preprocess": [step.recipe(self.version) for step in self.preprocess]}

    def patch(
        self, read: Callable[[], NDArray[Any]], mask: Mask | None, time: int, read_roi: Roi, write_roi: Roi
    ) -> Patch | None:
        """The preprocessed voxels of `read_roi`. None, with no `read`, if `write_roi` is masked out."""
        crop, core = box_of(read_roi), box_of(write_roi - read_roi.begin)
        inside = mask.read(time, read_roi) if mask else None
        if inside is not None and not inside[core].any():
            return None
        data = read()
        for step in self.preprocess:
            data = step(data, crop)
            if data.dtype.kind not in "biuf":
                raise VolprocError(f"{step.role} returned {data.dtype}, but must return real numbers")
            data = data[0] if data.shape == (1, *read_roi.shape) else data
        patch = Patch(data, crop, None if inside is None or inside.all() else inside, core)
        if self.preprocess:
            self.model.check(tuple(read_roi.shape), patch.channels, "the preprocessed block")
        return patch

    @contextmanager
    def loaded(self, statistics: Statistics) -> Iterator[Predict]:
        """The model, ready for patches. Its labels are not yet cleared outside the mask."""
        yield from self.model.load(replace(self.setting, statistics=statistics))


class _Function(Model):
    """A user's callable as a model."""

    built_in = False

    def __init__(self, function: Callable[..., Any], version: object) -> None:
        if isinstance(function, type) and issubclass(function, Model):
            raise InputError(f"model is the class {function.__name__}; call it: vp.{function.__name__}(...)")
        if isinstance(function, str):
            raise InputError(
                f"model must be vp.Cellpose(), vp.Watershed(), vp.Threshold() or a function, not {function!r}"
            )
        self.function, self.version = UserFunction("model", function), version

    def __repr__(self) -> str:
        function = self.function.function
        return getattr(function, "__name__", type(function).__name__)

    def halo(self, voxel_size: tuple[float, ...]) -> tuple[int, ...]:
        raise InputError("a function as the model needs halo=: about the diameter of an object, in voxels")

    def recipe(self) -> dict[str, Any]:
        return {"model": self.function.recipe(self.version)}

    def load(self, setting: Setting) -> Iterator[Predict]:
        def predict(patch: Patch) -> NDArray[Any]:
            labels = self.function(patch.data, patch.crop)
            if labels.ndim > len(patch.crop) and len(labels) > 1:
                raise VolprocError(f"model returned {len(labels)} channels, but labels have none")
            if labels.dtype.kind not in "iu":
                raise VolprocError(
                    f"model returned {labels.dtype}, but must return integer labels; "
                    "for a foreground mask, use it in preprocess= with model=vp.Threshold(0)"
                )
            if labels.dtype.kind == "i" and (least := np.min(labels)) < 0:
                raise VolprocError(f"model returned the label {least}; background is 0, and ids are above")
            return labels.reshape(labels.shape[-len(patch.crop) :])

        yield predict


def _halo(halo: checks.PerAxis, source: Volume) -> tuple[int, ...]:
    """At least 1, since neighbours are compared on voxels that both have labelled."""
    return checks.per_axis("halo", halo, source.meta.spatial_axes, source, minimum=1)


def _steps(preprocess: Sequence[Step]) -> list[UserFunction]:
    if not isinstance(preprocess, list | tuple):
        raise InputError(
            f"preprocess must be a list of functions, or of (function, kwargs) pairs, not {preprocess!r}"
        )
    pairs = [
        step if isinstance(step, list | tuple) and len(step) == 2 else (step, None) for step in preprocess
    ]
    return [UserFunction(f"preprocess step {i}", *pair) for i, pair in enumerate(pairs, 1)]
