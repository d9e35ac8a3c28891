"""A worker's view of its run: finding the run, and watching its board."""

from __future__ import annotations

import contextlib
import os
import socket
import time
from pathlib import Path

from volproc.engine.workfolder.board import BOARD_FILE, HEARTBEAT, Board
from volproc.engine.workfolder.folder import SECRET_FILE, WorkFolder
from volproc.engine.workfolder.locate import Location, locate
from volproc.errors import InputError
from volproc.ledger import Database

_LONGEST_SILENCE = 20 * HEARTBEAT  # seconds without a heartbeat after which the driver counts as dead
_DRIVER_CHECK_SECONDS = 0.5


def find_run(out: str, workdir: str | None, wait: float) -> tuple[WorkFolder, str] | None:
    """Wait up to `wait` seconds for a run that is making `out`.

    Return the folder of its board and its token, or None if `out` is finished.
    """
    deadline = time.monotonic() + wait
    while True:
        with contextlib.suppress(InputError):  # the run may not have created the output yet
            locations = locate(out, workdir)
            for location in {each.folder: each for each in locations}.values():
                live_run = _live_run(location)
                if live_run is not None:
                    return live_run
            is_complete = all(each.manifest.complete for each in locations)
            if is_complete and not any(folder.is_locked() for folder in {each.folder for each in locations}):
                return None
        if time.monotonic() > deadline:
            raise InputError(
                f"no run with workers is making {out} after {wait:g} s; "
                "start one with workers=vp.External() (--cluster external)"
            )
        time.sleep(0.2)


def _live_run(location: Location) -> tuple[WorkFolder, str] | None:
    last_run = location.folder.read("run")
    if last_run is None or not last_run["lead"]:  # a run with workers=0 has no board
        return None
    watcher = BoardWatcher(WorkFolder(Path(last_run["lead"])), last_run["run"])
    if watcher.poll() is None and watcher.has_recent_heartbeat():
        return watcher.folder, watcher.run_token
    return None


class BoardWatcher:
    """Keeps the latest board of one run, and notices when that run is over."""

    def __init__(self, folder: WorkFolder, run_token: str) -> None:
        self.folder = folder
        self.run_token = run_token
        self._board: Board | None = None
        self._file_version: tuple[int, int] | None = None  # the inode and modification time last seen
        self._last_change = time.monotonic()
        self._next_driver_check = 0.0

    @property
    def board(self) -> Board:
        """The board as `poll` last read it. It is a new object whenever the file has changed."""
        if self._board is None:
            raise InputError(f"the board in {self.folder.path} cannot be read")
        return self._board

    @property
    def driver_is_local(self) -> bool:
        return self.board.driver == socket.gethostname()

    def poll(self) -> tuple[int, str] | None:
        """Read the board. If the run is over, return the exit status for its workers and the reason."""
        try:
            with open(self.folder.path / BOARD_FILE) as file:  # opening it makes NFS look afresh
                file_status = os.fstat(file.fileno())
        except FileNotFoundError:
            return 1, f"{self.folder.path} is gone, or this host does not see it"
        except OSError:  # a passing fault of the file server
            return None
        file_version = (file_status.st_ino, file_status.st_mtime_ns)
        if file_version != self._file_version:
            board = Board.read(self.folder)
            if board is None or board.run != self.run_token:
                return 1, "another run has taken over"
            self._board = board
            self._file_version = file_version
            self._last_change = time.monotonic()
        if self.board.ended:
            return 0, "the run has ended"
        if self._driver_is_gone():
            # The driver may have posted the end just before it left.
            last_board = Board.read(self.folder)
            if last_board is not None and last_board.ended:
                return 0, "the run has ended"
            return 1, "the driver has died"
        return None

    def has_recent_heartbeat(self) -> bool:
        if self._file_version is None:
            return False
        modified = self._file_version[1] / 1e9
        return time.time() - modified < _LONGEST_SILENCE

    def database(self, given: str | None) -> Database:
        """Return the run's database, with its password. `given` is a URL that the user gave the worker."""
        posted = Database(self.board.db)
        if not posted.shared:
            if not self.driver_is_local:
                raise InputError(
                    f"the run on {self.board.driver} keeps its ledger in SQLite, which other hosts "
                    "cannot share; start it with a MongoDB URL (--db)"
                )
            return posted
        if given:
            return Database(given)
        with contextlib.suppress(OSError):  # the file exists only if the URL has a password
            return Database((self.folder.path / SECRET_FILE).read_text())
        return Database(os.environ.get("VOLPROC_DB") or posted.url)

    def _driver_is_gone(self) -> bool:
        now = time.monotonic()
        if now < self._next_driver_check:
            return False
        self._next_driver_check = now + _DRIVER_CHECK_SECONDS
        if self.driver_is_local:
            return not self.folder.is_locked()
        # Some cluster file systems keep their locks on each host, so a distant worker goes by the heartbeat.
        return now - self._last_change > _LONGEST_SILENCE
