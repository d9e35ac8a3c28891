"""The lock that keeps a second run off an output, and tells other hosts who holds it.

On one host, the system's lock on the file decides. But some cluster file systems keep their locks on each
host, so the holder also writes its name and the time into the file every few seconds.
"""

from __future__ import annotations

import errno
import fcntl
import functools
import logging
import os
import re
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from volproc.errors import InputError

_HEARTBEAT_SECONDS = 5
_LONGEST_SILENCE = 30  # seconds without a heartbeat after which a holder on another host counts as dead
_IS_TAKEN = (errno.EAGAIN, errno.EACCES)
_SIGNATURE = re.compile(r"process (?P<process>\d+) on (?P<host>\S+)(\n(?P<time>\d+))?")

_held: set[int] = set()  # the descriptors of the locks that this process holds, which share one heartbeat
_held_changes = threading.Lock()


@dataclass(frozen=True)
class Holder:
    """The process that holds a lock, or held it last."""

    process: int
    host: str
    heartbeat: int  # in seconds since 1970; 0 once the process has let go

    def __str__(self) -> str:
        return f"process {self.process} on {self.host}"

    @property
    def is_on_another_host(self) -> bool:
        return self.host != socket.gethostname()

    @property
    def lives_on_another_host(self) -> bool:
        return self.is_on_another_host and time.time() - self.heartbeat < _LONGEST_SILENCE


def last_holder(path: Path) -> Holder | None:
    """Return who holds the lock at `path` or held it last, if that is known."""
    try:
        signature = _SIGNATURE.match(path.read_text(errors="replace"))
    except FileNotFoundError:
        return None
    if signature is None:
        return None
    return Holder(int(signature["process"]), signature["host"], int(signature["time"] or 0))


def is_held(path: Path) -> bool:
    """Return whether a process holds the lock at `path`, on this host or on another."""
    holder = last_holder(path)
    return (holder is not None and holder.lives_on_another_host) or is_locked_here(path)


def is_locked_here(path: Path) -> bool:
    """Return whether the system of this host knows of a lock on `path`."""
    try:
        with open(path) as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:  # the file may also be missing, or this host may have no locks there
        return isinstance(error, BlockingIOError)
    return False


@contextmanager
def holding(path: Path, output: str) -> Iterator[None]:
    """Hold the lock at `path`, or refuse because another run is writing `output`."""
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
    try:
        if not _take(descriptor, path) or _beats_on_another_host(path):
            holder = last_holder(path) or "just started"
            raise InputError(f"another run is writing {output} ({holder}); wait for it, or stop it first")
        with _heartbeat(descriptor):
            yield
    finally:
        # Closing the file is not enough: a child that the user's code forked shares the lock.
        with suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_UN)
        os.close(descriptor)


def is_taken(error: OSError, folder: Path) -> bool:
    """Return True if a call to lock a file in `folder` failed because of another process, or else raise."""
    if error.errno in _IS_TAKEN:
        return True
    raise InputError(
        f"the file system of {folder} has no locks ({error.strerror}). Outputs need none, so give "
        "workdir= (--workdir): a folder that has locks and that the workers see, such as one in your home"
    ) from None


def _take(descriptor: int, path: Path) -> bool:
    """Take the system's lock, and return whether that worked."""
    deadline = time.monotonic() + 0.5  # `is_held` takes the lock for an instant
    while True:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if is_taken(error, path.parent) and time.monotonic() > deadline:
                return False
            time.sleep(0.02)
        else:
            return True


def _beats_on_another_host(path: Path) -> bool:
    """Return whether a holder on another host still lives. If it was just killed, that takes a wait."""
    first_seen = last_holder(path)
    if first_seen is None or not first_seen.lives_on_another_host:
        return False
    logging.getLogger("volproc").warning("waiting to see whether %s still runs", first_seen)
    deadline = time.monotonic() + _LONGEST_SILENCE  # the other host's clock may be ahead
    holder: Holder | None = first_seen
    while holder == first_seen:
        if not first_seen.lives_on_another_host or time.monotonic() > deadline:
            return False
        time.sleep(0.2)
        holder = last_holder(path)
    return holder is not None and holder.lives_on_another_host


@contextmanager
def _heartbeat(descriptor: int) -> Iterator[None]:
    _sign(descriptor, time.time())
    _start_heartbeats(os.getpid())
    with _held_changes:
        _held.add(descriptor)
    try:
        yield
    finally:
        with _held_changes:
            _held.remove(descriptor)
        _sign(descriptor, 0)


@functools.cache
def _start_heartbeats(process: int) -> None:
    """Start the thread that signs all the locks of this process, unless it runs already."""

    def beat() -> None:
        while True:
            time.sleep(_HEARTBEAT_SECONDS)
            with _held_changes:
                for descriptor in _held:
                    _sign(descriptor, time.time())

    threading.Thread(target=beat, daemon=True).start()


def _sign(descriptor: int, heartbeat: float) -> None:
    signature = f"process {os.getpid()} on {socket.gethostname()}\n{heartbeat:.0f}\n".encode()
    with suppress(OSError):  # `clean` must work on a full disk
        os.pwrite(descriptor, signature, 0)
        os.ftruncate(descriptor, len(signature))
        if heartbeat:
            os.fsync(descriptor)  # a network file system would else keep it from other hosts for a while
