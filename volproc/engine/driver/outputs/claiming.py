"""Taking over the outputs that need work. A run of many takes them a few at a time."""

from __future__ import annotations

import logging
import resource
import time
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace

from volproc.engine.driver.outputs.folder_run import FolderRun
from volproc.engine.driver.outputs.mending import allow_mending
from volproc.engine.driver.outputs.output_run import OutputRun
from volproc.engine.driver.outputs.threads import for_each
from volproc.engine.planning.images import unlike_notes
from volproc.engine.planning.replacing import notes_on_kept, output_paths
from volproc.engine.planning.resume import Decision, Policy, decide_for_run, still_holds
from volproc.engine.workfolder import ledgers
from volproc.engine.workfolder.folder import WorkFolder
from volproc.engine.workfolder.locate import locate
from volproc.engine.workfolder.saved_plan import PickledPlan
from volproc.errors import InputError
from volproc.graph.lineage import files
from volproc.graph.operation import Operation
from volproc.storage.collections.output import CollectionOutput
from volproc.storage.manifest import Manifest, new_token

log = logging.getLogger("volproc")

_MOST_OPEN_FOLDERS = 64
_DESCRIPTORS_PER_FOLDER = 16  # its lock and its ledger take up to 5, and the rest is room for all else


class Claims:
    """The locks, ledgers and `OutputRun`s of one run. Leaving its `with` block lets go of them all.

    Attributes
    ----------
    runs : dict
        The `OutputRun` of each operation that has been begun.
    waiting : deque
        The decisions on the operations that come later.
    """

    def __init__(
        self,
        decisions: Sequence[Decision],
        policy: Policy,
        plan: PickledPlan,
        run_token: str,
        has_workers: bool,
    ) -> None:
        self.runs: dict[Operation, OutputRun] = {}
        self.waiting = deque(decisions)
        self._policy = policy
        self._plan = plan
        self._run_token = run_token
        self._has_workers = has_workers
        self._held: dict[WorkFolder, ExitStack] = {}  # the lock of each folder, and later its ledger
        self._open: dict[WorkFolder, FolderRun] = {}
        self._most_open = _most_open_folders()
        self._notes_given: set[str] = set()
        self._replaces_anything = any(decision.replaces for decision in decisions)
        self._claimed: dict[Operation, OutputRun] = {}  # not yet begun, so that many can be begun at once
        self._decided_again: set[Operation] = set()

    def __enter__(self) -> Claims:
        return self

    def __exit__(self, *_: object) -> None:
        with ExitStack() as all_held:
            for held in self._held.values():
                all_held.push(held)

    @property
    def lead(self) -> OutputRun:
        """The first output with blocks to compute. Its work folder has the board, and stays open."""
        return next(iter(self.runs.values()))

    def open_runs(self) -> list[OutputRun]:
        return [output_run for output_run in self.runs.values() if not output_run.is_closed]

    def open_folders(self) -> list[FolderRun]:
        return list(self._open.values())

    def begin(self) -> None:
        """Refuse the run if another holds an output. Mark all that it replaces, and begin the first."""
        with_work = [each for each in self.waiting if not each.up_to_date]
        if not with_work:
            self.waiting.clear()
            return
        if self._policy.db.shared:  # this fails now if the server cannot be reached
            self._policy.db.open("", with_work[0].folder.path).close()
        self._lock_work_folders(with_work)
        run_outputs = output_paths(self.waiting)
        for decision in with_work:
            self._warn(decision.operation, notes_on_kept(decision, run_outputs))
        self._mark_void([each for each in with_work if each.deletes])
        _publish_collections(with_work)
        self.begin_more()

    def begin_more(self) -> bool:
        """Begin the waiting operations, as far as there is room. Return whether any was waiting."""
        count_before = len(self.waiting)
        while self.waiting:
            decision = self.waiting[0]
            needs_room = decision.operation.collection is None and not decision.up_to_date
            if needs_room and sum(not each.is_shared for each in self._open.values()) >= self._most_open:
                break
            self._claim(self._confirmed(self.waiting.popleft()))
        self._begin_claimed()
        return len(self.waiting) < count_before

    def make_room(self, idle: Sequence[OutputRun]) -> None:
        """If others are waiting, close the work folders of outputs that this run has no more work for."""
        for output_run in idle if self.waiting else ():
            if output_run.folder_run.is_shared or output_run.folder == self.lead.folder:
                continue
            allow_mending(output_run)
            output_run.close()
            del self._open[output_run.folder]
            self._held.pop(output_run.folder).close()

    def _confirmed(self, decision: Decision) -> Decision:
        """Decide again: another run may have ended meanwhile, or this one may have replaced an input."""
        operation = decision.operation
        if not decision.up_to_date:
            self._lock(decision.folder, operation.path)
        if not self._claimed.keys().isdisjoint(operation.upstream()):
            self._begin_claimed()
        # That takes too long for thousands of images, so theirs stand unless there is a reason to doubt them.
        may_stand = operation.collection is not None and not self._replaces_anything
        if may_stand and self._decided_again.isdisjoint(operation.upstream()) and still_holds(decision):
            return decision
        self._begin_claimed()
        self._decided_again.add(operation)
        return decide_for_run(operation, self._policy)

    def _begin_claimed(self) -> None:
        for_each(OutputRun.begin, list(self._claimed.values()))
        self._claimed.clear()

    def _claim(self, decision: Decision) -> None:
        if decision.up_to_date:
            return
        operation = decision.operation
        manifest = decision.manifest
        self._lock(decision.folder, operation.path)
        self._warn(operation, decision.notes)
        if manifest.complete:  # with on_change="keep", only the manifest changes
            manifest = replace(manifest, input_files=files.completed(operation, manifest.input_files))
            operation.write_manifest(manifest, decision.workdir)
            operation.remember_finished(manifest)
            if operation.collection is None:
                self._held.pop(decision.folder).close()
            return
        self._warn(operation, operation.notes())
        if decision.folder not in self._open:
            self._open[decision.folder] = self._open_folder(decision)
        self.runs[operation] = OutputRun(decision, self._open[decision.folder])
        self._claimed[operation] = self.runs[operation]

    def _open_folder(self, decision: Decision) -> FolderRun:
        """Put the fence, the ledger and the plan in place."""
        folder = decision.folder
        manifest = decision.manifest
        collection = decision.operation.collection
        lead = self.lead.folder if self.runs else None
        folder.fence(self._run_token)
        board_folder = str((lead or folder).path) if self._has_workers else None
        folder.write("run", run=self._run_token, lead=board_folder, since=time.time())

        path = decision.operation.path if collection is None else collection.path
        if collection is None:
            ledger_id = manifest.id
            kept_keys = [manifest.stage_key(name) for name in manifest.tokens] if decision.resumes else []
        else:
            ledger_id = (folder.read("state") or {}).get("id") or new_token()
            kept_keys = [stage_folder.name for stage_folder in folder.stages.glob("*")]
        ledger = ledgers.claim(folder, ledger_id, path, self._policy.db, kept_keys, self._policy.overwrite)
        self._held[folder].enter_context(ledger)
        self._plan.store(folder, beside=lead)
        return FolderRun(folder, ledger, path, is_shared=collection is not None)

    def _warn(self, operation: Operation, notes: Sequence[str]) -> None:
        for note in unlike_notes(operation, notes, self._notes_given):
            log.warning("%s", note)

    # The locks.

    def _lock(self, folder: WorkFolder, path: str) -> None:
        if folder not in self._held:
            held = ExitStack()
            held.enter_context(folder.locked(path))
            self._held[folder] = held

    @contextmanager
    def _locked_for_now(self, folder: WorkFolder, path: str) -> Iterator[None]:
        with ExitStack() as held:
            if folder not in self._held:
                held.enter_context(folder.locked(path))
            yield

    def _lock_work_folders(self, decisions: Sequence[Decision]) -> None:
        """Lock the first work folders, and any other in which one of the outputs was begun. Try the rest."""
        folders = {each.folder: (each.operation.collection or each.operation).path for each in decisions}
        earlier_folders: dict[WorkFolder, str] = {}
        for decision in decisions:
            for output in decision.operation.outputs:
                for folder in _current_folders(output.path):
                    if folder not in folders:
                        earlier_folders[folder] = output.path
        # These come first, so that a refusal leaves no new work folder behind.
        for folder, path in earlier_folders.items():
            self._lock(folder, path)
        for number, (folder, path) in enumerate(folders.items()):
            if number < self._most_open or folder.is_locked():
                self._lock(folder, path)
        for folder in earlier_folders:
            folder.fence("")  # workers that outlived their driver must not write into this run's output

    def _mark_void(self, decisions: Sequence[Decision]) -> None:
        """Mark all outputs that will be deleted, before any is. The next run then replaces them unasked."""
        for folder, path in {each.folder: each.operation.path for each in decisions}.items():
            with self._locked_for_now(folder, path):
                folder.fence(self._run_token)
                self._plan.store(
                    folder, beside=None if folder == decisions[0].folder else decisions[0].folder
                )
        # Later operations come first, so that a kill never leaves a finished output whose input is void. Data
        # that is not volproc's comes before all: until it is marked, only overwrite=True can replace it.
        foreign = [decision for decision in decisions if decision.stored is None]
        own = [decision for decision in reversed(decisions) if decision.stored is not None]
        for decision in foreign + own:
            # In a shared work folder, the old tokens tell which stages are to be deleted.
            is_shared = decision.stored is not None and decision.operation.collection is not None
            tokens = decision.stored.tokens if decision.stored and is_shared else {}
            void = Manifest(decision.operation.name, void=True, tokens=tokens, workdir=decision.workdir)
            with self._locked_for_now(decision.folder, decision.operation.path):
                decision.operation.write_manifest(void, decision.workdir)


def _most_open_folders() -> int:
    descriptors, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    if descriptors == resource.RLIM_INFINITY:
        return _MOST_OPEN_FOLDERS
    return max(min(descriptors // _DESCRIPTORS_PER_FOLDER, _MOST_OPEN_FOLDERS), 2)


def _current_folders(path: str) -> list[WorkFolder]:
    """Return the work folders of whatever is unfinished at `path`.

    A later output of a stage has the folder of that stage's first output, and added levels have their own.
    """
    with suppress(InputError):  # volproc has begun nothing there
        unfinished = [location for location in locate(path) if not location.manifest.complete]
        return [location.folder for location in unfinished if location.folder.path.is_dir()]
    return []


def _publish_collections(decisions: Sequence[Decision]) -> None:
    """Have each plate list the fields that the run writes."""
    names: dict[CollectionOutput, list[str]] = defaultdict(list)
    for operation in (decision.operation for decision in decisions):
        if operation.collection is not None and operation.image is not None:
            names[operation.collection].append(operation.image)
    for collection, its_names in names.items():
        collection.publish(its_names)
