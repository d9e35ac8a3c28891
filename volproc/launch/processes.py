"""Workers that are child processes of the driver."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from volproc.launch.base import Ended, JobState, Launcher

Process = subprocess.Popen[bytes]


class ProcessLauncher(Launcher):
    def poll(self, jobs: Sequence[Process]) -> list[JobState]:
        return ["running" if job.poll() is None else _ended(job.returncode) for job in jobs]

    def stop(self, jobs: Sequence[Process]) -> None:
        for ending in (signal.SIGTERM, signal.SIGKILL):
            running = [job for job in jobs if job.poll() is None]
            for job in running:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(job.pid, ending)
            deadline = time.monotonic() + 3
            for job in running:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    job.wait(max(deadline - time.monotonic(), 0))


def python_command(module: str, *words: str) -> list[str]:
    """-P keeps the current directory off the path, where a file of the user's could hide a library."""
    return [sys.executable, "-P", "-m", module, *words]


def spawn(command: Sequence[str], log: Path, env: Mapping[str, str], *, piped: bool = False) -> Process:
    """Start a process in a group of its own, so that Ctrl-C reaches only the driver."""
    env, home = os.environ | env, Path(__file__).parents[2]
    if home.name not in ("site-packages", "dist-packages"):  # a checkout, perhaps not installed
        env["PYTHONPATH"] = os.pathsep.join(filter(None, [env.get("PYTHONPATH"), str(home)]))
    with log.open("ab") as file:
        stdin, stdout = (subprocess.PIPE, subprocess.PIPE) if piped else (subprocess.DEVNULL, file.fileno())
        return subprocess.Popen(command, stdin=stdin, stdout=stdout, stderr=file, env=env, process_group=0)


def _ended(status: int) -> Ended:
    number = -status if status < 0 else status - 128  # a shell reports a signal as 128 more
    if number in (signal.SIGKILL, signal.SIGTERM, signal.SIGHUP):
        return Ended(f"killed by {signal.Signals(number).name}", killed=True)
    return Ended(f"crashed with signal {number}" if status < 0 else f"exit status {status}", status=status)
