"""One attempt at one block: begin, compute, then write and record."""

from __future__ import annotations

import bdb
import errno
import socket
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from volproc.engine.workfolder.folder import Superseded, WorkFolder
from volproc.graph.block import Block
from volproc.graph.stage import BlockFunction, Stage
from volproc.ledger import DONE, FAILED, OPEN, LedgerUnavailable, Row
from volproc.ledger.records import encode
from volproc.memory import peak_memory

DISK_FULL = "the disk is full"
OUT_OF_MEMORY = "a smaller block, or fewer workers for the same memory, may help"
_SPARE_LOSSES = 3  # a preempted job is no fault of its block
_ERROR_LENGTH = 8000


class DiskFull(Exception):
    """No block can be written, so none should be tried."""


@dataclass(frozen=True)
class Setting:
    """What all attempts of one process share."""

    run: str
    retries: int
    log: str = ""
    host: str = field(default_factory=socket.gethostname)


@dataclass(frozen=True)
class Station:
    """A bound stage, in the process that computes its blocks."""

    stage: Stage
    folder: WorkFolder
    setting: Setting
    links: Sequence[tuple[Stage, NDArray[np.bool_] | None]] = ()  # with the blocks that each has work in

    def may_start(self, index: int) -> bool:
        """Whether the blocks that this one reads are done. Only the ledger's word counts, not daisy's."""
        near = self.stage.grid.touched(index, self.stage.halo) if self.links else []
        for before, wanted in self.links:
            needed = [other for other in near if wanted is None or wanted[other]]
            if needed and before.binding.ledger.count(before.binding.key, DONE, needed) < len(needed):
                return False
        return True


@contextmanager
def set_up(stage: Stage) -> Iterator[BlockFunction]:
    """A stage's block function, between its set-up and its clean-up."""
    before, steps = dict(vars(stage)), stage.setup()
    if not isinstance(steps, Iterator) or not callable(function := next(steps, None)):
        raise TypeError(f"setup of stage {stage.name} must yield its block function")
    try:
        yield function
    finally:
        next(steps, None)
        vars(stage).clear()  # what the set-up kept there is no part of the recipe
        vars(stage).update(before)


class Attempt:
    """`again` tells, once it is over, whether the block should be tried once more."""

    def __init__(self, station: Station, index: int) -> None:
        self.station, self.block = station, Block(station.stage, index)
        self._ledger, self._key = station.stage.binding.ledger, station.stage.binding.key
        self._row = Row(index)
        self._record: bytes | None = None
        self.again = False

    @property
    def lost(self) -> int:
        """The earlier attempts whose worker died."""
        return self._row.attempts - self._row.errors - 1

    @property
    def pause(self) -> float:
        """Seconds before the next attempt, in which a passing fault may pass."""
        return min(0.05 * 2**self._row.errors, 60)

    def read_ahead(self) -> None:
        with suppress(Exception):  # the block function will meet the same error, and answer for it
            for volume in self.station.stage.inputs:
                if self.station.stage.in_step(volume) and self.station.may_start(self.block.index):
                    self.block.fetch(volume)

    def begin(self) -> bool:
        """Note the attempt in the ledger. False if the block needs none, or may have none."""
        setting, index = self.station.setting, self.block.index
        row = self._ledger.row(self._key, index) or self._row
        if row.state == DONE or row.errors > setting.retries or not self.station.may_start(index):
            return False
        if (lost := row.attempts - row.errors) >= setting.retries + _SPARE_LOSSES:
            error = f"its worker died {lost} times, perhaps out of memory: {OUT_OF_MEMORY}"
            self._put(replace(row, state=FAILED, errors=setting.retries + 1, error=error))
            return False
        self._put(replace(row, state=OPEN, attempts=row.attempts + 1, host=setting.host, log=setting.log))
        return True

    def compute(self, function: BlockFunction) -> bool:
        with self._guarded():
            found = function(self.block)
            self._record = None if found is None else encode(found)
        return self._row.state == OPEN

    def commit(self, timed: Callable[[], AbstractContextManager[None]] = nullcontext) -> None:
        station, index = self.station, self.block.index
        with self._guarded(), station.folder.committing(station.setting.run, self._key, index):
            # A worker that was given up for lost may have finished the block after all.
            if (row := self._ledger.row(self._key, index)) is not None and row.state == DONE:
                return
            with timed():
                while self.block.writes:
                    self.block.writes.pop(0)()
            seconds = time.time() - self._row.time
            self._put(
                replace(self._row, state=DONE, seconds=seconds, memory=peak_memory(), error=""), self._record
            )

    def fail(self, error: str) -> None:
        row = self._row
        text = (
            error if len(error) < _ERROR_LENGTH else f"{error[:1000]}\n...\n{error[1000 - _ERROR_LENGTH :]}"
        )
        text = text.encode(errors="replace").decode()
        self._put(
            replace(row, state=FAILED, errors=row.errors + 1, seconds=time.time() - row.time, error=text)
        )
        self.again = self._row.errors <= self.station.setting.retries
        if self.station.setting.log:
            print(f"{self.station.stage.name} block {row.block} failed: {text}", file=sys.stderr, flush=True)

    def _put(self, row: Row, record: bytes | None = None) -> None:
        self._row = replace(row, time=time.time())
        self._ledger.put(self._key, [(self._row, record)])

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            yield
        except (Superseded, LedgerUnavailable, bdb.BdbQuit):
            raise
        except (Exception, SystemExit) as error:
            full = isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)
            cause = " ".join(f"{type(error).__name__}: {error}".split())
            if isinstance(error, MemoryError) or "out of memory" in cause.lower():
                cause = f"out of memory: {OUT_OF_MEMORY} ({cause})"
            self.fail(
                f"{f'{DISK_FULL}: ' if full else ''}{cause}\n{''.join(traceback.format_exception(error))}"
            )
            if full:
                raise DiskFull(cause) from None
