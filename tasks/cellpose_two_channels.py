"""Segment cells with Cellpose, after smoothing, with nuclei as its second channel.

    python tasks/cellpose_two_channels.py membranes.ome.zarr nuclei.ome.zarr cells.ome.zarr --diameter 30
    python tasks/cellpose_two_channels.py raw.tif raw.tif cells.ome.zarr --diameter 30 --channels 1 0

Stop it at any time: the same command continues. To try another --cellprob-threshold, add --redo: the flows
are kept, so the network does not run again.
"""

import argparse
import math
import sys

import numpy as np
from scipy import ndimage

import volproc as vp

REACH = 3  # of the smoothing, in sigmas


def with_nuclei(block, nuclei, crop):
    """`crop` is where the block lies, so a step can read the same voxels of another volume."""
    return np.stack([block, nuclei[crop]])


def smoothed(channels, sigmas):
    return ndimage.gaussian_filter(channels, (0, *sigmas), output=np.float32, truncate=REACH)


def arguments(description):
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cells", help="the volume that shows the cells")
    parser.add_argument("nuclei", help="the volume that shows their nuclei, on the same grid")
    parser.add_argument("out", help="where the labels go")
    parser.add_argument(
        "--channels", type=int, nargs=2, default=(None, None), help="of each of the two, from 0"
    )
    parser.add_argument("--diameter", type=float, required=True, help="of a cell, in voxels along x")
    parser.add_argument("--sigma", type=float, default=1, help="of the smoothing, in voxels along x")
    parser.add_argument("--weights", help="a Cellpose model's name or file; by default, Cellpose's own")
    parser.add_argument("--block", type=int, nargs="+", help="in voxels")
    parser.add_argument("--cellprob-threshold", type=float, help="lower finds more cells; by default 0")
    parser.add_argument(
        "--redo",
        dest="on_change",
        action="store_const",
        const="redo",
        default="refuse",
        help="what has changed",
    )
    return parser


def segmentation(given, gpu=None):
    """The lazy labels. Nothing is computed until `vp.run`."""
    cells = vp.open(given.cells, channel=given.channels[0])
    nuclei = vp.open(given.nuclei, channel=given.channels[1])
    if cells.axes not in ("yx", "zyx") or nuclei.shape != cells.shape:
        raise vp.InputError(
            f"need one channel of each volume, on one grid, but got {cells.axes} {cells.shape} "
            f"and {nuclei.axes} {nuclei.shape}; pick them with --channels"
        )
    per_axis = [cells.voxel_size[-1] / size for size in cells.voxel_size]
    return vp.segment(
        cells,
        given.out,
        model=vp.Cellpose(
            given.weights, diameter=given.diameter, gpu=gpu, cellprob_threshold=given.cellprob_threshold
        ),
        preprocess=[
            (with_nuclei, {"nuclei": nuclei}),
            (smoothed, {"sigmas": [given.sigma * n for n in per_axis]}),
        ],
        # Following the flows starts with one diameter, and the smoothing needs its own reach.
        halo=[math.ceil((given.diameter + REACH * given.sigma) * n) for n in per_axis],
        block=given.block[0] if given.block and len(given.block) == 1 else given.block,
    )


def exit_on_error(main):
    try:
        main()
    except vp.VolprocError as error:
        print(error, file=sys.stderr)
        sys.exit(1 if isinstance(error, vp.RunFailed) else 2)


def main():
    parser = arguments(__doc__)
    parser.add_argument("--workers", type=int, help="by default, one for each core and GPU")
    given = parser.parse_args()
    vp.run(segmentation(given), workers=given.workers, on_change=given.on_change)


if __name__ == "__main__":
    exit_on_error(main)
