"""The state of an output, during a run or after it, read from its work folder."""

from __future__ import annotations

import os
from dataclasses import dataclass

from volproc.engine.status import Entry, StageReport, stage_report
from volproc.engine.workfolder import ledgers
from volproc.engine.workfolder.locate import Place, locate


@dataclass(frozen=True)
class Status:
    path: str
    complete: bool
    running: bool
    stages: list[StageReport]
    findings: list[str]


def status(out: str | os.PathLike[str], db: str | None = None, workdir: str | None = None) -> Status:
    places = locate(out, workdir)
    return Status(
        places[0].path,
        all(place.record.complete for place in places),
        any(place.folder.held() and not place.record.complete for place in places),
        [stage for place in places for stage in stage_reports(place, db)],
        [finding for place in places for finding in place.record.findings if place.record.complete],
    )


def entries(place: Place) -> list[Entry]:
    summary = place.folder.read("summary")
    return (
        [Entry(**each) for each in summary["stages"]] if summary and summary["id"] == place.record.id else []
    )


def stage_reports(place: Place, db: str | None) -> list[StageReport]:
    if place.record.complete:
        return [
            StageReport(place.path, e.name, e.total, e.total, 0, 0, e.rate, 0.0, []) for e in entries(place)
        ]
    since = (place.folder.read("run") or {}).get("since") if place.folder.held() else None
    with ledgers.stored_ledger(place.folder, place.record.id, ledgers.database(db)) as ledger:
        return [stage_report(place.path, entry, ledger, since) for entry in entries(place)]
