"""`vp.from_daisy`, its operation and its stage."""

from __future__ import annotations

import logging
import math
import os
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from volproc.engine import daisy_adapter
from volproc.engine.daisy_tasks.record import RunRecord
from volproc.engine.daisy_tasks.tasks import Level, UserTask, read_tasks
from volproc.errors import InputError, VolprocError
from volproc.graph.block import Block
from volproc.graph.collection import Collection
from volproc.graph.grid import Grid
from volproc.graph.opening import open
from volproc.graph.operation import Operation
from volproc.graph.result import Result
from volproc.graph.stage import BlockFunction, Stage, numbered_key


def from_daisy(
    task: Any, out: str | os.PathLike[str], *, inputs: Sequence[Any] = (), version: object = None
) -> DaisyResult:
    """Run a task that was written for daisy, unchanged, on volproc's workers and with its ledger.

    The process function gets the blocks that `daisy.run_blockwise` would give it, and none starts before
    those that it would wait for there. It stores its own results. volproc never deletes those.

    Parameters
    ----------
    task : daisy.Task, list of them, or daisy.Pipeline
        Its upstream tasks run first. Each process function must take a block. A task that `requires` a
        "gpu" gets GPU workers. The workers, retries and timeout are those of `vp.run`.
    out : path
        A new folder for the record of the run, by which `volproc status` and `volproc resume` find it.
    inputs : list of results or paths
        What the tasks read. Results of other operations are computed first, and if any input changes, this
        result is stale.
    version : object, optional
        Replaces the code of the tasks' functions, and the values that they capture, in the recipe.

    Returns
    -------
    result
        Nothing is computed until it is passed to `vp.run`. `vp.open(path, after=result)` gives an array that
        the tasks fill to later operations.

    Examples
    --------
    >>> import daisy
    >>> import zarr
    >>> import volproc as vp
    >>> array = zarr.create_array("rows.zarr", shape=(4, 2), chunks=(2, 2), dtype="uint8")
    >>> def fill(block):
    ...     array[block.write_roi.to_slices()] = block.write_roi.begin[0] + 1
    >>> rows = daisy.Roi((0, 0), (2, 2))
    >>> task = daisy.Task("fill", daisy.Roi((0, 0), (4, 2)), rows, rows, fill)
    >>> filled = vp.open("rows.zarr", after=vp.from_daisy(task, "fill"))
    >>> table = vp.measure(filled, "rows.csv")
    >>> report = vp.run(table, workers=0, progress=False)
    >>> table.read()["label"].tolist()
    [1, 3]
    """
    if not isinstance(inputs, list | tuple):
        raise InputError(f"inputs must be a list of results or paths, not {inputs!r}")
    results = [result for each in inputs for result in _results_in(each)]
    return DaisyResult(DaisyTasks(read_tasks(task), out, results, version))


def _results_in(given: Any) -> Sequence[Result]:
    if isinstance(given, Collection):
        return list(given.values())
    if isinstance(given, Result):
        return [given]
    return given.outputs if hasattr(given, "outputs") else [open(given)]  # a `vp.Stage` has outputs


class DaisyResult(Result):
    """Stands for whatever the tasks of `vp.from_daisy` store."""

    def __init__(self, operation: Operation) -> None:
        self._operation = operation

    @property
    def path(self) -> str:
        """The folder of the record."""
        return self._operation.path

    @property
    def operation(self) -> Operation:
        return self._operation

    def identity(self) -> dict[str, Any]:
        return self._operation.output_id()

    def __repr__(self) -> str:
        return f"<daisy tasks {self.path}>"


class DaisyTasks(Operation):
    """The operation behind `vp.from_daisy`."""

    name = "from_daisy"

    def __init__(
        self, tasks: list[UserTask], out: str | os.PathLike[str], inputs: Sequence[Result], version: object
    ) -> None:
        named_inputs = {f"input {position}": result for position, result in enumerate(inputs)}
        super().__init__([RunRecord(out, self.name)], named_inputs)
        self.tasks = tasks
        self.version = version

    def notes(self) -> list[str]:
        return [
            f"the check function of task {task.id} may skip blocks that an earlier recipe wrote, even with "
            "overwrite=True"
            for task in self.tasks
            if task.check_function is not None
        ]

    def stages(self) -> list[Stage]:
        inputs = list(self.inputs.values())
        stages: list[Stage] = []
        for task in self.tasks:
            levels = task.levels()
            for number, level in enumerate(levels, 1):
                stage = LevelStage(task, number, level, inputs, self.version)
                stage.is_continued = number < len(levels)
                stages.append(stage)
        return stages


class LevelStage(Stage):
    """Calls a task's functions on the blocks of one of its levels."""

    computes_while_writing = True

    def __init__(
        self, task: UserTask, number: int, level: Level, inputs: Sequence[Result], version: object
    ) -> None:
        self._counts = tuple(map(len, level))
        grid = Grid.items(math.prod(self._counts))
        super().__init__(name=f"{task.id} level {number}", grid=grid, needs=task.needs)
        self._task = task
        self._level = level
        self._results_read = inputs
        self._version = version

    @property
    def title(self) -> str:
        """The levels of a task are shown as one stage."""
        return self._task.id

    def recipe(self) -> dict[str, Any]:
        task = self._task
        recipe: dict[str, Any] = {"block": task.geometry()}
        for position, result in enumerate(self._results_read):
            recipe[numbered_key("source", position)] = result
        if self._version is not None:
            return recipe | {"version": self._version}
        return recipe | {"function": task.process_function, "check": task.check_function}

    def detail(self) -> str:
        return f"write ROI of {tuple(self._task.write_roi.shape)}, fit {self._task.fit}"

    def wanted(self) -> NDArray[np.bool_] | None:
        skip_mask = self._task.skip_mask
        return None if skip_mask is None else ~skip_mask[np.ix_(*self._level)].ravel()

    def setup(self) -> Iterator[BlockFunction]:
        def process(block: Block) -> None:
            # As a deferred write, it never runs in two workers at once, nor in a worker of an earlier run.
            block.defer(partial(self._process, block.index))

        yield process

    def _process(self, index: int) -> None:
        task = self._task
        positions = np.unravel_index(index, self._counts)
        cell = tuple(along[position] for along, position in zip(self._level, positions, strict=True))
        block = task.block(cell)
        if self._is_checked_as_done(block):
            return
        try:
            task.process_function(block)
            if daisy_adapter.is_marked_failed(block):
                raise VolprocError("the process function set its block's status to FAILED")
        except Exception as error:
            error.add_note(f"in block {block.block_id}, with the write ROI {block.write_roi}")
            raise

    def _is_checked_as_done(self, block: Any) -> bool:
        check_function = self._task.check_function
        try:
            return check_function is not None and bool(check_function(block))
        except Exception as error:  # daisy also computes such a block: a check may fail on a missing file
            logging.getLogger("volproc").warning("the check function failed on %s: %r", block, error)
            return False
