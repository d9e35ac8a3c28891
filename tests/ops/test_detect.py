import tempfile

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage
from skimage.feature import peak_local_max

import volproc as vp
from tests.properties import examples
from tests.runs import QUIET

SPOTS = ndimage.gaussian_filter(np.random.default_rng(0).random((14, 30, 33)), 1)


def peaks(image):
    points = peak_local_max(image, min_distance=2, threshold_abs=0.5, exclude_border=False)
    return pd.DataFrame(points, columns=list("zyx")).assign(value=image[tuple(points.T)])


def detected(folder, source, name="points.parquet", **options):
    vp.run(table := vp.detect(source, f"{folder}/{name}", **options), **QUIET)
    return table.read()


@examples(3)
@given(st.tuples(*[st.integers(9, 20)] * 3))
def test_blocks_find_the_spots_of_the_whole_volume(block):
    source = vp.open(SPOTS, voxel_size=(2, 0.5, 0.5), translation=(1, 2, 3), unit="um")
    with tempfile.TemporaryDirectory() as folder:
        found = detected(folder, source, fn=peaks, block=block, halo=2)
    expected = peaks(SPOTS).sort_values(list("zyx"), ignore_index=True)
    assert len(expected) > 30
    pd.testing.assert_frame_equal(found[["z", "y", "x", "value"]], expected)
    positions = found[["position_z", "position_y", "position_x"]]
    assert np.array_equal(positions, expected[list("zyx")].to_numpy() * (2, 0.5, 0.5) + (1, 2, 3))


@pytest.mark.slow
def test_workers_keep_the_points_in_either_ledger(tmp_path, db):
    table = vp.detect(SPOTS, tmp_path / "points.parquet", fn=peaks, block=12, halo=2)
    vp.run(table, workers=2, db=db, progress=False)
    assert sorted(table.read()["value"]) == sorted(peaks(SPOTS)["value"])


@pytest.mark.parametrize("name", ["points.parquet", "points.csv"])
def test_a_point_between_two_blocks_is_kept_once(tmp_path, name):
    def between_voxels(image, crop):
        x = np.arange(-1.5, 10) - crop[1].start
        return {
            "y": np.zeros(len(x), np.uint8),
            "x": x,
            "kind": [f"at {each}" for each in np.arange(-1.5, 10)],
        }

    table = vp.detect(np.zeros((1, 9)), tmp_path / name, fn=between_voxels, block=3, halo=2)
    findings = vp.run(table, **QUIET).findings[table.path]
    assert table.read()["x"].tolist() == np.arange(-0.5, 8).tolist()
    assert table.read()["kind"].tolist() == [f"at {each}" for each in np.arange(-0.5, 8)]
    assert findings[0] == "9 points" and "3 points beyond the border" in findings[1]


def bright(image):
    y, x = np.nonzero(image)
    return {"y": y, "x": x, "value": image[y, x]} if len(x) else None


def test_time_points_and_a_mask(tmp_path):
    source = vp.open(np.stack([np.eye(6), np.eye(6)[::-1]]), axes="tyx")
    found = detected(tmp_path, source, fn=bright, block=2, mask=np.indices((6, 6))[1] < 3)
    assert found[["t", "y", "x"]].to_numpy().tolist() == [
        [0, 0, 0],
        [0, 1, 1],
        [0, 2, 2],
        [1, 3, 2],
        [1, 4, 1],
        [1, 5, 0],
    ]


@pytest.mark.parametrize("nothing", [None, {}, pd.DataFrame(), {"y": [], "x": []}])
def test_no_points_give_an_empty_table(tmp_path, nothing):
    found = detected(tmp_path, np.zeros((4, 4)), fn=lambda image: nothing, block=2)
    assert found.empty and list(found) == ["y", "x", "position_y", "position_x"]


def test_a_plate_gives_one_table(tmp_path):
    plate = vp.open_images(
        {"B/03/0": np.eye(2, dtype="u1"), "B/04/0": np.zeros((2, 2)), "C/05/1": np.ones((1, 1), "u1")}
    )
    found = detected(tmp_path, plate, "points.csv", fn=bright)
    assert found[["well", "column", "x"]].to_numpy().tolist() == [
        ["B03", "03", 0],
        ["B03", "03", 1],
        ["C05", "05", 0],
    ]


@pytest.mark.parametrize(
    ("returned", "message"),
    [
        (np.zeros((1, 2)), "frame or a dict"),
        ({"x": [1]}, "'y' is missing"),
        ({"y": [1], "x": [1, 2]}, "different lengths"),
        ({"y": [np.nan], "x": [1]}, "finite"),
        ({"y": [1], "x": [1], "position_x": [1]}, "rename"),
        ({"y": [1], "x": [1], "box": [[1, 2]]}, "one number or text"),
    ],
)
def test_a_wrong_result_fails_its_block(tmp_path, returned, message):
    with pytest.raises(vp.RunFailed, match=message):
        detected(tmp_path, np.zeros((4, 4)), fn=lambda image: returned)
