"""Runs that a release left interrupted are finished by every later one.

`python -m tests.test_stored_runs` adds the archive of this version. Never replace that of a release.
These runs have no plans. Those in `tests/stored/with_plans/` do, and have their tests in `tests/stored/`.
"""

import contextlib
import json
import os
import shutil
import sqlite3
import tarfile
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from pandas.testing import assert_frame_equal

import volproc as vp
from tests import tiles
from tests.runs import QUIET
from volproc.engine.worker.attempt import Attempt

ARCHIVES = Path(__file__).with_name("stored")
STOPS = ("pairs", "patches", "fuse", "predict", "relabel", "measure")  # each after one block of that stage


def job(folder):
    found = vp.open_tiles(folder / "tiles")
    layout = vp.register(found, folder / "layout.json", elastic=True)
    fused = vp.fuse(found, folder / "fused.ome.zarr", layout=layout)
    model, steps = vp.Watershed(diameter=8), [lambda image: image // 2]
    cells = vp.segment(fused, folder / "cells.ome.zarr", model=model, preprocess=steps, halo=8, block=64)
    return vp.pyramid(cells, factors=[2]), vp.measure(cells, folder / "cells.csv", intensity=fused)


@pytest.mark.parametrize("archive", sorted(ARCHIVES.glob("*.tar.xz")), ids=lambda path: path.name)
def test_a_stored_run_is_finished_without_computing_its_blocks_again(archive, tmp_path):
    with tarfile.open(archive) as packed:
        packed.extractall(tmp_path, filter="data")
    left = json.loads((tmp_path / "blocks_left.json").read_text())
    whole = job(tmp_path / "finished")
    assert vp.run(*whole, **QUIET).computed == 0
    for stop in STOPS:
        resumed = job(tmp_path / stop)
        assert vp.run(*resumed, **QUIET).computed == left[stop]
        for level in (0, 1):
            assert np.array_equal(*(vp.open(each[0].path, level=level).read() for each in (whole, resumed)))
        assert_frame_equal(whole[1].read(), resumed[1].read())


def store(home):
    commit, left = Attempt.commit, {}

    def noting(attempt):
        commit(attempt)
        name = attempt.context.stage.name
        left.update({stop: count + 1 for stop, count in left.items()})
        if name in STOPS and name not in left:
            left[name] = 0
            shutil.copytree(home / "finished", home / name)

    tiles.make_tiles(home / "finished/tiles", grid=(2, 2), shape=(72, 72), overlap=0.4, stage_error=3, warp=1)
    with mock.patch.object(Attempt, "commit", noting):
        vp.run(*job(home / "finished"), **QUIET)
    (home / "blocks_left.json").write_text(json.dumps(left))
    for file in home.rglob("plan.*"):  # they name this machine's folders, and a script needs none
        file.unlink()
    for file in home.rglob("ledger.sqlite"):
        with contextlib.closing(sqlite3.connect(file, isolation_level=None)) as ledger:
            ledger.executescript("UPDATE blocks SET host = 'host'; VACUUM")
    ARCHIVES.mkdir(exist_ok=True)
    with tarfile.open(ARCHIVES / f"{vp.__version__}.tar.xz", "w:xz") as packed, contextlib.chdir(home):
        for name in sorted(os.listdir()):
            packed.add(name)


if __name__ == "__main__":
    import tempfile

    with tempfile.TemporaryDirectory() as scratch:
        store(Path(scratch))
