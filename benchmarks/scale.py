"""Planning and resuming a million blocks, and how time and memory grow with their number."""

import shutil
import sys
import time
from pathlib import Path

import numpy as np
import zarr

from benchmarks.harness import measure, show
from tests.services import Mongod
from volproc.engine.status import stage_summaries
from volproc.engine.workfolder.locate import locate
from volproc.ledger import DONE, Database, Row

VOLPROC = [sys.executable, "-m", "volproc"]
THRESHOLD = ["--model=threshold", "--threshold=250", "--workers=2"]
# Its first block stops the driver, and leaves the time at which it began.
RESUME = """
import sys, time, pathlib, psutil, volproc as vp
source, out, db = sys.argv[1:]
def model(image):
    pathlib.Path(out + ".began").write_text(str(time.time()))
    psutil.Process().parent().terminate()
    time.sleep(60)
try:
    vp.run(vp.segment(source, out, model=model, halo=1, block=128), workers=1, db=db)
except KeyboardInterrupt:
    pass
"""


def main(scratch):
    huge = scratch / "huge.zarr"
    zarr.create_array(huge, shape=(12800,) * 3, chunks=(128,) * 3, dtype="u1")
    command = [*VOLPROC, "segment", huge, scratch / "planned.zarr", *THRESHOLD, "--block=128", "--dry-run"]
    show("Planning 1,000,000 blocks", {"--dry-run": measure(command)})

    print("\nResuming a segmentation of 1,000,000 blocks at 99%: seconds to the first block")
    print(f"SQLite   {_resumed(huge, scratch / 'sqlite.zarr', 'sqlite'):.1f}", flush=True)
    if shutil.which("mongod"):
        with Mongod(scratch / "mongod") as server:
            print(f"MongoDB  {_resumed(huge, scratch / 'mongodb.zarr', server.url):.1f}", flush=True)

    results = {}
    for count in (1000, 10000):
        image = np.random.default_rng(0).integers(0, 256, (count // 100 * 16, 160, 160), np.uint8)
        zarr.create_array(source := scratch / f"{count}.zarr", data=image, chunks=(16,) * 3)
        command = [*VOLPROC, "segment", source, scratch / f"cells{count}.zarr", *THRESHOLD, "--block=16"]
        results[f"{count:,} blocks"] = measure(command)
    show("Segmenting ten times the blocks", results)


def _resumed(source, out, db):
    command, note = [sys.executable, "-c", RESUME, source, out, db], Path(f"{out}.began")
    measure(command)
    note.unlink()
    (place,) = locate(out)
    with Database(db).open(place.manifest.id, place.folder.path) as ledger:
        key = stage_summaries([place])[0][0].key
        ledger.put(key, ((Row(block, DONE, attempts=1), None) for block in range(990_000)))
    start = time.time()
    measure(command)
    return float(note.read_text()) - start
