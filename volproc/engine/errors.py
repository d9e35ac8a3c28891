"""What ends a run as a whole, and the exit statuses by which a worker tells the driver."""

from __future__ import annotations

import errno

from volproc.errors import VolprocError

DISK_FULL = "the disk is full"  # also begins the error in the ledger, where the driver looks for it
MEMORY_ADVICE = "a smaller block, or fewer workers for the same memory, may help"

DISK_FULL_STATUS = 28
TIMED_OUT_STATUS = 75


class RunStopped(VolprocError):
    """The run cannot go on as a whole: its workers keep failing, or another run has taken over."""


def disk_full_error(cause: str) -> OSError:
    """Return the error that stops a run when another process, or an earlier attempt, found the disk full."""
    return OSError(errno.ENOSPC, cause)


def is_out_of_space(error: BaseException) -> bool:
    """Return whether `error` says that a disk, or the user's quota on it, is full."""
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)
