"""`volproc report`."""

from __future__ import annotations

import click

from volproc.cli.running import DB, WORKDIR


@click.command()
@click.argument("out", metavar="OUT")
@click.option("--html", "-o", metavar="PATH", help="The page to write.  [default: OUT.report.html]")
@DB
@WORKDIR
def report(out: str, html: str | None, db: str | None, workdir: str | None) -> None:
    """Write one HTML page about an output: recipe, stages, pictures and checks."""
    from volproc.cli.replay import load_plan
    from volproc.report.page import write_page

    click.echo(write_page(out, html, db, workdir, load_plan))
