"""`volproc convert`."""

from __future__ import annotations

from typing import Any

import click

from volproc.cli.options import INTS, each_option, open_source, source_options, storage_options
from volproc.cli.running import Runner, run_options


@click.command()
@click.argument("source", metavar="IN")
@click.argument("out")
@click.option("--block", type=INTS, help="The block, in voxels.  [default: whole chunks or slices of IN]")
@each_option
@source_options
@storage_options
@run_options
def convert(
    source: str, out: str, each: bool, opening: dict[str, Any], runner: Runner, **options: Any
) -> None:
    """Copy IN to OUT, as OME-Zarr, Zarr, N5 or OME-TIFF.

    IN is a store, a file, a folder of 2D slices or 3D parts, or a glob in quotes.
    An OUT that ends in .ome.tif gets tiles and levels, for Fiji and QuPath.
    """
    import volproc as vp

    runner(vp.convert(open_source(source, each, opening), out, **options))
