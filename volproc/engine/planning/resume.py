"""What a run does with each output: start it, resume it, redo part of it, leave it, or refuse."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from volproc.engine.planning.dag import require_within_limits
from volproc.engine.workfolder.folder import WorkFolder
from volproc.engine.workfolder.ledgers import stored_ledger
from volproc.errors import InputError, StaleOutput
from volproc.graph.destination import Destination
from volproc.graph.operation import Operation
from volproc.graph.recipe.description import describe, differences
from volproc.graph.stage import Stage
from volproc.ledger import DONE, Database, LedgerUnavailable
from volproc.storage.manifest import Manifest, Recipe, new_token

ON_CHANGE = ("refuse", "redo", "keep")
_SHOWN = 6  # differences in a message


@dataclass(frozen=True)
class Policy:
    named: Sequence[Operation]
    db: Database
    on_change: str = "refuse"
    overwrite: bool = False
    workdir: str | None = None


@dataclass(frozen=True)
class Decision:
    """`record` is what the output will hold once the run has begun."""

    operation: Operation
    stages: list[Stage]
    stored: Manifest | None
    record: Manifest
    removes: bool = False  # whether what is there now goes
    changes: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def folder(self) -> WorkFolder:
        return WorkFolder(self.operation.destination.work_folder())

    @property
    def idle(self) -> bool:
        return self.record.complete and self.record == self.stored

    @property
    def resumes(self) -> bool:
        """Whether any stage keeps its finished blocks."""
        return bool(self.stored and set(self.stored.tokens.values()) & set(self.record.tokens.values()))


def decide(operation: Operation, policy: Policy) -> Decision:
    """Compare an output with its recipe, writing nothing. Decide on its inputs first."""
    destination = operation.destination
    stored = _locate(destination, policy.workdir)
    operation.record = fresh = Manifest(
        operation.name,
        inputs={name: result.path for name, result in operation.inputs.items()},
        workdir=destination.workdir,
    )
    stages = operation.stages()
    for stage in stages:
        require_within_limits(stage, destination.path)
    if operation.settled():
        fresh = with_recipe(fresh, operation, stages)
    # While the geometry is open, the user's code is described all the same, for the saved plan.
    operation.drawn = fresh.recipe or {
        stage.name: describe(stage.recipe(), operation, operation.pinned.get(stage.name)) for stage in stages
    }
    decision = Decision(operation, stages, stored, fresh)
    if stored is None and destination.occupied():
        if not policy.overwrite:
            raise InputError(
                f"{destination.path} exists, and is not on record as made by volproc; "
                "choose another output, or replace it with overwrite=True (--overwrite)"
            )
        decision = replace(decision, removes=True)
    elif stored is not None and policy.overwrite and operation in policy.named:
        decision = replace(decision, removes=True)
    elif stored is not None:
        decision = _compare(
            decision, stored, replace(policy, on_change="redo") if operation.renews else policy
        )
    if policy.workdir not in (None, destination.workdir) and not decision.idle:
        decision.notes.append(f"{destination.path} keeps the work folder that it has, {decision.folder.path}")
    operation.record = decision.record
    return decision


def with_recipe(record: Manifest, operation: Operation, stages: Sequence[Stage]) -> Manifest:
    return replace(record, recipe=operation.recipe(stages), tokens={s.name: new_token() for s in stages})


def stage_key(record: Manifest, name: str) -> str:
    """The name of a stage's rows in the ledger, and of its folder."""
    return f"{''.join(c if c.isalnum() else '_' for c in name[:40])}-{record.tokens[name]}"


def _locate(destination: Destination, workdir: str | None) -> Manifest | None:
    """Read the record, and choose the work folder: the one on record while it exists, else the given."""
    destination.workdir = workdir
    stored = destination.read_manifest()
    if stored is not None and stored.workdir != workdir:
        destination.workdir = stored.workdir
        if workdir is not None and not destination.work_folder().is_dir():
            destination.workdir = workdir
    return stored


def _compare(new: Decision, stored: Manifest, policy: Policy) -> Decision:
    path, recipe = new.operation.destination.path, new.record.recipe
    if stored.operation != new.record.operation:
        changes = [f"operation: {stored.operation} -> {new.record.operation}"]
    elif stored.recipe is None:
        return replace(
            new, record=replace(new.record, id=stored.id, revision=stored.revision, edition=stored.edition)
        )
    elif recipe is None:
        changes = ["its extent depends on a layout that is being made anew"]
    else:
        changes = differences(stored.recipe, recipe)
    if stored.complete and not changes:
        return replace(new, record=stored)
    new = replace(new, changes=changes)
    state = new.folder.read("state")
    intact = state is not None and state["id"] == stored.id
    summary = new.folder.read("summary")
    if restored := intact and summary and summary["id"] == stored.id and summary["edition"] > stored.edition:
        intact = False  # the ledger has blocks that this copy of the output lacks
    if changes and policy.on_change == "keep":
        if recipe is None or _fixed(stored.recipe or {}) != _fixed(recipe):
            raise _stale(path, changes, "Blocks cannot be kept across this change: use overwrite=True")
        stored = replace(stored, recipe=recipe, kept=[*stored.kept, *changes])
        new.notes.append(f"{path} keeps blocks that were made by another recipe: {_listed(changes)}")
        if stored.complete:
            return replace(new, record=stored)
    elif changes and policy.on_change == "refuse":
        if policy.overwrite:
            return replace(new, removes=True)
        if stored.complete or (intact and _has_blocks(new.folder, stored, policy.db)):
            raise _stale(
                path,
                changes,
                'Use on_change="redo" (--on-change redo) to compute again what this affects, '
                '"keep" to accept the old blocks, or overwrite=True',
            )
    if not intact and stored.tokens:
        why = "is newer than the output" if restored else "is gone or cleaned"
        new.notes.append(f"the work folder {new.folder.path} {why}, so {path} starts over")
    return _redone(new, stored, intact)


def _redone(new: Decision, stored: Manifest, intact: bool) -> Decision:
    """Keep the stages before the first one that changed."""
    old, recipe, stages = stored.recipe or {}, new.record.recipe or {}, new.stages
    same = [
        intact and s.name in stored.tokens and not differences(old.get(s.name), recipe.get(s.name))
        for s in stages
    ]
    if all(same) and not differences(old, recipe):
        return replace(new, record=replace(stored, workdir=new.record.workdir))
    # A restart takes down what was published, so every stage that writes the output runs again.
    kept = next((i for i, stage in enumerate(stages) if stage.outputs or not same[i]), len(stages))
    tokens = new.record.tokens | {stage.name: stored.tokens[stage.name] for stage in stages[:kept]}
    record = (
        replace(new.record, id=stored.id, tokens=tokens, kept=stored.kept, edition=stored.edition)
        if kept
        else new.record
    )
    other = stored.operation != record.operation or old.get("output") != new.operation.destination.layout
    return replace(new, record=record, removes=other)


def _fixed(recipe: Recipe) -> list[tuple[str, str, Any]]:
    """The parts of a recipe that say where a block lies, and how it is stored."""

    def parts(values: dict[str, Any]) -> Iterator[tuple[str, Any]]:
        for key, value in values.items():
            if key in ("format", "block") or key.startswith("storage"):
                yield key, value
            elif key.startswith("source") and isinstance(value, dict):
                yield key, (value.get("shape"), value.get("roi"))

    return sorted((stage, key, value) for stage, values in recipe.items() for key, value in parts(values))


def _has_blocks(folder: WorkFolder, stored: Manifest, db: Database) -> bool:
    with contextlib.suppress(LedgerUnavailable), stored_ledger(folder, stored.id, db) as ledger:
        return bool(ledger and any(ledger.count(stage_key(stored, name), DONE) for name in stored.tokens))
    return True


def _listed(changes: Sequence[str]) -> str:
    more = f"; and {len(changes) - _SHOWN} more" if len(changes) > _SHOWN else ""
    return "; ".join(changes[:_SHOWN]) + more


def _stale(path: str, changes: Sequence[str], remedy: str) -> StaleOutput:
    return StaleOutput(f"{path} was made by another recipe: {_listed(changes)}\n{remedy}")
