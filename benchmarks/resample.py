"""Linear resampling against scipy's affine_transform: in memory, and from Zarr to Zarr."""

import os
import shutil
import sys
from pathlib import Path

import numpy as np

import volproc as vp
from benchmarks.harness import Usage, measure, show
from benchmarks.pyramid import write_cells

SHAPE, VOXEL = (256, 512, 512), 0.7  # the target's voxel size, in source voxels
ROUNDS = 3
WAYS = {  # the name of the function that is timed, and the cores that it gets
    "in memory, on one core": ("by_{}", 1),
    "from Zarr to Zarr, on one core": ("{}_to_zarr", 1),
    "from Zarr to Zarr, on two cores": ("{}_to_zarr", 2),
}

TIMED = f"""
import os, sys, time, numpy as np, volproc as vp
from scipy import ndimage
from volproc.algorithms.resampling.resampler import Resampler
from volproc.algorithms.resampling.taps import taps_for

def grown(data):
    return [int(np.ceil(n / {VOXEL})) for n in data.shape]
def by_scipy(data):
    scale, shift = [{VOXEL}] * 3, ({VOXEL} - 1) / 2
    return ndimage.affine_transform(data, scale, shift, grown(data), order=1, mode="nearest")
def by_volproc(data):
    centres = [(np.arange(m) + 0.5) * {VOXEL} - 0.5 for m in grown(data)]
    taps = [taps_for("linear", at, {VOXEL}, n) for at, n in zip(centres, data.shape)]
    return Resampler(lambda box: data[box][None], "linear", data.dtype)(taps)
def scipy_to_zarr(source):
    from volproc.storage.zarr_n5.image_output import ImageOutput
    made, output = by_scipy(source.read()), ImageOutput("scipy.zarr")
    output.create_level(0, meta := output.fit(vp.open(made).meta, (128,) * 3))
    output.open_level(0, meta).write(tuple(slice(0, n) for n in made.shape), made)
    output.publish([meta])
def volproc_to_zarr(source):
    cores = len(os.sched_getaffinity(0))
    workers = cores if cores > 1 else 0
    vp.run(vp.resample(source, "volproc.zarr", voxel_size={VOXEL}), workers=workers, progress=False)
def cpu_time():
    return sum(os.times()[:4])  # with that of the workers

source, call = vp.open("../raw.zarr", voxel_size=1), globals()[sys.argv[1]]
by_volproc(source[:8, :8, :8])  # loads numba's compiled code
given = source if "zarr" in sys.argv[1] else source.read()
wall, cpu = time.perf_counter(), cpu_time()
call(given)
print(time.perf_counter() - wall, cpu_time() - cpu)
"""


def measure_call(function: str, core_count: int, folder: Path) -> tuple[float, float, int]:
    """Call a function of the script. Return its own wall and CPU times, and the peak memory."""
    cores = sorted(os.sched_getaffinity(0))[:core_count]
    command = [sys.executable, "-c", TIMED, function]
    usage = measure(command, cwd=folder, preexec_fn=lambda: os.sched_setaffinity(0, cores))
    wall, cpu = map(float, usage.output.split())
    return wall, cpu, usage.memory


def main(scratch: Path) -> None:
    write_cells(scratch / "raw.zarr", SHAPE)
    out = scratch / "out"
    for way, (function, core_count) in WAYS.items():
        runs = {"volproc": [], "scipy": []}
        for _ in range(ROUNDS):
            shutil.rmtree(out, ignore_errors=True)
            out.mkdir()
            for name in runs:
                runs[name].append(measure_call(function.format(name), core_count, out))
        results = {name: Usage(*np.median(figures, axis=0)) for name, figures in runs.items()}
        show(f"Linear resampling of {SHAPE} uint16 to voxels {VOXEL} times the size, {way}", results)
    ours, theirs = (vp.open(out / f"{name}.zarr").read().view(np.int16) for name in ("volproc", "scipy"))
    print(f"largest difference: {np.abs(ours - theirs).max()}")
