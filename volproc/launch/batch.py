"""What the launchers for batch schedulers, such as Slurm and LSF, have in common."""

from __future__ import annotations

import math
import re
import shlex
import shutil
import subprocess
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from pathlib import Path
from typing import ClassVar

from volproc.errors import InputError
from volproc.launch.base import Launcher, require_count

_TOOL_TIMEOUT = 120  # seconds
_MEGABYTES_PER_UNIT = {"M": 1, "G": 1024, "T": 1024**2}
_MINUTES_PER_UNIT = {"m": 1, "h": 60, "d": 1440}

_GPUS = re.compile(r"(?P<count>\d+)|(?!gpu(:|$))(?P<type>[\w.-]+)(:(?P<typed_count>\d+))?")  # 2, a100:2, a100
_MEMORY = re.compile(r"(?P<number>\d+\.?\d*) ?(?:(?P<unit>[MGT])I?B?)?")  # 4, 500M, 1.5 GIB
_DURATION = re.compile(r"(?P<number>\d+\.?\d*) ?(?P<unit>[mhd]?)")  # 90, 4h, 1.5 d
_CLOCK_TIME = re.compile(r"(?:(\d+)-)?(\d+)(?::(\d+))?(?::(\d+))?")  # days-hours:minutes:seconds


@dataclass(frozen=True)
class Batch(Launcher):
    """A launcher that submits each worker as a job to a cluster's scheduler.

    The fields are the same for all schedulers, and `Slurm` describes them. Runs always need MongoDB.

    To add a scheduler, subclass this class as a frozen dataclass, and give it six members:

    1. `tools` names the scheduler's programs, which must be on the PATH.
    2. `flags` turns the fields into flags, with `gpu_request`, `megabytes`, `minutes` and `extra_flags`.
    3. `split_gpu_flags` finds the requests for GPUs among the user's own flags.
    4. `start` submits `self.script(command, log)` with `run_tool`, and returns `submitted_job_id(...)`.
    5. `poll` asks the scheduler about all the jobs in one call.
    6. `stop` cancels the jobs.

    `Launcher` says what the last three must do, and how to make the launcher part of volproc. `slurm.py` is
    a short example to copy. To offer the scheduler on the command line, add it to the option `--cluster`.
    """

    n: int
    _: KW_ONLY
    gpus: int | str | None = None
    cpus: int | None = None
    memory: float | str | None = None
    time: float | str | None = None
    partition: str | None = None
    account: str | None = None
    setup: str | Sequence[str] = ()
    extra: str | Sequence[str] = ()

    tools: ClassVar[tuple[str, ...]]
    poll_seconds = 10.0

    def __post_init__(self) -> None:
        require_count("the number of jobs", self.n)
        if not isinstance(self.gpus, str | None):
            require_count("gpus (a count for each job)", self.gpus, minimum=0)
        if self.cpus is not None:
            require_count("cpus", self.cpus)
        self.flags()  # refuses a bad value now, and not when the first job is submitted

    @abstractmethod
    def flags(self) -> list[str]:
        """Return the scheduler's flags that ask for the resources of one job."""

    def split_gpu_flags(self, words: list[str]) -> tuple[bool, list[str]]:
        """Return whether the user's flags ask for a GPU, and those of them that do not concern GPUs."""
        return False, words

    def asks_for_gpus(self) -> bool:
        """Return whether each job gets a GPU, through `gpus` or through `extra`."""
        _, count = self.gpu_request()
        extra_asks, _ = self.split_gpu_flags(self.extra_flags())
        return count > 0 or extra_asks

    def without_gpus(self) -> Batch:
        """Return a launcher of the same jobs without their GPUs, for the stages that need none."""
        words = self.extra_flags()
        _, other_words = self.split_gpu_flags(words)
        return replace(self, gpus=None, extra=self.extra if other_words == words else other_words)

    def check(self) -> None:
        """Raise `InputError` if one of the scheduler's programs is missing on this host."""
        for tool in self.tools:
            if not shutil.which(tool):
                scheduler = type(self).__name__
                raise InputError(f"{tool} is not on the PATH; run on a host that submits {scheduler} jobs")

    def worker_threads(self) -> int:
        """Return the number of threads that each worker may use: one for each core of its job."""
        return self.cpus or 1

    def gpu_request(self) -> tuple[str | None, int]:
        """Return the type of GPU that `gpus` names, if any, and the number for each job."""
        if not isinstance(self.gpus, str):
            return None, int(self.gpus or 0)
        request = _GPUS.fullmatch(self.gpus)
        if not request:
            raise InputError(
                f'gpus must be a count for each job, or text such as "a100:1", not {self.gpus!r}'
            )
        return request["type"], int(request["count"] or request["typed_count"] or 1)

    def megabytes(self) -> int | None:
        """Return the memory of each job in megabytes, or None if none was asked for."""
        if self.memory is None:
            return None
        amount = _MEMORY.fullmatch(str(self.memory).upper())
        if not amount or float(amount["number"]) == 0:
            raise InputError(
                f'memory must be a number of gigabytes, or text such as "500M", not {self.memory!r}'
            )
        unit = amount["unit"] or "G"
        return math.ceil(float(amount["number"]) * _MEGABYTES_PER_UNIT[unit])

    def minutes(self) -> str | None:
        """Return the time limit of each job as a number of minutes, or None if none was asked for.

        A limit such as "1:30" is returned as it is, since each scheduler reads that form in its own way.
        """
        if self.time is None:
            return None
        text = str(self.time)
        if re.fullmatch(r"\d+:\d+", text):
            return text
        minutes = _parse_minutes(text)
        if not minutes:
            raise InputError(f'time must be minutes, or text such as "4h" or "1-12:00:00", not {self.time!r}')
        return str(math.ceil(minutes))

    def extra_flags(self) -> list[str]:
        """Return the words of `extra`, which is split as a shell would if it is one string."""
        if isinstance(self.extra, str):
            return shlex.split(self.extra)
        return [str(flag) for flag in self.extra or ()]

    def script(self, command: Sequence[str], log: Path) -> str:
        """Write the script of one job, which runs the `setup` lines and then the worker.

        Parameters
        ----------
        command : sequence of str
            The worker's program, and its arguments.
        log : pathlib.Path
            The file to which the script appends all its output.

        Returns
        -------
        str
            The text of a bash script.
        """
        setup = [self.setup] if isinstance(self.setup, str) else self.setup
        lines = ["#!/bin/bash", f"exec >>{shlex.quote(str(log))} 2>&1"]
        for line in setup or ():
            if line.strip():
                # Shell start-up files often fail under `set -e`, so only the outcome of each line is checked.
                lines += ["{", line, "} || exit"]
        lines.append(f"exec {shlex.join(command)}")
        return "\n".join(lines) + "\n"


def run_tool(
    command: Sequence[str], script: str = "", env: Mapping[str, str] | None = None
) -> subprocess.CompletedProcess[str]:
    """Run one of a scheduler's programs with `script` as its input, and return its status and output.

    A program that hangs counts as one that failed. It runs in a process group of its own, because if Ctrl-C
    ended it, a job could be submitted without the driver learning its id.
    """
    try:
        return subprocess.run(
            command,
            input=script,
            env=env,
            errors="replace",
            capture_output=True,
            text=True,
            timeout=_TOOL_TIMEOUT,
            process_group=0,
        )
    except subprocess.TimeoutExpired:
        return subprocess.CompletedProcess(command, 1, stdout="", stderr=f"no answer in {_TOOL_TIMEOUT} s")


def submitted_job_id(reply: subprocess.CompletedProcess[str], pattern: str) -> str:
    """Return the id of a new job, which is the first group of `pattern` in the scheduler's reply.

    If the job was refused, raise `InputError` with the scheduler's reason.
    """
    found = re.search(pattern, reply.stdout, re.MULTILINE)
    if reply.returncode or not found:
        reason = " ".join((reply.stderr or reply.stdout).split())
        raise InputError(f"{reply.args[0]} refused the job: {reason}")
    return found[1]


def rows_by_job(listing: str, columns: int) -> dict[str, list[str]]:
    """Parse a scheduler's listing in which each line has a job's id, and then up to `columns` values.

    The last value may hold spaces. Missing ones are empty.
    """
    rows = {}
    for line in listing.splitlines():
        job, *values = line.strip().split(maxsplit=columns) or [""]
        if job.isdecimal():
            rows[job] = values + [""] * (columns - len(values))
    return rows


def take_flag(words: Sequence[str], *names: str) -> tuple[list[str], list[str]]:
    """Return the values of the flags with these `names`, and all other words.

    A value is the next word, or is joined on as in `--name=value` and `-Nvalue`.
    """
    prefixes = [f"{name}=" for name in names if name.startswith("--")]
    prefixes += [name for name in names if len(name) == 2]
    values = []
    others = []
    remaining = iter(words)
    for word in remaining:
        prefix = next((each for each in prefixes if word.startswith(each)), None)
        if word in names:
            values.append(next(remaining, ""))
        elif prefix is not None:
            values.append(word.removeprefix(prefix))
        else:
            others.append(word)
    return values, others


def _parse_minutes(text: str) -> float | None:
    """Return the minutes in a time such as "90", "4h" or "1-12:00:00", or None if `text` is no such time."""
    if duration := _DURATION.fullmatch(text):
        unit = duration["unit"] or "m"
        return float(duration["number"]) * _MINUTES_PER_UNIT[unit]
    if clock_time := _CLOCK_TIME.fullmatch(text):
        days, hours, minutes, seconds = map(int, clock_time.groups(default="0"))
        return days * _MINUTES_PER_UNIT["d"] + hours * _MINUTES_PER_UNIT["h"] + minutes + seconds / 60
    return None
