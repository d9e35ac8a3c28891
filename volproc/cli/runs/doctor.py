"""`volproc doctor`."""

from __future__ import annotations

import sys
import textwrap
from functools import partial
from typing import Any

import click

from volproc.cli.options import gathered
from volproc.cli.running import ADDRESS_FLAGS, DB
from volproc.cli.workers import WORKER_FLAGS, workers_from_flags

_FAILED_STATUS = 1
_LABELS = {"ok": "ok", "warning": "warning", "failed": "FAILED"}


@click.command()
@click.argument("paths", metavar="[PATH]...", nargs=-1)
@gathered("flags", dict, *WORKER_FLAGS, *ADDRESS_FLAGS)
@DB
@click.option("--workdir", metavar="DIR", help="Where the work folders will be.  [default: here]")
@click.option("--wait", type=float, default=600, show_default=True, help="Seconds to wait for the jobs.")
def doctor(
    paths: tuple[str, ...], flags: dict[str, Any], db: str | None, workdir: str | None, wait: float
) -> None:
    """Check from one worker of each class what a run needs.

    Give it the flags of the run, and call it in the folder that will hold the outputs. Each PATH is an input,
    or another place that the workers must see. It exits with 1 if a check fails.
    """
    from volproc.engine.doctor.examination import examine

    host = flags.pop("host", None)
    port = flags.pop("port", None)
    if "cluster" in flags and flags["cluster"] != "external":
        flags.setdefault("workers", 1)
    workers = workers_from_flags(flags)
    say = partial(click.echo, err=True)
    has_failed = False
    for section in examine(paths, workers, db=db, host=host, port=port, workdir=workdir, wait=wait, say=say):
        click.echo(section.title)
        for finding in section.findings:
            start = f"  {_LABELS[finding.outcome]:<9}{finding.check:<10}"
            click.echo(start + textwrap.indent(finding.text, " " * len(start)).lstrip())
        has_failed = has_failed or section.has_failed
    if has_failed:
        sys.exit(_FAILED_STATUS)
