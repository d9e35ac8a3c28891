"""`volproc convert`."""

from __future__ import annotations

from typing import Any

import click

from volproc.cli.options import INTS, Command, source_options, storage_options
from volproc.cli.running import run_options


@click.command()
@click.argument("source", metavar="IN")
@click.argument("out")
@click.option("--block", type=INTS, help="The block, in voxels.  [default: whole chunks or slices of IN]")
@source_options
@storage_options
@run_options
def convert(source: str, out: str, opening: dict[str, Any], runner: Command, **options: Any) -> None:
    """Copy IN to OUT, as OME-Zarr, Zarr or N5.

    IN is a store, a file, a folder of slices or blocks, or a glob in quotes.
    """
    import volproc as vp

    runner(vp.convert(vp.open(source, **opening), out, **options))
