"""The stage that joins fragments into objects: one task over all face adjacencies."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from volproc import checks
from volproc.algorithms.segmentation.agglomeration import MAX_FRAGMENTS, Links, agglomerate
from volproc.algorithms.segmentation.fragments import Table
from volproc.errors import InputError, VolprocError
from volproc.graph.block import Block
from volproc.graph.grid import Grid
from volproc.graph.stage import BlockFunction, Stage
from volproc.ledger import BlockRecord
from volproc.ops.segment.predict import Predict
from volproc.ops.segment.segmenter import Segmenter
from volproc.storage.fs.atomic import replacing

_BATCH = 2**18  # rows of the blocks' tables that are worked on at once


@dataclass(frozen=True)
class Merging:
    """The options that can change without the model running again."""

    merge: str = "best"
    min_iou: float = 0.25
    min_size: int = 0

    @classmethod
    def checked(cls, segmenter: Segmenter, merge: Any, min_iou: Any, min_size: Any) -> Merging:
        model = segmenter.model
        if not 0 <= checks.real("min_iou", min_iou) <= 1:
            raise InputError(f"min_iou must be from 0 to 1, not {min_iou}")
        merge = model.merge if merge is None else checks.one_of("merge", merge, ("best", "any"))
        least = model.least_size(segmenter.source.meta.voxel_size)
        return cls(merge, float(min_iou), max(checks.whole("min_size", min_size), least))


class Agglomerate(Stage):
    """Stores the lookup table from fragments to objects, and each object's box and size.

    The table is in block order, so block i's part is `lookup[offsets[i] : offsets[i + 1]]`.
    """

    def __init__(self, predict: Predict, faces: Stage, merging: Merging) -> None:
        super().__init__(name="agglomerate", grid=Grid.items(1))
        self._predict, self._faces, self._merging = predict, faces, merging

    def recipe(self) -> dict[str, Any]:
        return asdict(self._merging)

    def detail(self) -> str:
        if self._merging.merge == "any" or self._predict.exact:
            return "any shared voxel"
        return f"best match, IoU > {self._merging.min_iou}"

    def memory(self) -> int:
        """A guess, since the number of fragments is not known yet: 500 a block, at 80 bytes."""
        return 500 * 80 * self._predict.grid.count

    def setup(self) -> Iterator[BlockFunction]:
        def merge(block: Block) -> BlockRecord:
            offsets, table = self._fragments()
            seen = table["seen"] if self._merging.merge == "best" and not self._predict.exact else None
            lookup, sizes = agglomerate(
                table["size"],
                table["first"],
                self._links(offsets),
                seen=seen,
                min_size=self._merging.min_size,
            )
            lookup[table["size"] == 0] = 0  # so that a block with nothing to write can be told
            cut_off = np.unique(lookup[table["cut"]])
            del table, seen
            boxes = self._boxes(offsets, lookup, len(sizes))
            stored: Table = {"offsets": offsets, "lookup": lookup, "boxes": boxes, "sizes": sizes}
            for name, array in stored.items():
                block.defer(partial(self._save, name, array))
            return {"cut off": np.count_nonzero(cut_off)}

        yield merge

    def boxes(self) -> NDArray[np.int64]:
        """Begin and end of each object, in time and space."""
        return self.load("boxes")

    def cut_off(self) -> int:
        """The number of objects that a block with part of them could not see whole."""
        return (self.record(0) or {})["cut off"]

    def load(self, name: str) -> NDArray[Any]:
        """A stored array, of which only what is used is read."""
        return np.load(self.folder / f"{name}.npy", mmap_mode="r")

    def _save(self, name: str, array: NDArray[Any]) -> None:
        with replacing(self.folder / f"{name}.npy") as file:
            np.save(file, array)

    def _fragments(self) -> tuple[NDArray[np.int64], Table]:
        """Where each block's fragments start, and the table of all, with `first` raveled in the volume."""
        grid = self._predict.grid
        offsets = np.zeros(grid.count + 1, np.int64)
        parts: dict[str, list[NDArray[Any]]] = {"size": [], "seen": [], "first": [], "cut": []}
        for blocks, table in _batches(self._predict, tuple(parts)):
            np.add.at(offsets, blocks + 1, 1)
            begin, end = _bounds(grid, blocks)
            first, rest = np.zeros_like(begin), table["first"].astype(np.int64)
            for axis in reversed(range(len(begin))):
                rest, first[axis] = np.divmod(rest, end[axis] - begin[axis])
            table["first"] = np.ravel_multi_index(tuple(begin + first), (grid.times, *grid.shape))
            for name, column in parts.items():
                column.append(table[name])
            if (count := sum(map(len, parts["size"]))) > MAX_FRAGMENTS:
                raise VolprocError(f"there are over {count:,} fragments, and the limit is {MAX_FRAGMENTS:,}")
        return offsets.cumsum(), _joined(parts, (np.uint8, np.uint8, np.int64, bool))

    def _links(self, offsets: NDArray[np.int64]) -> Links:
        parts: dict[str, list[NDArray[Any]]] = {"a": [], "b": [], "overlap": [], "joins": []}
        for blocks, table in _batches(self._faces, ("block", "a", "b", "overlap", "union", "touch", "match")):
            matches = table["match"] & (table["overlap"] / table["union"] > self._merging.min_iou)
            parts["joins"].append(table["touch"] if self._merging.merge == "any" else matches)
            parts["a"].append((offsets[blocks] + table["a"] - 1).astype(np.int32))
            parts["b"].append((offsets[table["block"]] + table["b"] - 1).astype(np.int32))
            parts["overlap"].append(table["overlap"])
        return Links(**_joined(parts, (np.int32, np.int32, np.uint8, bool)))

    def _boxes(self, offsets: NDArray[np.int64], lookup: NDArray[np.uint32], count: int) -> NDArray[np.int64]:
        """A second pass over the records, since the boxes of all fragments would double the memory."""
        grid = self._predict.grid
        boxes = np.zeros((count + 1, 2, len(grid.counts)), np.int64)
        boxes[:, 0] = np.iinfo(np.int64).max
        for blocks, table in _batches(self._predict, ("box",)):
            ids, begin = lookup[offsets[blocks[0]] :][: len(blocks)], _bounds(grid, blocks)[0]
            for axis, at in enumerate(begin):
                low, high = table["box"][:, :, axis - 1].T if axis else (0, 1)
                np.minimum.at(boxes[:, 0, axis], ids, at + low)
                np.maximum.at(boxes[:, 1, axis], ids, at + high)
        return boxes[1:]


def _batches(stage: Stage, names: tuple[str, ...]) -> Iterator[tuple[NDArray[np.int64], Table]]:
    """The tables in a stage's records, many at a time, with the block of each row."""
    records = stage.records()
    while True:
        batch, rows = [], 0
        for index, record in itertools.islice(records, _BATCH // 64):
            batch.append((index, record))
            if (rows := rows + len(record[names[0]])) >= _BATCH:
                break
        if not batch:
            return
        blocks = np.repeat([index for index, _ in batch], [len(record[names[0]]) for _, record in batch])
        yield blocks, {name: np.concatenate([record[name] for _, record in batch]) for name in names}


def _bounds(grid: Grid, blocks: NDArray[np.int64]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Where blocks begin and end, with a row for time and each spatial axis."""
    size = np.array((1, *grid.block))[:, None]
    begin = np.array(np.unravel_index(blocks, grid.counts)) * size
    return begin, np.minimum(begin + size, np.array((grid.times, *grid.shape))[:, None])


def _joined(parts: dict[str, list[NDArray[Any]]], dtypes: tuple[Any, ...]) -> Table:
    """Whole columns, of at least `dtypes`. Their parts are freed on the way."""
    names = zip(list(parts), dtypes, strict=True)
    return {name: np.concatenate([np.empty(0, dtype), *parts.pop(name)]) for name, dtype in names}
