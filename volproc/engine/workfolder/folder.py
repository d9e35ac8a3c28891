"""An output's work folder: its files, its lock, and the fence against workers of earlier runs."""

from __future__ import annotations

import errno
import fcntl
import logging
import os
import socket
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from volproc.errors import InputError, VolprocError
from volproc.storage.fs.atomic import read_json, write_json
from volproc.storage.manifest import require_format

FORMAT = 1
SECRET = "db.secret"  # the database's URL with its password, for as long as a run has workers elsewhere
_BUSY = (errno.EAGAIN, errno.EACCES)
_TOKEN = 16  # bytes at the start of the fence; the bytes after them stand for blocks


class Superseded(VolprocError):
    """Another run has taken over the output."""


@dataclass(frozen=True)
class WorkFolder:
    path: Path

    def read(self, name: str) -> dict[str, Any] | None:
        """One of the folder's JSON files, or None if it is not there."""
        file = self.path / f"{name}.json"
        stored = read_json(file)
        if stored is not None:
            require_format(stored.get("format"), FORMAT, str(file))
        return stored

    def write(self, name: str, **values: Any) -> None:
        write_json(self.path / f"{name}.json", {"format": FORMAT, **values})

    @property
    def stages(self) -> Path:
        return self.path / "stages"

    @property
    def logs(self) -> Path:
        return self.path / "logs"

    @contextmanager
    def locked(self, output: str) -> Iterator[None]:
        """Hold the output for one run. The system frees the lock when its holder dies."""
        self.path.mkdir(parents=True, exist_ok=True)
        with open(self.path / "lock", "a+") as file:
            deadline = time.monotonic() + 0.5  # `held` takes the lock for an instant
            while not self._try(file.fileno(), fcntl.LOCK_EX):
                if time.monotonic() > deadline:
                    file.seek(0)
                    raise InputError(
                        f"another run is writing {output} ({file.read() or 'just started'}); "
                        "wait for it, or stop it first"
                    )
                time.sleep(0.02)
            file.truncate(0)
            file.write(f"process {os.getpid()} on {socket.gethostname()}")
            file.flush()
            try:
                yield
            finally:
                fcntl.flock(file, fcntl.LOCK_UN)  # a child that the user's code forked shares the lock

    def held(self) -> bool:
        """Whether a run holds the lock."""
        try:
            with open(self.path / "lock") as file:
                return not self._try(file.fileno(), fcntl.LOCK_SH)
        except FileNotFoundError:
            return False

    def fence(self, run: str) -> None:
        """From now on only workers of `run` may write. Returns when the writes of all others have ended."""
        fence = os.open(self.path / "fence", os.O_RDWR | os.O_CREAT, 0o666)
        try:
            os.pwrite(fence, run.encode().ljust(_TOKEN), 0)
            os.fsync(fence)
            patience = time.monotonic() + 5
            while not _try_range(fence):
                if time.monotonic() > patience:
                    message = "waiting for a worker of an earlier run to end its write (%s)"
                    logging.getLogger("volproc").warning(message, self.path)
                    fcntl.lockf(fence, fcntl.LOCK_EX)
                time.sleep(0.01)
        finally:
            os.close(fence)

    @contextmanager
    def committing(self, run: str, stage: str, block: int) -> Iterator[None]:
        """The sole right to write one block. A process may hold only one at a time."""
        try:
            fence = os.open(self.path / "fence", os.O_RDWR)
        except FileNotFoundError:
            raise Superseded(f"{self.path} has been deleted") from None
        try:
            fcntl.lockf(fence, fcntl.LOCK_EX, 1, _TOKEN + (zlib.crc32(stage.encode()) << 24) + block)
            # Read under the lock, the token is fresh on NFS too.
            if os.pread(fence, _TOKEN, 0) != run.encode().ljust(_TOKEN):
                raise Superseded(f"another run has taken over {self.path}")
            yield
        finally:
            os.close(fence)

    def _try(self, file: int, kind: int) -> bool:
        try:
            fcntl.flock(file, kind | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno in _BUSY:
                return False
            raise InputError(
                f"the file system of {self.path} has no locks ({error.strerror}); "
                "give workdir=: a folder on one that has"
            ) from None
        return True


def _try_range(file: int) -> bool:
    try:
        fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno in _BUSY:
            return False
        raise
    return True
