"""The interface between the driver and whatever starts its workers."""

from __future__ import annotations

import numbers
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal

from volproc import checks
from volproc.errors import InputError


@dataclass(frozen=True)
class Ended:
    """How a job ended.

    Attributes
    ----------
    cause
        A few words for the user, such as "exit status 1".
    killed
        Whether the job was ended from outside: it was preempted, past its time limit, or out of memory.
        The driver has more patience with such jobs than with those that fail by themselves.
    status
        The worker's exit status, if it is known. It tells the driver of a full disk or a block's timeout.
    lost
        Whether the scheduler does not know the job, so that it may still be running somewhere.
    """

    cause: str
    killed: bool = False
    status: int | None = None
    lost: bool = False

    @property
    def short_of_memory(self) -> bool:
        """Whether the job may have run out of memory."""
        return any(word in self.cause for word in ("SIGKILL", "OUT_OF_MEMORY", "TERM_MEMLIMIT"))


@dataclass(frozen=True)
class Waiting:
    """A job that is not running, with the scheduler's reason.

    A job that is `suspended` has started, and may hold a block. The driver replaces it if it stays so.
    An empty reason is not shown.
    """

    reason: str
    suspended: bool = False


JobState = Literal["queued", "running"] | Waiting | Ended


class Launcher(ABC):
    """Starts, watches and stops jobs, each of which is one worker.

    A launcher holds only settings. The driver decides when a worker is needed, builds its command, keeps
    the jobs, and replaces those that end. A job is whatever `start` returns, such as a process or an id.

    To add a launcher:

    1. Choose its base class. `ProcessLauncher` is for workers that last as long as a child process of the
       driver, and leaves only `start` to write. `Batch` is for a cluster's scheduler. Otherwise subclass
       this class, and write `start`, `poll` and `stop`.
    2. Make it a frozen dataclass with the field `n`, and check its fields in `__post_init__`.
    3. Pass an instance as `vp.run(workers=...)`. Its workers are taken to run on other hosts, so the run
       needs MongoDB, unless `host="127.0.0.1"` says that they run here.
    4. To ship it with volproc, export it in `volproc/__init__.pyi`, and list it in
       `volproc.engine.workfolder.settings` so that `volproc resume` can rebuild it. The names of its class
       and fields are then stored in plan.json, and must not change.

    Attributes
    ----------
    n
        The most workers that run at once.
    poll_seconds
        How long the driver waits between two calls of `poll`.

    Examples
    --------
    A launcher of workers with a low priority:

    >>> from dataclasses import dataclass
    >>> import numpy as np
    >>> import volproc as vp
    >>> from volproc.launch.processes import ProcessLauncher, spawn
    >>> @dataclass(frozen=True)
    ... class Nice(ProcessLauncher):
    ...     n: int
    ...
    ...     def start(self, slot, command, log, env):
    ...         return spawn(["nice", *command], log, env)
    >>> copy = vp.convert(np.ones((8, 8), np.uint8), "copy.zarr")
    >>> report = vp.run(copy, workers=Nice(1), host="127.0.0.1", progress=False)
    >>> int(copy.read().sum())
    64
    """

    n: int
    poll_seconds: ClassVar[float] = 0.05

    def check(self) -> None:
        """Raise `InputError` if no worker could be started from this host. By default, nothing is checked."""
        return None

    def worker_threads(self) -> int | None:
        """Return the number of threads that each worker may use, or None to let the workers decide."""
        return None

    def without_gpus(self) -> Launcher:
        """Return the launcher for CPU stages, which is this one without any request for GPUs."""
        return self

    def avoiding(self, node: str) -> Launcher:
        """Return a launcher whose jobs stay off a node on which a worker was broken, or else this one."""
        return self

    @abstractmethod
    def start(self, slot: int, command: Sequence[str], log: Path, env: Mapping[str, str]) -> Any:
        """Start one worker, without waiting for it.

        Parameters
        ----------
        slot : int
            The worker's number, from 0 to `n - 1`. A replacement reuses the number of a worker that ended.
        command : sequence of str
            The program to run, and its arguments.
        log : pathlib.Path
            The file to which the worker's output and errors are to be appended.
        env : mapping of str to str
            Environment variables for a worker on this host. They can hold the database's password, so never
            put them in a script or a command line. Workers on other hosts do not need them.

        Returns
        -------
        object
            The job, which the driver passes to `poll` and `stop`.

        Raises
        ------
        InputError
            If the job was refused. That ends the run if it is the first job. Later, the driver tries again.
        """

    @abstractmethod
    def poll(self, jobs: Sequence[Any]) -> list[JobState]:
        """Find out what has become of some jobs.

        If that cannot be learned just now, report them as "queued". A job that is reported as ended is
        replaced and forgotten, even if it still runs.

        Parameters
        ----------
        jobs : sequence
            One or more jobs that `start` returned.

        Returns
        -------
        list
            For each job, in the same order: "queued", "running", a `Waiting` or an `Ended`.
        """

    @abstractmethod
    def stop(self, jobs: Sequence[Any]) -> None:
        """End some jobs, whether they are queued or running.

        Parameters
        ----------
        jobs : sequence
            One or more jobs that `start` returned. Some may have ended already.
        """


def require_count(name: str, value: Any, minimum: int = 1) -> None:
    """Raise `InputError` unless `value` is an integer of at least `minimum`.

    Unlike `checks.whole`, this refuses 2.0, because a launcher uses and stores its fields as they were given.
    """
    checks.whole(name, value, minimum)
    if not isinstance(value, numbers.Integral):
        raise InputError(f"{name} must be a whole number, written as {int(value)}, not {value!r}")
