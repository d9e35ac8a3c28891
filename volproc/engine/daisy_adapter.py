"""All of volproc's contact with daisy, and each workaround that daisy 2.0 needs.

daisy hands out the blocks of a phase, in an order that respects the links between stages. volproc does
the rest itself: it starts the workers, retries blocks, and trusts only the ledger about what is done.

daisy's server runs in a process of its own, because only a signal can end one of its runs early. The
driver holds a `DaisyServer`, and the two exchange lines of JSON. The process runs `_serve`, and exits
when the driver's end of the pipe closes.

tests/engine/test_daisy.py shows the behaviour behind each workaround, and fails once daisy changes it.
"""

from __future__ import annotations

import base64
import contextlib
import json
import logging
import math
import os
import queue
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from volproc.engine import network
from volproc.launch.processes import python_command, spawn

if TYPE_CHECKING:
    from funlib.geometry import Roi

    from volproc.engine.relay import Relay
    from volproc.graph.grid import Grid

_CONNECTION_CLOSED = (OSError, RuntimeError)  # daisy raises either one
_FEW_THREADS = {"OPENBLAS_NUM_THREADS": "1", "TOKIO_WORKER_THREADS": "2"}
_REPLY_DESCRIPTOR = 99  # the server's process answers on it
# Two blocks that fail for good in linked tasks can hang daisy. So it must never give up on a block.
_UNLIMITED_RETRIES = 2**30

# daisy spends 1.6 ms on each block of a linked stage that has a halo, skipped or not. Past these numbers
# of blocks, running the stages one after the other is quicker. Without a halo, it spends 100 times less.
_MOST_LINKED_BLOCKS = 100_000
_MOST_LINKED_SKIPS = 2_000
_CHEAPER_WITHOUT_HALO = 100


# Describing the tasks.


def can_link(before: Grid, after: Grid, halo: tuple[int, ...], skipped: int) -> bool:
    """Return whether daisy can link a stage to an earlier one, of which `skipped` blocks need no work."""
    # daisy aborts on tasks of different dimensions, and hangs on a block that overlaps no upstream block.
    if before != after:
        return False
    for reach, size, length in zip(halo, after.block, after.shape, strict=True):
        if reach > size and size < length:  # `describe_task` tells daisy only of direct neighbours
            return False
    scale = 1 if any(halo) else _CHEAPER_WITHOUT_HALO
    return after.count <= scale * _MOST_LINKED_BLOCKS and skipped <= scale * _MOST_LINKED_SKIPS


def describe_task(
    task_id: str,
    grid: Grid,
    halo: tuple[int, ...],
    *,
    skipped: NDArray[np.bool_],
    links: list[str],
    time_limit: float | None,
) -> dict[str, Any]:
    """Return a stage as JSON for `build_pipeline`. Time is the first axis of its ROIs."""
    # Workers keep the time limit themselves. daisy's is only for a worker that is frozen, and is much
    # longer because it includes the time that a block waits inside the worker.
    timeout = None if time_limit is None else 4 * time_limit + 1800
    return {
        "id": task_id,
        "shape": [grid.times, *grid.shape],
        "block": [1, *grid.block],
        "halo": [0, *map(min, halo, grid.block)],
        "counts": grid.counts,
        "skip": base64.b64encode(np.packbits(skipped).tobytes()).decode(),
        "links": links,
        "timeout": timeout,
    }


def build_pipeline(described: list[dict[str, Any]]) -> Any:
    """Return the daisy pipeline of tasks from `describe_task`."""
    from daisy import v2 as daisy

    tasks = {each["id"]: _build_task(each) for each in described}
    edges = [(tasks[before], tasks[each["id"]]) for each in described for before in each["links"]]
    return daisy.Pipeline(list(tasks.values()), edges)


def _build_task(described: dict[str, Any]) -> Any:
    from daisy import v2 as daisy

    origin = (0,) * len(described["shape"])
    volume_roi = daisy.Roi(origin, described["shape"])
    write_roi = daisy.Roi(origin, described["block"])
    # The halo must be the same on both sides, or a linked task hangs or runs the wrong blocks.
    halo = daisy.Coordinate(described["halo"])
    skip_bits = np.frombuffer(base64.b64decode(described["skip"]), np.uint8)
    skipped = np.unpackbits(skip_bits, count=math.prod(described["counts"])).view(bool)
    return daisy.Task(
        described["id"],
        volume_roi.grow(halo, halo),  # daisy's total ROI is the region that is read
        write_roi.grow(halo, halo),
        write_roi,
        fit="shrink",  # the default drops the blocks at the border
        read_write_conflict=False,
        max_retries=_UNLIMITED_RETRIES,
        timeout=described["timeout"] or math.inf,  # None would mean ten minutes
        skip_mask=skipped.reshape(described["counts"]),
    )


# The tasks that users have written for daisy.


def user_pipeline(given: Any) -> tuple[list[Any], list[tuple[Any, Any]]]:
    """Return the `given` tasks with those upstream of them, and the edges from earlier to later tasks.

    Raise `TypeError` unless `given` is a task, a list of them, or a pipeline.
    """
    from daisy import _daisy, _task

    edges = []
    tasks = list(given) if isinstance(given, list | tuple) else [given]
    if isinstance(given, _daisy.Pipeline):
        tasks = given.tasks
        edges = given.edges
    if not all(isinstance(task, _daisy.Task) for task in tasks):
        raise TypeError(given)
    # daisy has no public way to a task's `upstream_tasks`, and follows them only from a list.
    pipeline = _task._to_pipeline(tasks)
    return pipeline.tasks, [*edges, *pipeline.edges]


def takes_block(process_function: Any) -> bool:
    """Return whether daisy calls a function with each block. It calls any other once, to start a worker."""
    from daisy import _task

    return _task._block_fn_arity(process_function) > 0


def user_block(task_id: str, total: Roi, read: Roi, write: Roi, *, shrink: bool) -> Any:
    """Return the `daisy.Block` with these ROIs. With `shrink`, both lose what `read` has outside `total`."""
    from daisy import v2 as daisy

    block = daisy.Block(total, read, write, task_id)
    if shrink and not total.contains(read):
        inside = read.intersect(total)
        shrunk = write.grow(read.begin - inside.begin, inside.end - read.end)
        block = daisy.Block(total, inside, shrunk, task_id, block.block_id[1])  # it keeps its id
    block.status = daisy.BlockStatus.PROCESSING
    return block


def is_marked_failed(block: Any) -> bool:
    """Return whether a process function has set the status of its block to a failure."""
    from daisy import v2 as daisy

    return block.status not in (daisy.BlockStatus.PROCESSING, daisy.BlockStatus.SUCCESS)


# The worker's side.


def load_in_worker() -> None:
    """Import daisy before several threads would do so at once."""
    logging.getLogger("daisy").setLevel(logging.ERROR)  # it warns of each phase that has ended
    import daisy  # noqa: F401


def connect(host: str, port: int, task_id: str) -> Any:
    """Return a client of one task, or None if there is no answer.

    The last reference to the client must be released in the thread that made it.
    """
    from daisy import v2 as daisy

    try:
        context = daisy.Context(hostname=host, port=port, task_id=task_id, worker_id=-1, logdir="")
        client = daisy.Client(context)
        return client if client.connected else None
    except _CONNECTION_CLOSED:
        return None


def take_block(client: Any, handle: Callable[[Any], object]) -> bool:
    """Ask daisy for a block, and call `handle` with it. Return False if there was none.

    The block is then reported as a success, even if it failed: see `_UNLIMITED_RETRIES`.
    """
    given = False
    with contextlib.suppress(*_CONNECTION_CLOSED), client.acquire_block() as block:  # the phase may end
        if block is not None:
            given = True
            handle(block)
    return given


def block_index(grid: Grid, block: Any) -> int:
    """Return the index in `grid` of one of daisy's blocks. daisy's own ids have gaps."""
    time, *begin = block.write_roi.begin
    positions = [start // size for start, size in zip(begin, grid.block, strict=True)]
    return grid.index((time, *positions))


# The driver's side.


class DaisyServer:
    """The driver's handle on the process that runs daisy's server."""

    def __init__(self, log: Path) -> None:
        self._process = spawn(python_command(__name__), log, _FEW_THREADS, piped=True)
        self._messages: queue.SimpleQueue[dict[str, Any]] = queue.SimpleQueue()
        threading.Thread(target=self._listen, daemon=True).start()

    def start_phase(self, host: str, port: int | None, tasks: list[dict[str, Any]]) -> None:
        """Have daisy serve `tasks` at `host`, on `port` or else on any free port."""
        self._send(host=host, port=port, tasks=tasks)

    def acknowledge_rest(self, host: str, port: int, task_id: str) -> None:
        """Have the server end a task whose blocks are all in the ledger.

        If a worker dies after recording a block but before telling daisy, daisy would wait for ever, since
        no worker serves a finished stage. So the server acknowledges such blocks itself.
        """
        self._send(host=host, port=port, task_id=task_id)

    def receive(self, seconds: float) -> dict[str, Any]:
        """Return the next message, or an empty one after `seconds`.

        A message has one of the keys `port`, `ready` (the blocks that can be handed out), `ended`,
        `error` and `died`.
        """
        try:
            return self._messages.get(timeout=seconds)
        except queue.Empty:
            return {}

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        assert self._process.stdin is not None
        # Closing the buffer instead would try to flush it into the dead process.
        self._process.stdin.raw.close()  # type: ignore[attr-defined]

    def _send(self, **message: Any) -> None:
        assert self._process.stdin is not None
        try:
            self._process.stdin.write(json.dumps(message).encode() + b"\n")
            self._process.stdin.flush()
        except BrokenPipeError:
            self._messages.put({"died": True})

    def _listen(self) -> None:
        assert self._process.stdout is not None
        with self._process.stdout as lines:
            for line in lines:
                if line.endswith(b"\n"):  # a process that is killed may leave half a line
                    self._messages.put(json.loads(line))
        self._messages.put({"died": True})


# The server's process.


class _ProgressObserver:
    """Passes daisy's progress on to the driver, and its port to the driver or the relay."""

    def __init__(self, task_ids: list[str], relay: Relay | None) -> None:
        self._task_ids = task_ids
        self._relay = relay

    def on_start(self, states: Any) -> None:
        import psutil

        # daisy tells its port only to workers that it starts itself.
        connections = psutil.Process().net_connections("tcp")
        ports = {each.laddr.port for each in connections if each.status == psutil.CONN_LISTEN}
        if self._relay is None:
            _reply(port=ports.pop())
        else:
            self._relay.point_at((ports - {self._relay.port}).pop(), self._task_ids)
            _reply(port=self._relay.port)

    def on_progress(self, states: Any) -> None:
        _reply(ready=sum(state.ready_count for state in states.values()))

    def on_finish(self, states: Any) -> None:
        return None


def _reply(**message: Any) -> None:
    os.write(_REPLY_DESCRIPTOR, json.dumps(message).encode() + b"\n")


def _acknowledge_rest(phase_ended: threading.Event, host: str, port: int, task_id: str) -> None:
    """Take whatever blocks daisy still has of a task, and report them done, until the phase ends."""
    pause = 0.5  # most phases end by themselves within this time
    while not phase_ended.wait(pause):
        pause = min(2 * pause, 30)
        client = connect(host, port, task_id)
        while client is not None and take_block(client, lambda block: None):
            pass
        client = None


def _read_requests(phases: queue.SimpleQueue[tuple[dict[str, Any], threading.Event]]) -> None:
    """Queue each phase that the driver sends, with an event for its end. Exit when the driver is gone."""
    phase_ended = threading.Event()
    for line in sys.stdin.buffer:
        if not line.endswith(b"\n"):  # a driver that is killed may leave half a line
            continue
        request = json.loads(line)
        if "tasks" in request:
            phase_ended = threading.Event()
            phases.put((request, phase_ended))
        else:
            threading.Thread(
                target=_acknowledge_rest, args=(phase_ended,), kwargs=request, daemon=True
            ).start()
    os._exit(0)


def _serve() -> None:
    phases: queue.SimpleQueue[tuple[dict[str, Any], threading.Event]] = queue.SimpleQueue()
    threading.Thread(target=_read_requests, args=(phases,), daemon=True).start()
    # Standard output is kept for replies, and whatever a library prints goes to the log.
    os.dup2(1, _REPLY_DESCRIPTOR)
    os.dup2(2, 1)
    import psutil  # noqa: F401  (loaded now, while the driver is still preparing)
    from daisy import logging as daisy_logging
    from daisy import v2 as daisy

    daisy_logging.set_log_basedir(None)  # or it would write ./daisy_logs
    relay = None
    while True:
        phase, phase_ended = phases.get()
        try:
            if relay is None and phase["port"] is not None:  # daisy cannot be given a port
                from volproc.engine.relay import Relay

                relay = Relay(network.listen(phase["host"], phase["port"]))
            host = phase["host"] if relay is None else network.LOOPBACK  # with none, it would listen on all
            observer = _ProgressObserver([task["id"] for task in phase["tasks"]], relay)
            daisy.run_blockwise(build_pipeline(phase["tasks"]), progress=observer, host=host, summary=False)
        except Exception as error:
            _reply(error=str(error))
        else:
            _reply(ended=True)
        phase_ended.set()


if __name__ == "__main__":
    _serve()
