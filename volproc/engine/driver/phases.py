"""Which stages run together next, and which of them are linked block to block."""

from __future__ import annotations

from collections.abc import Mapping

from volproc.engine.driver.output_run import Target, Task
from volproc.graph.operation import Operation
from volproc.graph.result import Result
from volproc.graph.volume import Volume

Phase = dict[Task, list[Task]]  # each task, with those that it is linked to

# daisy spends 1.6 ms on each block of a link with a halo, skipped or not, and 100 times less without.
_LINKED_BLOCKS, _LINKED_SKIPS, _PLAIN = 100_000, 2_000, 100


def next_phase(targets: Mapping[Operation, Target]) -> Phase:
    """Finish the outputs whose blocks are done, and prepare the stages that can start."""
    phase: Phase = {}
    for target in targets.values():
        target.settle()
        for position, task in enumerate(target.tasks):
            if task.finished:
                continue
            links = None if task.given_up else _links(task, target.tasks[:position], targets, phase)
            if links is None:
                break
            task.prepare()
            if not task.finished:
                phase[task] = links
        inputs_done = all(_complete(result, targets) for result in target.operation.inputs.values())
        if inputs_done and not target.record.complete and all(task.finished for task in target.tasks):
            target.finish()
    return phase


def _links(
    task: Task, earlier: list[Task], targets: Mapping[Operation, Target], phase: Phase
) -> list[Task] | None:
    """The running tasks whose blocks `task` reads. None if it has to wait."""
    stage = task.stage
    if earlier and stage.follows is earlier[-1].stage:
        before = earlier[-1:] if not earlier[-1].finished else []
        if not before and not all(other.finished for other in earlier):
            return None
    elif not all(other.finished for other in earlier):
        return None
    else:
        before, inputs = [], list(task.target.operation.inputs.values())
        for result in inputs:
            if _complete(result, targets):
                continue
            # A volume that is listed twice also serves as a mask or the like, which is read in other ways.
            producer = _producer(result, task, targets) if inputs.count(result) == 1 else None
            if producer is None:
                return None
            if not producer.finished and producer not in before:
                before.append(producer)
    return before if all(other in phase and _worth_linking(other, task) for other in before) else None


def _complete(result: Result, targets: Mapping[Operation, Target]) -> bool:
    target = None if result.operation is None else targets.get(result.operation)
    return target is None or target.record.complete


def _producer(result: Result, task: Task, targets: Mapping[Operation, Target]) -> Task | None:
    """The task that writes `result`, if `task` reads only the blocks around its own."""
    if not isinstance(result, Volume) or result.operation is None or not task.stage.in_step(result):
        return None
    for other in reversed(targets[result.operation].tasks):
        if any((v.origin, v.level) == (result.origin, result.level) for v in other.stage.outputs):
            return other
    return None


def _worth_linking(before: Task, task: Task) -> bool:
    grid, halo = task.stage.grid, task.stage.halo
    if before.stage.grid != grid or any(
        h > b < n for h, b, n in zip(halo, grid.block, grid.shape, strict=True)
    ):
        return False
    scale = 1 if any(halo) else _PLAIN
    skips = grid.count - (before.total - before.done)
    return grid.count <= scale * _LINKED_BLOCKS and skips <= scale * _LINKED_SKIPS
