"""`plan`: what a run would do."""

from __future__ import annotations

import os
from dataclasses import dataclass
from typing import Any

from volproc.engine.planning.dag import check_distinct_outputs, ordered
from volproc.engine.planning.remaining import disk_warnings, unfinished_stages
from volproc.engine.planning.replacing import check_replacements, deleted_paths, notes_on_kept, output_paths
from volproc.engine.planning.resources import WORKER_MEMORY
from volproc.engine.planning.resume import Decision, Policy, decide
from volproc.engine.workfolder import ledgers
from volproc.graph import run_state
from volproc.ledger import DONE
from volproc.memory import format_bytes
from volproc.text import aligned


@dataclass(frozen=True)
class PlannedStage:
    """One stage of a `Plan`."""

    output: str  # the path of the output that the stage belongs to
    name: str
    blocks: int  # a mask may leave out some of them
    done: int  # the blocks that earlier runs finished
    block: tuple[int, ...]
    halo: tuple[int, ...]
    overhead: float  # the voxels that are read for each voxel that is written
    memory: int  # an estimate for each worker, in bytes
    needs: str  # the class of worker
    detail: str  # such as the method that was chosen
    disk: int  # the most bytes that it leaves in the work folder, or 0 if they are few


@dataclass(frozen=True)
class Plan:
    """The stages of a run. Print it to see them as a table."""

    stages: list[PlannedStage]
    text: str

    def __str__(self) -> str:
        return self.text

    __repr__ = __str__


def plan(
    *results: Any,
    db: str | None = None,
    on_change: str = "refuse",
    overwrite: bool = False,
    workdir: str | os.PathLike[str] | None = None,
) -> Plan:
    """Describe what `run` would do with the same arguments, without writing anything.

    It raises the errors with which `run` would refuse the outputs.

    Parameters
    ----------
    *results : Volume, Table, Layout, Stage, or lists of them
        What operations such as `vp.segment` returned.
    db : str, optional
        The database that holds the progress, as for `run`.
    on_change : {"refuse", "redo", "keep"}
        What to do with an output that was made by another recipe, as for `run`.
    overwrite : bool
        Whether `results` would be replaced.
    workdir : path, optional
        Where the work folders are, if not beside the outputs.

    Returns
    -------
    Plan
        Print it for a table. Its `stages` have the same figures as attributes.

    Examples
    --------
    >>> import numpy as np
    >>> import volproc as vp
    >>> inverted = vp.map_blocks(np.zeros((64, 64), "uint8"), "inverted.ome.zarr", fn=np.invert, block=16)
    >>> stage = vp.plan(inverted).stages[0]
    >>> stage.name, stage.blocks, stage.done
    ('map', 16, 0)
    """
    policy = Policy.checked(results, db, on_change, overwrite, workdir)
    operations = ordered(policy.named)
    check_distinct_outputs(operations)
    all_stages = []
    lines = []
    with run_state.activate(run_state.for_new_run()):
        decisions = [decide(operation, policy) for operation in operations]
        check_replacements(decisions)
        for decision in decisions:
            operation = decision.operation
            stages = _planned_stages(decision, policy)
            all_stages += stages
            lines.append(f"{operation.name} -> {operation.path} ({_state(decision)})")
            lines += [f"  {line}" for line in _table(stages) + _notes(decision, decisions)]
        lines += disk_warnings(decisions, unfinished_stages(decisions, policy.db))
    return Plan(all_stages, "\n".join(lines))


def _planned_stages(decision: Decision, policy: Policy) -> list[PlannedStage]:
    done = _finished_blocks(decision, policy)
    return [
        PlannedStage(
            output=decision.operation.path,
            name=stage.name,
            blocks=stage.grid.count,
            done=done.get(stage.name, 0),
            block=stage.grid.block,
            halo=stage.halo,
            overhead=stage.grid.overhead(stage.halo) if stage.inputs else 1.0,
            memory=WORKER_MEMORY + stage.memory(),
            needs="gpu if any" if stage.prefers_gpu and stage.needs == "cpu" else stage.needs,
            detail=stage.detail(),
            disk=stage.disk(),
        )
        for stage in decision.stages
    ]


def _finished_blocks(decision: Decision, policy: Policy) -> dict[str, int]:
    """Return the number of blocks that the run would keep, by the name of each stage that has any."""
    manifest = decision.manifest
    if manifest.complete:
        return {stage.name: stage.grid.count for stage in decision.stages}
    if not decision.resumes:
        return {}
    with ledgers.stored_ledger(decision.folder, manifest.ledger_id, policy.db) as ledger:
        if ledger is None:
            return {}
        return {stage.name: ledger.count(manifest.stage_key(stage.name), DONE) for stage in decision.stages}


def _state(decision: Decision) -> str:
    if decision.manifest.complete:
        return "finished"
    if decision.stored is None and not decision.deletes:
        return "new"
    return "to be resumed" if decision.resumes else "to be replaced"


def _notes(decision: Decision, decisions: list[Decision]) -> list[str]:
    notes = decision.notes + notes_on_kept(decision, output_paths(decisions) if decision.replaces else set())
    notes += [f"deletes: {path}" for path in deleted_paths(decision)]
    notes += [f"changed: {change}" for change in decision.changes]
    notes += decision.operation.notes()
    for stage in decision.stages:
        if stage.disk():
            size = format_bytes(stage.disk())
            notes.append(f"disk: stage {stage.name} keeps up to {size} in {decision.folder.path}")
    if decision.manifest.recipe is None:
        notes.append("the number of blocks is an estimate until the layout is computed")
    return notes


def _table(stages: list[PlannedStage]) -> list[str]:
    rows = [["stage", "blocks", "done", "block", "halo", "halo overhead", "memory per worker", "worker", ""]]
    for stage in stages:
        covers_a_volume = len(stage.block) > 1  # other stages go through a list, such as pairs of tiles
        row = [
            stage.name,
            f"{stage.blocks:,}",
            f"{stage.done:,}",
            ",".join(map(str, stage.block)) if covers_a_volume else "-",
            ",".join(map(str, stage.halo)) if any(stage.halo) else "-",
            f"{stage.overhead:.2f}x" if stage.overhead > 1 else "-",
            format_bytes(stage.memory),
            stage.needs,
            stage.detail,
        ]
        rows.append(row)
    return aligned(rows)
