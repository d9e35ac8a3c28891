"""What operations take and return."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from volproc.graph.operation import Operation


class Result(ABC):
    """A volume, table or layout that is stored already, or that an operation will make."""

    @property
    @abstractmethod
    def path(self) -> str | None:
        """Where it is or will be stored; None for an array in memory."""

    @property
    @abstractmethod
    def operation(self) -> Operation | None:
        """The operation that makes it; None for an input."""

    @abstractmethod
    def identity(self) -> dict[str, Any]:
        """What stands for it in the recipe of whatever reads it."""

    def stores(self) -> list[str]:
        """All that reading it reads, and that no output may replace."""
        return [] if self.path is None else [self.path]

    def require_finished(self) -> None:
        """Raise unless it can be read."""
        if self.operation is not None:
            self.operation.require_finished()

    def changed(self) -> bool:
        """Whether what is stored is no longer what a run has taken it for."""
        return self.operation is not None and not self.operation.finished()

    def __str__(self) -> str:
        return self.path or "the array"
