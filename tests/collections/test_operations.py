"""Each operation on a collection gives what it gives on each image alone."""

import numpy as np
import pytest
import zarr
from ome_zarr_models import open_ome_zarr, v04, v05
from skimage.measure import regionprops_table

import volproc as vp
from tests.plates import FIELDS, THRESHOLD, labels_of, nuclei, small_plate, write_tiffs
from tests.runs import QUIET

MODEL = vp.Threshold(THRESHOLD)


@pytest.mark.parametrize(("format", "model"), [(None, v05.HCS), ("ome-zarr-0.4", v04.HCS)])
def test_a_plate_becomes_a_valid_plate_and_one_table(tmp_path, format, model):
    images = small_plate(tmp_path / "plate.ome.zarr")
    plate = vp.open_images(tmp_path / "plate.ome.zarr")
    dapi = vp.open_images(plate, channel="DAPI")
    cells = vp.segment(dapi, tmp_path / "cells.ome.zarr", model=MODEL, storage=vp.Storage(format))
    table = vp.measure(cells, tmp_path / "cells.csv", intensity=plate)
    report = vp.run(table, **QUIET)

    stored = open_ome_zarr(zarr.open_group(tmp_path / "cells.ome.zarr", mode="r"))
    assert isinstance(stored, model)
    assert len(list(stored.well_groups)) == 3
    assert list(vp.open_images(tmp_path / "cells.ome.zarr")) == FIELDS
    for name, image in images.items():
        assert np.array_equal(cells[name].read(), labels_of(image[0]))
    rows = table.read()
    assert list(rows.columns[:6]) == ["image", "well", "row", "column", "field", "label"]
    assert rows.iloc[-1, :5].tolist() == ["C/03/0", "C03", "C", "03", "0"]
    for name, image in images.items():
        expected = regionprops_table(labels_of(image[0]), image[0], ["intensity_mean"])["intensity_mean"]
        assert np.allclose(rows[rows["image"] == name]["mean_intensity_DAPI"], expected)
    assert report.findings[str(tmp_path / "cells.ome.zarr")] == ["4 images", "10 objects"]
    assert [stage.name for stage in report.stages] == [
        "predict",
        "faces",
        "agglomerate",
        "relabel",
        "measure",
    ]
    assert sorted(file.parent.name for file in tmp_path.rglob("ledger.sqlite")) == [
        "cells.csv.volproc",
        "cells.ome.zarr.volproc",
    ]
    assert vp.run(table, **QUIET).computed == 0


def test_labels_go_into_the_fields_of_the_plate_with_their_levels(tmp_path):
    images = small_plate(tmp_path / "plate.ome.zarr", levels=2)
    dapi = vp.open_images(tmp_path / "plate.ome.zarr", channel="DAPI")
    vp.run(vp.segment(dapi, "{path}/labels/nuclei", model=MODEL), **QUIET)
    for name, image in images.items():
        field = v04.Image.from_zarr(zarr.open_group(tmp_path / "plate.ome.zarr" / name, mode="r"))
        assert field.labels.attributes.labels == ["nuclei"]
        path = tmp_path / "plate.ome.zarr" / name / "labels/nuclei"
        assert np.array_equal(vp.open(path).read(), labels_of(image[0]))
        assert vp.open(path, level=1).shape == image[0, ::2, ::2].shape
    assert len(list(tmp_path.rglob("ledger.sqlite"))) == 1
    assert vp.run(vp.segment(dapi, "{path}/labels/nuclei", model=MODEL), **QUIET).computed == 0

    table = vp.measure(vp.open_images(tmp_path / "plate.ome.zarr/*/*/*/labels/nuclei"), tmp_path / "t.csv")
    vp.run(table, **QUIET)
    assert table.read().groupby("image").size().to_dict() == dict(zip(FIELDS, [1, 2, 3, 4], strict=True))


@pytest.mark.parametrize("out", ["{path}.labels.zarr", "raw"])
def test_outputs_beside_their_images_are_no_images_of_the_next_run(tmp_path, monkeypatch, out):
    write_tiffs(tmp_path / "raw", {"a": 1, "b": 2})
    monkeypatch.chdir(tmp_path)
    vp.run(vp.segment(vp.open_images("raw"), out, model=MODEL), **QUIET)
    assert vp.run(vp.segment(vp.open_images("raw"), out, model=MODEL), **QUIET).computed == 0


def test_each_operation_takes_a_collection(tmp_path):
    images = write_tiffs(tmp_path / "raw", {"a": 1, "b": 5})
    raw = vp.open_images(tmp_path / "raw")
    copies = vp.convert(raw, tmp_path / "copies")
    halves = vp.resample(copies, tmp_path / "half/{name}.zarr", shape=(16, 24), method="mean")
    back = vp.resample(halves, tmp_path / "back", like=raw, method="nearest")
    sums = vp.map_blocks(
        raw, tmp_path / "sums", fn=lambda x, crop, other: x + other[crop], kwargs={"other": copies}
    )
    levels = vp.pyramid(copies, factors=[2])
    vp.run(back, sums, levels, vp.pyramid(raw, tmp_path / "pyramids", factors=[2]), **QUIET)
    for name, image in images.items():
        means = image.reshape(16, 2, 24, 2).mean((1, 3))
        assert np.array_equal(vp.open(tmp_path / f"copies/{name}.ome.zarr").read(), image)
        assert np.array_equal(sums[name].read(), 2 * image)
        assert np.allclose(back[name].read(), means.repeat(2, 0).repeat(2, 1), atol=0.5)
        for folder in ("copies", "pyramids"):
            assert np.allclose(
                vp.open(tmp_path / f"{folder}/{name}.ome.zarr", level=1).read(), means, atol=0.5
            )
    assert list(vp.open_images(tmp_path / "copies")) == ["a", "b"]


def test_other_volumes_are_matched_by_name_or_serve_for_all(tmp_path):
    images = {"a": nuclei(6), "b": nuclei(6)}
    left, right = np.zeros((2, 32, 48), np.uint8)
    left[:, :16] = right[:, 24:] = 1
    masks = vp.open_images({"b": right, "unused": right, "a": left})
    matched = vp.segment(vp.open_images(images), tmp_path / "matched", model=MODEL, mask=masks)
    for_all = vp.segment(vp.open_images(images), tmp_path / "for_all", model=MODEL, mask=left)
    vp.run(matched, for_all, **QUIET)
    assert [volume.read().max() for volume in (*matched.values(), *for_all.values())] == [2, 3, 2, 2]
    with pytest.raises(vp.InputError, match="matched by name, but the collection lacks b"):
        vp.segment(vp.open_images(images), tmp_path / "x", model=MODEL, mask=vp.open_images({"a": left}))


def test_images_with_other_axes_share_a_table(tmp_path):
    labels = {
        "flat": labels_of(nuclei(2)),
        "deep": labels_of(nuclei(1, (3, 32, 48))),
        "empty": np.zeros((4, 4), "u1"),
    }
    table = vp.measure(vp.open_images(labels), tmp_path / "objects.parquet")
    vp.run(table, **QUIET)
    rows = table.read()
    assert rows["image"].tolist() == ["flat", "flat", "deep"]
    assert rows["centroid_z"].isna().tolist() == [True, True, False]


def test_an_output_that_would_harm_other_data_is_refused(tmp_path):
    small_plate(tmp_path / "plate.ome.zarr")
    small_plate(tmp_path / "other.ome.zarr")
    before = sorted(tmp_path.rglob("*"))
    with pytest.raises(vp.InputError, match="is an input"):
        vp.convert(tmp_path / "plate.ome.zarr", tmp_path / "plate.ome.zarr")
    with pytest.raises(vp.InputError, match="no plate that volproc wrote"):
        vp.run(vp.convert(tmp_path / "plate.ome.zarr", tmp_path / "other.ome.zarr"), overwrite=True, **QUIET)
    with pytest.raises(vp.InputError, match="block"):
        vp.convert(tmp_path / "plate.ome.zarr", tmp_path / "new.ome.zarr", block=(1, 2, 3, 4))
    assert sorted(tmp_path.rglob("*")) == before
