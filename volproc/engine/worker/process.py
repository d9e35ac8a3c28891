"""A worker process: it follows a run from phase to phase, and computes the blocks of its class.

The main thread computes. A monitor thread watches the board and the time limits, and each task has the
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
from dataclasses import dataclass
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
from volproc.engine.worker.stages import Stages, TaskBlocks
from volproc.engine.worker.time_limits import TimeLimits
from volproc.engine.workfolder import saved_plan
from volproc.engine.workfolder.board import ANY_CLASS, Board, PostedTask
from volproc.engine.workfolder.faults import FaultFolder
from volproc.engine.workfolder.joining import BoardWatcher
from volproc.errors import InputError, VolprocError
from volproc.graph import run_state
from volproc.graph.stage import BlockFunction
from volproc.launch.devices import hide_gpus
from volproc.storage.fs import outages

_LAST_WRITE_SECONDS = 30  # that a retired worker gives the block that it is writing
_READ_AHEAD_BLOCKS = 64  # a GPU worker reads ahead only if the stage has this many blocks left
_WAKE_UP_PRIORITY = -sys.maxsize  # before any block


@dataclass
class _SetUp:
    """A stage that this worker has set up. It has at most one for each task."""

    task_id: str
    context: StageContext
    function: BlockFunction
    clean_up: contextlib.ExitStack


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
        self._fetchers: dict[str, BlockFetcher] = {}  # by the id of their task
        self._tasks: dict[str, PostedTask] = {}  # those on the board that this worker serves, by id
        self._set_ups: dict[StageContext, _SetUp] = {}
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
        for fetcher in self._fetchers.values():
            fetcher.closed.set()
        self._clean_up(list(self._set_ups.values()))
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
        db = self._watcher.database(self._given_db)
        with contextlib.suppress(OSError):
            os.chdir(about["cwd"])  # the user's functions may name files as the driver would
        operations = saved_plan.load(folder).operations
        self._stages = Stages(operations, db, self._log)
        saved_plan.require_same_code(folder)
        run_state.activate_for_process(run_state.RunState())
        run_state.note_operations(operations)
        daisy_adapter.load_in_worker()

    def _follow(self, board: Board) -> None:
        """Start fetching the blocks of the tasks on the board, and clean up after the stages that left it."""
        self._stages.follow(board)
        self._tasks = {task.id: task for task in board.tasks if task.needs in (self._needs, ANY_CLASS)}
        for task_id in list(self._fetchers):
            if board.address is None or task_id not in self._tasks:
                self._fetchers.pop(task_id).closed.set()

        # A stage that goes on in a new phase stays set up.
        task_of = {posted.stage: task.id for task in self._tasks.values() for posted in task.stages}
        for each in self._set_ups.values():
            each.task_id = task_of.get(each.context.reference, "")
        self._clean_up([each for each in self._set_ups.values() if not each.task_id])
        with self._writing:
            self._stages.close_unused_ledgers()

        for position, task in enumerate(self._tasks.values()):
            if board.address is not None and task.id not in self._fetchers:
                # Later stages go first, while the blocks that they read are still in the page cache.
                self._fetchers[task.id] = self._start_fetcher(task, board.address, priority=-1 - position)

    def _start_fetcher(self, task: PostedTask, address: tuple[str, int], priority: int) -> BlockFetcher:
        find_block = TaskBlocks(task, self._stages).find
        read_ahead = self._needs == "gpu" and task.blocks >= _READ_AHEAD_BLOCKS
        read_ahead = read_ahead and self._stages.context(task.stages[0], task.needs).stage.reads_ahead
        hand_over = partial(self._enqueue, priority)
        return BlockFetcher(task.id, address, find_block, read_ahead, hand_over, self._review, _exit_on_error)

    def _clean_up(self, set_ups: list[_SetUp]) -> None:
        for each in set_ups:
            with self._writing:
                each.clean_up.close()
            each.context.stage.close_readers()
            del self._set_ups[each.context]  # only now, so that the monitor does not exit during the clean-up

    # Computing, in the main thread.

    def _enqueue(self, priority: int, fetched: FetchedBlock | None = None) -> None:
        self._queue.put((priority, next(self._arrivals), fetched))

    def _handle(self, fetched: FetchedBlock) -> None:
        context = fetched.attempt.context
        task_id = fetched.fetcher.task_id
        if not fetched.fetcher.closed.is_set():
            if context not in self._set_ups:
                self._clean_up([each for each in self._set_ups.values() if each.task_id == task_id])
                clean_up = contextlib.ExitStack()
                self._set_ups[context] = _SetUp(task_id, context, self._set_up(context, clean_up), clean_up)
            self._compute(fetched, self._set_ups[context].function, self._tasks[task_id].timeout)
        fetched.handled.set()

    def _set_up(self, context: StageContext, clean_up: contextlib.ExitStack) -> BlockFunction:
        try:
            return clean_up.enter_context(set_up(context))
        except Exception as error:
            cause = describe_error(error)
            if not is_device_error(cause):
                raise
            traceback.print_exception(error)
            self._health.note_device_error(context.stage.title, cause)
            self._retire(cause)

    def _compute(self, fetched: FetchedBlock, function: BlockFunction, timeout: float | None) -> None:
        attempt = fetched.attempt
        if not attempt.begin():
            return
        # A block that has ended one worker may end this one too, and should take no other block with it.
        # And a worker that took its next block during a long write would keep that block from the others.
        works_alone = attempt.has_lost_a_worker or attempt.context.stage.computes_while_writing
        if works_alone:
            with self._writing:
                pass  # wait until the block before is recorded
        with self._time_limits.watching(attempt, timeout):
            succeeded = attempt.compute(function)
        if succeeded and works_alone:
            self._writing.acquire()
            self._commit(attempt, timeout)
        if attempt.met_device_error:
            self._health.note_device_error(attempt.context.stage.title, attempt.error, attempt)
            self._retire(attempt.error.partition("\n")[0])
        if not succeeded:
            self._health.note_failure(attempt)  # now, in case the worker retires before `_review` is called
        elif not works_alone:
            self._writing.acquire()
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
        leaves_when_idle = self._leaves_between_phases and not board.keeps_gpus
        needed = [task.needs for task in board.tasks] if leaves_when_idle else board.needs
        if ending is None and Path(self._log).stem in board.dismissed:
            ending = (1, "the driver has given up on this job")
        if ending is None and self._needs not in needed and ANY_CLASS not in needed:
            ending = (0, f"no {self._needs} blocks are left")
        if ending is not None:
            status, why = ending
            if status != 0 or not self._set_ups:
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
