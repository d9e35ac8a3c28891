"""Workers on this machine."""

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


@dataclass(frozen=True)
class Local(ProcessLauncher):
    """`n` worker processes on this machine.

    Parameters
    ----------
    threads
        For each worker. By default, the cores are shared out among the workers.
    gpus
        Device ids. GPU stages get one worker for each entry, at most `n`, and it sees only its own.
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
        device = {"CUDA_VISIBLE_DEVICES": str(self.gpus[slot % len(self.gpus)])} if self.gpus else {}
        return spawn(command, log, {**env, **device})


def cores() -> int:
    """The cores that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def devices() -> list[str]:
    """The ids of the NVIDIA GPUs that this process may use."""
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return [
            device for device in map(str.strip, visible.split(",")) if device not in ("", "-1", "NoDevFiles")
        ]
    if not shutil.which("nvidia-smi"):
        return []
    listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True).stdout
    return [str(i) for i in range(sum(line.startswith("GPU ") for line in listing.splitlines()))]
