"""The start of a run: taking over the outputs that need work."""

from __future__ import annotations

import logging
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace

from volproc.engine.driver.output_run import OutputRun
from volproc.engine.planning.replacing import notes_on_kept
from volproc.engine.planning.resume import Decision, Policy, decide_for_run
from volproc.engine.workfolder import ledgers
from volproc.engine.workfolder.folder import WorkFolder
from volproc.engine.workfolder.locate import locate
from volproc.engine.workfolder.saved_plan import PickledPlan
from volproc.errors import InputError
from volproc.graph.lineage import files
from volproc.graph.operation import Operation
from volproc.storage.manifest import Manifest

log = logging.getLogger("volproc")


def claim_outputs(
    decisions: Sequence[Decision],
    policy: Policy,
    plan: PickledPlan,
    run_token: str,
    held: ExitStack,
    *,
    has_workers: bool,
) -> dict[Operation, OutputRun]:
    """Lock the outputs that need work, and put their manifests, ledgers and the plan in place.

    `held` takes the locks and ledgers, which stay open until the run ends.
    """
    with_work = [each for each in decisions if not each.up_to_date]
    if not with_work:
        return {}
    if policy.db.shared:
        policy.db.open("", decisions[0].folder.path).close()  # fails now if the server cannot be reached
    locked = _lock_work_folders(with_work, held)
    for decision in with_work:
        for note in notes_on_kept(decision, decisions):
            log.warning("%s", note)
    _mark_void([each for each in with_work if each.deletes], plan, run_token)

    runs: dict[Operation, OutputRun] = {}
    lead: WorkFolder | None = None  # the first work folder with blocks to compute, which gets the board
    for operation in (each.operation for each in decisions):
        # Decide again: another run may have ended meanwhile, or this one may have replaced an input.
        decision = decide_for_run(operation, policy)
        if decision.up_to_date:
            continue
        folder = decision.folder
        manifest = decision.manifest
        if folder not in locked:
            held.enter_context(folder.locked(operation.path))
        for note in decision.notes:
            log.warning("%s", note)
        if manifest.complete:  # with on_change="keep", only the manifest changes
            manifest = replace(manifest, input_files=files.completed(operation, manifest.input_files))
            operation.write_manifest(manifest, decision.workdir)
            operation.remember_finished(manifest)
            continue
        for note in operation.notes():
            log.warning("%s", note)

        folder.fence(run_token)
        board_folder = str((lead or folder).path) if has_workers else None
        folder.write("run", run=run_token, lead=board_folder, since=time.time())
        kept_keys = [manifest.stage_key(name) for name in manifest.tokens] if decision.resumes else []
        ledger = ledgers.claim(folder, manifest.id, operation.path, policy.db, kept_keys, policy.overwrite)
        held.enter_context(ledger)
        plan.store(folder, beside=lead)
        lead = lead or folder
        runs[operation] = OutputRun(decision, ledger)
        runs[operation].begin()
    return runs


def renew_manifests(decisions: Sequence[Decision]) -> None:
    """Store with finished outputs where their inputs are now, and which times their files have.

    This spares the next run reading a copied input again. So it is no error if it cannot be written.
    """
    for decision in decisions:
        if not decision.up_to_date or decision.manifest == decision.stored:
            continue
        operation = decision.operation
        try:
            with decision.folder.locked(operation.path):
                if operation.read_manifest(decision.workdir) == decision.stored:
                    operation.write_manifest(decision.manifest, decision.workdir)
        except (OSError, InputError) as error:
            log.info("the manifest of %s cannot be renewed: %s", operation.path, error)


def _lock_work_folders(decisions: Sequence[Decision], held: ExitStack) -> list[WorkFolder]:
    """Lock the work folder of each operation, and any other in which one of its outputs was begun."""
    folders = {decision.folder: decision.operation.path for decision in decisions}
    earlier_folders: dict[WorkFolder, str] = {}
    for decision in decisions:
        for output in decision.operation.outputs:
            for folder in _current_folders(output.path):
                if folder not in folders:
                    earlier_folders[folder] = output.path
    # These come first, so that a refusal leaves no new work folder behind.
    for folder, path in earlier_folders.items():
        held.enter_context(folder.locked(path))
    for folder, path in folders.items():
        held.enter_context(folder.locked(path))
    for folder in earlier_folders:
        folder.fence("")  # workers that outlived their driver must not write into this run's output
    return [*earlier_folders, *folders]


def _current_folders(path: str) -> list[WorkFolder]:
    """Return the work folders of whatever is unfinished at `path`.

    A later output of a stage has the folder of that stage's first output, and added levels have their own.
    """
    with suppress(InputError):  # volproc has begun nothing there
        unfinished = [location for location in locate(path) if not location.manifest.complete]
        return [location.folder for location in unfinished if location.folder.path.is_dir()]
    return []


def _mark_void(decisions: Sequence[Decision], plan: PickledPlan, run_token: str) -> None:
    """Mark all outputs that will be deleted, before any is. The next run then replaces them unasked."""
    for decision in decisions:
        decision.folder.fence(run_token)
        first_folder = decisions[0].folder
        plan.store(decision.folder, beside=None if decision.folder == first_folder else first_folder)
    # Later operations come first, so that a kill never leaves a finished output whose input is void. Data
    # that is not volproc's comes before all: until it is marked, only overwrite=True can replace it.
    foreign = [decision for decision in decisions if decision.stored is None]
    own = [decision for decision in reversed(decisions) if decision.stored is not None]
    for decision in foreign + own:
        void = Manifest(decision.operation.name, void=True, workdir=decision.workdir)
        decision.operation.write_manifest(void, decision.workdir)
