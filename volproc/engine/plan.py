"""`plan`: what a run would do."""

from __future__ import annotations

import os
from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import Any

from volproc.engine.planning.dag import check_distinct_outputs, ordered
from volproc.engine.planning.images import unlike_notes
from volproc.engine.planning.remaining import disk_warnings, finished_blocks, unfinished_stages
from volproc.engine.planning.replacing import check_replacements, deleted_paths, notes_on_kept, output_paths
from volproc.engine.planning.resources import WORKER_MEMORY
from volproc.engine.planning.resume import Decision, Policy, decide
from volproc.graph import run_state
from volproc.graph.stage import Stage
from volproc.memory import format_bytes
from volproc.text import aligned, counted


@dataclass(frozen=True)
class PlannedStage:
    """One stage of a `Plan`.

    Attributes
    ----------
    output, name : str
        The path of the output that the stage belongs to, and the stage's name.
    blocks, done : int
        The number of blocks, and how many of them earlier runs finished. A mask or a sparse source may leave
        some blocks without work.
    block, halo : tuple of int
        Their shapes, in voxels.
    overhead : float
        The voxels that are read for each voxel that is written.
    memory : int
        An estimate for each worker, in bytes.
    disk : int
        The most bytes that the stage leaves in the work folder, or 0 if they are few.
    needs : {"cpu", "gpu"}
        The class of worker.
    detail : str
        A few words, such as the method that was chosen.
    """

    output: str
    name: str
    blocks: int
    done: int
    block: tuple[int, ...]
    halo: tuple[int, ...]
    overhead: float
    memory: int
    needs: str
    detail: str
    disk: int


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
        done = finished_blocks(decisions, policy.db)
        run_outputs = output_paths(decisions)
        for (name, path), alike in _grouped(decisions).items():
            stages = _planned_stages(path, alike, done)
            all_stages += stages
            lines.append(f"{name} -> {path} ({_states(alike)})")
            lines += [f"  {line}" for line in _table(stages) + _notes(alike, stages, run_outputs)]
        lines += disk_warnings(decisions, unfinished_stages(decisions, policy.db))
    return Plan(all_stages, "\n".join(lines))


def _grouped(decisions: list[Decision]) -> dict[tuple[str, str], list[Decision]]:
    """Return the decisions by the name of their operation, and by their output or collection."""
    groups = defaultdict(list)
    for decision in decisions:
        operation = decision.operation
        groups[operation.name, (operation.collection or operation).path].append(decision)
    return groups


def _planned_stages(path: str, decisions: list[Decision], done: dict[Stage, int]) -> list[PlannedStage]:
    """The same stage of many images becomes one, with the block of the image that needs the most memory."""
    by_title: dict[str, list[Stage]] = defaultdict(list)
    for decision in decisions:
        for stage in decision.stages:
            by_title[stage.title].append(stage)
            if decision.manifest.complete:
                done[stage] = stage.grid.count
    planned = []
    for title, alike in by_title.items():
        stage = max(alike, key=lambda each: each.memory())
        planned_stage = PlannedStage(
            output=path,
            name=title,
            blocks=sum(each.grid.count for each in alike),
            done=sum(done.get(each, 0) for each in alike),
            block=stage.grid.block,
            halo=stage.halo,
            overhead=stage.grid.overhead(stage.halo) if stage.inputs else 1.0,
            memory=WORKER_MEMORY + stage.memory(),
            needs="gpu if any" if stage.prefers_gpu and stage.needs == "cpu" else stage.needs,
            detail=stage.detail(),
            disk=sum(each.disk() for each in alike),
        )
        planned.append(planned_stage)
    return planned


def _states(decisions: list[Decision]) -> str:
    if decisions[0].operation.image is None:
        return _state(decisions[0])
    counts = Counter(map(_state, decisions))
    return ", ".join(f"{counted(count, 'image')} {state}" for state, count in counts.items())


def _state(decision: Decision) -> str:
    if decision.manifest.complete:
        return "finished"
    if decision.stored is None and not decision.deletes:
        return "new"
    return "to be resumed" if decision.resumes else "to be replaced"


def _notes(decisions: list[Decision], stages: list[PlannedStage], run_outputs: set[str]) -> list[str]:
    notes = []
    given: set[str] = set()
    for decision in decisions:
        notes += decision.notes + notes_on_kept(decision, run_outputs)
        notes += [f"deletes: {path}" for path in deleted_paths(decision)]
        notes += [f"changed: {change}" for change in decision.changes]
        notes += unlike_notes(decision.operation, decision.operation.notes(), given)
        if decision.manifest.recipe is None:
            notes.append("the number of blocks is an estimate until the layout is computed")
    first = decisions[0]
    for stage in stages:
        if stage.disk:
            notes.append(
                f"disk: stage {stage.name} keeps up to {format_bytes(stage.disk)} in {first.folder.path}"
            )
    if first.operation.image is not None and first.operation.collection is not None:
        notes += [f"fails: {image}: {why}" for image, why in first.operation.collection.failures.items()]
    return list(dict.fromkeys(notes))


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
