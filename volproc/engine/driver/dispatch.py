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

from volproc.engine import daisy_adapter
from volproc.engine.daisy_adapter import DaisyServer
from volproc.engine.driver.fault_review import FaultReview, Workers
from volproc.engine.driver.jobs import Activity, JobSupervisor
from volproc.engine.driver.output_run import StageRun
from volproc.engine.driver.phases import Phase, Runs
from volproc.engine.driver.progress import Progress
from volproc.engine.errors import RunStopped
from volproc.engine.planning.resources import Pools
from volproc.engine.workfolder.board import (
    ANY_CLASS,
    BOARD_FILE,
    HEARTBEAT,
    Board,
    PostedStage,
    StageReference,
)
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
        runs: Runs,
        pools: Pools,
        db: Database,
        run_token: str,
        retries: int,
        timeout: float | None,
        progress: Progress,
    ) -> None:
        self._operations = operations
        self._runs = runs
        self._pools = pools
        self._db = db
        self._run_token = run_token
        self._retries = retries
        self._timeout = timeout
        self._progress = progress
        self._first_output = next(iter(runs.values()))  # its work folder holds the board and the logs
        self._supervisors: dict[str, JobSupervisor] = {}  # by class of worker
        self._review = FaultReview(
            FaultFolder(self._first_output.folder, run_token), self._workers_of, retries
        )
        self._server: DaisyServer | None = None
        self._port: int | None = None  # of daisy's server, while a phase runs
        self._phase: Phase = {}  # each running stage, with those that it is linked to
        self._phase_number = 0
        self._posted_stages = 0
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
        self._post_board()
        self._supervise_jobs()
        if self._server is None:
            self._server = DaisyServer(self._first_output.folder.logs / "scheduler.log")
        tasks = [self._daisy_task(stage_run) for stage_run in phase]
        self._server.start_phase(self._pools.host, self._pools.port, tasks)

        tried_every_block = self._wait_for_phase(self._server, should_stop)
        if not tried_every_block:
            self._stop_server()

        for stage_run in phase:
            stage_run.recount()
        self._port = None
        self._post_board()
        if all(stage_run.finished for stage_run in phase):
            self._supervise_jobs()  # so that no GPU is held through what the driver does next
        return tried_every_block

    def _wait_for_phase(self, server: DaisyServer, should_stop: Callable[[], bool]) -> bool:
        """Look after the phase until daisy ends it, and return True. Return False if it must be cut short."""
        unfinished = list(self._phase)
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
            self._review.poll(list(self._phase))

            if self._port is not None:
                for stage_run in [each for each in unfinished if each.finished]:
                    unfinished.remove(stage_run)
                    server.acknowledge_rest(self._pools.host, self._port, self._task_id(stage_run))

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
        """Take finished stages off the board, and keep up to one job running for each remaining block."""
        if self._posted_stages != len(self._unfinished_stages()):
            self._post_board()
        for worker_class, supervisor in self._supervisors.items():
            served = [each for each in self._phase if self._pools.class_of(each.stage) == worker_class]
            blocks = sum(stage_run.remaining for stage_run in served)
            if worker_class == "gpu" and blocks == 0:
                supervisor.stop_all(_CLEAN_UP_SECONDS)  # idle GPUs are too dear to keep for a later phase
            else:
                supervisor.resize(blocks)
                supervisor.poll(self._activity)
        if self._posted_dismissals != len(self._dismissed_jobs()):
            self._post_board()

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
        for stage_run in self._phase:
            stage_run.recount()
            stage = stage_run.stage
            for state in (OPEN, FAILED):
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
        stage_runs = self._unfinished_stages()
        self._posted_stages = len(stage_runs)
        self._posted_dismissals = len(self._dismissed_jobs())
        board = Board(
            run=self._run_token,
            ended=ended,
            driver=socket.gethostname(),
            db=str(self._db),
            retries=self._retries,
            address=None if self._port is None or ended else (self._pools.host, self._port),
            needs=self._classes_still_needed(),
            outputs=[_manifest_for_workers(operation) for operation in self._operations],
            tasks=[self._posted_stage(stage_run) for stage_run in stage_runs],
            dismissed=self._dismissed_jobs(),
        )
        board.post(self._first_output.folder)

    def _unfinished_stages(self) -> list[StageRun]:
        return [stage_run for stage_run in self._phase if not stage_run.finished]

    def _classes_still_needed(self) -> list[str]:
        classes = {self._pools.class_of(stage_run.stage) for stage_run in self._unfinished_stages()}
        for output_run in self._runs.values():
            finished = [stage_run.stage for stage_run in output_run.stage_runs if stage_run.finished]
            classes |= {self._posted_class(stage) for stage in output_run.stages if stage not in finished}
        return sorted(classes)

    def _posted_class(self, stage: Stage) -> str:
        return ANY_CLASS if self._pools.takes_any_class(stage) else self._pools.class_of(stage)

    def _posted_stage(self, stage_run: StageRun) -> PostedStage:
        return PostedStage(
            id=self._task_id(stage_run),
            stage=self._reference(stage_run),
            needs=self._posted_class(stage_run.stage),
            counts=list(stage_run.stage.grid.counts),
            links=[self._reference(before) for before in self._phase[stage_run]],
            blocks=stage_run.remaining,
            timeout=self._time_limit(stage_run),
        )

    def _reference(self, stage_run: StageRun) -> StageReference:
        return self._operations.index(stage_run.output_run.operation), stage_run.stage.name

    def _time_limit(self, stage_run: StageRun) -> float | None:
        """Return the seconds that a block may take. A reduction, such as agglomeration, has no limit."""
        is_reduction = stage_run.stage.grid.shape == (1,)
        return None if is_reduction else self._timeout

    def _send_heartbeats(self) -> None:
        while not self._closed.wait(HEARTBEAT):
            with contextlib.suppress(OSError):
                os.utime(self._first_output.folder.path / BOARD_FILE)

    def _owns_output(self) -> bool:
        """Return False if another run has taken over the work folder."""
        current_run = self._first_output.folder.read("run")
        return current_run is not None and current_run["run"] == self._run_token

    # daisy's server.

    def _task_id(self, stage_run: StageRun) -> str:
        return f"{stage_run.stage.key}-{self._run_token}-{self._phase_number}"

    def _daisy_task(self, stage_run: StageRun) -> dict[str, Any]:
        return daisy_adapter.describe_task(
            self._task_id(stage_run),
            stage_run.stage.grid,
            stage_run.stage.halo,
            skipped=stage_run.skipped(),
            links=[self._task_id(before) for before in self._phase[stage_run]],
            time_limit=self._time_limit(stage_run),
        )

    def _stop_server(self) -> None:
        if self._server is not None:
            self._server.close()
            self._server = None


def _manifest_for_workers(operation: Operation) -> Manifest:
    """Return the run's manifest of an operation, with the place where its work folder is now."""
    assert operation.manifest is not None
    return replace(operation.manifest, workdir=operation.workdir)
