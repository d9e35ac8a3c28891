"""`volproc measure`."""

from __future__ import annotations

from typing import Any

import click

from volproc.cli.options import Command, channel_value, source_options
from volproc.cli.running import run_options


@click.command()
@click.argument("source", metavar="LABELS")
@click.argument("out")
@click.option("--intensity", metavar="IMAGE", help="An image on the same grid, to measure in each object.")
@click.option(
    "--intensity-channel", type=channel_value, metavar="INDEX|NAME", help="Take one of its channels."
)
@click.option("--intensity-level", type=int, help="Its level.  [default: that of the labels]")
@click.option("--intensity-axes", help="Its axes as stored, such as yxc.")
@source_options
@run_options
def measure(
    source: str,
    out: str,
    intensity: str | None,
    intensity_channel: int | str | None,
    intensity_level: int | None,
    intensity_axes: str | None,
    opening: dict[str, Any],
    runner: Command,
) -> None:
    """Write a table of the objects in LABELS to OUT, a .parquet or .csv file.

    --level, --time, --roi and the calibration apply to the intensity too.
    """
    import volproc as vp

    own: dict[str, Any] = {"channel": intensity_channel, "level": intensity_level, "axes": intensity_axes}
    own = {key: value for key, value in own.items() if value is not None}
    if own and intensity is None:
        raise click.UsageError(f"--intensity-{next(iter(own))} needs --intensity.")
    shared = {
        key: value for key, value in opening.items() if key not in ("channel", "axes", "labels", "pattern")
    }
    image = None if intensity is None else vp.open(intensity, **shared | own)
    runner(vp.measure(vp.open(source, **opening), out, intensity=image))
