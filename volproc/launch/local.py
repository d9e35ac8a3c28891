"""Workers on this machine, and the cores and GPUs that they may use."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from pathlib import Path

from volproc.errors import InputError
from volproc.launch.base import require_count
from volproc.launch.devices import inherited_gpus, installed_gpus, showing_only
from volproc.launch.processes import Process, ProcessLauncher, spawn

# By default, glibc hands a block's arrays back to the system, which has to clear them for the next block.
_KEEP_FREED_MEMORY = {
    "MALLOC_MMAP_THRESHOLD_": str(2**28),
    "MALLOC_TRIM_THRESHOLD_": str(2**28),
    "MALLOC_ARENA_MAX": "1",  # or each thread would keep memory of its own
}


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
        The GPUs to use, by default all that are visible. Numbers count from 0 among the visible ones, so with
        CUDA_VISIBLE_DEVICES=4,5, 0 is device 4. A stage that runs on GPUs gets one worker for each entry,
        but at most `n`. Each of these workers sees only its own GPU.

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

    def check(self) -> None:
        if self.gpus:
            device_ids(self.gpus)

    def without_gpus(self) -> Local:
        return replace(self, gpus=None)

    def worker_threads(self) -> int | None:
        return self.threads

    def start(self, slot: int, command: Sequence[str], log: Path, env: Mapping[str, str]) -> Process:
        env = {**_KEEP_FREED_MEMORY, **os.environ, **env}
        if self.gpus:
            device = device_ids(self.gpus)[slot % len(self.gpus)]
            env = {**env, **showing_only(device)}
        return spawn(command, log, env)


def cores() -> int:
    """Return the number of cores that this process may use."""
    if hasattr(os, "sched_getaffinity"):  # macOS lacks it
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def devices() -> list[str]:
    """Return the ids of the GPUs that this process may use."""
    inherited = inherited_gpus()
    return installed_gpus() if inherited is None else inherited


def device_ids(gpus: Sequence[int | str]) -> list[str]:
    """Return the ids of the GPUs that the user named. As in CUDA, a number counts among the visible ones."""
    names = [str(gpu).strip() for gpu in gpus]
    visible = devices()
    by_position = {str(position): device for position, device in enumerate(visible)}
    if all(name in by_position for name in names):
        return [by_position[name] for name in names]
    if inherited_gpus() is None or set(names) <= set(visible):
        return names
    raise InputError(
        f"gpus={list(gpus)} names a device that this process may not use: CUDA_VISIBLE_DEVICES or its like "
        f"leaves it {len(visible)} ({', '.join(visible) or 'none'}), which count from 0"
    )
