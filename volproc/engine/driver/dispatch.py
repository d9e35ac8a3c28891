"""Phases that are computed by worker processes."""

from __future__ import annotations

import contextlib
import os
import shlex
import socket
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any
from urllib.parse import quote

from volproc.engine.daisy_adapter import DaisyServer
from volproc.engine.driver.fault_review import FaultReview, Workers
from volproc.engine.driver.jobs import Activity, JobSupervisor
from volproc.engine.driver.outputs.claiming import Claims
from volproc.engine.driver.outputs.stage_run import StageRun, recount
from volproc.engine.driver.phases import Phase
from volproc.engine.driver.progress import Progress
from volproc.engine.driver.tasks import Task, tasks_of
from volproc.engine.errors import RunStopped
from volproc.engine.planning.dag import with_upstream
from volproc.engine.planning.resources import Pools
from volproc.engine.workfolder.board import (
    ANY_CLASS,
    BOARD_FILE,
    HEARTBEAT,
    Board,
    PostedStage,
    PostedTask,
    StageReference,
)
from volproc.engine.workfolder.digest_stage import DigestStage
from volproc.engine.workfolder.faults import FaultFolder
from volproc.engine.workfolder.folder import SECRET_FILE
from volproc.graph.operation import Operation
from volproc.graph.stage import Stage
from volproc.launch.base import Launcher
from volproc.launch.processes import python_command
from volproc.ledger import FAILED, OPEN, Database
from volproc.storage.fs.atomic import write_bytes
from volproc.storage.manifest import Manifest

_STALL_CHECK_SECONDS = 60  # a phase is restarted if it is stalled at two checks in a row
_CLEAN_UP_SECONDS = 15  # that workers get to clean up after their stages


class Dispatcher:
    """Runs phases on workers: it posts the board, runs daisy's server, and keeps the jobs going.

    Use it in a `with` block, which ends all jobs when it is left.
    """

    def __init__(
        self,
        operations: Sequence[Operation],
        claims: Claims,
        pools: Pools,
        db: Database,
        run_token: str,
        retries: int,
        timeout: float | None,
        progress: Progress,
    ) -> None:
        self._positions = {operation: position for position, operation in enumerate(operations)}
        self._claims = claims
        self._pools = pools
        self._db = db
        self._run_token = run_token
        self._retries = retries
        self._timeout = timeout
        self._progress = progress
        self._first_output = claims.lead  # its work folder holds the board and the logs
        self._supervisors: dict[str, JobSupervisor] = {}  # by class of worker
        self._review = FaultReview(
            FaultFolder(self._first_output.folder, run_token), self._workers_of, retries
        )
        self._server: DaisyServer | None = None
        self._port: int | None = None  # of daisy's server, while a phase runs
        self._phase: Phase = {}  # each running stage, with those that it is linked to
        self._phase_number = 0
        self._tasks: list[Task] = []
        self._manifests: dict[int, Manifest] = {}  # for the board
        self._posted_tasks = 0
        self._posted_dismissals = 0
        self._closed = threading.Event()

    def __enter__(self) -> Dispatcher:
        folder = self._first_output.folder
        folder.logs.mkdir(exist_ok=True)
        if self._db.has_password and not self._pools.all_local:
            write_bytes(folder.path / SECRET_FILE, self._db.url.encode(), private=True)
        self._post_board()
        for worker_class, pool in self._pools.by_class.items():
            if isinstance(pool, Launcher):
                self._supervisors[worker_class] = self._make_supervisor(worker_class, pool)
            else:
                flags = "" if worker_class == "cpu" else f" --needs {worker_class}"
                self._progress.say(
                    f"waiting for workers: volproc worker {shlex.quote(self._first_output.path)}{flags}"
                )
        threading.Thread(target=self._send_heartbeats, daemon=True).start()
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: Any) -> None:
        self._closed.set()
        self._phase = {}
        self._tasks = []
        self._manifests = {}
        grace_seconds = _CLEAN_UP_SECONDS if error_type is None else 0
        # The callbacks run in reverse order, and each runs even if another fails.
        with contextlib.ExitStack() as stack:
            stack.callback((self._first_output.folder.path / SECRET_FILE).unlink, missing_ok=True)
            stack.callback(self._stop_server)
            for supervisor in self._supervisors.values():
                stack.callback(supervisor.stop_all, grace_seconds)
            with contextlib.suppress(OSError):
                if self._owns_output():
                    self._post_board(ended=True)

    def run_phase(self, phase: Phase, should_stop: Callable[[], bool]) -> bool:
        """Have the workers compute `phase`. Return whether they tried every block."""
        self._phase = phase
        self._phase_number += 1
        self._tasks = tasks_of(phase, f"{self._run_token}-{self._phase_number}", self._kind_of)
        self._manifests = self._manifests_for_workers()
        self._post_board()
        self._supervise_jobs()
        if self._server is None:
            self._server = DaisyServer(self._first_output.folder.logs / "scheduler.log")
        tasks = [task.for_daisy(self._time_limit(task.stage_runs[0])) for task in self._tasks]
        self._server.start_phase(self._pools.host, self._pools.port, tasks)

        tried_every_block = self._wait_for_phase(self._server, should_stop)
        if not tried_every_block:
            self._stop_server()

        recount(phase)
        self._port = None
        self._post_board()
        if all(stage_run.finished for stage_run in phase):
            self._supervise_jobs()  # so that no GPU is held through what the driver does next
        return tried_every_block

    def _wait_for_phase(self, server: DaisyServer, should_stop: Callable[[], bool]) -> bool:
        """Look after the phase until daisy ends it, and return True. Return False if it must be cut short."""
        unfinished = list(self._tasks)
        blocks_to_hand_out = 1
        last_check = time.monotonic()
        was_stalled = False
        while True:
            message = server.receive(seconds=0.02)
            if "ended" in message:
                return True
            if "error" in message:
                raise RunStopped(f"daisy cannot serve at {self._pools.host}: {message['error']}")
            if "port" in message:
                self._port = message["port"]
                self._post_board()
            blocks_to_hand_out = message.get("ready", blocks_to_hand_out)
            must_stop = should_stop() or "died" in message
            self._supervise_jobs()
            self._review.poll(self._phase)

            if self._port is not None:
                for task in [each for each in unfinished if each.finished]:
                    unfinished.remove(task)
                    server.acknowledge_rest(self._pools.host, self._port, task.id)

            if time.monotonic() - last_check > _STALL_CHECK_SECONDS:
                if not self._owns_output():
                    raise RunStopped(f"another run has taken over {self._first_output.path}")
                # A host that vanishes closes no connection, so daisy would wait for its blocks for ever.
                is_stalled = blocks_to_hand_out == 0 and not self._any_worker_has_a_block()
                must_stop = must_stop or (was_stalled and is_stalled)
                was_stalled = is_stalled
                last_check = time.monotonic()
            if must_stop:
                return False

    # The jobs.

    def _make_supervisor(self, worker_class: str, launcher: Launcher) -> JobSupervisor:
        folder = self._first_output.folder
        # Quoted as in a URL, the path stays one word however many shells it passes through.
        quoted_path = quote(os.fsencode(folder.path))
        words = ["worker", quoted_path, f"--run={self._run_token}", f"--needs={worker_class}"]
        threads = launcher.worker_threads()
        if threads:
            words.append(f"--threads={threads}")
        env = {"VOLPROC_DB": self._db.url} if self._db.shared else {}
        name = f"{time.strftime('%Y%m%d-%H%M%S')}-{self._run_token[:4]}-{worker_class}"
        command = python_command("volproc", *words)
        return JobSupervisor(launcher, command, env, folder.logs, name, self._review.retirement)

    def _supervise_jobs(self) -> None:
        """Take finished tasks off the board, and keep up to one job running for each remaining block."""
        if self._posted_tasks != len(self._unfinished_tasks()):
            self._post_board()
        for worker_class, supervisor in self._supervisors.items():
            served = [
                each for each in self._tasks if self._pools.class_of(each.stage_runs[0].stage) == worker_class
            ]
            blocks = sum(task.remaining for task in served)
            if worker_class == "gpu" and blocks == 0 and not self._gpus_are_needed_soon():
                supervisor.stop_all(_CLEAN_UP_SECONDS)  # idle GPUs are too dear to keep for a later phase
            else:
                supervisor.resize(blocks)
                supervisor.poll(self._activity)
        if self._posted_dismissals != len(self._dismissed_jobs()):
            self._post_board()

    def _gpus_are_needed_soon(self) -> bool:
        continued = [each.stage for each in self._phase if each.stage.is_continued]
        return "gpu" in {*map(self._pools.class_of, continued), *self._classes_of_waiting_outputs()}

    def _dismissed_jobs(self) -> list[str]:
        return [name for supervisor in self._supervisors.values() for name in supervisor.dismissed]

    def _workers_of(self, stage_run: StageRun) -> Workers:
        supervisor = self._supervisors.get(self._pools.class_of(stage_run.stage))
        if supervisor is None:
            return Workers(running=None, queued=set(), ended=set())
        return Workers(supervisor.logs(queued=False), supervisor.logs(queued=True), supervisor.ended_logs)

    def _activity(self) -> Activity:
        """Return two values. The first changes when a block is begun, and the second when one ends."""
        begun = 0
        ended = 0
        recount(self._phase)
        for stage_run in self._phase:
            stage = stage_run.stage
            for state in () if stage_run.finished else (OPEN, FAILED):
                begun += sum(row.attempts for row in stage.ledger.rows(stage.key, state))
            ended += stage_run.done + stage_run.failing
        # The counts start again in each phase, and `begun` falls when a block is finished.
        changes_when_begun = (self._phase_number, begun, ended)
        changes_when_ended = (self._phase_number, ended)
        return changes_when_begun, changes_when_ended

    def _any_worker_has_a_block(self) -> bool:
        ended_logs = {path for supervisor in self._supervisors.values() for path in supervisor.ended_logs}
        for stage in (stage_run.stage for stage_run in self._phase):
            if any(row.log not in ended_logs for row in stage.ledger.rows(stage.key, OPEN)):
                return True
        return False

    # The board.

    def _post_board(self, *, ended: bool = False) -> None:
        tasks = self._unfinished_tasks()
        self._posted_tasks = len(tasks)
        self._posted_dismissals = len(self._dismissed_jobs())
        board = Board(
            run=self._run_token,
            ended=ended,
            driver=socket.gethostname(),
            db=str(self._db),
            retries=self._retries,
            address=None if self._port is None or ended else (self._pools.host, self._port),
            needs=self._classes_still_needed(),
            outputs=self._manifests if tasks else {},
            tasks=[self._posted_task(task) for task in tasks],
            dismissed=self._dismissed_jobs(),
            keeps_gpus=self._gpus_are_needed_soon(),
        )
        board.post(self._first_output.folder)

    def _unfinished_tasks(self) -> list[Task]:
        return [task for task in self._tasks if not task.finished]

    def _manifests_for_workers(self) -> dict[int, Manifest]:
        """Return the manifests of the phase's operations, and of all that those read from."""
        manifests = {}
        for operation in with_upstream(stage_run.output_run.operation for stage_run in self._phase):
            assert operation.manifest is not None
            manifests[self._positions[operation]] = replace(operation.manifest, workdir=operation.workdir)
        return manifests

    def _classes_still_needed(self) -> list[str]:
        classes = {self._posted_class(task.stage_runs[0].stage) for task in self._unfinished_tasks()}
        for output_run in self._claims.open_runs():
            finished = {stage_run.stage for stage_run in output_run.stage_runs if stage_run.finished}
            classes |= {self._posted_class(stage) for stage in output_run.stages if stage not in finished}
        return sorted(classes | self._classes_of_waiting_outputs())

    def _classes_of_waiting_outputs(self) -> set[str]:
        unfinished = (decision for decision in self._claims.waiting if not decision.manifest.complete)
        return {self._posted_class(stage) for decision in unfinished for stage in decision.stages}

    def _posted_class(self, stage: Stage) -> str:
        return ANY_CLASS if self._pools.takes_any_class(stage) else self._pools.class_of(stage)

    def _kind_of(self, stage_run: StageRun) -> object:
        """Return what stages must have in common to share a task. Digests go first, so they are apart."""
        stage = stage_run.stage
        return self._posted_class(stage), self._time_limit(stage_run), isinstance(stage, DigestStage)

    def _posted_task(self, task: Task) -> PostedTask:
        first = task.stage_runs[0]
        stages = [
            PostedStage(
                stage=self._reference(stage_run),
                counts=list(stage_run.stage.grid.counts),
                links=[self._reference(before) for before in self._phase[stage_run]],
            )
            for stage_run in task.stage_runs
        ]
        needs = self._posted_class(first.stage)
        return PostedTask(task.id, stages, needs, task.remaining, self._time_limit(first))

    def _reference(self, stage_run: StageRun) -> StageReference:
        return self._positions[stage_run.output_run.operation], stage_run.stage.name

    def _time_limit(self, stage_run: StageRun) -> float | None:
        """Return the seconds that a block may take. A reduction, such as agglomeration, has no limit."""
        is_reduction = stage_run.stage.grid.shape == (1,) or isinstance(stage_run.stage, DigestStage)
        return None if is_reduction else self._timeout

    def _send_heartbeats(self) -> None:
        while not self._closed.wait(HEARTBEAT):
            with contextlib.suppress(OSError):
                os.utime(self._first_output.folder.path / BOARD_FILE)

    def _owns_output(self) -> bool:
        """Return False if another run has taken over the work folder."""
        current_run = self._first_output.folder.read("run")
        return current_run is not None and current_run["run"] == self._run_token

    def _stop_server(self) -> None:
        if self._server is not None:
            self._server.close()
            self._server = None
