"""`volproc resample`."""

from __future__ import annotations

from typing import Any

import click

from volproc.cli.options import (
    FLOATS,
    INTS,
    SELECTION,
    each_option,
    gathered,
    open_beside,
    open_source,
    storage_options,
)
from volproc.cli.running import Runner, run_options


def _number(text: str) -> float:
    """Parse a number, as an int if possible, since a float would round a 64-bit id."""
    try:
        return int(text)
    except ValueError:
        return float(text)


def _open_arguments(**given: Any) -> dict[str, Any]:
    """Return the values of the --source-... or --like-... flags as keyword arguments for `vp.open`."""
    return {key.removeprefix("source_").removeprefix("like_"): value for key, value in given.items()}


# --voxel-size and --translation describe the target here, so the flags for the input have a prefix.
_source_options = gathered(
    "opening",
    _open_arguments,
    *SELECTION,
    click.Option(
        ["--source-voxel-size"], type=FLOATS, help="The input's voxel size, in place of the file's."
    ),
    click.Option(["--source-translation"], type=FLOATS, help="The centre of the input's voxel 0."),
    click.Option(["--unit"], help="The unit of the voxel sizes and translations given here, such as um."),
)
_like_options = gathered(
    "like_opening",
    _open_arguments,
    click.Option(["--like-level"], type=int, help="Take the grid of this level of the reference."),
    click.Option(
        ["--like-voxel-size"], type=FLOATS, help="The reference's voxel size, in place of the file's."
    ),
)


@click.command()
@click.argument("source", metavar="IN")
@click.argument("out")
@click.option("--like", metavar="REFERENCE", help="A volume whose grid is the target.")
@_like_options
@click.option("--voxel-size", type=FLOATS, help="The target's voxel size.")
@click.option("--shape", type=INTS, help="The target's shape.")
@click.option("--translation", type=FLOATS, help="The centre of the target's voxel 0.")
@click.option(
    "--method",
    type=click.Choice(["nearest", "linear", "mean", "mode"]),
    help="[default: nearest for labels, linear for images]",
)
@click.option("--threshold", type=float, help="Store 1 where the interpolated value is above this, else 0.")
@click.option("--fill", type=_number, default="0", metavar="NUMBER", help="The value outside the input.")
@click.option("--align", type=click.Choice(["physical", "center"]), help="center: pad or crop, never scale.")
@click.option("--block", type=INTS, help="The block, in voxels of the target.")
@each_option
@_source_options
@storage_options
@run_options
def resample(
    source: str,
    out: str,
    like: str | None,
    like_opening: dict[str, Any],
    each: bool,
    opening: dict[str, Any],
    runner: Runner,
    **options: Any,
) -> None:
    """Put IN onto the grid of another volume, or onto one given in numbers."""
    import volproc as vp

    if like_opening and like is None:
        raise click.UsageError("--like-level and --like-voxel-size need --like.")
    # --unit is the unit of the numbers that the user gave, and must not convert the reference's own.
    unit = opening.get("unit") if "voxel_size" in like_opening else None
    images = open_source(source, each, opening)
    reference = None if like is None else open_beside(images, like, like_opening | {"unit": unit})
    runner(vp.resample(images, out, like=reference, **options))
