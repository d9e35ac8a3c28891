"""The graph of stored results that leads to an output, and the inputs in it that have been redone."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence

from volproc.graph.lineage.sources import REDONE, UNCHANGED, InputState, StoredResult, sources_of
from volproc.text import listed

Lineage = dict[StoredResult, list[InputState]]

REMEDY = (
    "To bring it up to date, run the script or command that made it again, on the new inputs, "
    'with on_change="redo" (--on-change redo)'
)


def lineage_of(
    results: Sequence[StoredResult], workdir: str | None, *, only_compared: bool = False
) -> Lineage:
    """Return `results` and all stored results that they were made from, nearest first, with their sources."""
    lineage: Lineage = {}
    waiting = deque(results)
    while waiting:
        result = waiting.popleft()
        if result not in lineage:
            lineage[result] = sources_of(result, workdir, only_compared=only_compared)
            waiting.extend(source.stored for source in lineage[result] if source.stored is not None)
    return lineage


def redone_inputs(lineage: Lineage, results: Sequence[StoredResult]) -> list[str]:
    """Return the paths of the inputs, near or far, that have been redone since `results` were made."""
    redone = []
    seen = set(results)
    waiting = deque(results)
    while waiting:
        for source in lineage[waiting.popleft()]:
            if source.state == REDONE:
                redone.append(source.path)
            elif source.state == UNCHANGED and source.stored is not None and source.stored not in seen:
                seen.add(source.stored)
                waiting.append(source.stored)
    return list(dict.fromkeys(redone))


def out_of_date_message(path: str, redone: Sequence[str]) -> str:
    """Return the words that say why the result at `path` is out of date, and what to do."""
    verb = "has" if len(redone) == 1 else "have"
    return f"{path} is out of date: it depends on {listed(redone)}, which {verb} been redone since. {REMEDY}"
