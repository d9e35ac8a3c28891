"""`volproc convert`."""

from __future__ import annotations

from typing import Any

import click

from volproc.cli.options import INTS, source_options, storage_options
from volproc.cli.running import Runner, run_options


@click.command()
@click.argument("source", metavar="IN")
@click.argument("out")
@click.option("--block", type=INTS, help="The block, in voxels.  [default: whole chunks or slices of IN]")
@source_options
@storage_options
@run_options
def convert(source: str, out: str, opening: dict[str, Any], runner: Runner, **options: Any) -> None:
    """Copy IN to OUT, as OME-Zarr, Zarr or N5.

    IN is a store, a file, a folder of 2D slices or 3D parts, or a glob in quotes.
    """
    import volproc as vp

    runner(vp.convert(vp.open(source, **opening), out, **options))
