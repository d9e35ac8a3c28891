"""`volproc stitch`."""

from __future__ import annotations

import os
import re
from typing import Any

import click

from volproc.cli.options import FLOATS, INTS, Command, channel_value, gathered, storage_options
from volproc.cli.running import run_options

_ELASTIC = {"auto": "auto", "on": True, "off": False}


def _grid(text: str) -> tuple[int, ...]:
    if not re.fullmatch(r"\d+([,x]\d+)+", text):
        raise ValueError(f"{text!r} is not a grid such as 3,4 for 3 rows of 4 tiles.")
    return tuple(map(int, re.split("[,x]", text)))


def _registering(**given: Any) -> dict[str, Any]:
    return {key.removeprefix("register_"): _ELASTIC[v] if key == "elastic" else v for key, v in given.items()}


_tile_options = gathered(
    "opening",
    dict,
    click.Option(["--grid"], type=_grid, metavar="ROWS,COLUMNS", help="The tiles fill it row by row."),
    click.Option(
        ["--overlap"], type=FLOATS, help="On a grid: a fraction of a tile.  [default: searched for]"
    ),
    click.Option(["--flip"], metavar="AXES", help="Stage axes to reverse, such as xy."),
    click.Option(["--swap"], is_flag=True, default=None, help="Then exchange the stage's x and y."),
    click.Option(["--voxel-size"], type=FLOATS, help="The tiles' voxel size, in place of the files'."),
    click.Option(["--unit"], help="The unit of the voxel size, such as um."),
    click.Option(["--axes"], help="The tiles' axes as stored, such as yxc."),
    click.Option(["--labels/--no-labels"], default=None, help="Whether the tiles' values are object ids."),
)
_register_options = gathered(
    "registering",
    _registering,
    click.Option(["--elastic"], type=click.Choice(_ELASTIC), help="Whether to warp tiles.  [default: auto]"),
    click.Option(["--channel"], type=channel_value, metavar="INDEX|NAME", help="The channel to register on."),
    click.Option(["--time"], type=int, help="The time point to register on."),
    click.Option(["--register-level"], type=int, help="The level to register on."),
    click.Option(["--max-shift"], type=INTS, help="How far neighbours may be off, in voxels."),
    click.Option(["--stride"], type=INTS, help="Voxels between the patches of the elastic step."),
)


@click.command()
@click.argument("sources", metavar="IN...", nargs=-1, required=True)
@click.argument("out")
@_tile_options
@_register_options
@click.option("--save-layout", metavar="FILE.json", help="Where the layout goes.  [default: beside OUT]")
@click.option("--layout", metavar="FILE.json", help="Fuse with this layout, and do not register.")
@click.option("--no-register", is_flag=True, help="Fuse at the stage positions.")
@click.option("--fiji", metavar="FILE.txt", help="Also write the positions in Fiji's format.")
@click.option("--level", type=int, default=0, show_default=True, help="The level of the tiles to fuse.")
@click.option(
    "--blend", type=click.Choice(["feather", "max", "nearest"]), default="feather", show_default=True
)
@storage_options
@run_options
def stitch(
    sources: tuple[str, ...],
    out: str,
    opening: dict[str, Any],
    registering: dict[str, Any],
    save_layout: str | None,
    layout: str | None,
    no_register: bool,
    fiji: str | None,
    runner: Command,
    **fusing: Any,
) -> None:
    """Register overlapping tiles, and fuse them into OUT.

    IN is a folder of tiles, the tiles themselves, or a file of positions: Fiji's TileConfiguration.txt,
    MIST's global positions, or a CSV file. The layout and a picture of it are written beside OUT.
    """
    import volproc as vp
    from volproc.ops.stitch.opening import as_tiles
    from volproc.ops.stitch.registration import Registration

    if no_register and (layout or fiji):
        raise click.UsageError("--no-register uses no layout, so leave out --layout and --fiji.")
    if (layout or no_register) and (registering or save_layout):
        raise click.UsageError("--layout and --no-register skip the registration, so leave out its options.")
    source = sources[0] if len(sources) == 1 else list(sources)
    tiles = as_tiles(source, placed=layout is None, **opening)
    placed, picture = layout and vp.Layout(layout), None
    if not layout and not no_register:
        placed = vp.register(tiles, save_layout or _beside(out), **registering)
        assert isinstance(placed.operation, Registration)
        picture = placed.operation.picture = re.sub(
            r"(\.layout)?\.json$", ".layout.png", placed.path, flags=re.I
        )
    if placed and fiji:
        placed.check_export(fiji)
    if runner(vp.fuse(tiles, out, layout=placed or None, **fusing)) is None or not placed:
        return
    if picture:
        if not os.path.exists(picture):
            placed.placement().draw(picture)
        click.echo(f"layout: {placed.path}\npicture: {picture}", err=True)
    if fiji:
        placed.to_fiji(fiji)


def _beside(out: str) -> str:
    """fused.layout.json for fused.ome.zarr, and data.raw.layout.json for data.zarr/raw."""
    from volproc.storage.zarr_n5.image_output import ImageOutput

    output = ImageOutput(out)
    if "://" in output.path:
        raise click.UsageError(f"{out} is remote, so name a local file with --save-layout.")
    stem = re.sub(r"(\.ome)?\.(zarr|n5)$", "", output.container, flags=re.I)
    return f"{stem}{output.path.removeprefix(output.container).replace('/', '.')}.layout.json"
