"""The stages that follow flows, and the rules that join their fragments."""

from __future__ import annotations

import itertools
import math
from abc import abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from volproc.algorithms.boxes import box_of, box_within, intersection, shape_of
from volproc.algorithms.flows.following import BYTES_PER_VOXEL, Follower, MaskOptions, Objects
from volproc.algorithms.labels import Runs
from volproc.algorithms.segmentation.fragments import Columns, compact
from volproc.graph.block import Block
from volproc.graph.grid import Grid
from volproc.graph.stage import BlockFunction, Stage
from volproc.ledger import BlockRecord
from volproc.ops.segment.flows.job import FlowReader, in_3d
from volproc.ops.segment.fragment_store import FragmentStore
from volproc.ops.segment.merging import MergeRules
from volproc.ops.segment.models.patch import Patch
from volproc.ops.segment.segmenter import Segmenter
from volproc.storage.fs.atomic import replacing

NAME = "follow"
_EXTENTS_FILE = "extents.npy"
_COMPILER_BYTES = 150 * 2**20  # that numba takes


@dataclass(frozen=True)
class Following:
    """How the flows of a volume are followed. `shape` and `halo` have the volume's own spatial axes."""

    shape: tuple[int, ...]
    halo: tuple[int, ...]
    options: MaskOptions

    def follower(self, read: FlowReader, time: int) -> Follower:
        return Follower(partial(read, time), (1, *self.shape)[-3:], (0, *self.halo)[-3:], self.options)

    def label(self, read: FlowReader, extents: NDArray[np.int64] | None, patch: Patch) -> NDArray[np.uint32]:
        """Return the labels of a patch, as a model does. In its core they are those of a run.

        `extents` is what `stored_extents` returns.
        """
        crop = in_3d(patch.crop)
        core = tuple(
            slice(origin.start + part.start, origin.start + part.stop)
            for origin, part in zip(patch.crop, patch.core_box(), strict=True)
        )
        longest = None if extents is None else extents[patch.time]
        objects = self.follower(read, patch.time).find_objects(in_3d(core), longest)
        common = intersection(crop, objects.window)
        labels = np.zeros(shape_of(crop), np.uint32)
        labels[box_within(common, crop)] = objects.labels[box_within(common, objects.window)]
        return labels.reshape(patch.shape)


class _FollowingStage(Stage):
    """Base of the stages that follow the flows around each block. They skip blocks outside the mask.

    `open_flows` returns a reader of the flows. `flows_recipe` decides them, unless an earlier stage does.
    """

    stage_name: str
    reads_anywhere = True

    def __init__(
        self,
        segmenter: Segmenter,
        grid: Grid,
        following: Following,
        open_flows: Callable[[], FlowReader],
        flows_recipe: dict[str, Any],
    ) -> None:
        super().__init__(name=self.stage_name, grid=grid, halo=following.halo)
        self._following = following
        self._open_flows = open_flows
        self._flows_recipe = flows_recipe
        self._mask = segmenter.open_mask()

    def recipe(self) -> dict[str, Any]:
        return self._flows_recipe | asdict(self._following.options)

    def memory(self) -> int:
        usual_window = self.grid.shape_with_halo(tuple(width * 3 // 2 for width in self.halo))
        return _COMPILER_BYTES + BYTES_PER_VOXEL * math.prod(usual_window)

    def prepare(self) -> None:
        if self._mask:
            self._mask.survey(self.grid, self.folder)

    def setup(self) -> Iterator[BlockFunction]:
        read = self._open_flows()

        def follow(block: Block) -> BlockRecord | None:
            inside = None
            if self._mask:
                inside = self._mask.read(block.time, block.write_roi)
                if not inside.any():
                    return None
            return self._compute(block, self._following.follower(read, block.time), inside)

        yield follow

    @abstractmethod
    def _compute(
        self, block: Block, follower: Follower, inside: NDArray[np.bool_] | None
    ) -> BlockRecord | None:
        """Return the record of a block. `inside` is the mask in its core."""


class Extents(_FollowingStage):
    """Finds the longest object in each plane, which Cellpose 4 needs before it can check any object there."""

    stage_name = "extents"

    def detail(self) -> str:
        return "the longest object of each plane"

    def longest(self) -> NDArray[np.int64]:
        """Return the longest extent for each time point and plane of the volume."""
        depth = (1, *self.grid.shape)[-3]
        longest = np.zeros((self.grid.times, depth), np.int64)
        for index, record in self.records():
            planes = in_3d(box_of(self.grid.roi(index)))[0]
            so_far = longest[self.grid.cell(index)[0], planes]
            np.maximum(so_far, record["longest"], out=so_far)
        return longest

    def _compute(self, block: Block, follower: Follower, inside: NDArray[np.bool_] | None) -> BlockRecord:
        return {"longest": follower.longest_extents(in_3d(box_of(block.write_roi)), inside)}


class Follow(_FollowingStage):
    """Finds the objects of each block, and puts their fragments into `store`.

    A block's record also has the `seeds` of its fragments, their `owners` among the fragments, and the box
    that the objects `reach`. Its fragments count as `cut` if their paths lead further than it could read.
    """

    stage_name = NAME

    def __init__(self, *arguments: Any, extents: Extents | None) -> None:
        super().__init__(*arguments)
        self._extents = extents
        no_overlap = (0,) * len(self.halo)
        self.store = FragmentStore(self, no_overlap, no_overlap)

    def detail(self) -> str:
        return f"cellprob > {self._following.options.cellprob_threshold:g}"

    def prepare(self) -> None:
        super().prepare()
        if self._extents is not None:
            with replacing(self.folder / _EXTENTS_FILE) as file:
                np.save(file, self._extents.longest())

    def _compute(
        self, block: Block, follower: Follower, inside: NDArray[np.bool_] | None
    ) -> BlockRecord | None:
        core = in_3d(box_of(block.write_roi))
        longest = None if self._extents is None else stored_extents(self.folder)[block.time]
        objects = follower.find_objects(core, longest)
        labels = objects.labels[box_within(core, objects.window)].reshape(block.write_roi.shape)
        # An object that the mask hides in this block may still link two others, so it remains a fragment.
        runs = Runs.of(labels)
        ids = np.unique(runs.labels)
        if not len(ids):
            return None
        visible = runs if inside is None else Runs.of(labels * inside)
        is_here = np.isin(objects.owners, ids)
        return self.store.write_without_slabs(block, visible.renumbered(ids), len(ids)) | {
            "cut": np.full(len(ids), not objects.is_certain),
            "seeds": objects.seeds[is_here],
            "owners": compact(np.searchsorted(ids, objects.owners[is_here]) + 1),
            "reach": _reach(objects, ids)[:, -labels.ndim :],
        }


def stored_extents(folder: Path) -> NDArray[np.int64]:
    """Return what `Extents.longest` found, from the folder of the stage `Follow`."""
    return np.load(folder / _EXTENTS_FILE, mmap_mode="r")


def _reach(objects: Objects, ids: NDArray[Any]) -> NDArray[np.int64]:
    """Return the begin and end of the box in the volume that holds these objects."""
    boxes = Runs.of(objects.labels).renumbered(ids).boxes(len(ids))[1:]
    in_window = np.array([boxes[:, 0].min(axis=0), boxes[:, 1].max(axis=0)])
    return in_window + [part.start for part in objects.window]


@dataclass(frozen=True)
class SeedRules(MergeRules):
    """Fragments belong together if they have a seed in common, even if they do not touch."""

    exact: bool = True
    reads_only_neighbours = False

    def edges(self, store: FragmentStore, block: Block) -> list[Columns]:
        own = store.stage.record(block.index)
        if own is None:
            return []
        grid = store.grid
        begin, end = own["reach"]
        cells = map(range, begin // grid.block, (end - 1) // grid.block + 1)
        tables = []
        for cell in itertools.product(*cells):
            index = grid.index((block.time, *cell))
            other = store.stage.record(index) if index > block.index else None
            if other is not None:
                _, here, there = np.intersect1d(own["seeds"], other["seeds"], True, return_indices=True)
                a, b = np.unique(np.array([own["owners"][here], other["owners"][there]], np.int64), axis=1)
                tables.append({"a": a, "b": b, "block": np.full(len(a), index)})
        return tables

    def solve_recipe(self) -> dict[str, Any]:
        return {"min_size": self.min_size}

    def detail(self) -> str:
        return "the same seed"

    def _decide_joins(self, edges: Columns) -> Columns:
        every = np.ones(len(edges["a"]), bool)
        return edges | {"overlap": every, "joins": every}
