"""What ends a run as a whole, and the exit statuses by which a worker tells the driver."""

from __future__ import annotations

import errno

from volproc.errors import VolprocError

DISK_FULL = "the disk is full"  # also begins the error in the ledger, where the driver looks for it
MEMORY_ADVICE = "a smaller block, or fewer workers for the same memory, may help"

DISK_FULL_STATUS = 28
TIMED_OUT_STATUS = 75


class DiskFull(Exception):
    """No block can be written, so none should be tried."""


class WorkersFailed(Exception):
    """Workers keep ending without finishing a block, and new ones would too."""


class Superseded(VolprocError):
    """Another run has taken over the output."""


def is_out_of_space(error: BaseException) -> bool:
    """Return whether `error` says that a disk, or the user's quota on it, is full."""
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)
