"""Results: what operations take and return."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Protocol

from volproc.storage.fs.file_state import Listing

# How the name of an input begins if only the user's function reads it. Manifests store these names.
KWARGS_PREFIX = "kwargs "


class Producer(Protocol):
    """The methods of `Operation` that a result calls. Operations import results, not the reverse."""

    @property
    def path(self) -> str: ...
    @property
    def workdir(self) -> str | None: ...
    @property
    def outputs(self) -> Sequence[object]: ...
    def output_id(self) -> dict[str, Any]: ...
    def shape_is_known(self) -> bool: ...
    def is_finished(self) -> bool: ...
    def require_finished(self) -> None: ...


class Result(ABC):
    """A volume, table or layout that is stored already, or that an operation will make."""

    @property
    @abstractmethod
    def path(self) -> str | None:
        """Where the result is or will be stored. None for an array in memory."""

    @property
    @abstractmethod
    def operation(self) -> Producer | None:
        """The operation that makes the result. None for an input."""

    @abstractmethod
    def identity(self) -> dict[str, Any]:
        """Return what stands for the result in the recipe of an operation that reads it."""

    def output_id(self) -> dict[str, Any] | None:
        """Return the id and revision of the result, or None if volproc does not make it. This is cheap."""
        return None if self.operation is None else self.operation.output_id()

    def output_position(self) -> int:
        """Return the place of the result among the outputs of the operation that makes it, from 0."""
        return 0

    def stores(self) -> list[str]:
        """Return the paths that reading the result reads. No output may replace one of them."""
        return [] if self.path is None else [self.path]

    def file_listing(self) -> Listing | None:
        """Return what lists the local files of the finished result, unless `identity` shows every edit."""
        return None

    def require_finished(self) -> None:
        """Raise an error unless the result can be read."""
        if self.operation is not None:
            self.operation.require_finished()

    def changed(self) -> bool:
        """Return whether the stored result has changed since the current run began to use it."""
        return self.operation is not None and not self.operation.is_finished()

    def become(self, other: Result) -> None:
        """Turn into another result of the same kind, for everyone who holds this one. See `replay`."""
        self.__dict__ = other.__dict__

    def __str__(self) -> str:
        return self.path or "the array"
