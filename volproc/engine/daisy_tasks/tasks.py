"""What volproc keeps of a `daisy.Task`, and where its blocks lie."""

from __future__ import annotations

import graphlib
import inspect
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from funlib.geometry import Coordinate, Roi
from numpy.typing import NDArray

from volproc.engine import daisy_adapter
from volproc.errors import InputError

Level = tuple[range, ...]  # the positions of its blocks along each axis of the task's grid

_HOW_TO_CHANGE = (
    "volproc starts the workers itself: make the body of the worker's `with client.acquire_block() as block` "
    "a function of `block`, give that as process_function, and give vp.run workers=, such as vp.Slurm(8)"
)


@dataclass(frozen=True, eq=False)
class UserTask:
    """The attributes of a `daisy.Task` that decide its result. The ROIs are in the task's own units."""

    id: str
    total_roi: Roi
    read_roi: Roi
    write_roi: Roi
    fit: str
    read_write_conflict: bool
    counts: tuple[int, ...]  # of blocks along each axis
    skip_mask: NDArray[np.bool_] | None  # in the shape of `counts`
    process_function: Callable[[Any], object]
    check_function: Callable[[Any], object] | None
    needs: str

    def levels(self) -> list[Level]:
        """Return the levels in daisy's order. Within a level, no block writes what another reads."""
        strides = [1] * len(self.counts)
        if self.read_write_conflict:
            before = self.write_roi.begin - self.read_roi.begin
            after = self.read_roi.end - self.write_roi.end
            context = np.maximum(before, after).clip(min=0)
            strides = [1 + math.ceil(share) for share in context / self.write_roi.shape]
        along_axes = [
            [range(first, count, stride) for first in reversed(range(min(stride, count)))]
            for stride, count in zip(strides, self.counts, strict=True)
        ]
        return list(itertools.product(*along_axes))

    def block(self, cell: tuple[int, ...]) -> Any:
        """Return the `daisy.Block` at a position in the task's grid."""
        shift = self.total_roi.begin - self.read_roi.begin + Coordinate(cell) * self.write_roi.shape
        read = self.read_roi + shift
        write = self.write_roi + shift
        return daisy_adapter.user_block(self.id, self.total_roi, read, write, shrink=self.fit == "shrink")

    def geometry(self) -> dict[str, Any]:
        """Return all that decides which blocks there are, and their order."""
        rois = {"total_roi": self.total_roi, "read_roi": self.read_roi, "write_roi": self.write_roi}
        described = {name: [list(roi.begin), list(roi.shape)] for name, roi in rois.items()}
        options = {"fit": self.fit, "read_write_conflict": self.read_write_conflict}
        return described | options | {"skip_mask": self.skip_mask}


def read_tasks(given: Any) -> list[UserTask]:
    """Return the `given` tasks with those upstream of them, each after all that it waits for."""
    try:
        tasks, edges = daisy_adapter.user_pipeline(given)
    except TypeError:
        raise InputError(
            f"from_daisy takes a daisy.Task, a list of them or a Pipeline, not {given!r}"
        ) from None
    ids = [task.task_id for task in tasks]
    if not ids:
        raise InputError("from_daisy needs at least one task")
    by_id = dict(zip(ids, tasks, strict=True))
    if len(by_id) < len(ids):
        raise InputError(f"two tasks have the id {max(ids, key=ids.count)!r}; give each its own")
    order: graphlib.TopologicalSorter[str] = graphlib.TopologicalSorter(dict.fromkeys(ids, ()))
    for earlier, later in edges:
        order.add(later.task_id, earlier.task_id)
    try:
        return [_read_task(by_id[task_id]) for task_id in order.static_order()]
    except graphlib.CycleError as error:
        raise InputError(f"the tasks wait for each other in a circle: {' -> '.join(error.args[1])}") from None


def _read_task(task: Any) -> UserTask:
    name = f"task {task.task_id!r}"
    if not daisy_adapter.takes_block(task.process_function):
        raise InputError(
            f"the process function of {name} takes no block, so it spawns workers. {_HOW_TO_CHANGE}"
        )
    try:
        inspect.signature(task.process_function).bind(None)
    except TypeError as error:
        raise InputError(f"the process function of {name} cannot be called with a block: {error}") from None
    if task.fit == "shrink" and not task.read_roi.contains(task.write_roi):
        raise InputError(
            f"the blocks of {name} cannot shrink, since its read ROI does not hold its write ROI"
        )
    counts = tuple(task.block_grid_shape)
    if min(counts) < 1:
        raise InputError(
            f"{name} has no block: with fit={task.fit!r}, its read ROI {task.read_roi} "
            f"does not fit its total ROI {task.total_roi}"
        )
    return UserTask(
        id=task.task_id,
        total_roi=task.total_roi,
        read_roi=task.read_roi,
        write_roi=task.write_roi,
        fit=task.fit,
        read_write_conflict=task.read_write_conflict,
        counts=counts,
        skip_mask=None if task.skip_mask is None else np.array(task.skip_mask, bool).reshape(counts),
        process_function=task.process_function,
        check_function=task.check_function,
        needs="gpu" if task.requires.get("gpu") else "cpu",
    )
