"""Stages: each is one pass over a grid of blocks, and becomes one daisy task."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from volproc import checks
from volproc.errors import VolprocError
from volproc.graph.grid import Grid
from volproc.graph.origin import OutputOrigin
from volproc.graph.survey import Spans, blocks_touching, store_survey, surveyed
from volproc.graph.volume import Volume
from volproc.ledger import DONE, BlockRecord, Ledger, LedgerUnavailable
from volproc.storage.meta import Meta
from volproc.storage.options import Storage
from volproc.storage.reader import Reader
from volproc.storage.zarr_n5.array_writer import ArrayWriter
from volproc.storage.zarr_n5.image_output import ImageOutput

BlockFunction = Callable[[Any], BlockRecord | None]  # takes a `Block`
RESOURCES = ("cpu", "gpu")  # the classes of worker


class Stage(ABC):
    """One pass of an operation over a grid of blocks. A subclass writes `recipe` and `setup`.

    This is the base of volproc's own stages. Users subclass `vp.Stage`, which `ops.custom` wraps in one
    of these. Each process makes its own stage objects for each run, and binds them to that run.

    Parameters
    ----------
    name
        Stored in recipes and ledgers, so it must not change between releases.
    grid
        The blocks.
    inputs
        The volumes that the block function reads. They are part of the recipe.
    outputs
        The volumes of the operation's outputs that the block function writes.
    intermediates
        By name, the shape and type of each array that the stage writes into its folder for later stages.
        `intermediate` returns them as volumes, which need not be listed among any inputs or outputs.
    intermediate_chunks
        Their chunks, which must divide the block. By default, they are chosen to suit it.
    halo
        The voxels that a block reads beyond its own, along each axis.
    needs
        The class of worker: "cpu" or "gpu".
    """

    # True if a block reads its inputs beyond its halo. The stage then waits until they are finished.
    reads_anywhere = False
    # False if a block makes up its halo, and reads only its own voxels of the inputs.
    reads_halo = True
    # The stage before this one, if a block needs only those of its blocks that the halo touches.
    follows: Stage | None = None
    # Whether a GPU worker may read the inputs of the next block while it computes.
    reads_ahead = True
    # Whether an array may change after it is given to `Block.write`, which then has to copy it.
    reuses_arrays = True
    # True if the stage should get GPU workers when the run has any.
    prefers_gpu = False
    # False where the block function must leave any GPU alone, as in a CPU worker.
    may_use_gpu = True
    # True if one block can keep many cores busy. If there are few blocks, local workers get more threads.
    uses_threads = False
    # True if a block does all its work in a deferred write, as code that stores its own results must.
    computes_while_writing = False
    # True if the next stage goes on with the same work, so that GPU workers should wait for it.
    is_continued = False

    # The image that it reads, if its operation has a stage for each image of a collection.
    image: str | None = None

    # These exist once the stage is bound to a run.
    key: str  # names its rows in the ledger
    folder: Path  # for its intermediates; emptied whenever the stage starts over
    ledger: Ledger

    def __init__(
        self,
        *,
        name: str,
        grid: Grid,
        inputs: Sequence[Volume] = (),
        outputs: Sequence[Volume] = (),
        intermediates: Mapping[str, Meta] | None = None,
        intermediate_chunks: tuple[int, ...] | None = None,
        halo: checks.PerAxis = 0,
        needs: str = "cpu",
    ) -> None:
        self.name = name
        self.grid = grid
        self.inputs = tuple(inputs)
        self.outputs = tuple(outputs)
        self.halo = checks.per_axis("halo", halo, "." * len(grid.shape), name)
        self.needs = checks.one_of("needs", needs, RESOURCES)
        self._intermediate_metas = dict(intermediates or {})
        self._intermediate_storage = Storage(format="zarr", chunks=intermediate_chunks)
        self._intermediates: dict[str, Volume] = {}
        self._readers: dict[Volume, Reader] = {}

    # What a subclass writes or may override.

    @abstractmethod
    def recipe(self) -> dict[str, Any]:
        """Return all that decides the result, besides the inputs, outputs, grid and halo."""

    @abstractmethod
    def setup(self) -> Iterator[BlockFunction]:
        """Once in each worker: load what is needed, yield the block function, and then clean up.

        The block function takes a `Block`. It may return a small dict of arrays and JSON values, which
        the ledger stores as the block's record.
        """

    def prepare(self) -> None:
        """Once on the driver, before the first block: create the outputs and intermediates, empty."""
        for volume in self.written_volumes():
            assert volume.origin.output is not None
            volume.origin.output.create_level(volume.level, volume.meta)

    def wanted(self) -> NDArray[np.bool_] | None:
        """After `prepare`: return for each block whether it has work, or None if all have.

        The other blocks are skipped, and their voxels stay 0. By default, the stage's surveys decide.
        """
        return surveyed(self.folder)

    def sparse_source(self) -> Volume | None:
        """After `prepare`: return a volume in whose zeros a block would write and record nothing, if any.

        The blocks under which that volume has no stored chunk are skipped.
        """
        return None

    def source_spans(self) -> Spans:
        """Return, for each spatial axis, the voxels of `sparse_source` that each block along it reads."""
        return self.grid.spans(self.halo if self.reads_halo else None)

    def memory(self) -> int:
        """Return an estimate of the bytes that one block takes while it is computed."""
        voxels = math.prod(self.grid.shape_with_halo(self.halo))
        metas = [volume.meta for volume in (*self.inputs, *self.outputs)]
        bytes_per_voxel = sum(meta.n_channels * meta.dtype.itemsize for meta in metas)
        return 3 * voxels * bytes_per_voxel

    def disk(self) -> int:
        """Return about how many bytes the stage leaves in the work folder at most, if that can be much."""
        return 0

    def read_ahead(self, block: Any) -> None:
        """Read what the block function will need for a `Block`, while a GPU worker computes another."""
        for volume in self.inputs:
            if self.reads_locally(volume):
                block.prefetch(volume)

    def detail(self) -> str:
        """Return a few words for the printed plan, such as the method that was chosen."""
        return ""

    # What a stage and the stages after it can use during a run.

    def intermediate(self, name: str) -> Volume:
        """Return one of the stage's intermediates, for `Block.write` here and `Block.read` later."""
        return self._intermediates[name]

    def records(self) -> Iterator[tuple[int, BlockRecord]]:
        """Yield the index and record of each block that returned one, in order. All must be finished."""
        self.require_all_rows()
        yield from self.ledger.records(self.key)
        self.require_all_rows()  # the ledger may have been lost while it was read

    def record(self, index: int) -> BlockRecord | None:
        """Return the record of a block that is finished or has no work, or None if it has no record."""
        record = self.ledger.record(self.key, index)
        has_work = self._has_work is None or self._has_work[index]
        if record is None and has_work and not self.ledger.count(self.key, DONE, [index]):
            raise self._lost_rows_error()
        return record

    def reader(self, volume: Volume) -> Reader:
        """Return a reader of `volume`, which is opened once for this stage."""
        if volume not in self._readers:
            self._readers[volume] = volume.reader()
        return self._readers[volume]

    def writer(self, volume: Volume) -> ArrayWriter:
        """Return the writer of one of the stage's outputs or intermediates."""
        writer = self.reader(volume)
        if volume not in self.written_volumes() or not isinstance(writer, ArrayWriter):
            raise VolprocError(f"{volume} is not among the outputs of stage {self.name}")
        return writer

    # What the engine calls.

    @property
    def title(self) -> str:
        """The name without that of an image. The stages of many images that share it are shown as one."""
        return self.name if self.image is None else self.name.removesuffix(f" {self.image}")

    def bind(self, key: str, folder: Path, ledger: Ledger) -> None:
        """Give the stage its place in a run."""
        self.key = key
        self.folder = folder
        self.ledger = ledger
        for name, meta in self._intermediate_metas.items():
            output = ImageOutput(folder / f"{name}.zarr", self._intermediate_storage)
            levels = [output.fit(meta, self.grid.block)]
            self._intermediates[name] = Volume(OutputOrigin(output, partial(list, levels)))

    def survey_source(self) -> None:
        """After `prepare`, if all inputs are finished: leave out the blocks that would read only zeros."""
        source = self.sparse_source() if self.grid.count > 1 else None
        boxes = None if source is None else source.reader().occupied_boxes()
        if boxes is None:
            return
        has_data = blocks_touching(boxes, self.grid.times, self.source_spans())
        if not has_data.all():
            inside_mask = surveyed(self.folder)
            store_survey(self.folder, has_data if inside_mask is None else has_data & inside_mask)

    def written_volumes(self) -> list[Volume]:
        """Return the outputs, and then the intermediates. Ledger rows name them by their position here."""
        return [*self.outputs, *self._intermediates.values()]

    def close_readers(self) -> None:
        self._readers.clear()

    def has_all_rows(self) -> bool:
        """Return whether the ledger holds each block of the stage that has work."""
        total = self.grid.count if self._has_work is None else np.count_nonzero(self._has_work)
        return self.ledger.count(self.key, DONE) >= total

    def require_all_rows(self) -> None:
        """Raise an error if the ledger lacks a block of this finished stage, and so perhaps its record."""
        if not self.has_all_rows():
            raise self._lost_rows_error()

    def full_recipe(self) -> dict[str, Any]:
        """Return `recipe` together with the grid, the inputs, and how the outputs are stored."""
        recipe: dict[str, Any] = {"block": self.grid.block, "halo": self.halo}
        for position, volume in enumerate(self.inputs):
            recipe[numbered_key("source", position)] = volume
        for position, volume in enumerate(self.outputs):
            recipe[numbered_key("storage", position)] = _storage_recipe(volume)
        return recipe | self.recipe()

    def reads_locally(self, volume: Volume) -> bool:
        """Return whether each block reads only its own read ROI of `volume`.

        If so, a block may start as soon as the blocks of `volume` around it are finished.
        """
        if self.reads_anywhere or volume not in self.inputs:
            return False
        # An open reader has the geometry at hand, whereas `volume.meta` plans it again.
        meta = self._readers[volume].meta if volume in self._readers else volume.meta
        return meta.spatial_shape == self.grid.shape and meta.n_times == self.grid.times

    @cached_property
    def _has_work(self) -> NDArray[np.bool_] | None:
        return self.wanted()

    def _lost_rows_error(self) -> LedgerUnavailable:
        return LedgerUnavailable(
            f"the ledger was deleted or replaced during the run: it has lost blocks of stage {self.name}"
        )


def numbered_key(name: str, position: int) -> str:
    """Return the keys "source", "source 2", "source 3" and so on, for positions from 0."""
    return f"{name} {position + 1}" if position else name


def _storage_recipe(volume: Volume) -> dict[str, Any]:
    assert volume.origin.output is not None
    meta = volume.meta
    return {
        "shape": meta.shape,
        "chunks": meta.chunks,
        "shards": meta.shards,
        "labels": meta.labels,
        "dtype": meta.dtype,
        "codec": volume.origin.output.codec,
    }
