"""Linear resampling on one core, against scipy.ndimage.affine_transform.

Both start from an array in memory, and only the call is timed. scipy's result stays in memory. volproc's
is written to Zarr, uncompressed and then with the default codec.
"""

import os
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np

import volproc as vp
from benchmarks.harness import measure, show
from benchmarks.pyramid import write_cells

SHAPE, VOXEL = (256, 512, 512), 0.7  # the target's voxel size, in source voxels
COMPARED = 40  # planes

TIMED = """
import sys, time, numpy, volproc as vp
from scipy import ndimage
data, out = vp.open(sys.argv[1]).read(), sys.argv[2]
def call(data, out):
    {call}
call(data[:4, :4, :4], out + ".warm")  # imports, and numba's compiled code
wall, cpu = time.perf_counter(), time.process_time()
call(data, out)
print(time.perf_counter() - wall, time.process_time() - cpu)
"""
SCIPY = f"""shape = tuple(numpy.ceil(numpy.array(data.shape) / {VOXEL}).astype(int))
    made = ndimage.affine_transform(data, [{VOXEL}] * 3, ({VOXEL} - 1) / 2, shape, order=1, mode="nearest")
    numpy.save(out, made[:{COMPARED}])"""
VOLPROC = f"""source, storage = vp.open(data, voxel_size=1), vp.Storage(codec="{{codec}}")
    vp.run(vp.resample(source, out, voxel_size={VOXEL}, storage=storage), workers=0, progress=False)"""


def main(scratch: Path) -> None:
    write_cells(source := scratch / "raw.zarr", SHAPE)
    calls = {
        "volproc, uncompressed": (VOLPROC.format(codec="none"), "none.zarr"),
        "volproc, blosc": (VOLPROC.format(codec="blosc"), "blosc.zarr"),
        "scipy": (SCIPY, "scipy.npy"),
    }
    core, results = {min(os.sched_getaffinity(0))}, {}
    for name, (call, out) in calls.items():
        command = [sys.executable, "-c", TIMED.format(call=call), source, scratch / out]
        usage = measure(command, preexec_fn=lambda: os.sched_setaffinity(0, core))
        wall, cpu = map(float, usage.output.split())
        results[name] = replace(usage, wall=wall, cpu=cpu)
    show(f"Linear resampling of {SHAPE} uint16 to voxels {VOXEL} times the size, one core", results)
    difference = vp.open(scratch / "none.zarr")[:COMPARED].astype(int) - np.load(scratch / "scipy.npy")
    print(f"largest difference in the first {COMPARED} planes: {np.abs(difference).max()}")
