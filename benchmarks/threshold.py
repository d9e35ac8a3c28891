"""Threshold and label 512 x 512 x 1024 uint8 voxels with 16,000 balls, from Zarr to Zarr.

The peers are `cellpose.contrib` with only its model swapped, and cc3d on the whole volume in memory.
"""

import sys
from pathlib import Path

import numpy as np
import zarr

import volproc as vp
from benchmarks import contrib
from benchmarks.harness import measure, show
from volproc.algorithms.labels import renumber

SHAPE, BALLS, BLOCK, THRESHOLD, RADII, WORKERS = (512, 512, 1024), 16_000, 128, 100, (4, 9), 2

WHOLE = f"""
import cc3d, zarr
labels = cc3d.connected_components(zarr.open("raw.zarr", mode="r")[...] > {THRESHOLD}, connectivity=6)
zarr.create_array("cc3d.zarr", data=labels, chunks=({BLOCK},) * 3)
"""
CONTRIB = f"""
import cc3d, cellpose.models

class Components:
    def eval(self, image, **options):
        return [cc3d.connected_components(image > {THRESHOLD}, connectivity=6)]

cellpose.models.CellposeModel = Components
from cellpose.contrib.distributed_segmentation import distributed_eval

if __name__ == "__main__":
    distributed_eval(
        zarr.open("raw.zarr", "r"), ({BLOCK},) * 3, "contrib.zarr", eval_kwargs=dict(diameter={sum(RADII)}),
        cluster_kwargs=CLUSTER | dict(n_workers={WORKERS}),
    )
"""


def balls(shape, count):
    """Bright balls at random places, so that some overlap, on a dark and noisy background."""
    rng, most = np.random.default_rng(0), RADII[1]
    image = rng.integers(0, 16, np.add(shape, 2 * most), np.uint8)
    squares = ((np.indices((2 * most + 1,) * 3) - most) ** 2).sum(axis=0)
    for corner, radius in zip(rng.integers(0, shape, (count, 3)), rng.uniform(*RADII, count), strict=True):
        image[tuple(map(slice, corner, corner + 2 * most + 1))][squares <= radius**2] |= 192
    return image[(slice(most, -most),) * 3]


def main(scratch: Path, shape=SHAPE, count=BALLS) -> None:
    zarr.create_array(scratch / "raw.zarr", data=balls(shape, count), chunks=(BLOCK,) * 3)

    flags = {"model": "threshold", "threshold": THRESHOLD, "block": BLOCK, "workers": WORKERS}
    ours = [sys.executable, "-m", "volproc", "segment", "raw.zarr", "volproc.zarr"]
    usages = {
        "volproc": measure([*ours, *(f"--{name}={value}" for name, value in flags.items())], cwd=scratch),
        "cc3d": measure([contrib.python(), "-c", WHOLE], cwd=scratch),
        "contrib": contrib.measure_script(scratch, CONTRIB),
    }
    show(f"Threshold and label {shape} uint8 with {count:,} balls, {WORKERS} workers", usages)

    whole, objects = renumber(vp.open(scratch / "cc3d.zarr").read())
    if not np.array_equal(vp.open(scratch / "volproc.zarr").read(), whole):
        raise RuntimeError("volproc's labels differ from cc3d's")
    theirs = renumber(vp.open(scratch / "contrib.zarr").read())[1]
    print(f"volproc and cc3d agree on each voxel of {objects:,} objects; contrib has {theirs:,} objects")
