"""Workers on this machine, and the cores and GPUs that they may use."""

from __future__ import annotations

import os
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from pathlib import Path

from volproc.errors import InputError
from volproc.launch.base import require_count
from volproc.launch.processes import Process, ProcessLauncher, spawn

_NO_DEVICE = ("", "-1", "NoDevFiles")  # what CUDA_VISIBLE_DEVICES may hold to say that there is no GPU


@dataclass(frozen=True)
class Local(ProcessLauncher):
    """Run the workers as processes on this machine.

    Pass it as `workers` to `volproc.run`, to choose the workers' threads or GPUs. Otherwise a plain number
    does the same.

    Parameters
    ----------
    n : int
        The most workers that run at once.
    threads : int, optional
        The number of threads for each worker. By default, the cores are shared out among the workers.
    gpus : sequence of int or str, optional
        The ids of the GPUs to use, by default all that are visible. A stage that runs on GPUs gets one
        worker for each entry, but at most `n`. Each of these workers sees only its own GPU.

    Examples
    --------
    >>> import numpy as np
    >>> import volproc as vp
    >>> copy = vp.convert(np.ones((8, 8), np.uint8), "copy.zarr")
    >>> report = vp.run(copy, workers=vp.Local(2, threads=1), progress=False)
    >>> int(copy.read().sum())
    64

    Two workers for the stages that run on GPUs, and sixteen for the others:

    >>> workers = vp.Local(16, gpus=[0, 1])
    """

    n: int
    _: KW_ONLY
    threads: int | None = None
    gpus: Sequence[int | str] | None = None

    def __post_init__(self) -> None:
        require_count("the number of workers", self.n)
        if self.threads is not None:
            require_count("threads", self.threads)
        if self.gpus is not None and not isinstance(self.gpus, list | tuple | range):
            raise InputError(f"gpus lists the device ids of local workers, such as [0, 1], not {self.gpus!r}")

    def worker_threads(self) -> int | None:
        return self.threads

    def start(self, slot: int, command: Sequence[str], log: Path, env: Mapping[str, str]) -> Process:
        if self.gpus:
            device = self.gpus[slot % len(self.gpus)]
            env = {**env, "CUDA_VISIBLE_DEVICES": str(device)}
        return spawn(command, log, env)


def cores() -> int:
    """Return the number of cores that this process may use."""
    if hasattr(os, "sched_getaffinity"):  # macOS lacks it
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def devices() -> list[str]:
    """Return the ids of the NVIDIA GPUs that this process may use."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is not None:
        entries = [entry.strip() for entry in visible.split(",")]
        return [entry for entry in entries if entry not in _NO_DEVICE]
    if not shutil.which("nvidia-smi"):
        return []
    listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True).stdout
    count = sum(line.startswith("GPU ") for line in listing.splitlines())
    return [str(number) for number in range(count)]
