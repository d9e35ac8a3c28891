import numpy as np
import pandas as pd
import pytest
from scipy import ndimage

import volproc as vp
from tests.runs import volproc
from tests.scaled import interrupted, made, run, validate
from volproc.algorithms.segmentation.cells import cells

LABELS = cells((10, 25, 22), diameter=8, keep=0.7)
LARGE = np.where(np.bincount(LABELS.ravel())[LABELS] > 150, LABELS, 0)


@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=pytest.mark.slow)])
def test_one_run_measures_and_selects_and_keeps_ids_and_boxes(tmp_path, workers):
    labels = vp.convert(vp.open(LABELS, voxel_size=2, unit="um"), tmp_path / "cells.ome.zarr")
    table = vp.measure(labels, tmp_path / "cells.parquet")
    large = vp.select(labels, tmp_path / "large.ome.zarr", table=table, where="voxels > 150", block=16)
    run(large, workers=workers)
    np.testing.assert_array_equal(large.read(), LARGE)
    assert vp.open(large.path).boxes() == list(filter(None, ndimage.find_objects(LARGE)))
    assert large.voxel_size == (2, 2, 2) and run(large).computed == 0
    other = vp.select(labels, large.path, table=table, where=lambda rows: rows.voxels <= 150, block=16)
    with pytest.raises(vp.StaleOutput, match="where"):
        run(other)
    np.testing.assert_array_equal(made(other, on_change="redo").read(), LABELS - LARGE)


def test_an_edited_csv_makes_the_selection_stale_and_large_ids_stay_exact(tmp_path):
    labels = np.array([[2**64 - 1, 2**64 - 2, 5]], np.uint64)
    (path := tmp_path / "rows.csv").write_text(f"label,keep me\n{2**64 - 1},1\n{2**64 - 2},0\n")
    kept = made(vp.select(labels, tmp_path / "kept.zarr", table=path, where="`keep me` == 1"))
    assert kept.read().tolist() == [[2**64 - 1, 0, 0]]
    path.write_text("label,keep me\n5,1\n")
    with pytest.raises(vp.StaleOutput):
        run(vp.select(labels, kept.path, table=path, where="`keep me` == 1"))


def test_rows_count_at_their_time_point_and_ids_do_not_wrap_around(tmp_path):
    labels = vp.open(np.array([[[1, 2]], [[1, 2]]], np.uint8), axes="tyx")
    frame = pd.DataFrame({"t": [0, 1, 1], "label": [1, 2, 257]})
    kept = vp.select(labels, tmp_path / "kept.zarr", table=frame, where=lambda rows: rows)
    with interrupted(after=1):
        run(kept)
    assert "lacks 1 of" in str(run(kept).findings)
    assert kept.read().tolist() == [[[1, 0]], [[0, 2]]]
    assert kept.boxes() == [np.s_[0:1, 0:1, 0:1], np.s_[1:2, 0:1, 1:2]]


def test_nothing_may_pass(tmp_path):
    none = made(vp.select(LABELS, tmp_path / "x.zarr", table=pd.DataFrame({"label": [1]}), where="label < 0"))
    assert not none.read().any() and none.boxes() == []


def test_each_field_of_a_plate_takes_its_own_rows(tmp_path):
    fields = {"B/03/0": np.array([[1, 1, 2]], np.uint32), "B/03/1": np.array([[1, 2, 2]], np.uint32)}
    plate = vp.convert(vp.open_images(fields), tmp_path / "plate.ome.zarr")
    table = vp.measure(plate, tmp_path / "plate.csv")
    where = "voxels > voxels.mean() and column == '03'"
    large = made(vp.select(plate, tmp_path / "large.ome.zarr", table=table, where=where))
    assert [volume.read().tolist() for volume in large.values()] == [[[1, 1, 0]], [[0, 2, 2]]]
    one = made(vp.select(plate["B/03/1"].path, tmp_path / "one.zarr", table=table.path, where=where))
    assert one.read().tolist() == [[0, 2, 2]]
    with pytest.raises(vp.InputError, match="needs the column image"):
        vp.select(plate, tmp_path / "x.zarr", table=pd.DataFrame({"label": [1]}), where="label > 0")
    with pytest.raises(vp.InputError, match="of other images"):
        vp.select(vp.open_images({"a": LABELS}), tmp_path / "others", table=table, where=where)
    with pytest.raises(vp.InputError, match="unclear which"):
        vp.select(fields["B/03/0"], tmp_path / "x.zarr", table=table.path, where=where)


@pytest.mark.parametrize(
    ("where", "message"),
    [
        ("volum > 3", "volum.*the columns are label, voxels, volume"),
        ("voxels >", "SyntaxError"),
        ("voxels > @where", "'where' is not defined"),
        ("voxels = 3", "true or false"),
        ("voxels", "true or false"),
        (None, "must be a query"),
    ],
)
def test_a_bad_query_is_refused_before_the_table_is_made(tmp_path, where, message):
    with pytest.raises(vp.InputError, match=message):
        vp.select(LABELS, tmp_path / "x.zarr", table=vp.measure(LABELS, tmp_path / "t.csv"), where=where)
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_the_command_keeps_its_query_as_text(tmp_path):
    labels = made(vp.convert(LABELS, tmp_path / "cells.ome.zarr"))
    table = made(vp.measure(labels, tmp_path / "cells.csv"))
    out, where = tmp_path / "large.ome.zarr", "(voxels > 150) & ('<b>$x' != '')"
    done = volproc("select", labels.path, out, "--table", table.path, "--where", where, "--workers", 0)
    assert done.returncode == 0, done.stderr
    np.testing.assert_array_equal(vp.open(out).read(), LARGE)
    validate(out)
    assert volproc("resume", out).returncode == 0
    assert "Object sizes" in open(volproc("report", out).stdout.strip()).read()  # noqa: SIM115


def test_text_that_a_spreadsheet_would_run_stays_text_in_a_csv(tmp_path):
    names = ["+1", "'=quoted", "=1+1", "@sum", "plain"]
    images = vp.open_images(dict.fromkeys(names, np.ones((2, 2), np.uint8)))
    table = vp.measure(images, tmp_path / "cells.csv")
    run(table)
    assert pd.read_csv(table.path).image.tolist() == ["'+1", "''=quoted", "'=1+1", "'@sum", "plain"]
    assert table.read().image.tolist() == names

    selected = vp.select(images, tmp_path / "selected", table=table.path, where="image == '=1+1'")
    run(selected)
    assert [name for name in names if selected[name].read().any()] == ["=1+1"]


def test_a_csv_from_a_spreadsheet_may_have_cleared_rows_but_no_semicolons(tmp_path):
    table = tmp_path / "cells.csv"
    table.write_text("\ufefflabel, keep\r\n1,TRUE\r\n,\r\n2,FALSE\r\n3,TRUE\r\n")
    kept = made(vp.select(np.uint8([[1, 2, 3]]), tmp_path / "kept.zarr", table=table, where="keep"))
    assert kept.read().tolist() == [[1, 0, 3]]

    table.write_text("label;volume\n1;4\n")
    with pytest.raises(vp.InputError, match="semicolons"):
        vp.select(np.uint8([[1, 2, 3]]), tmp_path / "other.zarr", table=table, where="volume > 1")
