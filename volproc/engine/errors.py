"""What ends a run as a whole, and the exit statuses by which a worker tells the driver."""

from __future__ import annotations

import errno
import re

from volproc.errors import VolprocError
from volproc.ledger import LedgerUnavailable

DISK_FULL = "the disk is full"  # also begins the error in the ledger, where the driver looks for it
MEMORY_ADVICE = "a smaller block, or fewer workers for the same memory, may help"
GPU_MEMORY_ADVICE = "a smaller batch may help, and keeps the finished blocks if the recipe stays the same"

DISK_FULL_STATUS = 28
RETIRED_STATUS = 69
TIMED_OUT_STATUS = 75

# How torch, CuPy, JAX, TensorFlow and numba word the errors of a GPU. volproc imports none of them for this.
_GPU_MEMORY = re.compile(r"(?i:\b(cuda|hip|mps|gpu|cupy).*out.of.memory)|RESOURCE_EXHAUSTED|_ALLOC_FAILED")
_DEVICE_ERROR = re.compile(
    r"\b(CUDA|HIP|cuDNN)( driver| runtime| unknown)? error|\b(CUDA_ERROR|CUBLAS_STATUS|CUDNN_STATUS)_"
    r"|\b(cuda|hip)Error[A-Z]|\bECC error|CUDA driver initialization failed|No (CUDA|HIP) GPUs are available"
    r"|Found no NVIDIA driver|can use no GPU"
)


class RunStopped(VolprocError):
    """The run cannot go on as a whole: its workers keep failing, or another run has taken over."""


def disk_full_error(cause: str) -> OSError:
    """Return the error that stops a run when another process, or an earlier attempt, found the disk full."""
    return OSError(errno.ENOSPC, cause)


def is_device_error(cause: str) -> bool:
    """Return whether the text of an error says that the GPU does not work, and not just that it is full."""
    return bool(_DEVICE_ERROR.search(cause)) and not _GPU_MEMORY.search(cause)


def describe_error(error: BaseException) -> str:
    """Return an error on one line, with advice if memory has run out."""
    cause = " ".join(f"{type(error).__name__}: {error}".split())
    if _GPU_MEMORY.search(cause):
        gives_advice = "batch" in cause
        return cause if gives_advice else f"out of GPU memory: {GPU_MEMORY_ADVICE} ({cause})"
    if isinstance(error, MemoryError) or "out of memory" in cause.lower():
        return f"out of memory: {MEMORY_ADVICE} ({cause})"
    return cause


def is_fault_of_image(error: BaseException) -> bool:
    """Return whether an error that was met on one image of a collection leaves the others unharmed."""
    return not isinstance(error, RunStopped | LedgerUnavailable) and not is_out_of_space(error)


def is_out_of_space(error: BaseException) -> bool:
    """Return whether `error` says that a disk, or the user's quota on it, is full."""
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)
