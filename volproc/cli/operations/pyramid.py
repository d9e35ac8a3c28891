"""`volproc pyramid`."""

from __future__ import annotations

from typing import Any

import click

from volproc.cli.options import INTS, each_option, open_source, source_options, storage_options
from volproc.cli.running import Runner, run_options


@click.command()
@click.argument("source", metavar="IN")
@click.argument("out", required=False)
@click.option(
    "--factors",
    multiple=True,
    metavar="STEP",
    help="A step, relative to the level before: 2, or one for each axis such as 1,2,2. "
    "Repeat it for each level.  [default: halve the finest axes]",
)
@click.option(
    "--method",
    type=click.Choice(["mean", "gaussian", "mode", "nearest", "max", "min"]),
    help="[default: mode for labels, mean for images]",
)
@click.option("--min-length", type=int, help="Stop before an axis would be halved to fewer voxels.")
@click.option(
    "--align",
    type=click.Choice(["corner", "world"]),
    help="corner: all levels begin at the same corner. world: each level lies on the grid of its own "
    "voxel size, as funlib expects.  [default: corner]",
)
@click.option("--block", type=INTS, help="The block, in voxels of the finest level that a stage writes.")
@each_option
@source_options
@storage_options
@run_options
def pyramid(
    source: str,
    out: str | None,
    factors: tuple[str, ...],
    each: bool,
    opening: dict[str, Any],
    runner: Runner,
    **options: Any,
) -> None:
    """Write IN and its coarser levels to OUT. Without OUT, add the levels to IN."""
    import volproc as vp

    # One flag may hold several steps, with semicolons or spaces between them.
    steps = [INTS(step) for step in " ".join(factors).replace(";", " ").split()]
    runner(vp.pyramid(open_source(source, each, opening), out, factors=steps or None, **options))
