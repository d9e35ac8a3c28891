"""The exceptions that volproc raises."""

from __future__ import annotations

from typing import Any


class VolprocError(Exception):
    """Base of every error that volproc raises."""


class InputError(VolprocError):
    """An argument or an input file cannot be used."""


class StaleOutput(VolprocError):
    """An output exists, but was made by another recipe."""


class RunFailed(VolprocError):
    """A run ended with blocks left to do. `report` says which, and why."""

    def __init__(self, message: str, report: Any = None) -> None:
        super().__init__(message)
        self.report = report
