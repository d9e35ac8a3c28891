"""What the doctor and its probes exchange, and the checks that both make."""

from __future__ import annotations

import platform
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from volproc.errors import VolprocError


@dataclass(frozen=True)
class Request:
    """What a probe needs to know of the driver."""

    token: str  # the marker in the database, and the driver's answer on its port
    code: str  # as `describe_code` gives it
    driver: str  # the name of its host
    db: str  # without its password
    host: str
    port: int
    paths: dict[str, Any]  # how the driver sees each of the user's paths


@dataclass(frozen=True)
class Finding:
    """The outcome of one check. Unless it is "ok", the text ends with the remedy."""

    check: str
    outcome: Literal["ok", "warning", "failed"]
    text: str


class Caution(VolprocError):
    """A check has found something that does not keep a run from working."""


def run_check(name: str, check: Callable[[], str]) -> Finding:
    """Call a function that returns what it found, or raises an error that names the remedy."""
    try:
        return Finding(name, "ok", check())
    except Caution as caution:
        return Finding(name, "warning", str(caution))
    except VolprocError as error:
        return Finding(name, "failed", str(error))


def describe_code() -> str:
    """Return what must be the same on the driver and on its workers."""
    from volproc.engine.workfolder.saved_plan import fingerprint

    major, minor, _ = platform.python_version_tuple()
    return f"volproc {fingerprint()} on Python {major}.{minor}"
