"""The conventions of a release: how it reads files, registers tiles, and chooses codecs.

When a release corrects one of these, an output that an earlier release began must still go on as it began.
So each manifest holds the number of its conventions, and the code asks before it applies a correction:

    if is_signed and conventions.corrects(f"the signed values of {file}"):

`graph.replay` puts the earlier conventions in force for the outputs that need them.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

FIRST = 1  # those of release 0.1.0
CURRENT = 2


@dataclass(frozen=True)
class Conventions:
    """One set of conventions, and the corrections that have been left out because of it."""

    number: int = CURRENT
    left_out: set[str] = field(default_factory=set, compare=False)

    def corrects(self, what: str) -> bool:
        """Return whether to apply a correction. `what` names it for the user, after the word "ignoring".

        Ask only where the correction changes the result, since leaving it out gives a warning.
        """
        if self.number == FIRST:
            self.left_out.add(what)
        return self.number != FIRST


_in_force: ContextVar[Conventions | None] = ContextVar("conventions", default=None)


def in_force() -> Conventions:
    """Return the conventions by which inputs are opened now. A reader keeps them for later."""
    return _in_force.get() or Conventions()


@contextmanager
def following(number: int) -> Iterator[Conventions]:
    """Put some conventions in force in this thread, until the `with` block ends."""
    conventions = Conventions(number)
    token = _in_force.set(conventions)
    try:
        yield conventions
    finally:
        _in_force.reset(token)
