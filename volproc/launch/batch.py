"""What batch schedulers have in common."""

from __future__ import annotations

import math
import re
import shlex
import shutil
import subprocess
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import ClassVar

from volproc.errors import InputError
from volproc.launch.base import Launcher, require_count

_MEGABYTES = {"M": 1, "G": 1024, "T": 1024**2}
_MINUTES = {"m": 1, "h": 60, "d": 1440}


@dataclass(frozen=True)
class Batch(Launcher):
    n: int
    _: KW_ONLY
    gpus: int | None = None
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
        if self.gpus is not None:
            require_count("gpus (a count for each job)", self.gpus, 0)
        if self.cpus is not None:
            require_count("cpus", self.cpus)
        self.flags()

    @abstractmethod
    def flags(self) -> list[str]:
        """The submission's flags for the resources asked."""

    def check(self) -> None:
        if missing := [tool for tool in self.tools if not shutil.which(tool)]:
            raise InputError(
                f"{missing[0]} is not on the PATH; run on a host that submits {type(self).__name__} jobs"
            )

    def worker_threads(self) -> int:
        return self.cpus or 1

    def megabytes(self) -> int | None:
        if self.memory is None:
            return None
        found = re.fullmatch(r"(\d+\.?\d*) ?(?:([MGT])I?B?)?", str(self.memory).upper())
        if not found or not float(found[1]):
            raise InputError(
                f'memory must be a number of gigabytes, or text such as "500M", not {self.memory!r}'
            )
        return math.ceil(float(found[1]) * _MEGABYTES[found[2] or "G"])

    def minutes(self) -> str | None:
        """The time limit. "a:b" stays as it is, since each scheduler reads that in its own way."""
        if self.time is None:
            return None
        text = str(self.time)
        if re.fullmatch(r"\d+:\d+", text):
            return text
        if (found := re.fullmatch(r"(\d+\.?\d*) ?([mhd]?)", text)) and float(found[1]):
            return str(math.ceil(float(found[1]) * _MINUTES[found[2] or "m"]))
        if found := re.fullmatch(r"(?:(\d+)-)?(\d+)(?::(\d+))?(?::(\d+))?", text):
            days, hours, minutes, seconds = (int(part or 0) for part in found.groups())
            if total := math.ceil(days * 1440 + hours * 60 + minutes + seconds / 60):
                return str(total)
        raise InputError(f'time must be minutes, or text such as "4h" or "1-12:00:00", not {self.time!r}')

    def extra_flags(self) -> list[str]:
        return shlex.split(self.extra) if isinstance(self.extra, str) else list(map(str, self.extra or ()))

    def script(self, command: Sequence[str], log: Path) -> str:
        setup = [self.setup] if isinstance(self.setup, str) else self.setup or ()
        # Shell start-up files often fail under `set -e`, so only the outcome of each line is checked.
        checked = [f"{{\n{line}\n}} || exit" for line in setup if line.strip()]
        lines = [
            "#!/bin/bash",
            f"exec >>{shlex.quote(str(log))} 2>&1",
            *checked,
            f"exec {shlex.join(command)}",
        ]
        return "\n".join(lines) + "\n"


def call(command: Sequence[str], script: str = "") -> subprocess.CompletedProcess[str]:
    """Run one of a scheduler's tools. Ctrl-C does not reach it, so no submission goes unheard."""
    try:
        return subprocess.run(
            command, input=script, capture_output=True, text=True, timeout=120, process_group=0
        )
    except subprocess.TimeoutExpired:
        return subprocess.CompletedProcess(command, 1, "", "no answer in 120 s")


def job_id(reply: subprocess.CompletedProcess[str], pattern: str) -> str:
    found = re.search(pattern, reply.stdout, re.MULTILINE)
    if reply.returncode or not found:
        raise InputError(
            f"{reply.args[0]} refused the job: {' '.join((reply.stderr or reply.stdout).split())}"
        )
    return found[1]
