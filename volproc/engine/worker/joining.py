"""A worker's view of its run: finding it, and following its board."""

from __future__ import annotations

import contextlib
import os
import socket
import time
from pathlib import Path
from typing import Any

from volproc.engine.driver.dispatch import HEARTBEAT
from volproc.engine.workfolder.folder import SECRET, WorkFolder
from volproc.engine.workfolder.locate import locate
from volproc.errors import InputError
from volproc.ledger import Database

_SILENCE = 20 * HEARTBEAT


def find_run(out: str, workdir: str | None, wait: float) -> tuple[WorkFolder, str] | None:
    """The lead folder and token of the run that is making `out`. None if `out` is finished."""
    deadline = time.monotonic() + wait
    while True:
        with contextlib.suppress(InputError):
            places = locate(out, workdir)
            for place in places:
                pointer = place.folder.read("run")
                if pointer and pointer["lead"]:
                    follower = Follower(WorkFolder(Path(pointer["lead"])), pointer["run"])
                    if follower.verdict() is None and follower.fresh():
                        return follower.folder, follower.run
            if all(place.record.complete and not place.folder.held() for place in places):
                return None
        if time.monotonic() > deadline:
            raise InputError(
                f"no run with workers is making {out} after {wait:g} s; "
                "start one with workers=vp.External() (--cluster external)"
            )
        time.sleep(0.2)


class Follower:
    def __init__(self, folder: WorkFolder, run: str) -> None:
        self.folder, self.run = folder, run
        self.board: dict[str, Any] = {}
        self._stamp: tuple[int, int] | None = None
        self._changed = self._probed = time.monotonic()

    @property
    def near(self) -> bool:
        return self.board.get("driver") == socket.gethostname()

    def verdict(self) -> tuple[int, str] | None:
        """Read the board. If the run is over for its workers: their exit status, and why."""
        now, first = time.monotonic(), self._stamp is None
        try:
            with open(self.folder.path / "board.json") as file:  # opening it makes NFS look afresh
                status = os.fstat(file.fileno())
        except FileNotFoundError:
            return 1, f"{self.folder.path} is gone, or this host does not see it"
        except OSError:  # a file server's hiccup
            return None
        if (status.st_ino, status.st_mtime_ns) != self._stamp:
            self._stamp, self._changed = (status.st_ino, status.st_mtime_ns), now
            self.board = self.folder.read("board") or {}
        if self.board.get("run") != self.run:
            return 1, "another run has taken over"
        if self.board["ended"]:
            return 0, "the run has ended"
        if first or now - self._probed > 0.5:
            self._probed = now
            # Some cluster file systems keep their locks on each host, so a far worker goes by the heartbeat.
            if not self.folder.held() if self.near else now - self._changed > _SILENCE:
                return (0, "the run has ended") if self._ended() else (1, "the driver has died")
        return None

    def fresh(self) -> bool:
        return self._stamp is not None and time.time() - self._stamp[1] / 1e9 < _SILENCE

    def database(self, given: str | None) -> Database:
        named = Database(self.board["db"])
        if not named.shared:
            if not self.near:
                raise InputError(
                    f"the run on {self.board['driver']} keeps its ledger in SQLite, which other hosts "
                    "cannot share; start it with a MongoDB URL (--db)"
                )
            return named
        with contextlib.suppress(OSError):
            given = given or (self.folder.path / SECRET).read_text()
        return Database(given or os.environ.get("VOLPROC_DB") or named.url)

    def _ended(self) -> bool:
        return bool((self.folder.read("board") or {}).get("ended"))
