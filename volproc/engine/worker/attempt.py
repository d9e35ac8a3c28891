"""One attempt at one block: begin it, compute it, and then write and record it."""

from __future__ import annotations

import bdb
import socket
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
from numpy.typing import NDArray

from volproc.engine.errors import (
    DISK_FULL,
    MEMORY_ADVICE,
    RunStopped,
    describe_error,
    disk_full_error,
    is_device_error,
    is_fault_of_image,
    is_out_of_space,
)
from volproc.engine.workfolder.board import StageReference
from volproc.engine.workfolder.folder import WorkFolder
from volproc.graph.block import Block, encode_files
from volproc.graph.stage import BlockFunction, Stage
from volproc.ledger import DONE, FAILED, OPEN, LedgerUnavailable, Row
from volproc.ledger.records import encode
from volproc.memory import peak_memory

# A block may lose this many workers beyond its retries, since a preempted job is not the block's fault.
_SPARE_WORKERS = 3
# A longer error is stored with only its start and its end.
_ERROR_START = 1000
_ERROR_END = 7000


@dataclass(frozen=True, eq=False)
class StageContext:
    """What all attempts at the blocks of one stage share, in one process."""

    stage: Stage
    folder: WorkFolder
    run_token: str
    retries: int
    # The stages that this one is linked to, each with its `wanted` blocks.
    links: Sequence[tuple[Stage, NDArray[np.bool_] | None]] = ()
    reference: StageReference = (0, "")  # how the board names the stage
    image: str | None = None  # the image of a collection that the stage works on
    log: str = ""  # the path of the worker's log; empty on the driver
    host: str = field(default_factory=socket.gethostname)

    def inputs_are_done(self, index: int) -> bool:
        """Return whether the ledger holds the blocks that this one reads. daisy's word does not count."""
        if not self.links:
            return True
        neighbours = self.stage.grid.touched(index, self.stage.halo)
        for before, wanted in self.links:
            needed = [other for other in neighbours if wanted is None or wanted[other]]
            if needed and before.ledger.count(before.key, DONE, needed) < len(needed):
                return False
        return True


@contextmanager
def set_up(context: StageContext) -> Iterator[BlockFunction]:
    """Give a stage's block function. Its clean-up runs afterwards, even after an error.

    If the set-up fails for one image of a collection, its blocks fail, and the other images go on.
    """
    steps = context.stage.setup()
    try:
        function = next(steps)
    except Exception as error:
        if context.image is None or not is_fault_of_image(error) or is_device_error(describe_error(error)):
            raise
        function = partial(_raise, error)
    try:
        yield function
    finally:
        next(steps, None)


def _raise(error: Exception, block: Block) -> None:
    raise error


class Attempt:
    """One attempt at one block. Call `begin`, `compute` and `commit` in turn, while they return True."""

    def __init__(self, context: StageContext, index: int) -> None:
        self.context = context
        self.block = Block(context.stage, index)
        self.should_retry = False  # true once the attempt has failed, if the block has retries left
        self.error = ""  # once the attempt has failed
        self._ledger = context.stage.ledger
        self._key = context.stage.key
        self._row = Row(index)
        self._record: bytes | None = None

    @property
    def has_lost_a_worker(self) -> bool:
        """After `begin`: whether a worker died during an earlier attempt at this block."""
        return self._row.attempts - self._row.errors > 1

    @property
    def is_done(self) -> bool:
        return self._row.state == DONE

    @property
    def met_device_error(self) -> bool:
        return is_device_error(self.error.partition("\n")[0])

    @property
    def last_change(self) -> float:
        """The time at which the attempt began or ended, in seconds since 1970."""
        return self._row.time

    @property
    def retry_delay(self) -> float:
        """The seconds to wait before the next attempt, in case the fault is a passing one."""
        return min(0.05 * 2**self._row.errors, 60)

    def read_ahead(self) -> None:
        """Read the block's inputs now, while the worker is still computing the block before."""
        stage = self.context.stage
        with suppress(Exception):  # the block function will meet the same error, and it is reported then
            if self.context.inputs_are_done(self.block.index):
                stage.read_ahead(self.block)

    def begin(self) -> bool:
        """Note the attempt in the ledger.

        Return False if the block is done, is out of retries, or its inputs are not ready.
        """
        context = self.context
        row = self._ledger.row(self._key, self.block.index) or self._row
        if row.state == DONE or row.errors > context.retries:
            return False
        if not context.inputs_are_done(self.block.index):
            return False
        lost_workers = row.attempts - row.errors
        if lost_workers >= context.retries + _SPARE_WORKERS:
            error = f"its worker died {lost_workers} times, perhaps out of memory: {MEMORY_ADVICE}"
            if is_device_error(row.error.partition("\n")[0]):
                error = row.error
            self._store(replace(row, state=FAILED, errors=context.retries + 1, error=error))
            return False
        self._store(replace(row, state=OPEN, attempts=row.attempts + 1, host=context.host, log=context.log))
        return True

    def compute(self, function: BlockFunction) -> bool:
        """Call the block function. Return False if it failed."""
        with self._recording_errors():
            record = function(self.block)
            self._record = None if record is None else encode(record)
        return self._row.state == OPEN

    def commit(self, time_limit: Callable[[], AbstractContextManager[None]] = nullcontext) -> None:
        """Make the block's writes, within `time_limit`, and then record the block as done."""
        context = self.context
        index = self.block.index
        with self._recording_errors(), context.folder.committing(context.run_token, self._key, index):
            # A worker that was given up for lost may have finished the block after all.
            stored = self._ledger.row(self._key, index)
            if stored is not None and stored.state == DONE:
                return
            with time_limit():
                while self.block.writes:
                    write = self.block.writes.pop(0)  # popped, so that its array is freed
                    write()
            seconds = time.time() - self._row.time
            files = encode_files(self.block.files)
            done = replace(
                self._row, state=DONE, seconds=seconds, memory=peak_memory(), error="", files=files
            )
            self._store(done, self._record)

    def fail(self, error: str) -> None:
        """Record the attempt as failed."""
        if len(error) >= _ERROR_START + _ERROR_END:
            error = f"{error[:_ERROR_START]}\n...\n{error[-_ERROR_END:]}"
        error = error.encode(errors="replace").decode()  # a database takes only valid text
        row = self._row
        seconds = time.time() - row.time
        self._store(replace(row, state=FAILED, errors=row.errors + 1, seconds=seconds, error=error))
        self.should_retry = self._row.errors <= self.context.retries
        self.error = error
        if self.context.log:
            print(f"{self.context.stage.name} block {row.block} failed: {error}", file=sys.stderr, flush=True)

    def hand_back(self, *, as_lost_worker: bool = False) -> None:
        """Give the block all its retries back, since its failures were the worker's fault."""
        lost_workers = self._row.attempts - self._row.errors + int(as_lost_worker)
        self._store(replace(self._row, attempts=lost_workers, errors=0))

    def _store(self, row: Row, record: bytes | None = None) -> None:
        self._row = replace(row, time=time.time())
        self._ledger.put(self._key, [(self._row, record)])

    @contextmanager
    def _recording_errors(self) -> Iterator[None]:
        """Turn an error into a failed attempt, unless it concerns the whole run."""
        try:
            yield
        except (RunStopped, LedgerUnavailable, bdb.BdbQuit):
            raise
        except (Exception, SystemExit) as error:
            self.block = Block(self.context.stage, self.block.index)  # frees its arrays
            cause = describe_error(error)
            trace = "".join(traceback.format_exception(error))
            if is_out_of_space(error):
                self.fail(f"{DISK_FULL}: {cause}\n{trace}")
                raise disk_full_error(cause) from None
            self.fail(f"{cause}\n{trace}")
