"""`volproc demo`."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import click

from volproc.cli.running import Runner, run_options
from volproc.errors import VolprocError

_SHAPE = (64, 144, 192)
_BLOCK = (32, 48, 48)
_DIAMETER = 19  # of a cell, in voxels
_ZOOM = 2  # pixels of the picture for each voxel
_GAP = 8  # pixels between the picture's two halves


@click.command()
@click.argument(
    "folder", metavar="[DIR]", default="volproc-demo", type=click.Path(file_okay=False, path_type=Path)
)
@run_options
def demo(folder: Path, runner: Runner) -> None:
    """Segment generated cells in blocks, and compare with the whole volume.

    The volumes and a picture go to DIR, by default volproc-demo.
    """
    import numpy as np

    import volproc as vp
    from volproc.algorithms.segmentation.cells import cells, render
    from volproc.algorithms.segmentation.seams import seam_score

    image = render(cells(_SHAPE, _DIAMETER, keep=0.85))
    model = vp.Watershed(diameter=_DIAMETER)
    raw = vp.convert(vp.open(image, voxel_size=0.5, unit="micrometer"), folder / "raw.ome.zarr")
    result = vp.segment(raw, folder / "cells.ome.zarr", model=model, block=_BLOCK)
    if runner(result) is None:
        return
    found = result.read()
    whole = model(image)
    picture = folder / "demo.png"
    _draw(image, found, picture)
    score = seam_score(whole, found, _BLOCK)
    differing = np.count_nonzero(found != whole)
    click.echo(
        f"In blocks of {_BLOCK}: {found.max()} objects. On the whole volume at once: {whole.max()}.\n"
        f"Block faces cut {score.cut} of them. Wrong objects: {score.wrong}. "
        f"Voxels that differ: {differing}.\n"
        f"Picture: {picture}"
    )
    if differing:
        raise VolprocError("the two results should be identical, so this installation is faulty")


def _draw(image: Any, labels: Any, path: Path) -> None:
    """Draw the plane at a block face twice: as it is, and with its objects and the other faces."""
    import numpy as np
    from PIL import Image

    from volproc.algorithms.segmentation.outlines import grey, outlined, zoomed

    z = _BLOCK[0]
    plain = grey(zoomed(image[z], (_ZOOM, _ZOOM)))
    objects = zoomed(labels[z], (_ZOOM, _ZOOM))
    marked = outlined(plain, objects, tint=0.35)
    block_height = _ZOOM * _BLOCK[1]
    block_width = _ZOOM * _BLOCK[2]
    marked[block_height::block_height] = 255
    marked[:, block_width::block_width] = 255
    gap = np.full((len(plain), _GAP, 3), 255, np.uint8)
    Image.fromarray(np.hstack([plain, gap, marked])).save(path, optimize=True)
