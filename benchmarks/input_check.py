"""What it costs to find out whether an input of 100,000 chunks has changed."""

import shutil
import sys

import numpy as np
import zarr

from benchmarks.harness import measure, show

CHUNK = (16, 16, 16)
CHUNKS = (10, 100, 100)


def main(scratch):
    raw = scratch / "raw.zarr"
    _write_chunks(raw)
    command = [sys.executable, "-m", "volproc", "convert", "--block=160,320,320", "--workers=2"]
    out = scratch / "out.ome.zarr"
    results = {"the first run": measure([*command, raw, out])}
    results["again, with the input unchanged"] = measure([*command, raw, out])
    copy = shutil.copytree(raw, scratch / "copy.zarr", copy_function=shutil.copyfile)
    results["again, on a copy of the input"] = measure([*command, copy, out])
    results["again, on the same copy"] = measure([*command, copy, out])
    show("Converting an input of 100,000 chunks", results)


def _write_chunks(path):
    shape = tuple(np.multiply(CHUNK, CHUNKS).tolist())
    zarr.create_array(path, shape=shape, chunks=CHUNK, dtype="uint8", compressors=None)
    content = np.ones(CHUNK, np.uint8).tobytes()
    for z, y in np.ndindex(CHUNKS[:2]):
        folder = path / f"c/{z}/{y}"
        folder.mkdir(parents=True)
        for x in range(CHUNKS[2]):
            (folder / str(x)).write_bytes(content)
