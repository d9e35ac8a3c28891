"""Linear resampling on one core, from a Zarr array to a Zarr array, against scipy on the whole array."""

import os
import sys
from pathlib import Path

import numpy as np

import volproc as vp
from benchmarks.harness import Usage, measure, show
from benchmarks.pyramid import write_cells

SHAPE, VOXEL = (256, 512, 512), 0.7  # the target's voxel size, in source voxels

SCIPY = f"""
import sys, time, numpy, tensorstore as ts
from scipy import ndimage
data = ts.open({{"driver": "zarr3", "kvstore": "file://" + sys.argv[1]}}).result().read().result()
shape = numpy.ceil(numpy.array(data.shape) / {VOXEL}).astype(int)
wall, cpu = time.perf_counter(), time.process_time()
out = ndimage.affine_transform(data, [{VOXEL}] * 3, ({VOXEL} - 1) / 2, tuple(shape), order=1, mode="nearest")
print(time.perf_counter() - wall, time.process_time() - cpu)
numpy.save(sys.argv[2], out[-40:])
"""


def main(scratch: Path) -> None:
    source, sample = scratch / "raw.zarr", scratch / "scipy.npy"
    write_cells(source, SHAPE)
    one_core = {"preexec_fn": lambda: os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})}
    command = [sys.executable, "-m", "volproc", "resample", source, "--workers", 0, "--source-voxel-size", 1]
    measure([*command, scratch / "warm.ome.zarr", "--shape", 9])  # numba compiles once for an installation
    ours = measure([*command, scratch / "out.ome.zarr", "--voxel-size", VOXEL], **one_core)
    theirs = measure([sys.executable, "-c", SCIPY, source, sample], **one_core)
    wall, cpu = map(float, theirs.output.split())
    results = {
        "volproc, start-up and storage included": ours,
        "scipy, the call alone": Usage(wall, cpu, theirs.memory),
    }
    show(f"Linear resampling of {SHAPE} uint16 to voxels {VOXEL} times the size", results)
    difference = vp.open(scratch / "out.ome.zarr")[-40:].astype(int) - np.load(sample)
    print(f"largest difference in the last 40 planes: {np.abs(difference).max()}")
