import csv

import numpy as np
import pandas as pd
import pytest
import tifffile
import zarr
from skimage.measure import regionprops

import volproc as vp
from tests.scaled import interrupted, made, noise, ome_image, run
from volproc.algorithms.segmentation.cells import cells
from volproc.ops.measure.table import write_table

LABELS = cells((20, 37, 30), diameter=9, keep=0.7)


def assert_like_regionprops(table, labels, image, spacing, origin):
    axes, regions = "zyx"[-labels.ndim :], regionprops(labels, image.astype(float), spacing=spacing)
    assert table["label"].tolist() == [region.label for region in regions]
    for row, region in zip(table.to_dict("records"), regions, strict=True):
        start, stop = np.reshape(region.bbox, (2, -1))
        expected = {"label": region.label, "voxels": region.num_pixels, "volume": region.area}
        for name, values in [("centroid", np.add(region.centroid, origin)), ("start", start), ("stop", stop)]:
            expected |= {f"{name}_{axis}": value for axis, value in zip(axes, values, strict=True)}
        expected["touches_border"] = bool((start == 0).any() or (stop == labels.shape).any())
        expected |= {
            f"{name}_intensity": region[f"intensity_{name}"] for name in ("mean", "min", "max", "std")
        }
        assert row == pytest.approx(expected)


@pytest.mark.parametrize(("name", "labels"), [("cells.parquet", LABELS), ("cells.csv", LABELS[10])])
def test_the_table_agrees_with_regionprops(tmp_path, name, labels):
    image, spacing = noise(labels.shape), (25, 9.8, 9.8)[-labels.ndim :]
    source = vp.open(labels, voxel_size=spacing, translation=100)
    table = made(vp.measure(source, tmp_path / name, intensity=image, block=13)).read()
    assert_like_regionprops(table, labels, image, spacing, 100)


def test_the_block_shows_at_most_in_the_last_digits_of_a_deviation(tmp_path):
    whole, parts = (
        made(vp.measure(LABELS, tmp_path / name, intensity=noise(LABELS.shape), block=block)).read()
        for name, block in [("whole.parquet", None), ("parts.parquet", (7, 37, 11))]
    )
    np.testing.assert_allclose(parts.pop("std_intensity"), whole.pop("std_intensity"), rtol=1e-12)
    pd.testing.assert_frame_equal(parts, whole, check_exact=True)


@pytest.mark.parametrize(
    ("block", "message"), [(0, "at least 1"), (2.5, "whole"), ((8, 8), "3 spatial axes")]
)
def test_a_bad_block_is_refused_at_the_call(tmp_path, block, message):
    with pytest.raises(vp.InputError, match=message):
        vp.measure(LABELS, tmp_path / "cells.csv", block=block)


@pytest.mark.slow
def test_real_nuclei_agree_with_regionprops(tmp_path, data):
    paths = [data / f"volumes/idr0062_nuclei_{name}.tif" for name in ("labels", "lamin_dapi")]
    labels, image = vp.open(paths[0], axes="zyx"), vp.open(paths[1], axes="czyx", channel=1)
    table = made(vp.measure(labels, tmp_path / "nuclei.parquet", intensity=image)).read()
    assert len(table) == 61
    assert_like_regionprops(table, tifffile.imread(paths[0]), tifffile.imread(paths[1])[1], (1, 1, 1), 0)


@pytest.mark.parametrize("name", ["ids.parquet", "ids.csv"])
def test_sparse_64_bit_ids_are_exact(tmp_path, db, name):
    ids = [7, 2**60 + 1001, 2**63, 2**64 - 2, 2**64 - 1]
    table = made(vp.measure(np.array([[0, *ids]] * 3, np.uint64), tmp_path / name), db=db).read()
    assert (table["label"].tolist(), table["voxels"].tolist()) == (ids, [3] * 5)


def test_time_points_and_channels_get_rows_and_columns_of_their_own(tmp_path):
    labels, image = np.array([[[1, 1]], [[1, 0]]], np.uint8), noise((2, 2, 1, 2))
    result = vp.measure(
        vp.open(labels, axes="tyx"), tmp_path / "t.csv", intensity=vp.open(image, axes="tcyx")
    )
    table = made(result).read()
    assert table[["t", "label", "voxels"]].values.tolist() == [[0, 1, 2], [1, 1, 1]]
    assert table["mean_intensity_1"].tolist() == [image[0, 1].mean(), image[1, 1, 0, 0]]


def test_channel_names_stay_in_their_cell(tmp_path):
    path = ome_image(tmp_path / "image.zarr", [noise((2, 4, 4))], [[1, 1, 1]], axes="cyx")
    zarr.open_group(path).attrs["omero"] = {"channels": [{"label": "DAPI"}, {"label": 'x",=1+1\n'}]}
    run(vp.measure(np.ones((4, 4), "uint8"), tmp_path / "t.csv", intensity=path))
    with open(tmp_path / "t.csv", newline="") as file:
        header, row = csv.reader(file)
    assert header[-5::4] == ["std_intensity_DAPI", "std_intensity_x__=1+1_"]
    assert len(header) == len(row)


@pytest.mark.parametrize("name", ["none.parquet", "none.csv"])
def test_an_empty_volume_gives_the_columns_and_no_rows(tmp_path, name):
    table = made(vp.measure(np.zeros((3, 3), "uint8"), tmp_path / name, intensity=noise((3, 3)))).read()
    assert table.shape == (0, 14)


@pytest.mark.slow
def test_a_block_of_very_many_objects_fits_the_ledger(tmp_path, db):
    labels = np.arange(1, 2**18 + 1, dtype=np.uint32).reshape(64, 64, 64)
    table = made(vp.measure(labels, tmp_path / "many.parquet", intensity=labels), db=db).read()
    np.testing.assert_array_equal(table["mean_intensity"], labels.ravel())


def test_an_interrupted_table_cannot_be_read_and_resumes(tmp_path):
    table = vp.measure(LABELS, tmp_path / "cells.csv", block=13)
    with interrupted(after=5):
        run(table)
    with pytest.raises(vp.InputError, match="unfinished"):
        table.read()
    assert not (tmp_path / "cells.csv").exists()
    with pytest.raises(vp.StaleOutput, match="block"):
        run(vp.measure(LABELS, table.path, block=10))
    assert run(table).computed == 2 * 3 * 3 - 5
    assert table.read()["voxels"].sum() == np.count_nonzero(LABELS)


@pytest.mark.slow
def test_workers_measure_labels_as_they_are_made(tmp_path):
    labels = vp.map_blocks(LABELS, tmp_path / "odd.zarr", fn=lambda block: block * (block % 2), block=16)
    table = made(vp.measure(labels, tmp_path / "odd.parquet"), workers=2).read()
    ids, counts = np.unique(LABELS[LABELS % 2 == 1], return_counts=True)
    assert (table["label"].tolist(), table["voxels"].tolist()) == (ids.tolist(), counts.tolist())


def test_a_file_of_the_user_is_replaced_only_when_asked(tmp_path):
    (path := tmp_path / "cells.csv").write_text("mine")
    with pytest.raises(vp.InputError, match="overwrite"):
        run(vp.measure(LABELS, path))
    assert path.read_text() == "mine"
    assert len(made(vp.measure(LABELS, path), overwrite=True).read()) == len(np.unique(LABELS)) - 1


def test_a_file_of_the_user_at_the_path_of_an_unfinished_table_is_kept(tmp_path):
    table = vp.measure(LABELS[0], path := tmp_path / "cells.csv", block=13)
    with interrupted(after=5):
        run(table)
    path.write_text("mine")
    with pytest.raises(vp.InputError, match="overwrite"):
        run(table)
    assert path.rename(tmp_path / "mine.csv").read_text() == "mine"
    assert run(table).computed == 3 * 3 - 5


def test_a_file_that_the_user_saves_during_the_run_is_kept(tmp_path, monkeypatch):
    path = tmp_path / "cells.csv"

    def save_then_write(*arguments):
        path.write_text("mine")
        write_table(*arguments)

    monkeypatch.setattr("volproc.ops.measure.operation.write_table", save_then_write)
    with pytest.raises(vp.VolprocError, match="move it away"):
        run(vp.measure(LABELS, path))
    assert path.read_text() == "mine"


def test_a_run_that_stops_just_after_writing_the_table_knows_it_as_its_own(tmp_path, monkeypatch):
    table = vp.measure(LABELS, tmp_path / "cells.csv")

    def stopping(*arguments):
        write_table(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("volproc.ops.measure.operation.write_table", stopping)
        run(table)
    assert run(table).computed == 0 and len(table.read())


@pytest.mark.parametrize(
    ("labels", "name", "intensity", "message"),
    [
        (LABELS, "t.xlsx", None, "parquet or a .csv"),
        (LABELS / 7, "t.csv", None, "not an object id"),
        (np.stack([LABELS] * 2), "t.csv", None, "channel="),
        (LABELS, "t.csv", LABELS[1:], "vp.resample"),
        (
            vp.open(LABELS, voxel_size=2),
            "t.csv",
            vp.open(LABELS, voxel_size=3, translation=99),
            "not overlap",
        ),
    ],
)
def test_bad_input_is_refused_before_any_work(tmp_path, labels, name, intensity, message):
    with pytest.raises(vp.InputError, match=message):
        run(vp.measure(labels, tmp_path / name, intensity=intensity))
    assert not list(tmp_path.iterdir())


def test_an_axis_of_length_one_has_no_border(tmp_path):
    labels = np.zeros((1, 32, 32), np.uint8)
    labels[0, 10:20, 10:20] = 1
    labels[0, 28:, 5:9] = 2
    table = vp.measure(vp.open(labels, axes="zyx"), tmp_path / "plane.csv")
    vp.run(table, workers=0, progress=False)
    assert table.read().touches_border.tolist() == [False, True]
