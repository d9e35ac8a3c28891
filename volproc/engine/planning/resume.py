"""What a run does with each output: start it, resume it, redo part of it, leave it, or refuse."""

from __future__ import annotations

import itertools
import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from volproc import checks
from volproc.engine.planning import images
from volproc.engine.planning.dag import check_limits, named_operations
from volproc.engine.workfolder import ledgers
from volproc.engine.workfolder.folder import WorkFolder
from volproc.errors import InputError, StaleOutput
from volproc.graph import replay, run_state
from volproc.graph.image_by_image import ImageByImage
from volproc.graph.lineage import files
from volproc.graph.lineage.versions import listed_input_ids
from volproc.graph.operation import Operation
from volproc.graph.recipe.comparison import differences
from volproc.graph.stage import Stage
from volproc.ledger import DONE, Database, LedgerUnavailable
from volproc.storage.manifest import Manifest, Recipe, new_token
from volproc.storage.output import FileOutput
from volproc.text import listed

ON_CHANGE = ("refuse", "redo", "keep")


@dataclass(frozen=True)
class Policy:
    """The arguments of `run` and `plan` that say what may happen to existing outputs."""

    named: dict[Operation, None]  # the operations of the results that the user named, in order
    db: Database
    on_change: str
    overwrite: bool
    workdir: str | None

    @classmethod
    def checked(
        cls, results: Sequence[Any], db: str | None, on_change: str, overwrite: bool, workdir: Any
    ) -> Policy:
        if workdir is not None:
            if not isinstance(workdir, str | os.PathLike) or "://" in os.fspath(workdir):
                raise InputError(
                    f"workdir must be the path of a folder that all workers can reach, not {workdir!r}"
                )
            workdir = os.path.abspath(os.path.expanduser(workdir))
        replay.follow_beginnings(named_operations(results), workdir, bool(overwrite))
        return cls(
            named=dict.fromkeys(named_operations(results)),
            db=ledgers.database(db),
            on_change=checks.one_of("on_change", on_change, ON_CHANGE),
            overwrite=bool(overwrite),
            workdir=workdir,
        )


@dataclass(frozen=True)
class Decision:
    """What a run will do with the outputs of one operation."""

    operation: Operation
    stages: list[Stage]
    workdir: str | None  # where the work folder is; None means beside the output
    folder: WorkFolder
    stored: Manifest | None  # what the outputs have now
    manifest: Manifest  # what they will have once the run has begun
    planned_recipe: Recipe  # as much of the recipe as is known now, for the saved plan
    deletes: bool = False  # whether what is stored now is deleted first
    changes: list[str] = field(default_factory=list)  # how the recipe differs from the stored one
    notes: list[str] = field(default_factory=list)  # for the user

    @property
    def up_to_date(self) -> bool:
        """Whether the outputs are finished by this recipe. At most their notes on the inputs are renewed."""
        return self.manifest.complete and not self.changes

    @property
    def replaces(self) -> bool:
        """Whether voxels or files that are stored now are deleted, to be computed anew."""
        return self.deletes or (self.stored is not None and self.stored.revision != self.manifest.revision)

    @property
    def resumes(self) -> bool:
        """Whether any stage keeps its finished blocks."""
        if self.stored is None:
            return False
        return not set(self.stored.tokens.values()).isdisjoint(self.manifest.tokens.values())


def decide(operation: Operation, policy: Policy) -> Decision:
    """Compare an operation's outputs with its recipe, and write nothing.

    The outcome goes into the current `RunState`, where the recipes of later operations find it. So the
    operations that make the inputs must be decided first.
    """
    stored, workdir = _find_stored(operation, policy.workdir)
    is_replaced = stored is None or stored.void or (policy.overwrite and operation in policy.named)
    decision = _decide(operation, policy, stored, workdir, is_replaced)
    if decision.deletes and not is_replaced:
        # A stale output is replaced after all, so the new one need not be made as that one was.
        anew = _decide(operation, policy, stored, workdir, is_replaced=True)
        return replace(anew, changes=decision.changes)
    return decision


def _decide(
    operation: Operation, policy: Policy, stored: Manifest | None, workdir: str | None, is_replaced: bool
) -> Decision:
    state = run_state.current()
    state.earlier_recipes[operation] = None if stored is None or is_replaced else stored.recipe
    input_paths = {name: result.path for name, result in operation.inputs.items()}
    manifest = Manifest(operation.name, inputs=input_paths, made_at=operation.path, workdir=workdir)
    manifest = replace(manifest, conventions=operation.conventions)
    manifest = replace(manifest, collection=operation.path_to_collection())
    operation.remember_workdir(workdir)
    state.workdirs[operation] = workdir
    state.manifests[operation] = manifest

    stages = operation.stages()
    for stage in stages:
        check_limits(stage, operation.path)
    if operation.shape_is_known():
        manifest = with_recipe(manifest, operation, stages)
    # The saved plan needs a description of the user's code even while the shape is unknown.
    planned_recipe = manifest.recipe or {s.name: operation.describe(s, s.recipe()) for s in stages}
    decision = Decision(
        operation,
        stages,
        workdir,
        WorkFolder(operation.work_folder(workdir)),
        stored,
        manifest,
        planned_recipe,
    )

    if stored is None:
        decision = _start(decision, policy)
    elif is_replaced:
        decision = replace(decision, deletes=True)
    elif operation.automatic:
        decision = _compare(decision, stored, replace(policy, on_change="redo"))
    else:
        decision = _compare(decision, stored, policy)

    if policy.workdir not in (None, workdir) and not decision.up_to_date:
        decision.notes.append(f"{operation.path} keeps the work folder that it has, {decision.folder.path}")
    state.manifests[operation] = decision.manifest
    return decision


def decide_for_run(operation: Operation, policy: Policy) -> Decision:
    """Decide on an operation. Its outputs may be read as its result only if they are still up to date."""
    operation.forget_finished()
    decision = decide(operation, policy)
    if decision.up_to_date:
        operation.remember_finished(decision.manifest)
    return decision


def still_holds(decision: Decision) -> bool:
    """Return whether the outputs are stored as they were when they were decided on."""
    operation = decision.operation
    same_format = decision.planned_recipe.get("output") == operation.output_recipe()
    return same_format and operation.read_manifest(decision.workdir) == decision.stored


def with_recipe(manifest: Manifest, operation: Operation, stages: Sequence[Stage]) -> Manifest:
    """Return `manifest` with the recipe of `stages`, and a new token for each."""
    tokens = {stage.name: new_token() for stage in stages}
    input_ids = listed_input_ids(operation.inputs)
    return replace(manifest, recipe=operation.recipe(stages), tokens=tokens, input_ids=input_ids)


def _find_stored(operation: Operation, given_workdir: str | None) -> tuple[Manifest | None, str | None]:
    """Return the stored manifest and the workdir. An output keeps its work folder while that exists."""
    stored = operation.read_manifest(given_workdir)
    if stored is None or stored.workdir == given_workdir:
        return stored, given_workdir
    if given_workdir is None or operation.work_folder(stored.workdir).is_dir():
        return stored, stored.workdir
    return stored, given_workdir


def _start(decision: Decision, policy: Policy) -> Decision:
    """Decide on outputs that volproc has not begun. Other data there is replaced only if the user asks."""
    operation = decision.operation
    foreign = [
        output
        for output in operation.outputs
        if output.exists() and output.read_manifest(decision.workdir) is None
    ]
    if not foreign:
        identity: dict[str, Any] = operation.first_identity(decision.planned_recipe)
        return replace(decision, manifest=replace(decision.manifest, **identity))
    for output in foreign:
        output.check_overwritable()
    problem = f"{foreign[0].path} exists, and volproc did not make it, or it has been edited since"
    if isinstance(foreign[0], FileOutput):
        problem += ", or its work folder is gone"
    # Added levels have the path of their image, which they name by that.
    if operation not in policy.named and all(named.path != operation.path for named in policy.named):
        # overwrite=True would replace the results that the user named, and would not help here.
        raise InputError(f"{problem}; move it away, or choose another output")
    if not policy.overwrite:
        raise InputError(f"{problem}; choose another output, or replace it with overwrite=True (--overwrite)")
    return replace(decision, deletes=True)


def _compare(decision: Decision, stored: Manifest, policy: Policy) -> Decision:
    """Decide on outputs that an earlier run began or finished."""
    path = decision.operation.path
    new = decision.manifest
    if stored.operation == new.operation and stored.recipe is None:
        # The earlier run stopped before it knew the shape, so it computed nothing.
        manifest = replace(new, id=stored.id, revision=stored.revision, edition=stored.edition)
        return replace(decision, manifest=manifest)

    operation = decision.operation
    file_check = _check_files(operation, stored, new)
    stored = replace(stored, input_files=file_check.unchanged)
    if isinstance(operation, ImageByImage) and operation.needs_every_image and new.recipe is not None:
        stored = images.with_new_images(
            operation, decision.folder, policy.db, stored, new, file_check.changes
        )
    edited = {name: edits for name, edits in file_check.changes.items() if name in stored.tokens}
    changes = _changes(operation, stored, new) + list(dict.fromkeys(itertools.chain(*edited.values())))
    if changes and operation.image and images.has_failed_blocks(decision.folder, stored, policy.db):
        policy = replace(policy, on_change="redo")  # the image has been mended, or has nothing to lose
    if stored.complete and not changes:
        if policy.on_change == "redo" and stored.inputs != new.inputs:
            # An input was renamed, and what now lies at its old path would pass for a redone input.
            stored = _with_inputs_of(new, stored)
        return replace(decision, manifest=stored)
    decision = replace(decision, changes=changes)
    progress_lost = _why_progress_is_lost(decision, stored)

    if changes and policy.on_change == "keep":
        if not _blocks_still_fit(operation, stored, new):
            raise _stale(operation, changes, "Blocks cannot be kept across this change: use overwrite=True")
        stored = replace(
            stored, recipe=new.recipe, conventions=new.conventions, kept=[*stored.kept, *changes]
        )
        stored = _with_inputs_of(new, stored)
        decision.notes.append(
            f"{path} keeps blocks that were made by another recipe: {listed(changes, '; ')}"
        )
        if stored.complete:
            return replace(decision, manifest=stored)
    elif changes and policy.on_change == "refuse":
        if policy.overwrite:
            return replace(decision, deletes=True)
        if stored.complete or (not progress_lost and _has_blocks(decision.folder, stored, policy.db)):
            remedy = (
                'Use on_change="redo" (--on-change redo) to compute again what this affects, '
                '"keep" to accept the old blocks, or overwrite=True. '
                "To keep both results, name another output"
            )
            raise _stale(operation, changes, remedy)

    if progress_lost and stored.tokens:
        what = path if operation.collection is None else "each unfinished image"
        decision.notes.append(
            f"the work folder {decision.folder.path} {progress_lost}, so {what} starts over"
        )
    void_stages = set() if policy.on_change == "keep" else set(edited)
    if progress_lost:
        void_stages = set(stored.tokens)
    return _keep_unchanged_stages(decision, stored, void_stages)


def _check_files(operation: Operation, stored: Manifest, new: Manifest) -> files.FileCheck:
    """Check the input files of the stages whose recipe is the same. The others have changed anyway."""
    old_recipe = stored.recipe or {}
    new_recipe = new.recipe or {}
    recorded = {
        name: states
        for name, states in stored.input_files.items()
        if not differences(old_recipe.get(name), new_recipe.get(name))
    }
    return files.check(operation, recorded)


def _with_inputs_of(new: Manifest, stored: Manifest) -> Manifest:
    return replace(stored, inputs=new.inputs, input_ids=new.input_ids, made_at=new.made_at)


def _changes(operation: Operation, stored: Manifest, new: Manifest) -> list[str]:
    if stored.operation != new.operation:
        return [f"operation: {stored.operation} -> {new.operation}"]
    if new.recipe is None:
        return ["the tile layout is being recomputed, so the size of this output may change"]
    if isinstance(operation, ImageByImage):
        return images.changes(stored.recipe or {}, new.recipe)
    return differences(stored.recipe, new.recipe)


def _why_progress_is_lost(decision: Decision, stored: Manifest) -> str | None:
    """Return what is wrong with the work folder, or None if it holds the progress of this output."""
    folder = decision.folder
    state = folder.read("state")
    if decision.operation.collection is not None:
        return "is gone or cleaned" if state is None or stored.collection is None else None
    if state is None or state["id"] != stored.id:
        return "is gone or cleaned"
    summary = folder.read("summary")
    if summary and summary["id"] == stored.id and summary["edition"] > stored.edition:
        # The output was restored from a backup, so the ledger lists blocks that it lacks.
        return "is newer than the output"
    return None


def _keep_unchanged_stages(decision: Decision, stored: Manifest, void_stages: set[str]) -> Decision:
    """Keep the finished blocks of the stages before the first one that changed."""
    new = decision.manifest
    old_recipe = stored.recipe or {}
    new_recipe = new.recipe or {}

    def is_unchanged(stage: Stage) -> bool:
        if stage.name in void_stages or stage.name not in stored.tokens:
            return False
        return not differences(old_recipe.get(stage.name), new_recipe.get(stage.name))

    if all(map(is_unchanged, decision.stages)) and not differences(old_recipe, new_recipe):
        return replace(decision, manifest=replace(stored, workdir=new.workdir, collection=new.collection))

    kept_tokens = {}
    for stage in decision.stages:
        # Redoing takes down what was published, so every stage that writes an output runs again.
        if not stage.outputs and is_unchanged(stage):
            kept_tokens[stage.name] = stored.tokens[stage.name]
        elif not isinstance(decision.operation, ImageByImage):
            break
    if kept_tokens:
        tokens = new.tokens | kept_tokens
        input_files = {name: states for name, states in stored.input_files.items() if name in kept_tokens}
        new = replace(new, id=stored.id, tokens=tokens, kept=stored.kept, edition=stored.edition)
        new = replace(new, input_files=input_files)

    other_operation = stored.operation != new.operation
    other_format = old_recipe.get("output") != decision.operation.output_recipe()
    return replace(decision, manifest=new, deletes=other_operation or other_format)


def _blocks_still_fit(operation: Operation, stored: Manifest, new: Manifest) -> bool:
    """Return whether the old blocks lie where the new recipe has its blocks."""
    if stored.recipe is None or new.recipe is None:
        return False
    old_geometry = _block_geometry(stored.recipe)
    new_geometry = _block_geometry(new.recipe)
    if not isinstance(operation, ImageByImage):
        return old_geometry == new_geometry
    common = old_geometry.keys() & new_geometry.keys()
    return stored.complete or all(old_geometry[key] == new_geometry[key] for key in common)


def _block_geometry(recipe: Recipe) -> dict[tuple[str, str], Any]:
    """Return the parts of a recipe that say where a block lies and how it is stored, by stage and key."""
    geometry = {}
    for stage_name, values in recipe.items():
        if "storage" not in values:  # what a stage leaves for later stages may include its halo
            geometry[stage_name, "halo"] = values.get("halo")
        for key, value in values.items():
            if key in ("format", "block") or key.startswith("storage"):
                geometry[stage_name, key] = value
            elif key.startswith("source") and isinstance(value, dict):
                geometry[stage_name, key] = (value.get("shape"), value.get("roi"))
    return geometry


def _has_blocks(folder: WorkFolder, stored: Manifest, db: Database) -> bool:
    """Return whether any block of the output is finished. If the ledger cannot be reached, assume so."""
    try:
        with ledgers.stored_ledger(folder, stored.ledger_id, db) as ledger:
            if ledger is None:
                return False
            return any(ledger.count(stored.stage_key(name), DONE) for name in stored.tokens)
    except LedgerUnavailable:
        return True


def _stale(operation: Operation, changes: Sequence[str], remedy: str) -> StaleOutput:
    lines = [f"{operation.path} was made by another recipe: {listed(changes, '; ')}"]
    lines += [operation.why_changes_matter, remedy]
    return StaleOutput("\n".join(filter(None, lines)))
