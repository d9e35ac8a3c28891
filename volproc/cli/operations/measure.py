"""`volproc measure`."""

from __future__ import annotations

from typing import Any

import click

from volproc.cli.options import INTS, channel_value, each_option, open_beside, open_labels, source_options
from volproc.cli.running import Runner, run_options

_LABELS_ONLY = ("channel", "axes", "labels", "pattern")  # flags that do not apply to the intensity


@click.command()
@click.argument("source", metavar="LABELS")
@click.argument("out")
@click.option("--intensity", metavar="IMAGE", help="An image to measure in each object.")
@click.option(
    "--intensity-channel", type=channel_value, metavar="INDEX|NAME", help="Take one of its channels."
)
@click.option("--intensity-level", type=int, help="Its level.  [default: that of the labels]")
@click.option("--intensity-axes", help="Its axes as stored, such as yxc.")
@click.option("--intensity-pattern", help="Its pattern, if it is a folder of files.")
@click.option("--features", metavar="NAME,...", multiple=True, help="Further columns: sum, median, shape.")
@click.option("--parents", metavar="LABELS", help="Other labels, in which to find each object's parent.")
@click.option("--block", type=INTS, help="The block, in voxels.")
@each_option
@source_options
@run_options
def measure(
    source: str,
    out: str,
    intensity: str | None,
    intensity_channel: int | str | None,
    intensity_level: int | None,
    intensity_axes: str | None,
    intensity_pattern: str | None,
    features: tuple[str, ...],
    parents: str | None,
    block: int | tuple[int, ...] | None,
    each: bool,
    opening: dict[str, Any],
    runner: Runner,
) -> None:
    """Write a table of the objects in LABELS to OUT, a .parquet or .csv file.

    --level, --time, --roi and the calibration apply to the intensity and the parents too.
    """
    import volproc as vp

    flags: dict[str, Any] = {
        "channel": intensity_channel,
        "level": intensity_level,
        "axes": intensity_axes,
        "pattern": intensity_pattern,
    }
    intensity_opening = {key: value for key, value in flags.items() if value is not None}
    labels = open_labels(source, each, opening)
    shared = {key: value for key, value in opening.items() if key not in _LABELS_ONLY}
    image = None
    if intensity is not None:
        image = _open_other(labels, intensity, shared, intensity_opening)
    elif intensity_opening:
        raise click.UsageError(f"--intensity-{next(iter(intensity_opening))} needs --intensity.")
    parent_labels = None if parents is None else _open_other(labels, parents, shared, {"labels": True})
    names = [name.strip() for given in features for name in given.split(",")]
    runner(vp.measure(labels, out, intensity=image, features=names, parents=parent_labels, block=block))


def _open_other(labels: Any, path: str, shared: dict[str, Any], own: dict[str, Any]) -> Any:
    """Open a further input with the flags that it `shared` with the labels, and with its `own`."""
    if own.get("level", shared.get("level", 0)) != shared.get("level", 0):
        # The region counts voxels of the labels' level. The calibration finds it in the other.
        shared = {key: value for key, value in shared.items() if key != "roi"}
    other = open_beside(labels, path, shared | own)
    if "voxel_size" in shared and not _shapes(labels) <= _shapes(other):
        raise click.UsageError(
            f"--voxel-size applies to {path} too, but that has another shape than the labels."
        )
    return other


def _shapes(source: Any) -> set[tuple[int, ...]]:
    volumes = source.volumes.values() if hasattr(source, "volumes") else [source]
    return {volume.meta.spatial_shape for volume in volumes}
