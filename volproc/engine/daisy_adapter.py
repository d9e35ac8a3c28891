"""daisy's server, in a process of its own: nothing but a signal can end one of its runs early.

The driver sends a phase as a line of JSON. The process answers with its port, with daisy's counts
as it goes, and with the end. The driver names each task that the ledger shows to be finished.
The process exits when the driver's end of the pipe closes.
"""

from __future__ import annotations

import base64
import contextlib
import json
import math
import os
import queue
import sys
import threading
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from volproc.launch.processes import python_command, spawn

if TYPE_CHECKING:
    from volproc.engine.driver.output_run import Task

HUNG_UP = (OSError, RuntimeError)  # daisy raises either for a connection that has closed
_FEW_THREADS = {"OPENBLAS_NUM_THREADS": "1", "TOKIO_WORKER_THREADS": "2"}
_PIPE = 99  # the descriptor on which the process answers
_RETRIES = 2**30  # the ledger counts lost workers; two blocks that fail for good could hang daisy


def task_message(task: Task, name: str, links: list[str], timeout: float | None) -> dict[str, Any]:
    grid = task.stage.grid
    return {
        "id": name,
        "shape": [grid.times, *grid.shape],
        "block": [1, *grid.block],
        "halo": [0, *map(min, task.stage.halo, grid.block)],
        "counts": grid.counts,
        "skip": base64.b64encode(np.packbits(task.skipped()).tobytes()).decode(),
        "links": links,
        "timeout": timeout,
    }


def connect(host: str, port: int, task: str) -> Any:
    """A client of one task, or None if there is no answer. It has to go in the thread that made it."""
    from daisy import v2 as daisy

    with contextlib.suppress(*HUNG_UP):
        client = daisy.Client(daisy.Context(hostname=host, port=port, task_id=task, worker_id=-1, logdir=""))
        return client if client.connected else None
    return None


class Scheduler:
    """The driver's side."""

    def __init__(self, log: Path) -> None:
        self._process = spawn(python_command("volproc.engine.daisy_adapter"), log, _FEW_THREADS, piped=True)
        self._heard: queue.SimpleQueue[dict[str, Any]] = queue.SimpleQueue()
        threading.Thread(target=self._listen, daemon=True).start()

    def start(self, host: str, tasks: list[dict[str, Any]]) -> None:
        self._send(host=host, tasks=tasks)

    def drain(self, host: str, port: int, task: str) -> None:
        """Have daisy finish a task that workers no longer serve, since the ledger holds all its blocks.

        daisy still waits for a block if its worker recorded it, and then died or lost the connection.
        """
        self._send(host=host, port=port, task=task)

    def hear(self, seconds: float) -> dict[str, Any]:
        """The next message, or an empty one after `seconds`."""
        try:
            return self._heard.get(timeout=seconds)
        except queue.Empty:
            return {}

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        assert self._process.stdin is not None
        self._process.stdin.raw.close()  # type: ignore[attr-defined]

    def _send(self, **message: Any) -> None:
        assert self._process.stdin is not None
        try:
            self._process.stdin.write(json.dumps(message).encode() + b"\n")
            self._process.stdin.flush()
        except BrokenPipeError:
            self._heard.put({"died": True})

    def _listen(self) -> None:
        assert self._process.stdout is not None
        with self._process.stdout as lines:
            for line in lines:
                if line.endswith(b"\n"):
                    self._heard.put(json.loads(line))
        self._heard.put({"died": True})


class _Observer:
    def on_start(self, states: Any) -> None:
        import psutil

        # daisy tells its port only to workers that it starts itself.
        listening = [c for c in psutil.Process().net_connections("tcp") if c.status == psutil.CONN_LISTEN]
        _say(port=listening[0].laddr.port)

    def on_progress(self, states: Any) -> None:
        _say(ready=sum(state.ready_count for state in states.values()))

    def on_finish(self, states: Any) -> None:
        return None


def _pipeline(described: list[dict[str, Any]]) -> Any:
    from daisy import v2 as daisy

    tasks: dict[str, Any] = {}
    for each in described:
        origin, halo = (0,) * len(each["shape"]), daisy.Coordinate(each["halo"])
        write = daisy.Roi(origin, each["block"])
        skip = np.unpackbits(np.frombuffer(base64.b64decode(each["skip"]), np.uint8)).view(bool)
        tasks[each["id"]] = daisy.Task(
            each["id"],
            # The total ROI is what is read, and the default fit drops the blocks at the border.
            daisy.Roi(origin, each["shape"]).grow(halo, halo),
            write.grow(halo, halo),
            write,
            fit="shrink",
            read_write_conflict=False,
            max_retries=_RETRIES,
            timeout=each["timeout"] or math.inf,  # None would mean ten minutes
            skip_mask=skip[: math.prod(each["counts"])].reshape(each["counts"]),
        )
    edges = [(tasks[before], tasks[each["id"]]) for each in described for before in each["links"]]
    return daisy.Pipeline(list(tasks.values()), edges)


def _say(**message: Any) -> None:
    os.write(_PIPE, json.dumps(message).encode() + b"\n")


def _drain(over: threading.Event, host: str, port: int, task: str) -> None:
    pause = 0.5  # most phases end by themselves before it has passed
    while not over.wait(pause):
        pause, client = min(2 * pause, 30), connect(host, port, task)
        with contextlib.suppress(*HUNG_UP):
            while client is not None:
                with client.acquire_block() as block:
                    client = None if block is None else client


def _serve() -> None:
    phases: queue.SimpleQueue[tuple[dict[str, Any], threading.Event]] = queue.SimpleQueue()

    def listen() -> None:
        # A driver that is killed may leave half a line.
        for message in (json.loads(line) for line in sys.stdin.buffer if line.endswith(b"\n")):
            if "tasks" in message:
                phases.put((message, over := threading.Event()))
            else:
                threading.Thread(target=_drain, args=(over,), kwargs=message, daemon=True).start()
        os._exit(0)

    threading.Thread(target=listen, daemon=True).start()
    os.dup2(1, _PIPE)
    os.dup2(2, 1)  # what a library prints belongs in the log
    import psutil  # noqa: F401  (now, while the driver still prepares)
    from daisy import logging as daisy_logging
    from daisy import v2 as daisy

    daisy_logging.set_log_basedir(None)
    while True:
        phase, over = phases.get()
        try:
            pipeline = _pipeline(phase["tasks"])
            daisy.run_blockwise(pipeline, progress=_Observer(), host=phase["host"], summary=False)
        except Exception as error:
            _say(error=str(error))
        else:
            _say(ended=True)
        over.set()


if __name__ == "__main__":
    _serve()
