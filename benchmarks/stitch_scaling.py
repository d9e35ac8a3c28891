"""The time of the whole stitch command, from 100 to 1,000 tiles."""

import shutil
from pathlib import Path

from benchmarks.harness import measure, show
from benchmarks.stitch import WORKERS, stitch_command
from tests.tiles import make_tiles

GRIDS, SMALL_SHAPE = ((10, 10), (15, 20), (25, 40)), (160, 160)


def main(scratch: Path) -> None:
    results = {}
    for rows, columns in GRIDS:
        folder = scratch / f"{rows}x{columns}"
        make_tiles(
            folder / "tiles", kind="texture", grid=(rows, columns), shape=SMALL_SHAPE, warp=2, stage_error=4
        )
        results[f"{rows * columns:,} tiles"] = measure(stitch_command([folder / "tiles"], folder))
        shutil.rmtree(folder)
    show(f"Stitching warped tiles of {SMALL_SHAPE}, {WORKERS} workers", results)
