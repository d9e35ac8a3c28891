"""Run the benchmarks that are named, or all of them: python -m benchmarks [NAME...]."""

import importlib
import sys
import tempfile
from pathlib import Path

NAMES = [
    "threshold",
    "sparse",
    "cellpose3d",
    "flows",
    "pyramid",
    "resample",
    "stitch",
    "stitch_warped",
    "stitch_scaling",
    "mosaic_files",
    "optics",
    "fixed_cost",
    "scale",
    "plate",
    "input_check",
    "agglomerate",
    "neurons",
    "convert",
    "objects",
    "many_objects",
]

if unknown := set(sys.argv[1:]) - set(NAMES):
    sys.exit(f"no benchmark is called {unknown.pop()}; choose among {', '.join(NAMES)}")
for name in sys.argv[1:] or NAMES:
    with tempfile.TemporaryDirectory(prefix=f"volproc-{name}-") as scratch:
        importlib.import_module(f"benchmarks.{name}").main(Path(scratch))
