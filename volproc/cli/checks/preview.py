"""`volproc preview`: try a model on one block."""

from __future__ import annotations

import os
from typing import Any

import click

from volproc.cli.operations.segment import preview_options
from volproc.cli.options import INTS, source_options


@click.command()
@click.argument("source", metavar="IN")
@click.argument("picture", metavar="[PNG]", default="preview.png")
@click.option(
    "--at", type=INTS, metavar="Z,Y,X", help="A voxel of the block.  [default: a block with signal]"
)
@preview_options
@source_options
def preview(source: str, picture: str, at: Any, segmenting: dict[str, Any], opening: dict[str, Any]) -> None:
    """Segment one block, and estimate the whole run.

    It writes only a picture of the block, to PNG (by default preview.png). With --sweep, that is a contact
    sheet with each combination of the values.
    """
    import volproc as vp
    from volproc.ops.segment.preview.result import picture_path

    volume = vp.open(source, **opening)
    path = picture_path(picture)
    for input_path in (source, segmenting.get("mask")):
        if input_path is not None and os.path.realpath(input_path) == os.path.realpath(path):
            raise vp.InputError(f"{picture} is an input; name another picture")
    result = vp.preview(volume, at=at, **segmenting)
    result.save(path)
    click.echo(f"{result}\npicture: {path}")
