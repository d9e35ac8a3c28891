"""The doctor's side: it plays the driver of a run, and gathers what its probes find."""

from __future__ import annotations

import contextlib
import os
import shlex
import shutil
import socket
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote

from volproc.engine import network
from volproc.engine.doctor import places
from volproc.engine.doctor.findings import Finding, Request, describe_code, run_check
from volproc.engine.planning.resources import Pool, Pools, Workers, one_of_each_class
from volproc.engine.workfolder import ledgers
from volproc.engine.workfolder.folder import SECRET_FILE, WorkFolder
from volproc.errors import InputError
from volproc.launch.base import Ended, Launcher, Waiting
from volproc.launch.processes import python_command
from volproc.ledger import Database
from volproc.storage.fs import paths
from volproc.storage.fs.atomic import write_bytes
from volproc.storage.manifest import new_token

_LOG_LINES = 10  # of a probe that left no findings
_PATIENT_POLLS = 3  # that a scheduler may take to list a new job, or a file server to show the findings


@dataclass(frozen=True)
class Section:
    """The findings on one host."""

    title: str
    findings: list[Finding]

    @property
    def has_failed(self) -> bool:
        return any(finding.outcome == "failed" for finding in self.findings)


def examine(
    user_paths: Sequence[str],
    workers: Workers,
    *,
    db: str | None,
    host: str | None,
    port: int | None,
    workdir: str | None,
    wait: float,
    say: Callable[[str], None],
) -> Iterator[Section]:
    """Yield the findings on the driver, and then those on one worker of each class.

    The scratch folder is made in `workdir`, or else in the current directory. `say` is told what is awaited.
    """
    database = ledgers.database(db)
    port = network.checked_port(port)
    token = new_token()
    folder = WorkFolder(Path(workdir or ".").expanduser().absolute() / f".volproc-doctor-{token}")
    with ExitStack() as held:
        driver = _Driver(folder, token, database, held)
        findings = [
            run_check("workers", lambda: driver.choose_pools(workers, host, port)),
            run_check("locks", driver.lock_folder),
            run_check("paths", lambda: driver.describe_paths(user_paths)),
        ]
        if folder.path.is_dir():
            findings.append(run_check("database", driver.open_ledger))
        section = Section(f"driver on {socket.gethostname()}", findings)
        yield section
        if section.has_failed:
            return
        driver.post_request()
        probes = [_Probe(folder, name, pool, say) for name, pool in driver.pools.by_class.items()]
        for probe in probes:
            held.callback(probe.stop)
            probe.start()
        deadline = time.monotonic() + wait
        for probe in probes:
            yield probe.wait_until(deadline)


class _Driver:
    """The steps that a run takes before it starts workers. Each returns what it found, or raises an error."""

    def __init__(self, folder: WorkFolder, token: str, db: Database, held: ExitStack) -> None:
        self._folder = folder
        self._token = token
        self._db = db
        self._held = held  # undoes the steps at the end
        self._paths: dict[str, Any] = {}
        self.pools = Pools({})

    def choose_pools(self, workers: Workers, host: str | None, port: int | None) -> str:
        self.pools = one_of_each_class(workers, self._db, host, port)
        return ", ".join(f"{name}: {type(pool).__name__}" for name, pool in self.pools.by_class.items())

    def lock_folder(self) -> str:
        parent = self._folder.path.parent
        self._held.callback(shutil.rmtree, self._folder.path, ignore_errors=True)
        try:
            self._held.enter_context(self._folder.locked(str(parent)))
        except OSError as error:
            raise InputError(f"cannot write in {parent} ({error.strerror}); give another --workdir") from None
        self._folder.fence(self._token)
        return f"{parent} has them"

    def describe_paths(self, user_paths: Sequence[str]) -> str:
        try:
            self._paths = {path: places.describe(path) for path in map(paths.absolute, user_paths)}
        except InputError as error:
            raise InputError(f"{error}; name the inputs, and the folder that will hold the outputs") from None
        return f"reads {', '.join(self._paths)}" if self._paths else "none were named"

    def open_ledger(self) -> str:
        ledger = self._held.enter_context(self._db.open(self._token, self._folder.path))
        ledger.set_marker(self._token)
        self._held.callback(ledger.drop)
        return f"writes to {self._db}"

    def post_request(self) -> None:
        """Answer on a port, and tell the probes what to check."""
        listener = self._held.enter_context(network.listen(self.pools.host, self.pools.port or 0))
        threading.Thread(target=self._answer, args=(listener,), daemon=True).start()
        if self._db.has_password:
            write_bytes(self._folder.path / SECRET_FILE, self._db.url.encode(), private=True)
        request = Request(
            token=self._token,
            code=describe_code(),
            driver=socket.gethostname(),
            db=str(self._db),
            host=self.pools.host,
            port=listener.getsockname()[1],
            paths=self._paths,
        )
        self._folder.write("request", request=asdict(request))

    def _answer(self, listener: socket.socket) -> None:
        while listener.fileno() >= 0:
            with contextlib.suppress(OSError), listener.accept()[0] as connection:
                connection.sendall(f"{self._token} {time.time()}\n".encode())


class _Probe:
    """The job that checks one class of worker."""

    def __init__(self, folder: WorkFolder, worker_class: str, pool: Pool, say: Callable[[str], None]) -> None:
        self._folder = folder
        self._class = worker_class
        self._launcher = pool if isinstance(pool, Launcher) else None
        self._say = say
        self._log = folder.path / f"{worker_class}.log"
        self._job: Any = None
        self._reason = ""  # why the job waits
        self._problem: str | None = None  # why no findings will come
        self._polls_since_end = 0

    def start(self) -> None:
        # Quoted as in a URL, the path stays one word however many shells it passes through.
        command = python_command(f"{__package__}.probe", quote(os.fsencode(self._folder.path)), self._class)
        if self._launcher is None:
            self._say(f"waiting for you to run this where a worker would: {shlex.join(command)}")
            return
        try:
            self._job = self._launcher.start(0, command, self._log, {})
        except InputError as error:
            self._problem = f"{error}; check the partition, the account and the amounts that you ask for"

    def stop(self) -> None:
        if self._launcher is not None and self._job is not None:
            self._launcher.stop([self._job])

    def wait_until(self, deadline: float) -> Section:
        next_poll = time.monotonic() + 1
        while (stored := self._folder.read(self._class)) is None:
            if self._problem is None and time.monotonic() > deadline:
                reason = f" ({self._reason})" if self._reason else ""
                self._problem = f"the job has not reported{reason}; ask for less, or give a longer --wait"
            if self._problem is not None:
                return Section(f"{self._class} worker", [Finding("start", "failed", self._problem)])
            if self._launcher is not None and time.monotonic() > next_poll:
                self._poll(self._launcher)
                next_poll = time.monotonic() + self._launcher.poll_seconds
            time.sleep(0.05)
        findings = [Finding(**finding) for finding in stored["findings"]]
        return Section(f"{self._class} worker on {stored['host']}", findings)

    def _poll(self, launcher: Launcher) -> None:
        (state,) = launcher.poll([self._job])
        if isinstance(state, Waiting) and state.reason not in ("", self._reason):
            self._reason = state.reason
            self._say(f"the {self._class} job waits: {state.reason}")
        self._polls_since_end = self._polls_since_end + 1 if isinstance(state, Ended) else 0
        if isinstance(state, Ended) and self._polls_since_end >= _PATIENT_POLLS:
            self._problem = self._explain(state)

    def _explain(self, ending: Ended) -> str:
        ended = f"the job ended without a report ({ending.cause})"
        if ending.lost:
            return f"{ended}; the scheduler does not list it, so check to which cluster it went"
        if not self._log.exists():
            return f"{ended} or a log; work in a folder that the nodes can write, or name one with --workdir"
        lines = self._log.read_text(errors="replace").splitlines()[-_LOG_LINES:]
        remedy = "check --setup, and that the nodes see this Python and this folder"
        return "\n".join([f"{ended}; {remedy}", *lines])
