"""An output's work folder: its files, its lock, and the fence against the workers of earlier runs."""

from __future__ import annotations

import fcntl
import json
import logging
import os
import time
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from volproc.engine.errors import RunStopped
from volproc.engine.workfolder import locks
from volproc.graph.stage import Stage
from volproc.ledger import Ledger
from volproc.storage.fs.atomic import read_json, write_bytes
from volproc.storage.manifest import Manifest, require_format

FORMAT = 1
SECRET_FILE = "db.secret"  # holds the database's URL with its password, while a run has distant workers
# The file "fence" begins with the token of the current run. Each byte after it stands for one block, and
# a worker locks that byte while it writes the block.
_TOKEN_BYTES = 16
_BLOCK_INDEX_BITS = 24  # enough for the most blocks that a stage may have


@dataclass(frozen=True)
class WorkFolder:
    """The folder that holds an output's ledger, intermediates, logs and saved plan."""

    path: Path

    def read(self, name: str) -> dict[str, Any] | None:
        """Return the content of the file `name`.json, or None if it is not there."""
        file = self.path / f"{name}.json"
        stored = read_json(file)
        if stored is not None:
            require_format(stored.get("format"), FORMAT, str(file))
        return stored

    def write(self, name: str, **values: Any) -> None:
        """Replace the file `name`.json."""
        # Without indentation, Python writes the lists of a large collection ten times as fast.
        write_bytes(self.path / f"{name}.json", json.dumps({"format": FORMAT, **values}).encode())

    def summaries(self) -> dict[str, list[dict[str, Any]]]:
        """Return the stages that summary.json lists, by the id of their output."""
        summary = self.read("summary")
        if summary is None:
            return {}
        return summary["images"] if "images" in summary else {summary["id"]: summary["stages"]}

    @property
    def stages(self) -> Path:
        """The folder that holds a folder for each stage."""
        return self.path / "stages"

    @property
    def logs(self) -> Path:
        return self.path / "logs"

    def bind(self, stages: Sequence[Stage], manifest: Manifest, ledger: Ledger) -> None:
        """Give each stage its folder here, and its rows in `ledger`."""
        for stage in stages:
            key = manifest.stage_key(stage.name)
            stage.bind(key, self.stages / key, ledger)

    @contextmanager
    def locked(self, output: str) -> Iterator[None]:
        """Hold the output at path `output` for one run. The system frees the lock when its holder dies."""
        self.path.mkdir(parents=True, exist_ok=True)
        with locks.holding(self.path / "lock", output):
            yield

    def is_locked(self) -> bool:
        """Return whether a run holds the output, on any host."""
        return locks.is_held(self.path / "lock")

    def last_holder(self) -> locks.Holder | None:
        """Return the process that holds the output, or held it last."""
        return locks.last_holder(self.path / "lock")

    def fence(self, run_token: str) -> None:
        """From now on, let only the workers of this run write. Return when all other writes have ended."""
        fence = os.open(self.path / "fence", os.O_RDWR | os.O_CREAT, 0o666)
        try:
            os.pwrite(fence, _token_bytes(run_token), 0)
            os.fsync(fence)
            warn_after = time.monotonic() + 5
            while not self._try_to_lock_all_blocks(fence):
                if time.monotonic() > warn_after:
                    message = "waiting for a worker of an earlier run to end its write (%s)"
                    logging.getLogger("volproc").warning(message, self.path)
                    fcntl.lockf(fence, fcntl.LOCK_EX)
                time.sleep(0.01)
        finally:
            os.close(fence)

    @contextmanager
    def committing(self, run_token: str, stage_key: str, block: int) -> Iterator[None]:
        """Hold the sole right to write one block. A process may hold only one at a time."""
        try:
            fence = os.open(self.path / "fence", os.O_RDWR)
        except FileNotFoundError:
            raise RunStopped(f"{self.path} has been deleted") from None
        stage_offset = zlib.crc32(stage_key.encode()) << _BLOCK_INDEX_BITS
        try:
            fcntl.lockf(fence, fcntl.LOCK_EX, 1, _TOKEN_BYTES + stage_offset + block)
            # The token is read under the lock, which makes it fresh on NFS too.
            if os.pread(fence, _TOKEN_BYTES, 0) != _token_bytes(run_token):
                raise RunStopped(f"another run has taken over {self.path}")
            yield
        finally:
            os.close(fence)

    def _try_to_lock_all_blocks(self, fence: int) -> bool:
        try:
            fcntl.lockf(fence, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            return not locks.is_taken(error, self.path)
        return True


def _token_bytes(run_token: str) -> bytes:
    return run_token.encode().ljust(_TOKEN_BYTES)
