"""`volproc select`."""

from __future__ import annotations

from typing import Any

import click

from volproc.cli.options import INTS, each_option, open_labels, source_options, storage_options
from volproc.cli.running import Runner, run_options


@click.command()
@click.argument("source", metavar="LABELS")
@click.argument("out")
@click.option("--table", required=True, metavar="PATH", help="The table, as `volproc measure` writes it.")
@click.option("--where", required=True, metavar="QUERY", help='A pandas query, such as "volume > 50".')
@click.option("--block", type=INTS, help="The block, in voxels.")
@each_option
@source_options
@storage_options
@run_options
def select(
    source: str, out: str, each: bool, opening: dict[str, Any], runner: Runner, **options: Any
) -> None:
    """Write to OUT the objects of LABELS whose rows pass a query.

    The objects keep their ids.
    """
    import volproc as vp

    runner(vp.select(open_labels(source, each, opening), out, **options))
