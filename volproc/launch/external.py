"""Workers that the user starts."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class External:
    """Start no workers, and wait for those that join with `volproc worker OUT`."""
