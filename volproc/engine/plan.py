"""`plan`: what a run would do."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from volproc import checks
from volproc.engine.planning.dag import check_distinct_outputs, named_operations, ordered
from volproc.engine.planning.resources import WORKER_MEMORY
from volproc.engine.planning.resume import ON_CHANGE, Decision, Policy, decide, stage_key
from volproc.engine.workfolder import ledgers
from volproc.errors import InputError
from volproc.ledger import DONE
from volproc.text import aligned


@dataclass(frozen=True)
class PlannedStage:
    output: str
    name: str
    blocks: int  # a mask may leave out some of them
    done: int
    block: tuple[int, ...]
    halo: tuple[int, ...]
    overhead: float  # voxels read for each voxel written
    memory: int  # an estimate for each worker, in bytes
    needs: str
    detail: str


@dataclass(frozen=True)
class Plan:
    """The stages of a run. Print it."""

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
    """Describe what `run` would do with the same arguments, and refuse what it would. Nothing is written."""
    policy = checked_policy(results, db, on_change, overwrite, workdir)
    operations = ordered(policy.named)
    check_distinct_outputs(operations)
    records = [operation.record for operation in operations]
    stages, lines = [], []
    try:
        for operation in operations:
            decision = decide(operation, policy)
            planned = _planned(decision, policy)
            notes = [
                *decision.notes,
                *(f"changed: {change}" for change in decision.changes),
                *operation.notes(),
            ]
            if decision.record.recipe is None:
                notes.append("the number of blocks is an estimate until the layout is computed")
            lines.append(f"{operation.name} -> {operation.destination.path} ({_state(decision)})")
            lines += [f"  {line}" for line in [*_table(planned), *notes]]
            stages += planned
    finally:
        for operation, record in zip(operations, records, strict=True):
            operation.record = record
    return Plan(stages, "\n".join(lines))


def checked_policy(
    results: Sequence[Any], db: str | None, on_change: str, overwrite: bool, workdir: Any
) -> Policy:
    if workdir is not None and (not isinstance(workdir, str | os.PathLike) or "://" in os.fspath(workdir)):
        raise InputError(f"workdir must be the path of a folder that all workers can reach, not {workdir!r}")
    return Policy(
        named_operations(results),
        ledgers.database(db),
        checks.one_of("on_change", on_change, ON_CHANGE),
        bool(overwrite),
        None if workdir is None else os.path.abspath(os.path.expanduser(workdir)),
    )


def _planned(decision: Decision, policy: Policy) -> list[PlannedStage]:
    record = decision.record
    done = {stage.name: stage.grid.count if record.complete else 0 for stage in decision.stages}
    if decision.resumes and not record.complete:
        with ledgers.stored_ledger(decision.folder, record.id, policy.db) as ledger:
            done = {name: ledger.count(stage_key(record, name), DONE) if ledger else 0 for name in done}
    return [
        PlannedStage(
            decision.operation.destination.path,
            stage.name,
            stage.grid.count,
            done[stage.name],
            stage.grid.block,
            stage.halo,
            stage.grid.overhead(stage.halo) if stage.inputs else 1.0,
            WORKER_MEMORY + stage.memory(),
            "gpu if any" if stage.prefers_gpu and stage.needs == "cpu" else stage.needs,
            stage.detail(),
        )
        for stage in decision.stages
    ]


def _state(decision: Decision) -> str:
    if decision.record.complete:
        return "finished"
    if decision.stored is None and not decision.removes:
        return "new"
    return "to be resumed" if decision.resumes else "to be replaced"


def _table(stages: list[PlannedStage]) -> list[str]:
    rows = [["stage", "blocks", "done", "block", "halo", "halo overhead", "memory per worker", "worker", ""]]
    for stage in stages:
        spatial = len(stage.block) > 1
        rows.append(
            [
                stage.name,
                f"{stage.blocks:,}",
                f"{stage.done:,}",
                ",".join(map(str, stage.block)) if spatial else "-",
                ",".join(map(str, stage.halo)) if any(stage.halo) else "-",
                f"{stage.overhead:.2f}x" if stage.overhead > 1 else "-",
                f"{stage.memory / 1e6:,.0f} MB",
                stage.needs,
                stage.detail,
            ]
        )
    return aligned(rows)
