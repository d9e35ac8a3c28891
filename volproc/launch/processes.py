"""Starting, watching and stopping child processes of the driver."""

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

_GRACE_SECONDS = 3  # that processes get to end after a signal
SHELL_SIGNAL_OFFSET = 128  # a shell whose command died of a signal exits with this plus the signal's number
# These come from outside a job. LSF sends the last two at its limits of time.
KILLING_SIGNALS = (signal.SIGKILL, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR2, signal.SIGXCPU)


class ProcessLauncher(Launcher):
    """A launcher whose jobs are child processes. A subclass writes `start`, which returns `spawn(...)`."""

    def poll(self, jobs: Sequence[Process]) -> list[JobState]:
        return [_job_state(process) for process in jobs]

    def stop(self, jobs: Sequence[Process]) -> None:
        _signal_and_wait(jobs, signal.SIGTERM)
        _signal_and_wait(jobs, signal.SIGKILL)


def python_command(module: str, *arguments: str) -> list[str]:
    """Return the command that runs a module with the same Python as this process."""
    # -P keeps the current directory off the import path, where one of the user's files could hide a library.
    return [sys.executable, "-P", "-m", module, *arguments]


def spawn(command: Sequence[str], log: Path, env: Mapping[str, str], *, piped: bool = False) -> Process:
    """Start a process in a process group of its own, so that Ctrl-C reaches only the driver.

    Parameters
    ----------
    command
        The program and its arguments.
    log
        The file to which the process's output and errors are appended.
    env
        Variables to add to the environment of this process.
    piped
        Whether to connect pipes to its standard input and output. Then only its errors go to `log`.
    """
    env = os.environ | env
    import_root = Path(__file__).parents[2]
    if import_root.name not in ("site-packages", "dist-packages"):
        # volproc runs from a checkout. If that is not installed, the child needs to be told where it is.
        inherited = env.get("PYTHONPATH")
        env["PYTHONPATH"] = f"{inherited}{os.pathsep}{import_root}" if inherited else str(import_root)
    with log.open("ab") as log_file:
        return subprocess.Popen(
            command,
            stdin=subprocess.PIPE if piped else subprocess.DEVNULL,
            stdout=subprocess.PIPE if piped else log_file,
            stderr=log_file,
            env=env,
            process_group=0,
        )


def _job_state(process: Process) -> JobState:
    status = process.poll()
    if status is None:
        return "running"
    signal_number = -status if status < 0 else status - SHELL_SIGNAL_OFFSET
    if signal_number in KILLING_SIGNALS:
        return Ended(f"killed by {signal.Signals(signal_number).name}", killed=True)
    if status < 0:
        return Ended(f"crashed with signal {signal_number}", status=status)
    return Ended(f"exit status {status}", status=status)


def _signal_and_wait(processes: Sequence[Process], signal_number: int) -> None:
    """Send a signal to the process group of each process that still runs, and give them time to end."""
    running = [process for process in processes if process.poll() is None]
    for process in running:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal_number)
    deadline = time.monotonic() + _GRACE_SECONDS
    for process in running:
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(max(deadline - time.monotonic(), 0))
