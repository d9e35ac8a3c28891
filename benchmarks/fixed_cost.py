"""What a run costs before and beside the work itself."""

import statistics
import sys
import time

import numpy as np

import volproc as vp
from benchmarks.harness import measure

VOLPROC = [sys.executable, "-m", "volproc"]


class Idle(vp.Stage):
    def setup(self):
        yield lambda block: None


def main(scratch):
    image = np.random.default_rng(0).integers(0, 256, (64, 64, 64), np.uint8)
    vp.run(vp.convert(image, scratch / "one.zarr"), workers=0, progress=False)
    segment = [
        *VOLPROC,
        "segment",
        scratch / "one.zarr",
        "--model=threshold",
        "--threshold=250",
        "--workers=2",
    ]
    commands = {
        "volproc --help": lambda run: [*VOLPROC, "--help"],
        "one-block segmentation": lambda run: [*segment, scratch / f"cells{run}.zarr"],
        "the same, once finished": lambda run: [*segment, scratch / f"cells{run}.zarr"],
    }
    print("\nFixed cost, median of 5")
    for name, command in commands.items():
        print(f"{name:32}{statistics.median(measure(command(run)).wall for run in range(5)):6.2f} s")
    few, many = (_idle(scratch, count) for count in (1000, 11000))
    print(f"{'a block that does nothing':32}{(many - few) / 10:6.2f} ms, on one worker and SQLite")


def _idle(scratch, count):
    source = vp.open(np.zeros((1, count), np.uint8))
    stage = Idle(inputs=[source], outputs=[source.like(scratch / f"idle{count}.zarr")], block=1)
    start = time.perf_counter()
    vp.run(stage, workers=1, progress=False)
    return time.perf_counter() - start
