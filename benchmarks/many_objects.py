"""The driver's memory while it measures ten million objects, each of one voxel, with their intensity."""

import sys
from pathlib import Path

import numpy as np
import zarr

from benchmarks.harness import measure, show

SHAPE = (160, 250, 250)

SCRIPT = """
import volproc as vp
from volproc.memory import peak_memory
table = vp.measure("labels.zarr", "objects.parquet", intensity="labels.zarr", block=64)
[findings] = vp.run(table, workers=2).findings.values()
print(f"{findings[0]}: the driver held {peak_memory() / 1e6:.0f} MB")
"""


def main(scratch: Path) -> None:
    # In random order, each block has ids from the whole range, which is the hardest case for the merge.
    labels = np.random.default_rng(0).permutation(np.prod(SHAPE)).astype(np.uint32).reshape(SHAPE) + 1
    zarr.create_array(scratch / "labels.zarr", data=labels, chunks=(64,) * 3)
    usage = measure([sys.executable, "-c", SCRIPT], cwd=scratch)
    show("Measuring ten million objects", {"volproc": usage})
    print(usage.output, end="")
