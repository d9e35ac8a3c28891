"""`volproc status`."""

from __future__ import annotations

import dataclasses
import json

import click

from volproc.cli.running import DB, WORKDIR

_LISTED = 10  # failures of each stage


@click.command()
@click.argument("out", metavar="OUT")
@click.option("--json", "as_json", is_flag=True, help="Print JSON, with each failure's traceback.")
@DB
@WORKDIR
def status(out: str, as_json: bool, db: str | None, workdir: str | None) -> None:
    """Show how far an output is, during a run or after it."""
    from volproc.engine import inspection
    from volproc.text import aligned, duration

    found = inspection.status(out, db, workdir)
    if as_json:
        click.echo(json.dumps(dataclasses.asdict(found), indent=1))
        return
    state = "complete" if found.complete else "running" if found.running else "unfinished, and not running"
    click.echo(f"{found.path}: {'; '.join([state, *found.findings])}")
    rows = [["stage", "done", "failed", "remaining", "blocks a second", "time left"]]
    for stage in found.stages:
        counts = [f"{count:,}" for count in (stage.done, stage.failed, stage.remaining)]
        rate = f"{stage.rate:.3g}" if stage.rate else "-"
        rows.append([stage.name, *counts, rate, duration(stage.time_left) if stage.time_left else "-"])
    click.echo("\n".join(aligned(rows) if found.stages else ["no stage has begun"]))
    for stage in found.stages:
        for failure in stage.failures[:_LISTED]:
            click.echo(
                f"{stage.name} {failure}: {failure.cause}" + (f"\n  log: {failure.log}" * bool(failure.log))
            )
        if stage.failed > _LISTED:
            click.echo(f"{stage.name}: and {stage.failed - _LISTED:,} more")
