"""`volproc clean`."""

from __future__ import annotations

import click

from volproc.cli.running import DB, WORKDIR


@click.command()
@click.argument("out", metavar="OUT")
@DB
@WORKDIR
def clean(out: str, db: str | None, workdir: str | None) -> None:
    """Remove a finished output's intermediates, logs and ledger rows."""
    from volproc.engine.workfolder.clean import clean

    clean(out, db, workdir)
    click.echo(f"cleaned the work folder of {out}; the output is as it was", err=True)
