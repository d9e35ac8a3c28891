"""Faults: the notes in which a worker tells the driver that it may be broken, and gets its answer.

Each worker has at most one, in a folder of the run among the logs.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Literal

from volproc.engine.workfolder.folder import WorkFolder

FAILURES_IN_A_ROW = 3  # blocks that make a worker suspect


@dataclass(frozen=True)
class Fault:
    """What went wrong on one worker. The names of the fields are the keys that are stored."""

    # A suspect waits until the driver has cleared it or retired it.
    state: Literal["suspect", "cleared", "retired"]
    host: str
    node: str  # the scheduler's name for the host
    device: str  # the id of its GPU; empty if it has none
    log: str
    error: str  # the last one: its cause on the first line, and then the traceback
    stage: str  # the name of the stage
    finished: int  # how many blocks of stages of this name the worker has finished
    blocks: list[str]  # those that have failed since then, each as the stage's key and the block's index
    since: float  # when the first of them failed, in seconds since 1970

    @property
    def cause(self) -> str:
        return self.error.partition("\n")[0]


@dataclass(frozen=True)
class FaultFolder:
    """The faults of one run. `lead` is the work folder that holds the run's board."""

    lead: WorkFolder
    run_token: str

    @property
    def _folder(self) -> WorkFolder:
        return WorkFolder(self.lead.logs / f"faults-{self.run_token}")

    def write(self, fault: Fault) -> None:
        self._folder.path.mkdir(exist_ok=True)
        self._folder.write(Path(fault.log).stem, **asdict(fault))

    def read(self, log: str | Path) -> Fault | None:
        """Return the fault of the worker with this log."""
        stored = self._folder.read(Path(log).stem)
        if stored is None:
            return None
        return Fault(**{key: value for key, value in stored.items() if key != "format"})

    def read_all(self, except_logs: Collection[str] = ()) -> list[Fault]:
        left_out = {Path(log).stem for log in except_logs}
        files = sorted(file for file in self._folder.path.glob("*.json") if file.stem not in left_out)
        return [fault for fault in map(self.read, files) if fault is not None]
