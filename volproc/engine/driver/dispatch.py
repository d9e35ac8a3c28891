"""Phases run by worker processes, which follow a board in the first work folder.

The board says which daisy tasks are on, and where. A worker serves one phase after another, so
a job queues, imports and connects only once.
"""

from __future__ import annotations

import contextlib
import os
import shlex
import socket
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any
from urllib.parse import quote

from volproc.engine.daisy_adapter import Scheduler, task_message
from volproc.engine.driver.jobs import Activity, Crew, WorkersFailed
from volproc.engine.driver.output_run import Target, Task
from volproc.engine.driver.phases import Phase
from volproc.engine.driver.progress import Silent
from volproc.engine.planning.resources import Pools
from volproc.engine.worker.attempt import Setting
from volproc.engine.workfolder.folder import SECRET, Superseded
from volproc.graph.operation import Operation
from volproc.launch.base import Launcher
from volproc.launch.processes import python_command
from volproc.ledger import FAILED, OPEN, Database
from volproc.storage.fs.atomic import write_bytes

HEARTBEAT = 30  # seconds
STALLED = 120  # seconds in which daisy has no block to give and no worker has one
_TEARDOWN = 15  # seconds that workers get for the clean-up of their stages


class Dispatcher:
    def __init__(
        self,
        operations: Sequence[Operation],
        targets: Mapping[Operation, Target],
        pools: Pools,
        db: Database,
        setting: Setting,
        timeout: float | None,
        progress: Silent,
    ) -> None:
        self._operations, self._targets, self._pools = operations, targets, pools
        self._db, self._setting, self._timeout, self._progress = db, setting, timeout, progress
        self._lead = next(iter(targets.values()))
        self._crews: dict[str, Crew] = {}
        self._scheduler: Scheduler | None = None
        self._phase: Phase = {}
        self._port: int | None = None
        self._posted = 0  # tasks on the board
        self._number, self._closed = 0, threading.Event()

    def __enter__(self) -> Dispatcher:
        folder, run = self._lead.folder, self._setting.run
        folder.logs.mkdir(exist_ok=True)
        secret = self._db.url != str(self._db)
        if secret and not self._pools.local:
            write_bytes(folder.path / SECRET, self._db.url.encode(), private=True)
        self._post()
        env = {"VOLPROC_DB": self._db.url} if self._db.shared else {}
        for needs, pool in self._pools.by_class.items():
            if not isinstance(pool, Launcher):
                flags = "" if needs == "cpu" else f" --needs {needs}"
                self._progress.say(
                    f"waiting for workers: volproc worker {shlex.quote(self._lead.path)}{flags}"
                )
                continue
            # Quoted as in a URL, the path is one word however many shells it passes through.
            words = ["worker", quote(os.fsencode(folder.path)), f"--run={run}", f"--needs={needs}"]
            words += [f"--threads={threads}"] if (threads := pool.worker_threads()) else []
            name = f"{time.strftime('%Y%m%d-%H%M%S')}-{run[:4]}-{needs}"
            self._crews[needs] = Crew(pool, python_command("volproc", *words), env, folder.logs, name)
        threading.Thread(target=self._beat, daemon=True).start()
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: Any) -> None:
        self._closed.set()
        self._phase = {}
        with contextlib.ExitStack() as stack:
            stack.callback((self._lead.folder.path / SECRET).unlink, missing_ok=True)
            stack.callback(self._end_scheduler)
            for crew in self._crews.values():
                stack.callback(crew.dismiss, _TEARDOWN if kind is None else 0)
            with contextlib.suppress(OSError):
                if self._current():
                    self._post(ended=True)

    def run(self, phase: Phase, watch: Callable[[], bool]) -> bool:
        self._phase, self._number = phase, self._number + 1
        self._post()
        self._tend()
        self._scheduler = scheduler = self._scheduler or Scheduler(self._lead.folder.logs / "scheduler.log")
        tasks = [
            task_message(task, self._name(task), list(map(self._name, links)), self._backstop(task))
            for task, links in phase.items()
        ]
        scheduler.start(self._pools.host, tasks)
        ready, checked, stalled, served = 1, time.monotonic(), False, set(phase)
        while not (heard := scheduler.hear(0.02)).get("ended"):
            if "error" in heard:
                raise WorkersFailed(f"daisy cannot serve at {self._pools.host}: {heard['error']}")
            if "port" in heard:
                self._post(port=heard["port"])
            ready = heard.get("ready", ready)
            stop = watch() or "died" in heard
            self._tend()
            for task in [task for task in served if task.finished]:
                if self._port is not None:
                    served.remove(task)
                    scheduler.drain(self._pools.host, self._port, self._name(task))
            if time.monotonic() - checked > STALLED / 2:
                if not self._current():
                    raise Superseded(f"another run has taken over {self._lead.path}")
                # A host that vanishes closes no connection, so daisy would wait for its blocks for ever.
                was, stalled, checked = stalled, not ready and not self._busy(), time.monotonic()
                stop |= was and stalled
            if stop:
                self._end_scheduler()
                break
        for task in phase:
            task.recount()
        self._post()
        if all(task.finished for task in phase):
            self._tend()  # so that no GPU waits through what the driver does next
        return bool(heard.get("ended"))

    def _tend(self) -> None:
        if self._posted != sum(not task.finished for task in self._phase):
            self._post(port=self._port)
        for needs, crew in self._crews.items():
            left = sum(t.total - t.done for t in self._phase if self._pools.resource(t.stage) == needs)
            if needs == "gpu" and not left:
                crew.dismiss(_TEARDOWN)
                continue
            crew.need(left)
            crew.tend(self._activity)

    def _post(self, *, port: int | None = None, ended: bool = False) -> None:
        tasks = [task for task in self._phase if not task.finished]
        self._port, self._posted = port, len(tasks)
        later = [
            stage
            for target in self._targets.values()
            for stage in target.stages
            if not any(task.stage is stage and task.finished for task in target.tasks)
        ]
        self._lead.folder.write(
            "board",
            run=self._setting.run,
            ended=ended,
            driver=socket.gethostname(),
            db=str(self._db),
            retries=self._setting.retries,
            address=port and [self._pools.host, port],
            needs=sorted(set(map(self._pools.resource, later))),
            outputs=[self._output(operation) for operation in self._operations],
            tasks=[self._task(task) for task in tasks],
        )

    def _output(self, operation: Operation) -> dict[str, Any]:
        record = operation.record
        assert record is not None
        return record.identity() | {"tokens": record.tokens, "workdir": operation.destination.workdir}

    def _task(self, task: Task) -> dict[str, Any]:
        def place(each: Task) -> list[Any]:
            return [self._operations.index(each.target.operation), each.stage.name]

        return {
            "id": self._name(task),
            "stage": place(task),
            "needs": self._pools.resource(task.stage),
            "counts": task.stage.grid.counts,
            "links": list(map(place, self._phase[task])),
            "blocks": task.total - task.done,
            "timeout": self._limit(task),
        }

    def _name(self, task: Task) -> str:
        return f"{task.key}-{self._setting.run}-{self._number}"

    def _limit(self, task: Task) -> float | None:
        """A reduction over all blocks, such as agglomeration, has no time limit."""
        return None if task.stage.grid.shape == (1,) else self._timeout

    def _backstop(self, task: Task) -> float | None:
        """daisy's own timeout, for a worker too frozen to keep ours. It includes time spent waiting."""
        limit = self._limit(task)
        return limit and 4 * limit + 1800

    def _activity(self) -> Activity:
        begun = ended = 0
        for task in self._phase:
            task.recount()
            ledger = task.target.ledger
            begun += sum(row.attempts for state in (OPEN, FAILED) for row in ledger.rows(task.key, state))
            ended += task.done + task.failing
        return Activity((self._number, begun, ended), (self._number, ended))

    def _busy(self) -> bool:
        lost = {log for crew in self._crews.values() for log in crew.lost}
        return any(row.log not in lost for t in self._phase for row in t.target.ledger.rows(t.key, OPEN))

    def _current(self) -> bool:
        return (self._lead.folder.read("run") or {}).get("run") == self._setting.run

    def _end_scheduler(self) -> None:
        if self._scheduler is not None:
            self._scheduler.close()
            self._scheduler = None

    def _beat(self) -> None:
        while not self._closed.wait(HEARTBEAT):
            with contextlib.suppress(OSError):
                os.utime(self._lead.folder.path / "board.json")
