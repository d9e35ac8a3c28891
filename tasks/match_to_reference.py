"""Put a prediction onto the grid of each reference crop, and score it there.

    python tasks/match_to_reference.py mito.ome.zarr matched crops/*.ome.zarr --threshold 0.5

The prediction and the crops must state their voxel size and translation. Each crop gets a volume of
its own name in the output folder. The score is the intersection over union of what is not 0.
"""

import argparse
import sys
from pathlib import Path

import numpy as np

import volproc as vp

SLAB = 16  # planes or rows that are scored at once


def names_for(crops):
    """A name for each crop: as few of the last parts of their paths as tell them apart."""
    parts = [Path(crop).absolute().parts for crop in crops]
    for count in range(1, max(map(len, parts))):
        names = ["_".join(part.partition(".")[0] for part in each[1:][-count:]) for each in parts]
        if len(set(names)) == len(names):
            return names
    return [f"crop{number}" for number in range(len(crops))]


def overlap(matched, crop):
    """The intersection over union; 1 if both are empty."""
    if matched.shape != crop.shape:
        raise vp.InputError(f"{matched.path} has shape {matched.shape}, but {crop.path} has {crop.shape}")
    both = either = 0
    for first in range(0, crop.shape[0], SLAB):
        ours, theirs = matched[first : first + SLAB] != 0, crop[first : first + SLAB] != 0
        both += np.count_nonzero(ours & theirs)
        either += np.count_nonzero(ours | theirs)
    return both / either if either else 1.0


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("prediction")
    parser.add_argument("out", type=Path, help="a folder")
    parser.add_argument("crops", nargs="+")
    parser.add_argument("--channel", type=int, help="the prediction's channel, if it has several")
    parser.add_argument("--threshold", type=float, help="for probabilities: keep what is above this")
    parser.add_argument("--workers", type=int, help="by default, one for each core")
    given = parser.parse_args(argv)

    prediction = vp.open(given.prediction, channel=given.channel)
    crops = dict(zip(names_for(given.crops), map(vp.open, given.crops), strict=True))
    matched = {
        name: vp.resample(prediction, given.out / f"{name}.ome.zarr", like=crop, threshold=given.threshold)
        for name, crop in crops.items()
    }
    vp.run(*matched.values(), workers=given.workers)
    for name, crop in crops.items():
        print(f"{name}\t{overlap(matched[name], crop):.4f}")


if __name__ == "__main__":
    try:
        main()
    except vp.VolprocError as error:
        print(f"match_to_reference: {error}", file=sys.stderr)
        sys.exit(1 if isinstance(error, vp.RunFailed) else 2)
