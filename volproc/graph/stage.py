"""Stages: one pass over a grid of blocks."""

from __future__ import annotations

import math
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from volproc import checks
from volproc.errors import InputError, VolprocError
from volproc.graph.block import Block
from volproc.graph.grid import Grid
from volproc.graph.operation import grid_for
from volproc.graph.volume import Volume, open
from volproc.ledger import BlockRecord, Ledger
from volproc.ops.custom import Draft, StageOperation, Writable
from volproc.storage.fs.atomic import file_digest
from volproc.storage.reader import Reader

BlockFunction = Callable[[Block], BlockRecord | None]
RESOURCES = ("cpu", "gpu")


@dataclass
class Binding:
    """A stage's place in one run."""

    key: str  # of its rows in the ledger
    folder: Path
    ledger: Ledger
    grid: Grid | None = None
    readers: dict[Volume, Reader] = field(default_factory=dict)


class Stage(ABC):
    """One pass over a grid of blocks. Subclass it, and write `setup`.

    Parameters
    ----------
    inputs
        The volumes that the block function reads.
    outputs
        The volumes that it writes, each from `Volume.like`. They can feed later operations.
    block, halo
        Spatial voxels. Blocks divide the first output.
    needs
        The class of worker: "cpu" or "gpu".
    name
        The stage's name in progress bars and recipes; by default, that of its class.
    files
        Files, such as weights, whose content belongs in the recipe.
    version
        Stands in the recipe for the class's code and attributes.
    """

    reads_anywhere = False  # true if `Block.read` is given ROIs beyond the block's halo
    follows: Stage | None = None  # the stage before, if a block needs only the blocks that its halo touches
    reads_ahead = True  # whether a GPU worker may read the next block's inputs before it is asked
    reuses_arrays = True  # whether an array may change after `Block.write`, which then has to copy it
    prefers_gpu = False  # true if it should have GPU workers where the run has any
    _binding: Binding | None = None

    def __init__(
        self,
        *,
        inputs: Sequence[Any] = (),
        outputs: Sequence[Volume] = (),
        block: checks.PerAxis | Grid | None = None,
        halo: checks.PerAxis = 0,
        needs: str = "cpu",
        name: str | None = None,
        files: Sequence[str | os.PathLike[str]] = (),
        version: object = None,
    ) -> None:
        if not isinstance(inputs, list | tuple) or not isinstance(outputs, list | tuple):
            raise InputError("the inputs and outputs of a stage are lists of volumes")
        self.inputs = tuple(map(open, inputs))
        self.outputs = tuple(outputs)
        self.needs = checks.one_of("needs", needs, RESOURCES)
        self.name = name or type(self).__name__.lower()
        self._files, self._version = [os.path.abspath(file) for file in files], version
        self._block = block
        if missing := [file for file in self._files if not os.path.isfile(file)]:
            raise InputError(f"{missing[0]} does not exist")
        if isinstance(block, Grid):
            self.halo = checks.per_axis("halo", halo, "." * len(block.shape), self.name)
            return
        if not self.outputs or not all(isinstance(getattr(v, "origin", None), Draft) for v in self.outputs):
            raise InputError(f"stage {self.name} needs at least one output, each made with Volume.like")
        template = _draft(self.outputs[0]).template
        self.halo = checks.per_axis("halo", halo, template.meta.spatial_axes, template)
        StageOperation(self, [_draft(volume) for volume in self.outputs])

    @abstractmethod
    def setup(self) -> Iterator[BlockFunction]:
        """Runs once in each worker: load what is needed, yield the block function, then clean up.

        The block function takes a `Block`. It may return a small dict of arrays and JSON values,
        which the ledger stores as the block's record.
        """

    def recipe(self) -> dict[str, Any]:
        """All that decides the result besides the inputs and the grid: by default, code and attributes."""
        if self._version is not None:
            return {"version": self._version}
        ours = {"inputs", "outputs", "needs", "name", "halo", "_files", "_version", "_block", "_binding"}
        state = {key: value for key, value in vars(self).items() if key not in ours}
        return {"code": type(self), "attributes": state}

    # What follows is for volproc's own stages, and for the engine.

    @property
    def grid(self) -> Grid:
        if isinstance(self._block, Grid):
            return self._block
        if self._binding is not None and self._binding.grid is not None:
            return self._binding.grid
        draft = _draft(self.outputs[0])
        return grid_for(draft.template, draft.output, self._block, self.halo)

    def prepare(self) -> None:
        """On the driver, once, when the stages that it waits for are done: create the outputs."""
        for volume in self.outputs:
            origin = volume.origin
            assert isinstance(origin, Writable)
            origin.output.create_level(volume.level, volume.meta)

    def wanted(self) -> NDArray[np.bool_] | None:
        """After `prepare`: for each block, whether it has work. None means all; the others stay 0."""
        return None

    def memory(self) -> int:
        """An estimate of the bytes that one block takes while it is computed."""
        grid = self.grid
        read = math.prod(min(b + 2 * h, n) for b, h, n in zip(grid.block, self.halo, grid.shape, strict=True))
        per_voxel = [v.meta.n_channels * v.meta.dtype.itemsize for v in (*self.inputs, *self.outputs)]
        return 3 * read * sum(per_voxel)

    def detail(self) -> str:
        """A few words for the plan, such as the method chosen."""
        return ""

    def full_recipe(self) -> dict[str, Any]:
        recipe: dict[str, Any] = {"block": self.grid.block, "halo": self.halo}
        recipe |= {_numbered("source", i): volume for i, volume in enumerate(self.inputs)}
        recipe |= {_numbered("file", i): file_digest(file) for i, file in enumerate(self._files)}
        for i, volume in enumerate(self.outputs):
            meta, origin = volume.meta, volume.origin
            assert isinstance(origin, Writable)
            stored = {
                "shape": meta.shape,
                "chunks": meta.chunks,
                "shards": meta.shards,
                "labels": meta.labels,
            }
            recipe[_numbered("storage", i)] = stored | {"dtype": meta.dtype, "codec": origin.output.codec}
        return recipe | self.recipe()

    def in_step(self, volume: Volume) -> bool:
        """Whether each block reads only its own read ROI of `volume`, so that it may be linked to it."""
        if self.reads_anywhere or volume not in self.inputs:
            return False
        meta = self.reader(volume).meta if self._binding and volume in self._binding.readers else volume.meta
        return (meta.spatial_shape, meta.n_times) == (self.grid.shape, self.grid.times)

    def bind(self, binding: Binding | None) -> None:
        self._binding = None
        if binding is not None:
            binding.grid = self.grid
        self._binding = binding

    @property
    def binding(self) -> Binding:
        if self._binding is None:
            raise VolprocError(f"stage {self.name} is not running")
        return self._binding

    @property
    def folder(self) -> Path:
        """A folder for the stage's intermediates. It is emptied whenever the stage starts over."""
        return self.binding.folder

    def records(self) -> Iterator[tuple[int, BlockRecord]]:
        """The index and record of each finished block that returned one, in order."""
        return self.binding.ledger.records(self.binding.key)

    def record(self, index: int) -> BlockRecord | None:
        return self.binding.ledger.record(self.binding.key, index)

    def reader(self, volume: Volume) -> Reader:
        """`volume`, opened once for this stage."""
        readers = self.binding.readers
        if volume not in readers:
            # The recipe of a user's stage knows only the volumes that the stage lists.
            if not isinstance(self._block, Grid) and volume not in (*self.inputs, *self.outputs):
                raise VolprocError(f"{volume} is not among the inputs of stage {self.name}")
            readers[volume] = volume.source()
        return readers[volume]


def _draft(volume: Volume) -> Draft:
    assert isinstance(volume.origin, Draft)
    return volume.origin


def _numbered(name: str, position: int) -> str:
    return f"{name} {position + 1}" if position else name
