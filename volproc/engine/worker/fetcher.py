"""The threads that fetch a task's blocks from daisy, and write them once they are computed.

A worker computes in its main thread. While it does, the lane of the block before writes that one.
"""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NoReturn

from volproc.engine.daisy_adapter import HUNG_UP, connect
from volproc.engine.worker.attempt import Attempt, Station
from volproc.errors import InputError
from volproc.graph.grid import Grid

_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.25, 10.0
# Seconds after which a worker gives up on a driver that it has never reached, and on one that it has.
_UNREACHABLE, _OUT_OF_REACH = 30, 600


@dataclass(eq=False)
class Offer:
    """A block that a lane holds. The main thread sets `taken` when it is done with it."""

    lanes: Lanes
    attempt: Attempt
    taken: threading.Event = field(default_factory=threading.Event)
    then: Callable[[], None] | None = None  # what the lane does before it gives the block back


class Lanes:
    """The connections of one worker to one daisy task."""

    _patience = _UNREACHABLE

    def __init__(
        self,
        name: str,
        address: tuple[str, int],
        station: Station,
        ahead: bool,
        offer: Callable[[Offer], None],
        fatal: Callable[[BaseException], NoReturn],
    ) -> None:
        self.station, self.closed = station, threading.Event()
        self._name, self._address, self._ahead, self._offer, self._fatal = name, address, ahead, offer, fatal
        # A worker asks for no more blocks than it is about to compute, so that it keeps none from the others.
        self._asking = threading.Semaphore(1 + ahead)
        self._reached = time.monotonic()
        for _ in range(2 + ahead):
            threading.Thread(target=self._serve, daemon=True).start()

    def _serve(self) -> None:
        pause = _SHORTEST_PAUSE
        try:
            while True:
                self._asking.acquire()
                client = self._client()
                while client is not None and self._one_block(client):
                    pause = _SHORTEST_PAUSE
                    self._asking.acquire()
                client = None  # it has to go in the thread that made it
                # daisy dismisses a client when all blocks are out, though a lost one may come back.
                closed = self.closed.wait(pause := min(2 * pause, _LONGEST_PAUSE))
                self._asking.release()
                if closed:
                    return
        except BaseException as error:
            self._fatal(error)

    def _client(self) -> Any:
        host, port = self._address
        client = None if self.closed.is_set() else connect(host, port, self._name)
        if client is not None:
            self._reached, Lanes._patience = time.monotonic(), _OUT_OF_REACH
            return client
        if not self.closed.is_set() and time.monotonic() - self._reached > self._patience:
            raise InputError(f"cannot reach the driver at {host}:{port}; give the run host= (--host)")
        return None

    def _one_block(self, client: Any) -> bool:
        """Returns whether daisy gave a block. If so, the right to ask has been passed on."""
        given = False
        if not self.closed.is_set():
            with contextlib.suppress(*HUNG_UP), client.acquire_block() as block:  # the phase may have ended
                if given := block is not None:
                    self._handle(block)
        self._reached = time.monotonic()
        return given

    def _handle(self, block: Any) -> None:
        """Try a block until it is done or has failed for good. To daisy, both are a success."""
        try:
            index = _index(self.station.stage.grid, block.write_roi.begin)
            attempt = self._try(index, first=True)
            while attempt.again and not self.closed.wait(attempt.pause):
                attempt = self._try(index, first=False)
        except BaseException as error:
            self._fatal(error)

    def _try(self, index: int, *, first: bool) -> Attempt:
        offer = Offer(self, Attempt(self.station, index))
        if self._ahead:
            offer.attempt.read_ahead()
        self._offer(offer)
        offer.taken.wait()
        if first:
            self._asking.release()
        if offer.then is not None:
            offer.then()
        return offer.attempt


def _index(grid: Grid, begin: Any) -> int:
    """daisy's own block ids are sparse."""
    return grid.index(tuple(at // size for at, size in zip(begin, (1, *grid.block), strict=True)))
