"""From tiles to a table and meshes of nuclei: stitch, pyramid, mask, segment, measure, select, mesh.

    python tasks/tiles_to_table.py TileConfiguration.txt results --diameter 12 --background 130

The mask comes from a coarse level, so empty space costs next to nothing. All of it is one graph:
stop it at any time, and the same command continues.
"""

import argparse
import math
import shlex
import sys
from pathlib import Path

import numpy as np
from scipy import ndimage

import volproc as vp

MASK_LEVEL = 2


def specimen(coarse, background, margin):
    """What is above the background, and a margin around it, since averaging dims an object's rim."""
    return ndimage.maximum_filter(coarse > background, [2 * n + 1 for n in margin])


def graph(given):
    """The lazy table, the selected nuclei and their meshes. Nothing is computed until `vp.run`."""
    out, tiles = given.out, vp.open_tiles(given.tiles)
    layout = vp.register(tiles, out / "layout.json", channel=given.channel)
    fused = vp.fuse(tiles, out / "fused.ome.zarr", layout=layout)

    # Thick planes are not halved.
    step = [2 if size < 2 * min(tiles.voxel_size) else 1 for size in tiles.voxel_size]
    coarse = vp.open(vp.pyramid(fused, factors=[step] * MASK_LEVEL), level=MASK_LEVEL, channel=given.channel)
    margin = [math.ceil(given.diameter / 2 * tiles.voxel_size[-1] / size) for size in coarse.voxel_size]
    options = {"background": given.background, "margin": margin}
    mask = vp.map_blocks(
        coarse, out / "mask.ome.zarr", fn=specimen, kwargs=options, halo=margin, dtype=np.uint8
    )

    if given.cellpose:
        model = vp.Cellpose(given.cellpose, diameter=given.diameter)
    else:
        model = vp.Watershed(diameter=given.diameter, threshold=given.threshold)
    nuclei = vp.segment(
        vp.open(fused, channel=given.channel), out / "nuclei.ome.zarr", model=model, mask=mask
    )
    table = vp.measure(nuclei, out / "nuclei.csv", intensity=fused, features=["shape"])
    selected = vp.select(nuclei, out / "selected.ome.zarr", table=table, where=given.where)
    if "z" not in selected.axes or "t" in selected.axes:  # meshes are of one time point, in 3D
        return [table, selected]
    return [table, selected, vp.mesh(selected, out / "meshes")]


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("tiles", help="a folder of tiles that carry their positions, or a file of positions")
    parser.add_argument("out", type=Path, help="the folder for the results")
    parser.add_argument("--diameter", type=float, required=True, help="of a nucleus, in voxels along x")
    parser.add_argument(
        "--background", type=float, required=True, help="the brightness of empty space, at most"
    )
    parser.add_argument("--channel", type=int, default=0, help="the one that shows the nuclei")
    model = parser.add_mutually_exclusive_group()
    model.add_argument("--threshold", type=float, help="of the watershed; by default, found inside the mask")
    model.add_argument("--cellpose", metavar="MODEL", help="a Cellpose model's name or file, in its place")
    parser.add_argument("--where", default="not touches_border", help="a query that picks the nuclei to mesh")
    parser.add_argument("--workers", type=int, help="by default, one for each core and GPU")
    given = parser.parse_args(argv)

    table, selected, *meshes = graph(given)
    vp.run(selected, *meshes, workers=given.workers)
    print(f"{len(table.read()):,} nuclei in {table.path}, of which {len(selected.boxes()):,} are selected")
    paths = [str(given.out / "fused.ome.zarr"), *(result.path for result in (selected, table, *meshes))]
    print(f"To look at them: {shlex.join(['volproc', 'view', *paths])}")


if __name__ == "__main__":
    try:
        main()
    except vp.VolprocError as error:
        print(f"tiles_to_table: {error}", file=sys.stderr)
        sys.exit(1 if isinstance(error, vp.RunFailed) else 2)
