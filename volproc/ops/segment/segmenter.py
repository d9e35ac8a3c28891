"""Applying mask, preprocessing and model to one block. A run, a preview and an audit all do it this way."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from funlib.geometry import Roi
from numpy.typing import NDArray

from volproc import checks
from volproc.algorithms.boxes import Box, box_of, grown, roi_of
from volproc.errors import InputError, VolprocError
from volproc.graph.block import read_region
from volproc.graph.opening import open, open_ids
from volproc.graph.volume import Volume
from volproc.ops.mask import Mask
from volproc.ops.segment.merging import MergeRules
from volproc.ops.segment.models.base import LabelFunction, Model, ModelContext
from volproc.ops.segment.models.function import FunctionModel
from volproc.ops.segment.models.patch import Patch
from volproc.ops.segment.models.statistics import SCOPES, Statistics
from volproc.ops.user_function import UserFunction

PreprocessStep = Callable[..., Any] | tuple[Callable[..., Any], Mapping[str, Any]]
PatchReader = Callable[[int, Roi, Roi], Patch | None]


class Segmenter:
    """The checked options of `segment` that decide the labels of one block. It can be pickled."""

    def __init__(
        self,
        source: Any,
        model: Model | Callable[..., Any],
        *,
        halo: checks.PerAxis | None = None,
        mask: Any = None,
        preprocess: Sequence[PreprocessStep] = (),
        version: object = None,
        statistics: str = "all",
    ) -> None:
        self.scope = checks.one_of("statistics", statistics, SCOPES)
        self.shared: Any = None  # in a collection, the `SharedStatistics` if it has any
        self.source = open(source)
        self.mask = None if mask is None else open_ids(mask)
        model = model if isinstance(model, Model) else FunctionModel(model, version)
        self.model = model.for_source(self.source)
        self.preprocess = _check_preprocess(preprocess)
        self.version = version
        meta = self.source.meta

        self.halo_given = halo is not None
        if halo is None:
            halo = self.model.halo(meta.voxel_size)
        # At least 1, since neighbours are compared on voxels that both have labelled.
        self.halo = checks.per_axis("halo", halo, meta.spatial_axes, self.source, minimum=1)

        channels = None if self.preprocess else meta.n_channels
        self.model.check(meta.spatial_shape, channels, self.source)
        self.open_mask()  # raises if the mask does not fit the source

    def inputs(self) -> dict[str, Volume | None]:
        """Return by name all volumes that are read."""
        inputs = {"source": self.source, "mask": self.mask}
        for step in self.preprocess:
            inputs |= step.inputs()
        return inputs

    def merge_rules(self) -> MergeRules:
        """Return the model's own rules for this source and halo."""
        rules = self.model.merge_rules(self.source.meta.voxel_size, self.halo)
        if not all(1 <= width <= halo for width, halo in zip(rules.overlap_width, self.halo, strict=True)):
            raise InputError(
                f"{self.model} has the overlap_width {rules.overlap_width}, "
                f"but that must be from 1 up to the halo {self.halo}"
            )
        return rules

    def open_mask(self) -> Mask | None:
        """Return the mask on the source's grid.

        It is not kept, because the source's shape can change until the operations before this one have run.
        """
        return None if self.mask is None else Mask(self.mask, self.source)

    def patch_recipe(self) -> dict[str, Any]:
        """Return the settings that decide what the model is shown."""
        return {"mask": self.mask, "preprocess": [step.recipe(self.version) for step in self.preprocess]}

    @property
    def counts_each_time(self) -> bool:
        """Whether each time point has statistics of its own."""
        return self.scope == "time" and self.source.meta.n_times > 1 and self.model.statistics() is not None

    def statistics_recipe(self) -> dict[str, Any]:
        """Return what the statistics come from, unless that is the whole of this one volume."""
        if self.shared is not None:
            return {"statistics": self.shared}
        return {"statistics": "time"} if self.counts_each_time else {}

    def make_patch(
        self, read: Callable[[], NDArray[Any]], mask: Mask | None, time: int, read_roi: Roi, write_roi: Roi
    ) -> Patch | None:
        """Return the preprocessed voxels of `read_roi`, which `read` supplies, with `write_roi` as the core.

        If the whole core is outside the mask, return None and do not call `read`.
        """
        crop = box_of(read_roi)
        core = box_of(write_roi - read_roi.begin)
        inside = None if mask is None else mask.read(time, read_roi)
        if inside is not None:
            if not inside[core].any():
                return None
            if inside.all():
                inside = None

        data = read()
        for step in self.preprocess:
            data = step(data, crop, time if self.source.meta.n_times > 1 else None)
            if data.dtype.kind not in "biuf":
                raise VolprocError(f"{step.role} returned {data.dtype}, but must return real numbers")
            if data.shape == (1, *read_roi.shape):
                data = data[0]

        patch = Patch(data, crop, inside, core, time)
        if self.preprocess:
            self.model.check(patch.shape, patch.channels, "the preprocessed block")
        return patch

    def patch_reader(self) -> PatchReader:
        """Return a function from `(time, read_roi, write_roi)` to a patch, for use outside a run."""
        reader = self.source.reader()
        mask = self.open_mask()

        def read_patch(time: int, read_roi: Roi, write_roi: Roi) -> Patch | None:
            read = partial(read_region, reader, time, read_roi)
            return self.make_patch(read, mask, time, read_roi, write_roi)

        return read_patch

    def core_reader(self) -> Callable[[int, Box], Patch]:
        """Return a function from a time point and a box to the patch with that core, whatever the mask says.

        The patch has a halo only if preprocessing needs one.
        """
        reader = self.source.reader()
        shape = reader.meta.spatial_shape
        halo = self.halo if self.preprocess else (0,) * len(shape)

        def read_core(time: int, core: Box) -> Patch:
            read_roi = roi_of(grown(core, halo, shape))
            patch = self.make_patch(
                partial(read_region, reader, time, read_roi), None, time, read_roi, roi_of(core)
            )
            assert patch is not None
            return patch

        return read_core

    @contextmanager
    def load_model(self, statistics: Statistics, may_use_gpu: bool = True) -> Iterator[LabelFunction]:
        """Load the model, and yield its function. That function does not clear labels outside the mask."""
        meta = self.source.meta
        context = ModelContext(
            meta.spatial_shape, meta.voxel_size, self.halo, statistics, may_use_gpu, meta.n_times
        )
        yield from self.model.load(context)


def _check_preprocess(preprocess: Sequence[PreprocessStep]) -> list[UserFunction]:
    if not isinstance(preprocess, list | tuple):
        raise InputError(
            f"preprocess must be a list of functions, or of (function, kwargs) pairs, not {preprocess!r}"
        )
    functions = []
    for number, step in enumerate(preprocess, 1):
        function, kwargs = step if isinstance(step, list | tuple) and len(step) == 2 else (step, None)
        functions.append(UserFunction(f"preprocess step {number}", function, kwargs))
    return functions
