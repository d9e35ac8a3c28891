"""The same 16 chunks of cells in a small volume, and in a volume of 4,096 times as many voxels."""

import sys
from pathlib import Path

import numpy as np
import zarr

from benchmarks.harness import medians, show
from volproc.algorithms.segmentation.cells import cells

CHUNK, FILLED, WORKERS = 128, (2, 2, 4), 2
OPERATIONS = {
    "segment": ["segment", "{raw}", "{out}.zarr", "--model", "threshold"],
    "measure": ["measure", "{raw}", "{out}.parquet"],
    "convert": ["convert", "{raw}", "{out}.zarr"],
    "pyramid": ["pyramid", "{raw}", "{out}.zarr", "--factors", "2 2 2"],
    "resample": ["resample", "{raw}", "{out}.zarr", "--source-voxel-size", "1", "--voxel-size", "1.5"],
}


def main(scratch: Path) -> None:
    data = np.tile(cells((CHUNK,) * 3, keep=0.5).astype(np.uint16), FILLED)
    shapes = {"full": data.shape, "nearly empty": tuple(16 * length for length in data.shape)}
    for name, shape in shapes.items():
        array = zarr.create_array(scratch / f"{name}.zarr", shape=shape, chunks=(CHUNK,) * 3, dtype="uint16")
        array[tuple(map(slice, data.shape))] = data

    for operation, words in OPERATIONS.items():
        commands = {}
        for name in shapes:
            filled_in = [word.format(raw=f"{name}.zarr", out=f"out/{name}") for word in words]
            commands[name] = [sys.executable, "-m", "volproc", *filled_in, "--workers", WORKERS]
        show(f"{operation}: {shapes}", medians(commands, scratch / "out", rounds=1, cwd=scratch))
