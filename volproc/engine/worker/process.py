"""A worker process: it follows a run from phase to phase, and computes the blocks of its class."""

from __future__ import annotations

import contextlib
import errno
import faulthandler
import itertools
import logging
import os
import queue
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NoReturn

from volproc.engine.driver.jobs import DISK_FULL_STATUS, TIMED_OUT_STATUS
from volproc.engine.driver.output_run import bind
from volproc.engine.worker.attempt import Attempt, DiskFull, Setting, Station, set_up
from volproc.engine.worker.fetcher import Lanes, Offer
from volproc.engine.worker.joining import Follower
from volproc.engine.workfolder import saved_plan
from volproc.engine.workfolder.folder import Superseded, WorkFolder
from volproc.errors import InputError, VolprocError
from volproc.graph.operation import Operation
from volproc.graph.stage import BlockFunction, Stage
from volproc.storage.manifest import Manifest

_READ_AHEAD = 64  # blocks left in a GPU stage, from which it is worth holding the next one


@dataclass
class _Serving:
    """A task on the board, and what its stage has set up here."""

    described: dict[str, Any]
    lanes: Lanes
    function: BlockFunction | None = None
    stack: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)


class Worker:
    def __init__(self, follower: Follower, needs: str, db: str | None, log: str, *, launched: bool) -> None:
        self._follower, self._needs, self._given_db, self._log = follower, needs, db, log
        self._events: queue.PriorityQueue[tuple[int, int, Offer | None]] = queue.PriorityQueue()
        self._eager = launched and needs == "gpu"
        self._order = itertools.count()
        self._operations: list[Operation] = []
        self._stages: dict[int, dict[str, Stage]] = {}
        self._serving: dict[str, _Serving] = {}  # by stage key
        self._writing = threading.Lock()
        self._deadlines: dict[Attempt, tuple[float, float, int]] = {}
        self._over: str | None = None

    def work(self) -> NoReturn:
        try:
            if (verdict := self._follower.verdict()) is not None:
                _leave(*verdict)
            threading.Thread(target=self._monitor, daemon=True).start()
            self._load()
            board = None
            while self._over is None:
                if board is not self._follower.board:
                    self._follow(board := self._follower.board)
                if (offer := self._events.get()[2]) is not None:
                    self._take(offer)
            self._follow({"tasks": []})
            _leave(0, self._over)
        except BaseException as error:
            _fatal(error)

    def _load(self) -> None:
        folder = self._follower.folder
        about = folder.read("plan") or {}
        if about.get("volproc") != saved_plan.fingerprint():
            raise InputError(
                f"this worker has volproc {saved_plan.fingerprint()}, "
                f"but the driver has {about.get('volproc')}"
            )
        self._db = self._follower.database(self._given_db)
        with contextlib.suppress(OSError):
            os.chdir(about["cwd"])  # the user's functions may name files as the driver would
        self._operations = list(saved_plan.load(folder).all)
        saved_plan.require_same_code(folder)
        logging.getLogger("daisy").setLevel(logging.ERROR)  # it warns of each phase that has ended
        import daisy  # noqa: F401  (here, and not in several lanes at once)

    def _follow(self, board: dict[str, Any]) -> None:
        """Open lanes to the tasks on the board, and clean up after those that have left it."""
        for operation, output in zip(self._operations, board.get("outputs", ()), strict=False):
            operation.destination.workdir = output["workdir"]
            operation.record = Manifest(
                operation.name, output["id"], output["revision"], tokens=output["tokens"]
            )
        ours = {self._stage(*t["stage"]).binding.key: t for t in board["tasks"] if t["needs"] == self._needs}
        for key, serving in list(self._serving.items()):
            if key not in ours or not board["address"] or ours[key]["id"] != serving.described["id"]:
                serving.lanes.closed.set()
            if key not in ours:
                with self._writing:
                    serving.stack.close()
                del self._serving[key]
        for rank, (key, task) in enumerate(ours.items()):
            if not board["address"] or (
                key in self._serving and not self._serving[key].lanes.closed.is_set()
            ):
                continue
            station = self._station(task, board)
            ahead = self._needs == "gpu" and station.stage.reads_ahead and task["blocks"] >= _READ_AHEAD
            # Later stages go first, while what they read is still in the page cache.
            lanes = Lanes(
                task["id"], board["address"], station, ahead, partial(self._tell, -1 - rank), _fatal
            )
            serving = self._serving.setdefault(key, _Serving(task, lanes))
            serving.described, serving.lanes = task, lanes

    def _stage(self, number: int, name: str) -> Stage:
        if number not in self._stages:
            operation = self._operations[number]
            record, folder = operation.record, WorkFolder(operation.destination.work_folder())
            assert record is not None
            ledger = self._db.open(record.id, folder.path)
            if ledger.marker() not in (folder.read("state") or {}).get("markers", ()):
                raise InputError(f"{self._db} is not the run's database, {self._follower.board['db']}")
            ledger.retry_on_disconnect()
            stages = operation.stages()
            bind(stages, record, folder, ledger)
            self._stages[number] = {stage.name: stage for stage in stages}
        return self._stages[number][name]

    def _station(self, task: dict[str, Any], board: dict[str, Any]) -> Station:
        stage = self._stage(*task["stage"])
        if list(stage.grid.counts) != task["counts"]:
            raise InputError(f"stage {stage.name} has other blocks here than on the driver")
        folder = WorkFolder(self._operations[task["stage"][0]].destination.work_folder())
        links = [(before, before.wanted()) for before in itertools.starmap(self._stage, task["links"])]
        return Station(stage, folder, Setting(self._follower.run, board["retries"], self._log), links)

    def _tell(self, priority: int, offer: Offer | None = None) -> None:
        self._events.put((priority, next(self._order), offer))

    def _take(self, offer: Offer) -> None:
        attempt, serving = offer.attempt, self._serving.get(offer.lanes.station.stage.binding.key)
        if serving is not None and not offer.lanes.closed.is_set():
            if serving.function is None:
                serving.function = serving.stack.enter_context(set_up(attempt.station.stage))
            self._compute(offer, serving.function, serving.described["timeout"])
        offer.taken.set()

    def _compute(self, offer: Offer, function: BlockFunction, timeout: float | None) -> None:
        attempt = offer.attempt
        if not attempt.begin():
            return
        if attempt.lost:  # it may end this worker too, and should take no other block with it
            with self._writing:
                pass
        with self._timed(attempt, timeout):
            computed = attempt.compute(function)
        if computed:
            self._writing.acquire()
            if attempt.lost:
                self._commit(attempt, timeout)
            else:
                offer.then = partial(self._commit, attempt, timeout)

    def _commit(self, attempt: Attempt, timeout: float | None) -> None:
        try:
            attempt.commit(partial(self._timed, attempt, timeout))
        finally:
            self._writing.release()

    @contextlib.contextmanager
    def _timed(self, attempt: Attempt, timeout: float | None) -> Iterator[None]:
        if timeout is None:
            yield
            return
        self._deadlines[attempt] = time.monotonic() + timeout, timeout, threading.get_ident()
        main = threading.current_thread() is threading.main_thread()
        if main:  # for code that never lets go of the interpreter, so that the monitor cannot run
            faulthandler.dump_traceback_later(timeout + 10, exit=True)
        try:
            yield
        finally:
            del self._deadlines[attempt]
            if main:
                faulthandler.cancel_dump_traceback_later()

    def _monitor(self) -> None:
        follower = self._follower
        try:
            while True:
                board = follower.board
                verdict = follower.verdict()
                # GPU jobs that the driver started leave between their phases too; it starts new ones.
                coming = (
                    [t["needs"] for t in follower.board["tasks"]] if self._eager else follower.board["needs"]
                )
                if verdict is None and self._needs not in coming:
                    verdict = 0, f"no {self._needs} blocks are left"
                if verdict is not None and (
                    verdict[0] or not any(s.function for s in [*self._serving.values()])
                ):
                    _leave(*verdict)
                self._over = self._over or (verdict and verdict[1])
                if follower.board is not board or self._over:
                    self._tell(-sys.maxsize)
                for attempt, (deadline, timeout, thread) in list(self._deadlines.items()):
                    if time.monotonic() > deadline:
                        self._give_up(attempt, timeout, thread)
                time.sleep(0.02 if follower.near else 0.5)
        except BaseException as error:
            _fatal(error)

    def _give_up(self, attempt: Attempt, timeout: float, thread: int) -> NoReturn:
        stack = "".join(traceback.format_stack(sys._current_frames()[thread]))
        attempt.fail(f"timed out after {timeout:g} s\nIt was at:\n{stack}")
        self._writing.acquire(timeout=2)
        _leave(TIMED_OUT_STATUS, "a block timed out, and nothing else can stop it")


def _fatal(error: BaseException) -> NoReturn:
    if isinstance(error, DiskFull) or (isinstance(error, OSError) and error.errno == errno.ENOSPC):
        _leave(DISK_FULL_STATUS, f"the disk is full: {error}")
    if isinstance(error, KeyboardInterrupt):
        _leave(130, "interrupted")
    if isinstance(error, VolprocError):
        _leave(1 if isinstance(error, Superseded) else 2, str(error))
    _leave(1, "".join(traceback.format_exception(error)).rstrip())


def _leave(status: int, why: str) -> NoReturn:
    """Exit at once: lanes may be waiting on daisy, and a hung block would never return."""
    with contextlib.suppress(OSError, ValueError):
        sys.stdout.flush()
        print(f"volproc worker: {why}", file=sys.stderr, flush=True)
    os._exit(status)
