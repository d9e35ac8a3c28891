"""The rules by which fragments are merged: the edges between them, and the solver of that graph."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from numpy.typing import DTypeLike, NDArray

from volproc import checks
from volproc.algorithms.segmentation.agglomeration import Adjacencies, agglomerate
from volproc.algorithms.segmentation.fragments import Columns, adjacencies
from volproc.errors import InputError
from volproc.ops.segment.slabs import opposite

if TYPE_CHECKING:
    from volproc.graph.block import Block
    from volproc.ops.segment.fragment_store import FragmentStore

DEFAULT_MIN_IOU = 0.25
_MAX_OVERLAP_WIDTH = 4


@dataclass(frozen=True)
class MergeRules:
    """How the fragments of all blocks are joined into objects. `Model.merge_rules` returns a model's rules.

    By these rules, two fragments have an edge if they overlap on the slab that both of their blocks have
    labelled, and an object is a connected component of the edges that pass `merge`. To merge in another way,
    subclass this class. Override `edges` and `solve`, and their recipes and `detail` to match.

    Attributes
    ----------
    overlap_width
        How far to each side of a face the labels of two neighbours are compared: from 1 voxel up to the halo.
    merge, min_iou
        As in `segment`, whose arguments replace them.
    min_size
        Merged objects of fewer voxels are dropped. The argument of `segment` can only raise it.
    exact
        True if a block never joins voxels that the whole volume keeps apart, up to `overlap_width` beyond its
        faces. Every overlap is then a perfect match.
    joins_by_faces
        True for a plain threshold whose objects are connected only by shared faces. The halo is then not
        read, but filled with copies of the block's outer voxels.
    """

    overlap_width: tuple[int, ...]
    merge: str = "best"
    min_iou: float = DEFAULT_MIN_IOU
    min_size: int = 0
    exact: bool = False
    joins_by_faces: bool = False

    # False in a subclass whose `edges` reads blocks that are not neighbours, and so has to wait for all.
    reads_only_neighbours: ClassVar[bool] = True
    # False in a subclass that has no use for `merge` and `min_iou`, and joins objects of any size.
    compares_overlaps: ClassVar[bool] = True

    def edges(self, store: FragmentStore, block: Block) -> list[Columns]:
        """Return tables of the edges from a block's fragments. Each edge is to be found by one block only.

        All tables have the same columns, which hold numbers or flags. Column "a" has a fragment of this
        block, "b" a fragment of another, and "block" the index of that other block. All other columns are
        passed on to `solve`; here they are those that `adjacencies` explains.
        """
        tables = []
        for direction, other in store.later_neighbours(block.index):
            own_slab = store.read_slab(block.index, direction)
            other_slab = store.read_slab(other, opposite(direction))
            face = None if self.exact else store.face_in_slab(block.index, direction)
            table = adjacencies(own_slab, other_slab, face)
            tables.append(table | {"block": np.full(len(table["a"]), other)})
        return tables

    def solve(
        self, fragments: Columns, edges: Iterable[Columns]
    ) -> tuple[NDArray[np.uint32], NDArray[np.int64]]:
        """Return the object id of each fragment, or 0 for none, and the number of voxels of each object.

        `fragments` has a row for each fragment of each block. Its columns are "size" (the voxels within the
        block), "seen" (those within block and halo), and "first" (the raveled index of the first voxel).
        Objects count from 1 in the order of their first voxels.

        `edges` comes in batches, so that a solver can keep only what it needs. In each batch, "a" and "b" are
        row numbers of `fragments`.
        """
        batches = (self._decide_joins(batch) for batch in edges)
        columns = concatenate(batches, {"a": np.int32, "b": np.int32, "overlap": np.uint8, "joins": bool})
        # With `seen`, a sliver that two blocks disagree about joins the object that it overlaps most.
        seen = fragments["seen"] if self._blocks_may_disagree else None
        return agglomerate(
            fragments["size"], fragments["first"], Adjacencies(**columns), seen=seen, min_size=self.min_size
        )

    def edges_recipe(self) -> dict[str, Any]:
        """Return the settings that decide `edges`, besides those that decided the fragments."""
        return {}

    def solve_recipe(self) -> dict[str, Any]:
        """Return the settings that decide `solve`. They can change without the model running again."""
        return {"merge": self.merge, "min_iou": self.min_iou, "min_size": self.min_size}

    def detail(self) -> str:
        """Return a few words on the rules, for the plan."""
        return f"best match, IoU > {self.min_iou}" if self._blocks_may_disagree else "any shared voxel"

    @property
    def joins_any_overlap(self) -> bool:
        """Whether one shared voxel at the face joins two fragments. Otherwise they must be best matches."""
        return self.merge == "any"

    @property
    def _blocks_may_disagree(self) -> bool:
        """Whether an overlap can be an accident of two blocks that drew an object's outline differently."""
        return not self.joins_any_overlap and not self.exact

    def _decide_joins(self, edges: Columns) -> Columns:
        """Return the edges with the column `joins`: whether the two fragments are one object."""
        if self.joins_any_overlap:
            return edges | {"joins": edges["touch"]}
        iou = edges["overlap"] / edges["union"]
        return edges | {"joins": edges["match"] & (iou > self.min_iou)}


def default_overlap_width(halo: tuple[int, ...]) -> tuple[int, ...]:
    """Return half the halo, and at most a few voxels.

    On a single voxel, the tips of two touching cells can pass for one object. In the outer half of a halo,
    the model lacks context.
    """
    return tuple(min(math.ceil(width / 2), _MAX_OVERLAP_WIDTH) for width in halo)


def check_merge_options(rules: MergeRules, merge: Any, min_iou: Any, min_size: Any) -> dict[str, Any]:
    """Check the arguments of `segment`, and return the fields of the model's `rules` that they replace."""
    if not 0 <= checks.real("min_iou", min_iou) <= 1:
        raise InputError(f"min_iou must be from 0 to 1, not {min_iou}")
    if not rules.compares_overlaps and (merge is not None or min_iou != DEFAULT_MIN_IOU):
        raise InputError(
            f"merge= and min_iou= have no effect with this model, which merges by {rules.detail()}"
        )
    return {
        "merge": rules.merge if merge is None else checks.one_of("merge", merge, ("best", "any")),
        "min_iou": float(min_iou),
        "min_size": max(checks.whole("min_size", min_size), rules.min_size),
    }


def concatenate(batches: Iterable[Columns], dtypes: Mapping[str, DTypeLike]) -> Columns:
    """Return one table with the columns that `dtypes` names. Each has at least that type, even if empty."""
    parts = {name: [np.empty(0, dtype)] for name, dtype in dtypes.items()}
    for batch in batches:
        for name in dtypes:
            parts[name].append(batch[name])
    # Popping frees each column's parts before the next column is joined.
    return {name: np.concatenate(parts.pop(name)) for name in dtypes}
