"""Threshold and label 512 x 512 x 1024 uint8 voxels with 16,000 balls, from Zarr to Zarr.

The peers are cc3d on the whole volume in memory, and bioimage-py in blocks. Both read and write through
tensorstore, with the same chunks and codec as volproc.
"""

import sys
from pathlib import Path

import numpy as np
import zarr

import volproc as vp
from benchmarks.harness import medians, peer, show
from volproc.algorithms.labels import renumber

SHAPE, BALLS, BLOCK, THRESHOLD, RADII, WORKERS = (512, 512, 1024), 16_000, 128, 100, (4, 9), 2

STORES = f"""
import tensorstore as ts

raw = ts.open({{"driver": "zarr3", "kvstore": {{"driver": "file", "path": "raw.zarr"}}}}).result()

def create(path, dtype):
    codecs = [{{"name": "bytes"}}, {{"name": "zstd", "configuration": {{"level": 1}}}}]
    store = {{"driver": "file", "path": path}}
    spec = {{"driver": "zarr3", "kvstore": store, "metadata": {{"codecs": codecs}}}}
    layout = ts.ChunkLayout(chunk_shape=[{BLOCK}] * 3)
    return ts.open(spec, create=True, shape=raw.shape, dtype=dtype, chunk_layout=layout).result()
"""
CC3D = f"""
import cc3d
labels = cc3d.connected_components(raw.read().result() > {THRESHOLD}, connectivity=6, out_dtype="uint32")
create("out/cc3d.zarr", "uint32").write(labels, can_reference_source_data_indefinitely=True).result()
"""
BIOIMAGE_PY = f"""
from bioimage_py.segmentation import label

class Array:  # bioimage-py needs a NumPy dtype
    def __init__(self, store):
        self.store, self.shape, self.dtype = store, store.shape, store.dtype.numpy_dtype

    def __getitem__(self, box):
        return self.store[box].read().result()

    def __setitem__(self, box, voxels):
        self.store[box] = voxels

out = create("out/bioimage-py.zarr", "uint64")
label(Array(raw), Array(out), threshold={THRESHOLD}, block_shape=({BLOCK},) * 3, num_workers={WORKERS})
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
    segment = [sys.executable, "-m", "volproc", "segment", "raw.zarr", "out/volproc.zarr"]
    bioimage_python = peer("bioimage-py", "bioimage-py==0.2.2", "zarr>=3", "tensorstore")
    commands = {
        "cc3d": [sys.executable, "-c", STORES + CC3D],
        "volproc": [*segment, *(f"--{name}={value}" for name, value in flags.items())],
        "bioimage-py": [bioimage_python, "-c", STORES + BIOIMAGE_PY],
    }
    usages = medians(commands, scratch / "out", cwd=scratch)
    show(f"Threshold and label {shape} uint8 with {count:,} balls, {WORKERS} workers", usages)

    whole, objects = renumber(vp.open(scratch / "out/cc3d.zarr").read())
    if not np.array_equal(vp.open(scratch / "out/volproc.zarr").read(), whole):
        raise RuntimeError("volproc's labels differ from cc3d's")
    theirs = renumber(vp.open(scratch / "out/bioimage-py.zarr").read())[1]
    print(f"volproc and cc3d agree on each voxel of {objects:,} objects; bioimage-py has {theirs:,} objects")
