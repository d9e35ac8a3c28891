"""The interface of everything that starts workers."""

from __future__ import annotations

import numbers
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal

from volproc.errors import InputError


@dataclass(frozen=True)
class Ended:
    """How a job ended. `killed` means from outside: preempted, past its time, or out of memory."""

    cause: str
    killed: bool = False
    status: int | None = None

    @property
    def short_of_memory(self) -> bool:
        """Whether that may be the cause."""
        return "SIGKILL" in self.cause or "OUT_OF_MEMORY" in self.cause


JobState = Literal["queued", "running"] | Ended


class Launcher(ABC):
    """Starts up to `n` workers. A job is whatever `start` returns."""

    n: int
    poll_seconds: ClassVar[float] = 0.05

    def check(self) -> None:
        """Raise if no worker could be started."""
        return None

    def worker_threads(self) -> int | None:
        """The threads that each worker may use, if that is known."""
        return None

    @abstractmethod
    def start(self, slot: int, command: Sequence[str], log: Path, env: Mapping[str, str]) -> Any:
        """Start `command` as worker `slot`, with its output in `log`. Only local workers need `env`."""

    @abstractmethod
    def poll(self, jobs: Sequence[Any]) -> list[JobState]: ...

    @abstractmethod
    def stop(self, jobs: Sequence[Any]) -> None:
        """End jobs, queued or running."""


def require_count(name: str, value: Any, minimum: int = 1) -> None:
    if not isinstance(value, numbers.Integral) or isinstance(value, bool) or int(value) < minimum:
        raise InputError(f"{name} must be a whole number of at least {minimum}, not {value!r}")
