"""A finished output gets a plan that loads, whenever its script is run again."""

import json
import pickle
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


def test_renewing_a_plan_does_not_bring_back_arrays_that_were_cleaned(tmp_path):
    def copy():
        return vp.convert(np.ones((1024, 1024), "uint16"), tmp_path / "cells.zarr")

    vp.run(copy(), **QUIET)
    assert volproc("clean", tmp_path / "cells.zarr").returncode == 0
    edit_plan(tmp_path, volproc="0.0.1 (0123456789ab)")
    vp.run(copy(), **QUIET)
    assert sum(file.stat().st_size for file in files_in(tmp_path / "cells.zarr.volproc")) < 100_000


def test_the_report_of_an_older_command_is_written_though_its_source_is_gone(tmp_path):
    np.save(tmp_path / "raw.npy", IMAGE)
    volproc("segment", "raw.npy", "cells.zarr", "--model=threshold", "--workers=0", cwd=tmp_path)
    edit_plan(tmp_path, volproc="0.0.1 (0123456789ab)")
    (tmp_path / "raw.npy").unlink()
    reported = volproc("report", tmp_path / "cells.zarr")
    assert reported.returncode == 0
    assert "without its image" in reported.stderr
    assert "Slices" in (tmp_path / "cells.zarr.report.html").read_text()


def test_a_table_under_a_workdir_can_be_read_after_a_refused_run(tmp_path):
    table = vp.measure(components(), tmp_path / "cells.csv")
    vp.run(table, workdir=tmp_path / "work", **QUIET)
    with pytest.raises(vp.InputError, match="host"):
        vp.run(table, workdir=tmp_path / "work", overwrite=True, workers=1, host=5)
    assert len(table.read()) == components().max()


def test_a_plan_does_not_hide_a_later_change_from_a_reader(tmp_path):
    settings = {"step": 1}

    def shifted():
        return vp.map_blocks(IMAGE, tmp_path / "shifted.zarr", fn=lambda image: image >> settings["step"])

    vp.run(shifted(), **QUIET)
    result = shifted()
    vp.plan(result)
    settings["step"] = 2
    with pytest.raises(vp.StaleOutput):
        result.read()


def test_a_stage_can_pass_its_input_to_another_process(tmp_path):
    class Passing(vp.Stage):
        reads_anywhere = True

        def setup(self):
            (tmp_path / "input.pickle").write_bytes(pickle.dumps(self.inputs[0]))
            yield lambda block: None

    tiles.make_tiles(tmp_path / "tiles", grid=(2, 2), shape=(72, 72), overlap=0.4, stage_error=3)
    found = vp.open_tiles(tmp_path / "tiles")
    layout = vp.register(found, tmp_path / "layout.json", elastic=False)
    fused = vp.fuse(found, tmp_path / "fused.zarr", layout=layout)
    stage = Passing(inputs=[fused], outputs=[fused.like(tmp_path / "out.zarr")])
    vp.run(stage, workers=1, workdir=tmp_path / "work", progress=False)
    passed = pickle.loads((tmp_path / "input.pickle").read_bytes())
    assert np.array_equal(passed.read(), fused.read())
