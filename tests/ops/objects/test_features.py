import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from skimage.measure import marching_cubes, mesh_surface_area, perimeter, regionprops

import volproc as vp
from tests.runs import volproc
from tests.scaled import interrupted, made, noise, run
from volproc.algorithms import surfaces
from volproc.algorithms.segmentation.cells import cells

LABELS = cells((12, 25, 22), diameter=8, keep=0.7)
LABELS[0, 0, 0] = LABELS[-1, -1, -1] = 999  # in two pieces, and larger than any block


def area_of(mask, spacing):
    return mesh_surface_area(*marching_cubes(np.pad(mask, 1), 0.5, spacing=spacing)[:2])


def describe(mask, image):
    return {"count": mask.sum(), "top": image[mask].max(), "kind": "large" if mask.sum() > 99 else "small"}


@pytest.mark.parametrize(("labels", "spacing"), [(LABELS, (2.5, 0.5, 0.7)), (LABELS[6], (0.5, 0.5))])
def test_features_agree_with_scikit_image(tmp_path, labels, spacing):
    image = noise(labels.shape, "float32")
    features = ["shape", "median", "sum", describe]
    source = vp.open(labels, voxel_size=spacing)
    table = made(vp.measure(source, tmp_path / "t.csv", intensity=image, features=features, block=9)).read()
    regions = regionprops(labels, image, spacing=spacing)
    for row, region in zip(table.to_dict("records"), regions, strict=True):
        values = image[labels == region.label]
        expected = {
            "sum_intensity": values.sum(),
            "median_intensity": np.median(values),
            "equivalent_diameter": region.equivalent_diameter_area,
            "axis_major_length": region.axis_major_length,
            "axis_minor_length": region.axis_minor_length,
            **describe(region.image, region.image_intensity),
        }
        if labels.ndim == 3:
            expected["surface_area"] = area_of(region.image, spacing)
        else:
            expected["perimeter"] = region.perimeter
        assert row["kind"] == expected.pop("kind")
        assert {name: row[name] for name in expected} == pytest.approx(expected, rel=1e-5, abs=1e-5)


@given(st.integers(0, 999))
def test_the_surfaces_of_noise_agree_with_scikit_image(seed):
    labels = np.random.default_rng(seed).choice(4, (5, 9, 8), p=[0.2, 0.5, 0.2, 0.1])
    ids = np.arange(1, 4)
    areas = surfaces.surface_areas(np.pad(labels, 1), ids, (3.0, 1.0, 2.0))
    np.testing.assert_allclose(areas, [area_of(labels == each, (3, 1, 2)) for each in ids], rtol=1e-5)
    lengths = surfaces.perimeters(np.pad(labels[0], 2), ids, (1.0, 1.0))
    np.testing.assert_allclose(lengths, [perimeter(labels[0] == each) for each in ids])


def test_the_perimeter_of_oblong_pixels_is_physical(tmp_path):
    labels = vp.open(np.ones((5, 11), np.uint8), voxel_size=(3, 0.5))
    table = made(vp.measure(labels, tmp_path / "t.csv", features=["shape"], block=4)).read()
    assert table.perimeter[0] == pytest.approx(2 * (4 * 3 + 10 * 0.5))


def test_images_on_other_grids_count_as_if_the_coarser_were_enlarged(tmp_path):
    labels = LABELS[:, :24]
    fine = noise((2, 12, 47, 65))  # as under a level with odd edges
    coarse = noise((6, 12, 11), seed=1)
    intensity = {
        "fine": vp.open(fine, axes="czyx", voxel_size=(6, 3, 2), translation=(0, -1.5, -2), unit="um"),
        "coarse": vp.open(coarse, voxel_size=12_000, translation=3000, unit="nm"),
    }

    def top(mask, image):
        return {"top": image["fine"][1][mask].max()}

    source = vp.open(labels, voxel_size=6, unit="um")
    result = vp.measure(
        source, tmp_path / "t.pq", intensity=intensity, features=["sum", "median", top], block=7
    )
    enlarged = labels.repeat(2, 1).repeat(3, 2)[:, :47, :65]
    for row in made(result).read().itertuples():
        values = fine[1][enlarged == row.label]
        found = (row.sum_intensity_1_fine, row.median_intensity_1_fine, row.std_intensity_1_fine, row.top)
        assert found == pytest.approx((values.sum(), np.median(values), values.std(), values.max()))
        values = coarse.repeat(2, 0).repeat(2, 1).repeat(2, 2)[labels == row.label]
        found = (row.voxels, row.mean_intensity_coarse, row.min_intensity_coarse, row.median_intensity_coarse)
        assert found == pytest.approx((len(values), values.mean(), values.min(), np.median(values)))


def test_an_object_outside_the_image_has_no_intensity(tmp_path, caplog):
    labels = vp.open(np.array([[1, 1, 2, 2, 3]], np.uint8), voxel_size=1)
    image = vp.open(np.array([[10, 20, 30]], np.uint8), voxel_size=1)
    table = made(vp.measure(labels, tmp_path / "t.csv", intensity=image, features="median", block=1)).read()
    found = table[["mean_intensity", "max_intensity", "median_intensity"]]
    np.testing.assert_equal(found.to_numpy(), [[15, 20, 15], [30, 30, 30], [np.nan] * 3])
    assert "covers only a part" in caplog.text


@pytest.mark.parametrize("block", [2, None])
def test_the_parent_has_the_largest_overlap_and_the_lowest_id(tmp_path, block):
    labels = np.array([[1, 1, 1, 1, 1, 2, 2, 2, 2, 3]], np.uint8)
    parents = np.array([[0, 0, 0, 9, 2**63, 5, 2**64 - 1, 2**64 - 1, 0, 0]], np.uint64)
    table = made(vp.measure(labels, tmp_path / "t.csv", parents=parents, block=block)).read()
    assert table.parent.tolist() == [9, 2**64 - 1, 0]
    assert table.parent_fraction.tolist() == [0.2, 0.5, 0]


def test_rows_that_wait_on_the_disk_give_the_same_table(tmp_path, monkeypatch):
    labels = vp.open(np.random.default_rng(0).integers(0, 300, (2, 24, 24)), axes="tyx")
    options = {"intensity": noise((24, 24)), "parents": noise((24, 24)) // 99, "block": 12}
    whole = made(vp.measure(labels, tmp_path / "a.pq", features=["median", describe], **options)).read()
    monkeypatch.setattr("volproc.ops.measure.sorting._BATCH_ROWS", 128)
    parts = made(vp.measure(labels, tmp_path / "b.pq", features=["median", describe], **options)).read()
    pd.testing.assert_frame_equal(parts, whole)
    assert parts["count"].equals(parts.voxels)


def test_an_object_too_large_for_a_function_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr("volproc.ops.measure.whole_objects.MAX_OBJECT_BYTES", 20_000)
    with pytest.raises(vp.InputError, match=r"object 999 .* too large"):
        run(vp.measure(LABELS, tmp_path / "t.csv", features=[lambda mask, image: 1 / 0]))


def test_a_run_resumes_among_the_whole_objects(tmp_path):
    table = vp.measure(LABELS[6], tmp_path / "t.csv", intensity=LABELS[6], features=["median"], block=13)
    with interrupted(after=5):
        run(table)
    assert run(table).computed == 3
    assert (table.read().median_intensity == table.read().label).all()


@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=pytest.mark.slow)])
def test_a_collection_gets_features_and_columns_that_only_some_objects_have(tmp_path, workers):
    def rare(mask, image):
        return {"note": "tiny", "width": mask.shape[1]} if mask.sum() == 1 else {}

    images = vp.open_images({"a": np.array([[1, 1, 0, 2]], np.uint8), "b": np.array([[7, 7]], np.uint8)})
    result = vp.measure(
        images, tmp_path / "t.pq", intensity={"own": images}, features=["median", rare], block=2
    )
    table = made(result, workers=workers).read()
    assert table.median_intensity_own.tolist() == [1, 2, 7]
    assert table.note.tolist() == ["", "tiny", ""]
    np.testing.assert_equal(table.width.to_numpy(), [np.nan, 1, np.nan])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"features": ["volume"]}, "sum, median, shape"),
        ({"features": ["median"]}, "needs intensity"),
        ({"features": [lambda mask: {}]}, r"f\(mask, image\)"),
        ({"intensity": {1: LABELS}}, "keys of intensity"),
        ({"parents": LABELS[1:]}, "the parents"),
    ],
)
def test_bad_options_are_refused_at_the_call(tmp_path, options, message):
    with pytest.raises(vp.InputError, match=message):
        vp.measure(LABELS, tmp_path / "t.csv", **options)


def test_a_function_cannot_replace_a_column(tmp_path):
    with pytest.raises(vp.InputError, match="returns label"):
        run(vp.measure(LABELS[6], tmp_path / "t.csv", features=[lambda mask, image: {"label": 1}]))


@pytest.mark.slow
def test_the_command_measures_a_coarse_level_on_the_full_image(tmp_path):
    source = vp.open(LABELS[6, :24].repeat(2, 0).repeat(2, 1), voxel_size=1, labels=True)
    path = made(vp.pyramid(source, tmp_path / "cells.ome.zarr", factors=[2])).path
    flags = ["--level", 1, "--intensity", path, "--intensity-level", 0, "--parents", path, "--workers", 0]
    done = volproc("measure", path, tmp_path / "t.csv", "--features", "sum,shape", *flags)
    assert done.returncode == 0, done.stderr
    table = pd.read_csv(tmp_path / "t.csv")
    assert table.sum_intensity.equals(4 * table.voxels * table.label) and table.parent.equals(table.label)
