"""`volproc status`."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Iterator
from typing import TYPE_CHECKING

import click

from volproc.cli.running import DB, WORKDIR
from volproc.text import aligned, duration

if TYPE_CHECKING:
    from volproc.engine.status import StageReport, Status

_FAILURES_SHOWN = 10  # for each stage


@click.command()
@click.argument("out", metavar="OUT")
@click.option("--json", "as_json", is_flag=True, help="Print JSON, with each failure's traceback.")
@DB
@WORKDIR
def status(out: str, as_json: bool, db: str | None, workdir: str | None) -> None:
    """Show how far an output is, during a run or after it."""
    from volproc.engine.status import status as read_status

    found = read_status(out, db, workdir)
    if as_json:
        click.echo(json.dumps(dataclasses.asdict(found), indent=1))
    else:
        click.echo("\n".join(_lines(found)))


def _lines(found: Status) -> Iterator[str]:
    yield f"{found.path}: {'; '.join([_state(found), *found.findings])}"
    if not found.stages:
        yield "no stage has begun"
        return
    header = ["stage", "done", "failed", "remaining", "blocks a second", "time left"]
    yield from aligned([header, *map(_row, found.stages)])
    for stage in found.stages:
        for failure in stage.failures[:_FAILURES_SHOWN]:
            yield f"{stage.name} {failure}: {failure.cause}"
            if failure.log:
                yield f"  log: {failure.log}"
        if stage.failed > _FAILURES_SHOWN:
            yield f"{stage.name}: and {stage.failed - _FAILURES_SHOWN:,} more"


def _state(found: Status) -> str:
    if found.complete:
        return "complete"
    return "running" if found.running else "unfinished, and not running"


def _row(stage: StageReport) -> list[str]:
    return [
        stage.name,
        f"{stage.done:,}",
        f"{stage.failed:,}",
        f"{stage.remaining:,}",
        f"{stage.rate:.3g}" if stage.rate else "-",
        duration(stage.time_left) if stage.time_left else "-",
    ]
