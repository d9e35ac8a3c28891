"""Workers started by a command of the user's: ssh, a container, or any scheduler that can wait."""

from __future__ import annotations

import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from volproc.errors import InputError
from volproc.launch.base import require_count
from volproc.launch.processes import Process, ProcessLauncher, spawn

# ssh and `sh -c` hand their argument to a second shell.
_SECOND_SHELL = re.compile(r"((^|[\s/])ssh\s[^'\"]*|sh\s+-\w*c\s+)\{command\}")


@dataclass(frozen=True)
class Command(ProcessLauncher):
    """`n` workers, each started by the shell command `template`, which must last as long as its worker.

    `{command}` stands for the worker's command, and `{index}` for its number, from 0.
    """

    n: int
    template: str

    def __post_init__(self) -> None:
        require_count("the number of workers", self.n)
        if not isinstance(self.template, str) or "{command}" not in self.template:
            raise InputError(
                f"the template must hold {{command}}, as in 'ssh node {{command}}', not {self.template!r}"
            )

    def start(self, slot: int, command: Sequence[str], log: Path, env: Mapping[str, str]) -> Process:
        words = shlex.join(command)
        words = shlex.quote(words) if _SECOND_SHELL.search(self.template) else words
        line = self.template.replace("{index}", str(slot)).replace("{command}", words)
        return spawn(["/bin/sh", "-c", line], log, {})
