"""The stage that joins fragments into objects. It has one block, which sees all fragments and edges."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from volproc.algorithms.segmentation.agglomeration import MAX_FRAGMENTS
from volproc.algorithms.segmentation.fragments import Columns
from volproc.errors import VolprocError
from volproc.graph.block import Block
from volproc.graph.grid import Grid
from volproc.graph.stage import BlockFunction, Stage
from volproc.ledger import BlockRecord
from volproc.ops.segment.fragment_store import FragmentStore
from volproc.ops.segment.merging import MergeRules, concatenate
from volproc.storage.fs.atomic import replacing

_BATCH_ROWS = 2**18  # a batch of records ends at this many rows,
_BATCH_RECORDS = 2**12  # or at this many records
_FRAGMENT_COLUMNS = {"size": np.uint8, "seen": np.uint8, "first": np.int64, "cut": np.bool_}
_BYTES_PER_FRAGMENT = 80
_GUESSED_FRAGMENTS_PER_BLOCK = 500  # the true number is not known when the run is planned


class Agglomerate(Stage):
    """Runs `MergeRules.solve`, and stores these arrays for `load`:

    - "lookup" has the object id of each fragment, in the order of the blocks.
    - "offsets" tells the blocks apart: block i has the part `lookup[offsets[i] : offsets[i + 1]]`.
    - "boxes" has the begin and end of each object, along time and the spatial axes.
    - "sizes" has the number of voxels of each object.
    """

    def __init__(self, store: FragmentStore, faces: Stage, rules: MergeRules) -> None:
        super().__init__(name="agglomerate", grid=Grid.items(1))
        self._store = store
        self._faces = faces
        self._rules = rules

    def recipe(self) -> dict[str, Any]:
        return self._rules.solve_recipe()

    def detail(self) -> str:
        return self._rules.detail()

    def memory(self) -> int:
        return _BYTES_PER_FRAGMENT * _GUESSED_FRAGMENTS_PER_BLOCK * self._store.grid.count

    def setup(self) -> Iterator[BlockFunction]:
        yield self._agglomerate

    def load(self, name: str) -> NDArray[Any]:
        """Return a stored array. It is mapped into memory, so only the part that is used gets read."""
        return np.load(self.folder / f"{name}.npy", mmap_mode="r")

    def count_cut_off(self) -> int:
        """Return the number of objects that reach past the halo of a block that holds part of them."""
        record = self.record(0)
        assert record is not None
        return record["cut off"]

    def _agglomerate(self, block: Block) -> BlockRecord:
        offsets, fragments = self._read_fragments()
        lookup, sizes = self._rules.solve(fragments, self._read_edges(offsets))
        # Fragments that lie only in a halo get no id, so that relabel can skip blocks with nothing to write.
        lookup[fragments["size"] == 0] = 0
        cut_off_ids = np.unique(lookup[fragments["cut"]])
        del fragments  # frees memory for the boxes
        boxes = self._object_boxes(offsets, lookup, len(sizes))
        arrays: Columns = {"offsets": offsets, "lookup": lookup, "boxes": boxes, "sizes": sizes}
        for name, array in arrays.items():
            block.defer(partial(self._save, name, array))
        return {"cut off": np.count_nonzero(cut_off_ids)}

    def _save(self, name: str, array: NDArray[Any]) -> None:
        with replacing(self.folder / f"{name}.npy") as file:
            np.save(file, array)

    def _read_fragments(self) -> tuple[NDArray[np.int64], Columns]:
        """Return the row at which each block's fragments start, and the table of all fragments."""
        grid = self._store.grid
        counts = np.zeros(grid.count + 1, np.int64)  # of block i's fragments, at position i + 1

        def batches() -> Iterator[Columns]:
            total = 0
            for blocks, table in _batched_records(self._store.stage, list(_FRAGMENT_COLUMNS)):
                np.add.at(counts, blocks + 1, 1)
                total += len(blocks)
                if total > MAX_FRAGMENTS:
                    raise VolprocError(
                        f"there are over {total:,} fragments, and the limit is {MAX_FRAGMENTS:,}"
                    )
                yield table | {"first": _raveled_in_volume(grid, blocks, table["first"])}

        fragments = concatenate(batches(), _FRAGMENT_COLUMNS)
        return counts.cumsum(), fragments

    def _read_edges(self, offsets: NDArray[np.int64]) -> Iterator[Columns]:
        """Yield the edges in batches, with `a` and `b` as rows of the table of all fragments."""
        for blocks, table in _batched_records(self._faces):
            other_blocks = table.pop("block")
            table["a"] = (offsets[blocks] + table["a"] - 1).astype(np.int32)
            table["b"] = (offsets[other_blocks] + table["b"] - 1).astype(np.int32)
            yield table

    def _object_boxes(
        self, offsets: NDArray[np.int64], lookup: NDArray[np.uint32], count: int
    ) -> NDArray[np.int64]:
        """Return the box of each object.

        This reads the records again, since holding the boxes of all fragments would double the memory.
        """
        grid = self._store.grid
        boxes = np.zeros((count + 1, 2, len(grid.counts)), np.int64)
        boxes[:, 0] = np.iinfo(np.int64).max
        for blocks, table in _batched_records(self._store.stage, ["box"]):
            first_row = offsets[blocks[0]]
            ids = lookup[first_row : first_row + len(blocks)]
            block_begins, _ = _block_bounds(grid, blocks)
            for axis, block_begin in enumerate(block_begins):
                # Along time, which is axis 0, each fragment is one point long.
                begin, end = (0, 1) if axis == 0 else table["box"][:, :, axis - 1].T
                np.minimum.at(boxes[:, 0, axis], ids, block_begin + begin)
                np.maximum.at(boxes[:, 1, axis], ids, block_begin + end)
        return boxes[1:]


def _batched_records(
    stage: Stage, columns: Sequence[str] | None = None
) -> Iterator[tuple[NDArray[np.int64], Columns]]:
    """Yield the tables in a stage's records, many joined into one, with the block index of each row.

    By default, every entry of a record is taken for a column.
    """
    records = stage.records()
    while True:
        indices, tables, lengths = [], [], []
        rows = 0
        for index, record in itertools.islice(records, _BATCH_RECORDS):
            columns = columns or list(record)
            indices.append(index)
            tables.append(record)
            lengths.append(len(record[columns[0]]))
            rows += lengths[-1]
            if rows >= _BATCH_ROWS:
                break
        if not tables or not columns:
            return
        joined = {name: np.concatenate([table[name] for table in tables]) for name in columns}
        yield np.repeat(indices, lengths), joined


def _block_bounds(grid: Grid, blocks: NDArray[np.int64]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Return where the given blocks begin and end. Both arrays have a row for time and each spatial axis."""
    block_shape = np.array((1, *grid.block))[:, None]
    volume_shape = np.array((grid.times, *grid.shape))[:, None]
    begin = np.array(np.unravel_index(blocks, grid.counts)) * block_shape
    return begin, np.minimum(begin + block_shape, volume_shape)


def _raveled_in_volume(grid: Grid, blocks: NDArray[np.int64], in_block: NDArray[Any]) -> NDArray[np.int64]:
    """Turn raveled indices of voxels within their blocks into raveled indices within the whole volume."""
    begin, end = _block_bounds(grid, blocks)
    position = np.zeros_like(begin)
    remainder = in_block.astype(np.int64)
    for axis in reversed(range(len(begin))):
        remainder, position[axis] = np.divmod(remainder, end[axis] - begin[axis])
    return np.ravel_multi_index(tuple(begin + position), (grid.times, *grid.shape))
