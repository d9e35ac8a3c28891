"""Operations: the stages that make one output."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from volproc import checks
from volproc.errors import InputError, StaleOutput
from volproc.graph.destination import Destination, VolumeDestination
from volproc.graph.grid import Grid, default_block
from volproc.graph.recipe.description import describe, differences
from volproc.graph.result import Result
from volproc.graph.volume import Volume
from volproc.storage.manifest import Manifest, Recipe
from volproc.storage.meta import Meta
from volproc.storage.options import Storage
from volproc.storage.reader import Reader
from volproc.storage.zarr_n5.image_output import ImageOutput

if TYPE_CHECKING:
    from volproc.graph.stage import Stage


class Operation(ABC):
    """Makes one output from its inputs.

    The constructor checks arguments and touches nothing. The run pickles the operation after
    `preflight`; the driver and each worker then call `stages` for themselves, and must agree.
    """

    name: str
    renews = False  # true if nobody asked for the output, so that it is redone when stale and never refused

    def __init__(self, destination: Destination, inputs: Mapping[str, Result | None]) -> None:
        self.destination = destination
        self.inputs = {name: result for name, result in inputs.items() if result is not None}
        self.record: Manifest | None = None  # set by the run
        self.drawn: Recipe = {}  # as the last run described the stages, which its plan keeps
        self.pinned: Recipe = {}  # for a plan that is loaded: those descriptions, while they hold
        destination.check(self.input_paths())

    @abstractmethod
    def stages(self) -> list[Stage]:
        """New stage objects, in order, with distinct names. This reads no voxels.

        Each stage waits for the whole of the one before it, unless it `follows` that one.
        """

    def preflight(self) -> None:
        """On the driver, before anything is written: fetch and check what the workers will need."""
        return None

    def notes(self) -> list[str]:
        """What the plan and the run tell the user beforehand, such as a guess that picked a method."""
        return []

    def restart(self) -> None:
        """On the driver, before finished blocks are redone: take down what was published."""
        return None

    @abstractmethod
    def finish(self, stages: Sequence[Stage]) -> list[str]:
        """On the driver, when all blocks are done: publish the output, and return its findings.

        A kill may make it run twice.
        """

    def settled(self) -> bool:
        """Whether the geometry is final, and no longer an estimate."""
        return all(before.settled() for before in self.upstream())

    def upstream(self) -> Iterator[Operation]:
        return (result.operation for result in self.inputs.values() if result.operation is not None)

    def input_paths(self) -> list[str]:
        return [store for result in self.inputs.values() for store in result.stores()]

    def recipe(self, stages: Sequence[Stage]) -> Recipe:
        recipe = {
            stage.name: describe(stage.full_recipe(), self, self.pinned.get(stage.name)) for stage in stages
        }
        return {"output": self.destination.layout, **recipe}

    def made(self) -> dict[str, Any]:
        """The identity of the output."""
        record = self.record or self.destination.read_manifest()
        return record.identity() if record else {"id": None}

    def finished(self) -> bool:
        """Whether the complete output is there. During a run, it must be that run's."""
        stored = self.destination.read_manifest()
        return stored is not None and stored.complete and stored.identity() == self.made()

    def require_finished(self) -> None:
        path, stored = self.destination.path, self.destination.read_manifest()
        if stored is None:
            raise InputError(f"{path} has not been computed yet: pass it to vp.run first")
        stored.require_complete(path)
        if self.record is None or self.record.identity() != stored.identity():
            changes = differences(stored.recipe or {}, self.recipe(self.stages()))
            if changes:
                raise StaleOutput(f"{path} was made by another recipe: {'; '.join(changes)}")
            self.record = stored


class VolumeOperation(Operation):
    """An operation that writes a volume. It is the origin of the `Volume` that it returns."""

    def __init__(
        self, out: str | os.PathLike[str], storage: Storage | None, inputs: Mapping[str, Result | None]
    ) -> None:
        self.output = ImageOutput(out, storage)
        super().__init__(VolumeDestination(self.output), inputs)

    @abstractmethod
    def levels(self) -> list[Meta]:
        """The levels that the stages write, each with the chunks that `ImageOutput.fit` gave it."""

    def result(self) -> Volume:
        """The lazy volume. Planning once here finds what is wrong with the arguments."""
        self.levels()
        self.stages()
        return Volume(self)

    def restart(self) -> None:
        self.output.unpublish()

    def finish(self, stages: Sequence[Stage]) -> list[str]:
        self.output.publish(self.levels())
        return []

    @property
    def path(self) -> str:
        return self.output.path

    @property
    def operation(self) -> Operation:
        return self

    def open(self, level: int) -> Reader:
        return self.output.open_level(level, self.levels()[level])

    def identity(self, level: int) -> dict[str, Any]:
        return self.made() | {"level": level}


def grid_for(source: Volume, output: ImageOutput, block: Any, halo: tuple[int, ...] | None = None) -> Grid:
    """Blocks over `source`: the user's `block`, or a default that suits both ends."""
    meta = source.meta
    if block is None:
        return Grid.over(meta, default_block(meta, halo, output.step(meta)))
    return Grid.over(meta, checks.per_axis("block", block, meta.spatial_axes, source, minimum=1))
