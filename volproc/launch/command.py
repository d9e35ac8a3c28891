"""Workers that the user's own shell command starts: ssh, a container, or any scheduler that can wait."""

from __future__ import annotations

import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from volproc.errors import InputError
from volproc.launch.base import require_count
from volproc.launch.processes import Process, ProcessLauncher, spawn

# Matches a template in which {command} is an unquoted argument of ssh or of `sh -c`. These hand it to a
# second shell, so it has to be quoted twice.
_SECOND_SHELL = re.compile(r"((^|[\s/])ssh\s[^'\"]*|sh\s+-\w*c\s+)\{command\}")


@dataclass(frozen=True)
class Command(ProcessLauncher):
    """Start each worker with a shell command of your own, such as ssh or one that runs a container.

    Pass it as `workers` to `volproc.run`. The run needs a MongoDB database, unless you pass
    `host="127.0.0.1"` to say that all the workers run on this machine.

    Parameters
    ----------
    n : int
        The most workers that run at once.
    template : str
        The shell command, which must not return before its worker has ended. In it, "{command}" stands for
        the worker's own command, and "{index}" for the worker's number, from 0 to `n - 1`.

    Examples
    --------
    One worker on each of the hosts node0 to node3:

    >>> import volproc as vp
    >>> workers = vp.Command(4, "ssh node{index} {command}")
    >>> vp.run(cells, workers=workers, db="mongodb://head-node/volproc")  # doctest: +SKIP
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
        quoted = shlex.join(command)
        if _SECOND_SHELL.search(self.template):
            quoted = shlex.quote(quoted)
        line = self.template.replace("{index}", str(slot)).replace("{command}", quoted)
        return spawn(["/bin/sh", "-c", line], log, env={})
