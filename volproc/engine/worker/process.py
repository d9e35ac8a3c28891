"""A worker process: it follows a run from phase to phase, and computes the blocks of its class.

The main thread computes. A monitor thread watches the board and the time limits, and each stage has the
threads of a `BlockFetcher`.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import queue
import sys
import threading
import time
import traceback
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import NoReturn

from volproc.engine import daisy_adapter
from volproc.engine.errors import (
    DISK_FULL,
    DISK_FULL_STATUS,
    RETIRED_STATUS,
    TIMED_OUT_STATUS,
    RunStopped,
    describe_error,
    is_device_error,
    is_out_of_space,
)
from volproc.engine.worker.attempt import Attempt, StageContext, set_up
from volproc.engine.worker.fetcher import BlockFetcher, FetchedBlock
from volproc.engine.worker.health import Health
from volproc.engine.worker.time_limits import TimeLimits
from volproc.engine.workfolder import digest_stage, saved_plan
from volproc.engine.workfolder.board import ANY_CLASS, Board, PostedStage, StageReference
from volproc.engine.workfolder.faults import FaultFolder
from volproc.engine.workfolder.folder import WorkFolder
from volproc.engine.workfolder.joining import BoardWatcher
from volproc.errors import InputError, VolprocError
from volproc.graph import run_state
from volproc.graph.operation import Operation
from volproc.graph.stage import BlockFunction, Stage
from volproc.launch.devices import hide_gpus
from volproc.storage.fs import outages

_LAST_WRITE_SECONDS = 30  # that a retired worker gives the block that it is writing
_READ_AHEAD_BLOCKS = 64  # a GPU worker reads ahead only if the stage has this many blocks left
_WAKE_UP_PRIORITY = -sys.maxsize  # before any block


@dataclass
class _ServedStage:
    """A stage on the board that this worker serves."""

    posted: PostedStage
    fetcher: BlockFetcher
    function: BlockFunction | None = None  # None until the first block arrives and the stage is set up
    clean_up: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)


class Worker:
    """Computes the blocks of one class, "cpu" or "gpu", until the run has none left.

    `db` is the URL of the run's database if the user gave the worker one, and `log` the path of its log.
    `launched` is true if the driver started it.
    """

    def __init__(
        self, watcher: BoardWatcher, needs: str, db: str | None, log: str, *, launched: bool
    ) -> None:
        self._watcher = watcher
        self._needs = needs
        self._given_db = db
        self._log = log
        # GPU jobs that the driver started also leave between their phases. It starts new ones later.
        self._leaves_between_phases = launched and needs == "gpu"
        self._state = run_state.RunState()
        self._operations: list[Operation] = []
        self._stages: dict[Operation, dict[str, Stage]] = {}  # by name, once they are bound
        self._served: dict[str, _ServedStage] = {}  # by the stage's key
        # The main thread's work, by priority and then by arrival. None only wakes it up.
        self._queue: queue.PriorityQueue[tuple[int, int, FetchedBlock | None]] = queue.PriorityQueue()
        self._arrivals = itertools.count()
        self._writing = threading.Lock()  # held from the end of a block's computing until it is recorded
        self._time_limits = TimeLimits()
        self._health = Health(FaultFolder(watcher.folder, watcher.run_token), log)
        self._why_done: str | None = None  # set by the monitor when the worker should clean up and exit

    def work(self) -> NoReturn:
        """Serve the run, and then end the process."""
        try:
            ending = self._watcher.poll()
            if ending is not None:
                _exit(*ending)
            threading.Thread(target=self._monitor, daemon=True).start()
            if self._needs == "cpu" and ANY_CLASS not in self._watcher.board.needs:
                hide_gpus()
            with outages.waiting_enabled():
                self._load_plan()
                self._serve()
        except BaseException as error:
            _exit_on_error(error)

    def _serve(self) -> NoReturn:
        board = None
        while self._why_done is None:
            if board is not self._watcher.board:
                board = self._watcher.board
                self._follow(board)
            _, _, fetched = self._queue.get()
            if fetched is not None and self._health.fault is None:
                self._handle(fetched)
            if self._health.fault is not None:
                self._retire(self._health.fault.cause)
        for key in list(self._served):
            self._stop_serving(key)
        _exit(0, self._why_done)

    # Following the board.

    def _load_plan(self) -> None:
        folder = self._watcher.folder
        about = folder.read("plan") or {}
        if about.get("volproc") != saved_plan.fingerprint():
            raise InputError(
                f"this worker has volproc {saved_plan.fingerprint()}, "
                f"but the driver has {about.get('volproc')}"
            )
        self._db = self._watcher.database(self._given_db)
        with contextlib.suppress(OSError):
            os.chdir(about["cwd"])  # the user's functions may name files as the driver would
        self._operations = list(saved_plan.load(folder).operations)
        saved_plan.require_same_code(folder)
        run_state.activate_for_process(self._state)
        daisy_adapter.load_in_worker()

    def _follow(self, board: Board) -> None:
        """Start fetching the blocks of the stages on the board, and clean up after those that left it."""
        for operation, manifest in zip(self._operations, board.outputs, strict=True):
            self._state.manifests[operation] = manifest
            self._state.workdirs[operation] = manifest.workdir
        of_this_class = [posted for posted in board.tasks if posted.needs in (self._needs, ANY_CLASS)]
        to_serve = {self._stage(posted.stage).key: posted for posted in of_this_class}

        for key, served in list(self._served.items()):
            if key not in to_serve:
                self._stop_serving(key)
            elif board.address is None or to_serve[key].id != served.posted.id:
                served.fetcher.closed.set()  # the stage stays set up, since it goes on in a new phase
        if board.address is None:
            return
        for position, (key, posted) in enumerate(to_serve.items()):
            # Later stages go first, while the blocks that they read are still in the page cache.
            priority = -1 - position
            if key not in self._served:
                self._served[key] = _ServedStage(posted, self._start_fetcher(posted, board, priority))
            elif self._served[key].fetcher.closed.is_set():
                self._served[key].fetcher = self._start_fetcher(posted, board, priority)
                self._served[key].posted = posted

    def _start_fetcher(self, posted: PostedStage, board: Board, priority: int) -> BlockFetcher:
        stage = self._stage(posted.stage)
        if list(stage.grid.counts) != posted.counts:
            raise InputError(f"stage {stage.name} has other blocks here than on the driver")
        if posted.needs == "cpu":  # Apple's GPU cannot be hidden from the process
            stage.may_use_gpu = False
        operation = self._operations[posted.stage[0]]
        context = StageContext(
            stage=stage,
            folder=WorkFolder(operation.work_folder(operation.workdir)),
            run_token=board.run,
            retries=board.retries,
            links=[(before, before.wanted()) for before in map(self._stage, posted.links)],
            log=self._log,
        )
        read_ahead = self._needs == "gpu" and stage.reads_ahead and posted.blocks >= _READ_AHEAD_BLOCKS
        hand_over = partial(self._enqueue, priority)
        assert board.address is not None
        return BlockFetcher(
            posted.id, board.address, context, read_ahead, hand_over, self._review, _exit_on_error
        )

    def _stop_serving(self, key: str) -> None:
        served = self._served[key]
        served.fetcher.closed.set()
        with self._writing:
            served.clean_up.close()
        del self._served[key]  # only now, so that the monitor does not exit during the clean-up

    def _stage(self, reference: StageReference) -> Stage:
        position, name = reference
        operation = self._operations[position]
        if operation not in self._stages:
            self._stages[operation] = {stage.name: stage for stage in self._bound_stages(operation)}
        stages = self._stages[operation]
        if name not in stages and name.startswith(digest_stage.PREFIX):
            folder = WorkFolder(operation.work_folder(operation.workdir))
            stages[name] = digest_stage.DigestStage(name, folder, next(iter(stages.values())).ledger)
        return stages[name]

    def _bound_stages(self, operation: Operation) -> list[Stage]:
        manifest = self._state.manifests[operation]
        folder = WorkFolder(operation.work_folder(operation.workdir))
        ledger = self._db.open(manifest.id, folder.path)
        state = folder.read("state") or {}
        if ledger.marker() not in state.get("markers", ()):
            raise InputError(f"{self._db} is not the run's database, {self._watcher.board.db}")
        ledger.retry_on_disconnect()
        stages = operation.stages()
        folder.bind(stages, manifest, ledger)
        return stages

    # Computing, in the main thread.

    def _enqueue(self, priority: int, fetched: FetchedBlock | None = None) -> None:
        self._queue.put((priority, next(self._arrivals), fetched))

    def _handle(self, fetched: FetchedBlock) -> None:
        stage = fetched.attempt.context.stage
        served = self._served.get(stage.key)
        if served is not None and not fetched.fetcher.closed.is_set():
            if served.function is None:
                served.function = self._set_up(stage, served.clean_up)
            self._compute(fetched, served.function, served.posted.timeout)
        fetched.handled.set()

    def _set_up(self, stage: Stage, clean_up: contextlib.ExitStack) -> BlockFunction:
        try:
            return clean_up.enter_context(set_up(stage))
        except Exception as error:
            cause = describe_error(error)
            if not is_device_error(cause):
                raise
            traceback.print_exception(error)
            self._health.note_device_error(stage.name, cause)
            self._retire(cause)

    def _compute(self, fetched: FetchedBlock, function: BlockFunction, timeout: float | None) -> None:
        attempt = fetched.attempt
        if not attempt.begin():
            return
        # A block that has ended one worker may end this one too, and should take no other block with it.
        works_alone = attempt.has_lost_a_worker
        if works_alone:
            with self._writing:
                pass  # wait until the block before is recorded
        with self._time_limits.watching(attempt, timeout):
            succeeded = attempt.compute(function)
        if attempt.met_device_error:
            self._health.note_device_error(attempt.context.stage.name, attempt.error, attempt)
            self._retire(attempt.error.partition("\n")[0])
        if not succeeded:
            self._health.note_failure(attempt)  # now, in case the worker retires before `_review` is called
            return
        self._writing.acquire()
        if works_alone:
            self._commit(attempt, timeout)
        else:
            fetched.commit = partial(self._commit, attempt, timeout)

    def _commit(self, attempt: Attempt, timeout: float | None) -> None:
        try:
            attempt.commit(partial(self._time_limits.watching, attempt, timeout))
        finally:
            self._writing.release()

    # Retiring.

    def _review(self, attempt: Attempt) -> None:
        """Count an attempt, in its fetcher's thread. A worker that retires does not report the block."""
        if not self._health.note(attempt):
            self._enqueue(_WAKE_UP_PRIORITY)
            threading.Event().wait()

    def _retire(self, cause: str) -> NoReturn:
        """End the worker, in the main thread. daisy hands the blocks that it holds to the others."""
        self._writing.acquire(timeout=_LAST_WRITE_SECONDS)
        self._health.hand_back()
        _exit(RETIRED_STATUS, f"retired: {cause}")

    # The monitor thread.

    def _monitor(self) -> None:
        try:
            while True:
                self._check_board()
                self._check_deadlines()
                time.sleep(0.02 if self._watcher.driver_is_local else 0.5)
        except BaseException as error:
            _exit_on_error(error)

    def _check_board(self) -> None:
        """Wake the main thread if the board has changed, and end the worker if it is no longer needed."""
        board_before = self._watcher.board
        ending = self._watcher.poll()
        board = self._watcher.board
        needed = [posted.needs for posted in board.tasks] if self._leaves_between_phases else board.needs
        if ending is None and Path(self._log).stem in board.dismissed:
            ending = (1, "the driver has given up on this job")
        if ending is None and self._needs not in needed and ANY_CLASS not in needed:
            ending = (0, f"no {self._needs} blocks are left")
        if ending is not None:
            status, why = ending
            has_clean_up = any(served.function for served in list(self._served.values()))
            if status != 0 or not has_clean_up:
                _exit(status, why)
            self._why_done = self._why_done or why
        if board is not board_before or self._why_done:
            self._enqueue(_WAKE_UP_PRIORITY)

    def _check_deadlines(self) -> None:
        if self._time_limits.fail_overdue_attempt():
            self._writing.acquire(timeout=2)  # give the block before a chance to be recorded
            _exit(TIMED_OUT_STATUS, "a block timed out, and only ending the worker can stop it")


def _exit_on_error(error: BaseException) -> NoReturn:
    if is_out_of_space(error):
        _exit(DISK_FULL_STATUS, f"{DISK_FULL}: {error}")
    if isinstance(error, KeyboardInterrupt):
        _exit(130, "interrupted")
    if isinstance(error, RunStopped):
        _exit(1, str(error))
    if isinstance(error, VolprocError):
        _exit(2, str(error))
    _exit(1, "".join(traceback.format_exception(error)).rstrip())


def _exit(status: int, why: str) -> NoReturn:
    """End the process at once: other threads may be waiting on daisy, and a hung block never returns."""
    with contextlib.suppress(OSError, ValueError):
        sys.stdout.flush()
        print(f"volproc worker: {why}", file=sys.stderr, flush=True)
    os._exit(status)
