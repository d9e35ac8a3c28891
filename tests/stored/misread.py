"""Jobs on inputs that release 0.1.0 read or registered in another way than later releases do.

`python -m tests.stored.misread CHECKOUT` has the volproc of CHECKOUT run each job to its end, and once more
until one block is done. It stores both in an archive. Never replace that of a release.
"""

import contextlib
import json
import os
import shutil
import sqlite3
import subprocess
import sys
import tarfile
from pathlib import Path
from unittest import mock

import numpy as np

import volproc as vp

ARCHIVE = Path(__file__).with_name("misread_inputs") / "0.1.0.tar.xz"
QUIET = {"workers": 0, "progress": False}


class Doubling(vp.Stage):
    def setup(self):
        yield lambda block: block.write(self.outputs[0], block.read(self.inputs[0]) * 2)


def stage(inputs, out):
    raw = vp.open(inputs / "signed.tif")
    return Doubling(
        inputs=[raw], outputs=[raw.like(out / "a.zarr", dtype="int32")], block=8, version=1
    ).outputs


def cells(inputs, out):
    raw = vp.open(inputs / "metamorph.tif")
    labels = vp.segment(
        raw, out / "a.zarr", model=vp.Threshold(90), block=8, storage=vp.Storage("ome-zarr-0.4")
    )
    return [labels, vp.measure(labels, out / "a.csv", intensity=raw)]


def stitched(tiles, out, **options):
    layout = vp.register(tiles, out / "layout.json", **options)
    return [vp.fuse(tiles, out / "a.zarr", layout=layout)]


# Each takes the folder of the inputs and that of the outputs, and returns its results. The first is a volume.
JOBS = {
    "signed": lambda inputs, out: [
        vp.map_blocks(inputs / "signed.tif", out / "a.zarr", fn=np.invert, block=8)
    ],
    "palette": lambda inputs, out: [vp.convert(vp.open(inputs / "palette.png"), out / "a.zarr")],
    "ndtiff": lambda inputs, out: [vp.map_blocks(inputs / "ndtiff", out / "a.zarr", fn=np.invert, block=8)],
    "bdv": lambda inputs, out: [
        vp.map_blocks(inputs / "bdv.h5/t00000/s00/0/cells", out / "a.zarr", fn=np.invert, block=8)
    ],
    "stage": stage,
    "cells": cells,
    "channels": lambda inputs, out: stitched(vp.open_tiles(inputs / "channels"), out, elastic=False),
    "positions": lambda inputs, out: stitched(vp.open_tiles(inputs / "positions"), out, elastic=False),
    "lens": lambda inputs, out: [
        *stitched(inputs / "lens", out),
        vp.register(inputs / "lens", out / "b.json"),
    ],
}


def write_inputs(folder):
    from PIL import Image

    from tests import microscopes, tiles
    from tests.stores import noise

    folder.mkdir(parents=True)
    microscopes.write_signed_imagej(folder / "signed.tif", noise(5, 12, 16, dtype="int16") - 60)
    microscopes.write_ndtiff(folder / "ndtiff", [noise(3, 2, 1, 12, 16)])
    microscopes.write_bdv(folder / "bdv.xml", [noise(1, 1, 2, 12, 16) * 500])
    microscopes.write_metamorph(folder / "metamorph.tif", noise(12, 16))
    Image.fromarray(noise(12, 16, 3, dtype="uint8")).quantize(8).save(folder / "palette.png")
    (folder / "positions").mkdir()
    arrays, truth = tiles.distorted(shape=(96, 96), overlap=0.25, barrel=0.03)
    for (row, column), array, tile in zip(np.ndindex(2, 2), arrays, truth["tiles"], strict=True):
        name, voxels = f"tile_x_{column}_y_{row}", (array // 2).astype("uint8")
        tiles.write_ome_zarr(folder / "lens" / f"{name}.zarr", voxels, tile["nominal"])
        microscopes.write_ome_tiff(
            folder / "positions" / f"{name}.ome.tif", [voxels[None, None, None]], [tile["nominal"]]
        )
        for channel, factor in (("488", 1), ("561", 2)):
            tiles.write_ome_zarr(
                folder / "channels" / f"{name}_ch_{channel}.zarr", voxels // factor, tile["nominal"]
            )


def run_jobs(home):
    """Run in the release. This notes how many blocks are left after the first."""
    from volproc.engine.attempt import Attempt  # where release 0.1.0 has it

    commit, left = Attempt.commit, {}

    def noting(attempt):
        commit(attempt)
        if name not in left:
            shutil.copytree(home / "finished" / name, home / "begun" / name)
        left[name] = left.get(name, -1) + 1

    with mock.patch.object(Attempt, "commit", noting):
        for name in JOBS:
            vp.run(*JOBS[name](home / "inputs", home / "finished" / name), **QUIET)
    (home / "blocks_left.json").write_text(json.dumps(left))


def store(checkout):
    from tests.stored.archive import ORIGIN, environment

    home = ORIGIN / "misread"
    write_inputs(home / "inputs")
    subprocess.run(
        [sys.executable, __file__, "--in-release", home], env=environment(checkout, home), check=True
    )
    for file in home.rglob("plan.*"):  # they name this machine's folders, and a script needs none
        file.unlink()
    for file in home.rglob("ledger.sqlite"):
        with contextlib.closing(sqlite3.connect(file, isolation_level=None)) as ledger:
            ledger.executescript("UPDATE blocks SET host = 'host'; VACUUM")
    ARCHIVE.parent.mkdir(exist_ok=True)
    with tarfile.open(ARCHIVE, "w:xz") as packed, contextlib.chdir(home):
        for name in sorted(os.listdir()):
            packed.add(name)
    shutil.rmtree(home)


if __name__ == "__main__":
    if sys.argv[1] == "--in-release":
        run_jobs(Path(sys.argv[2]))
    else:
        store(Path(sys.argv[1]).absolute())
