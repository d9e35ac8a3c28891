"""Converting a folder of slices, against a loop of tifffile and zarr-python that stores them alike."""

import sys
from pathlib import Path

import numpy as np
import tifffile
from scipy import ndimage

import volproc as vp
from benchmarks.harness import measure, show

SHAPE, CHUNKS = (256, 1024, 1024), (64, 128, 256)

LOOP = f"""
import pathlib, sys, numpy, tifffile, zarr
files = sorted(pathlib.Path(sys.argv[1]).iterdir())
codec = zarr.codecs.BloscCodec(cname="zstd", clevel=1, shuffle="shuffle", blocksize=2**18)
out = zarr.create_array(sys.argv[2], shape={SHAPE}, chunks={CHUNKS}, dtype="uint16", compressors=codec)
for z in range(0, len(files), {CHUNKS[0]}):
    out[z : z + {CHUNKS[0]}] = numpy.stack([tifffile.imread(file) for file in files[z : z + {CHUNKS[0]}]])
"""


def main(scratch: Path) -> None:
    slices, random = scratch / "slices", np.random.default_rng(0)
    slices.mkdir()
    light = 4000 * ndimage.gaussian_filter(random.random(SHAPE[1:]), 5)
    planes = random.poisson(light, (8, *light.shape)).astype("uint16")
    for z in range(SHAPE[0]):
        tifffile.imwrite(slices / f"z{z:04}.tif", np.roll(planes[z % 8], z), compression="zlib")
    command = [sys.executable, "-m", "volproc", "convert", slices, "--chunks", ",".join(map(str, CHUNKS))]
    results = {
        "volproc": measure([*command, scratch / "workers.ome.zarr"]),
        "volproc, --workers 0": measure([*command, scratch / "serial.ome.zarr", "--workers", 0]),
        "tifffile and zarr-python": measure([sys.executable, "-c", LOOP, slices, scratch / "loop.zarr"]),
    }
    show(f"Converting {SHAPE[0]} compressed slices of {SHAPE[1:]} uint16", results)
    same = np.array_equal(vp.open(scratch / "workers.ome.zarr")[-70:], vp.open(scratch / "loop.zarr")[-70:])
    print(f"the last 70 planes are {'equal' if same else 'DIFFERENT'}")
