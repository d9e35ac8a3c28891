"""The operation behind a user's own stage, and the outputs that it declares."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Protocol, runtime_checkable

import numpy as np
from numpy.typing import DTypeLike

from volproc import checks
from volproc.errors import InputError
from volproc.graph.destination import JointDestination
from volproc.graph.operation import Operation
from volproc.graph.volume import Volume
from volproc.storage.meta import Meta
from volproc.storage.options import Storage
from volproc.storage.reader import Reader
from volproc.storage.zarr_n5.image_output import ImageOutput

if TYPE_CHECKING:
    from volproc.graph.stage import Stage


@runtime_checkable
class Writable(Protocol):
    """The origin of a volume that a stage writes."""

    output: ImageOutput


def derived_meta(meta: Meta, dtype: DTypeLike | None, channels: int | None, labels: bool | None) -> Meta:
    """The grid of `meta`, with another type or number of channels."""
    if channels is not None:
        count = checks.whole("channels", channels, 1)
        meta = meta.with_channels(count if count > 1 else None)
    if dtype is not None:
        try:
            kind = np.dtype(dtype).newbyteorder("=")
        except TypeError:
            kind = np.dtype(object)
        if kind.kind not in "biuf":
            raise InputError(f"dtype must be a bool, integer or float type, not {dtype!r}")
        if kind != meta.dtype:
            meta = replace(meta, dtype=kind, labels=None)
    return meta if labels is None else replace(meta, labels=labels)


class Draft:
    """A volume from `Volume.like`, which a stage will claim."""

    def __init__(
        self,
        template: Volume,
        out: str | os.PathLike[str],
        dtype: DTypeLike | None,
        channels: int | None,
        labels: bool | None,
        storage: Storage | None,
    ) -> None:
        self.template, self._changes = template, (dtype, channels, labels)
        self.output = ImageOutput(out, storage)
        self.path = self.output.path
        self.owner: StageOperation | None = None
        self.levels()

    @property
    def operation(self) -> Operation:
        if self.owner is None:
            raise InputError(f"no stage lists {self.path} among its outputs")
        return self.owner

    def levels(self) -> list[Meta]:
        meta = derived_meta(self.template.meta, *self._changes)
        return [meta if self.owner is None else self.output.fit(meta, self.owner.stage.grid.block)]

    def open(self, level: int) -> Reader:
        return self.output.open_level(level, self.levels()[level])

    def identity(self, level: int) -> dict[str, Any]:
        return self.operation.made() | {"level": level}


class StageOperation(Operation):
    """Runs one stage that the user wrote."""

    def __init__(self, stage: Stage, drafts: Sequence[Draft]) -> None:
        self.name, self.stage, self._drafts = stage.name, stage, drafts
        inputs = {f"input {i}": volume for i, volume in enumerate(stage.inputs)}
        inputs |= {f"grid {i}": draft.template for i, draft in enumerate(drafts)}
        inputs = {k: v for k, v in inputs.items() if k.startswith("input") or v not in stage.inputs}
        super().__init__(JointDestination([draft.output for draft in drafts]), inputs)
        grid = stage.grid
        for draft in drafts:
            meta = draft.template.meta
            if draft.owner is not None:
                raise InputError(f"{draft.path} is the output of another stage already")
            if (meta.spatial_shape, meta.n_times) != (grid.shape, grid.times):
                raise InputError(f"the outputs of stage {stage.name} differ in shape; they must share a grid")
            draft.owner = self
            draft.levels()

    def stages(self) -> list[Stage]:
        return [self.stage]

    def restart(self) -> None:
        for draft in self._drafts:
            draft.output.unpublish()

    def finish(self, stages: Sequence[Stage]) -> list[str]:
        for draft in self._drafts:
            draft.output.publish(draft.levels())
        return []
