"""A finished output gets a plan that loads, whenever its script is run again."""

import json
import shutil

import numpy as np
import pytest

import volproc as vp
from tests import tiles
from tests.runs import IMAGE, QUIET, THRESHOLD, components, volproc


def cells(folder):
    return vp.segment(IMAGE, folder / "cells.zarr", model=vp.Threshold(THRESHOLD), block=16)


def edit_plan(folder, **changes):
    file = folder / "cells.zarr.volproc/plan.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def files_in(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    "spoil",
    [
        lambda folder: edit_plan(folder, volproc="0.0.1 (0123456789ab)"),
        lambda folder: edit_plan(folder, python=[3, 2]),
        lambda folder: shutil.rmtree(folder / "cells.zarr.volproc"),
    ],
    ids=["another volproc", "another Python", "deleted work folder"],
)
def test_running_the_script_again_makes_audit_work(tmp_path, spoil):
    vp.run(cells(tmp_path), **QUIET)
    spoil(tmp_path)
    refused = volproc("audit", tmp_path / "cells.zarr")
    assert refused.returncode == 2
    assert "run the script" in refused.stderr

    voxels = files_in(tmp_path / "cells.zarr")
    assert vp.run(cells(tmp_path), **QUIET).computed == 0
    assert files_in(tmp_path / "cells.zarr") == voxels
    assert volproc("audit", tmp_path / "cells.zarr", "--windows=1").stdout.startswith("0 wrong")


def test_a_run_with_nothing_to_do_or_to_renew_writes_nothing(tmp_path):
    vp.run(cells(tmp_path), **QUIET)
    before = files_in(tmp_path)
    vp.run(cells(tmp_path), **QUIET)
    assert files_in(tmp_path) == before


def test_a_plan_that_cannot_be_renewed_is_only_a_warning(tmp_path, caplog):
    vp.run(cells(tmp_path), **QUIET)
    shutil.rmtree(tmp_path / "cells.zarr.volproc")
    (tmp_path / "cells.zarr.volproc").write_text("a file in the way")
    result = cells(tmp_path)
    assert vp.run(result, **QUIET).complete
    assert "cannot be renewed" in caplog.text
    assert np.array_equal(result.read(), components())


def test_a_plan_leaves_the_results_as_they_were(tmp_path):
    table = vp.measure(cells(tmp_path), tmp_path / "cells.csv")
    vp.run(table, workdir=tmp_path / "work", **QUIET)
    vp.plan(table, overwrite=True, workdir=tmp_path / "elsewhere")
    assert len(table.read()) == components().max()


@pytest.mark.slow
def test_labels_of_a_volume_that_the_same_run_fused_can_be_audited(tmp_path):
    tiles.make_tiles(tmp_path / "tiles", grid=(2, 2), shape=(72, 72), overlap=0.4, stage_error=3)
    found = vp.open_tiles(tmp_path / "tiles")
    fused = vp.fuse(found, tmp_path / "fused.zarr", layout=vp.register(found, tmp_path / "layout.json"))
    labels = vp.segment(fused, tmp_path / "cells.zarr", model=vp.Watershed(diameter=8), block=64)
    vp.run(labels, workdir=tmp_path / "work", workers=2, progress=False)
    assert volproc("audit", labels.path, "--windows=2").stdout.startswith("0 wrong")
