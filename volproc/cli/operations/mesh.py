"""`volproc mesh`."""

from __future__ import annotations

from typing import Any

import click

from volproc.cli.options import INTS, each_option, open_labels, source_options
from volproc.cli.running import Runner, run_options


@click.command()
@click.argument("source", metavar="LABELS")
@click.argument("out")
@click.option("--ids", type=INTS, help="The objects to mesh.  [default: all]")
@click.option("--simplify", type=int, metavar="FACTOR", help="Make up to so many times fewer triangles.")
@click.option("--block", type=INTS, help="The block, in voxels.")
@each_option
@source_options
@run_options
def mesh(source: str, out: str, each: bool, opening: dict[str, Any], runner: Runner, **options: Any) -> None:
    """Write the surfaces of the objects in LABELS to the folder OUT.

    The format is neuroglancer's precomputed one, which `volproc view` shows.
    """
    import volproc as vp

    runner(vp.mesh(open_labels(source, each, opening), out, **options))
