"""The threads that fetch a task's blocks from daisy, and write them once they are computed.

A worker computes in its main thread. Each block is held by one of these threads from the moment daisy
hands it out until it is recorded. So one block is written while the next is computed.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NoReturn

from volproc.engine import daisy_adapter
from volproc.engine.network import ROUTE_ADVICE
from volproc.engine.worker.attempt import Attempt, StageContext
from volproc.errors import InputError

# Seconds to wait before asking again when daisy has no block. The pause doubles each time.
_SHORTEST_PAUSE = 0.25
_LONGEST_PAUSE = 10.0
# Seconds after which a worker gives up on a driver that it has never reached, and on one that it has.
_FIRST_CONTACT_SECONDS = 30
_LOST_CONTACT_SECONDS = 600


@dataclass(eq=False)
class FetchedBlock:
    """A block that a fetcher's thread hands to the main thread."""

    fetcher: BlockFetcher
    attempt: Attempt
    handled: threading.Event = field(default_factory=threading.Event)  # set by the main thread
    commit: Callable[[], None] | None = None  # set by the main thread, for the fetcher's thread to call


class BlockFetcher:
    """The connections of one worker to one daisy task. It starts fetching at once.

    Parameters
    ----------
    task_id, address
        The daisy task, and the host and port of its server.
    find_block
        Returns the context of the stage that one of daisy's blocks belongs to, and its index there.
    read_ahead
        Whether to hold one more block, and read its inputs before it is computed.
    hand_over
        Queues a block for the main thread.
    review
        Is called with each attempt that has ended. It does not return if the worker has to retire.
    exit_on_error
        Ends the worker.
    """

    _seconds_before_giving_up = _FIRST_CONTACT_SECONDS  # shared by all fetchers of the process

    def __init__(
        self,
        task_id: str,
        address: tuple[str, int],
        find_block: Callable[[Any], tuple[StageContext, int]],
        read_ahead: bool,
        hand_over: Callable[[FetchedBlock], None],
        review: Callable[[Attempt], None],
        exit_on_error: Callable[[BaseException], NoReturn],
    ) -> None:
        self._find_block = find_block
        self.closed = threading.Event()  # set it to end the threads
        self.task_id = task_id
        self._address = address
        self._read_ahead = read_ahead
        self._hand_over = hand_over
        self._review = review
        self._exit_on_error = exit_on_error
        self._last_contact = time.monotonic()
        # A worker asks for no more blocks than it is about to compute, so that it keeps none from others.
        blocks_to_compute = 2 if read_ahead else 1
        self._may_ask = threading.Semaphore(blocks_to_compute)
        for _ in range(blocks_to_compute + 1):  # one more thread writes the block before
            threading.Thread(target=self._fetch_until_closed, daemon=True).start()

    def _fetch_until_closed(self) -> None:
        pause = _SHORTEST_PAUSE
        try:
            while True:
                self._may_ask.acquire()
                client = self._connect()
                while client is not None and self._fetch_one(client):
                    pause = _SHORTEST_PAUSE
                    self._may_ask.acquire()
                client = None  # daisy requires that the thread that made it also frees it
                # daisy dismisses a client when all blocks are out. A lost one may come back, so ask again.
                pause = min(2 * pause, _LONGEST_PAUSE)
                is_closed = self.closed.wait(pause)
                self._may_ask.release()
                if is_closed:
                    return
        except BaseException as error:
            self._exit_on_error(error)

    def _connect(self) -> Any:
        """Return a client, or None for now. Raise an error if the driver stays out of reach."""
        if self.closed.is_set():
            return None
        host, port = self._address
        client = daisy_adapter.connect(host, port, self.task_id)
        if client is not None:
            self._last_contact = time.monotonic()
            BlockFetcher._seconds_before_giving_up = _LOST_CONTACT_SECONDS
            return client
        silence = time.monotonic() - self._last_contact
        if silence > self._seconds_before_giving_up and not self.closed.is_set():
            raise InputError(f"cannot reach the driver at {host}:{port}; {ROUTE_ADVICE}")
        return None

    def _fetch_one(self, client: Any) -> bool:
        """See one block through, and return True. `_may_ask` has then been released for another thread."""
        given = not self.closed.is_set() and daisy_adapter.take_block(client, self._try_until_done)
        self._last_contact = time.monotonic()
        return given

    def _try_until_done(self, daisy_block: Any) -> None:
        """Try a block until it is done or out of retries."""
        try:
            context, index = self._find_block(daisy_block)
            attempt = self._try_once(context, index, is_first_try=True)
            while attempt.should_retry and not self.closed.wait(attempt.retry_delay):
                attempt = self._try_once(context, index, is_first_try=False)
        except BaseException as error:  # caught here, or it could be taken for a closed connection
            self._exit_on_error(error)

    def _try_once(self, context: StageContext, index: int, *, is_first_try: bool) -> Attempt:
        fetched = FetchedBlock(self, Attempt(context, index))
        if self._read_ahead and context.stage.reads_ahead:
            fetched.attempt.read_ahead()
        self._hand_over(fetched)
        fetched.handled.wait()
        if is_first_try:
            self._may_ask.release()
        if fetched.commit is not None:
            fetched.commit()
        self._review(fetched.attempt)
        return fetched.attempt
