"""`volproc stitch`, which runs `vp.open_tiles`, `vp.register` and `vp.fuse`."""

from __future__ import annotations

import os
import re
from typing import TYPE_CHECKING, Any

import click

from volproc.cli.options import FLOATS, INTS, channel_value, gathered, storage_options
from volproc.cli.running import Runner, run_options

if TYPE_CHECKING:
    from volproc.ops.stitch.layout import Layout

_ELASTIC = {"auto": "auto", "on": True, "off": False}


def _parse_grid(text: str) -> tuple[int, ...]:
    if not re.fullmatch(r"\d+([,x]\d+)+", text):
        raise ValueError(f"{text!r} is not a grid such as 3,4 for 3 rows of 4 tiles.")
    return tuple(map(int, re.split("[,x]", text)))


def _number_or_path(text: str) -> float | str:
    try:
        return float(text)
    except ValueError:
        return text


def _register_arguments(**flags: Any) -> dict[str, Any]:
    """Return the keyword arguments of `vp.register` for the flags that were given."""
    if "elastic" in flags:
        flags["elastic"] = _ELASTIC[flags["elastic"]]
    if "register_level" in flags:
        flags["level"] = flags.pop("register_level")
    return flags


_tile_options = gathered(
    "opening",
    dict,
    click.Option(["--grid"], type=_parse_grid, metavar="ROWS,COLUMNS", help="The tiles fill it row by row."),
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
    _register_arguments,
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
    "--blend",
    type=click.Choice(["feather", "max", "nearest"]),
    default="feather",
    show_default=True,
    help="How tiles are mixed where they overlap.",
)
@click.option("--flat", metavar="IMAGE|auto", help="Divide each tile by this field, or by an estimate of it.")
@click.option(
    "--dark", type=_number_or_path, metavar="IMAGE|NUMBER", help="First subtract this from each tile."
)
@click.option("--block", type=INTS, help="The block of the fusion, in voxels.")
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
    runner: Runner,
    **fusing: Any,
) -> None:
    """Register overlapping tiles, and fuse them into OUT.

    IN is a microscope's file of a mosaic, a folder of tiles, the tiles themselves, or a file of positions:
    Fiji's TileConfiguration.txt, MIST's global positions, or a CSV file. The layout and a picture of it are
    written beside OUT.
    """
    import volproc as vp
    from volproc.ops.stitch.opening import as_tiles

    if no_register and (layout or fiji):
        raise click.UsageError("--no-register uses no layout, so leave out --layout and --fiji.")
    if (layout or no_register) and (registering or save_layout):
        raise click.UsageError("--layout and --no-register skip the registration, so leave out its options.")
    source = sources[0] if len(sources) == 1 else list(sources)
    tiles = as_tiles(source, need_positions=layout is None, **opening)
    if no_register:
        runner(vp.fuse(tiles, out, **fusing))
        return

    picture_path = None
    if layout:
        tile_layout = vp.Layout(layout)
    else:
        tile_layout = vp.register(tiles, save_layout or _default_layout_path(out), **registering)
        picture_path = _request_picture(tile_layout)
    if fiji:
        tile_layout.check_export(fiji)  # before a run that may take days

    results: list[Any] = [vp.fuse(tiles, out, layout=tile_layout, **fusing)]
    # --overwrite replaces only what is named, and is the remedy for a layout of an earlier release too.
    is_outdated = tile_layout.operation is not None and bool(tile_layout.operation.left_out)
    if is_outdated:
        results.append(tile_layout)
    report = runner(*results)
    if report is None:  # a dry run
        return
    if picture_path is not None:
        if is_outdated or not os.path.exists(picture_path):  # the registration has not saved it
            tile_layout.read_file().save_picture(picture_path)
        click.echo(f"layout: {tile_layout.path}\npicture: {picture_path}", err=True)
    if fiji:
        tile_layout.to_fiji(fiji)


def _request_picture(layout: Layout) -> str:
    """Make the registration save a picture beside its layout, and return the picture's path."""
    from volproc.ops.stitch.registration import Registration

    path = re.sub(r"(\.layout)?\.json$", ".layout.png", layout.path, flags=re.I)
    assert isinstance(layout.operation, Registration)
    layout.operation.picture_path = path
    return path


def _default_layout_path(out: str) -> str:
    """Return fused.layout.json for fused.ome.zarr, and data.raw.layout.json for data.zarr/raw."""
    from volproc.storage.zarr_n5.image_output import ImageOutput

    output = ImageOutput(out)
    if "://" in output.path:
        raise click.UsageError(f"{out} is remote, so name a local file with --save-layout.")
    stem = re.sub(r"(\.ome)?\.(zarr|n5)$", "", output.container, flags=re.I)
    inside_container = output.path.removeprefix(output.container).replace("/", ".")
    return f"{stem}{inside_container}.layout.json"
