"""What shares a threshold: all images, each image, or each time point."""

import shutil

import numpy as np
import pytest
from skimage.filters import threshold_otsu

import volproc as vp
from tests import networks
from tests.plates import labels_of, nuclei, write_tiffs
from tests.runs import QUIET, volproc
from volproc.engine.workfolder.clean import clean


def cells(folder, **options):
    return vp.segment(vp.open_images(folder / "raw"), folder / "cells", model=vp.Threshold(), **options)


def test_a_field_of_noise_has_no_objects_by_the_threshold_of_all(tmp_path):
    images = write_tiffs(tmp_path / "raw", {"a": 6, "noise": 0, "c": 9})
    report = vp.run(result := cells(tmp_path), **QUIET)
    threshold = threshold_otsu(np.stack(list(images.values())))
    assert report.findings[str(tmp_path / "cells")] == [
        "3 images",
        "15 objects",
        f"automatic threshold {threshold}",
    ]
    for name, image in images.items():
        assert np.array_equal(result[name].read(), labels_of(image, threshold))

    vp.run(result := cells(tmp_path, statistics="image"), on_change="redo", **QUIET)
    assert np.array_equal(result["noise"].read(), labels_of(images["noise"], threshold_otsu(images["noise"])))
    write_tiffs(tmp_path / "raw", {"d": 1})
    assert vp.run(cells(tmp_path, statistics="image"), **QUIET).computed == 5


@pytest.mark.parametrize("way", ["added", "mended"])
def test_another_image_would_change_the_statistics_unless_they_are_kept(tmp_path, way):
    write_tiffs(tmp_path / "raw", {"a": 6, "c": 9})

    def table():
        return vp.measure(cells(tmp_path), tmp_path / "cells.csv")

    if way == "mended":
        (tmp_path / "raw/b.tif").write_bytes(b"cut short")
        with pytest.raises(vp.RunFailed, match="1 image failed"):
            vp.run(table(), **QUIET)
    else:
        vp.run(table(), **QUIET)
    write_tiffs(tmp_path / "raw", {"b": 2})
    with pytest.raises(vp.StaleOutput, match=r'change the statistics that all images share.*"keep" goes on'):
        vp.run(table(), **QUIET)
    assert vp.run(table(), on_change="keep", **QUIET).computed == 5
    assert table().read().groupby("image").size().to_dict() == {"a": 6, "b": 2, "c": 9}
    assert vp.run(table(), **QUIET).computed == 0

    write_tiffs(tmp_path / "raw", {"d": 1})
    assert vp.run(table(), on_change="redo", **QUIET).computed == 2 + 4 * 5


def test_an_image_whose_blocks_fail_is_left_out_of_the_statistics(tmp_path):
    write_tiffs(tmp_path / "raw", {"a": 6, "b": 1})
    broken = tmp_path / "broken"

    def step(image):
        if broken.exists() and (image > 500).sum() == 16:
            raise OSError("a passing fault")
        return image

    broken.touch()
    with pytest.raises(vp.RunFailed, match="b: OSError: a passing fault"):
        vp.run(cells(tmp_path, preprocess=[step]), retries=0, **QUIET)
    assert vp.open(tmp_path / "cells/a.ome.zarr").read().max() == 6
    broken.unlink()
    report = vp.run(cells(tmp_path, preprocess=[step]), **QUIET)
    assert report.computed == 4
    assert "the shared statistics lack b" in report.findings[str(tmp_path / "cells")][-1]


def test_the_statistics_outlast_cleaning_and_the_work_folder(tmp_path):
    write_tiffs(tmp_path / "raw", {"a": 6, "b": 1})
    vp.run(cells(tmp_path), **QUIET)
    clean(tmp_path / "cells")
    assert vp.run(cells(tmp_path), **QUIET).computed == 0
    shutil.rmtree(tmp_path / "cells.volproc")
    assert cells(tmp_path)["a"].read().max() == 6
    assert [stage.name for stage in vp.run(cells(tmp_path), **QUIET).stages] == ["statistics"]


def bleaching():
    frames = [nuclei(12, seed=time, brightness=1000 * 0.62**time) for time in range(5)]
    return vp.open(np.stack(frames), axes="tyx")


def test_bleaching_gives_a_warning_and_each_time_point_can_have_its_own_threshold(tmp_path, caplog):
    pooled = vp.segment(bleaching(), tmp_path / "pooled.zarr", model=vp.Threshold())
    report = vp.run(pooled, **QUIET)
    assert not pooled[4].any()
    assert 'statistics="time"' in caplog.text and 'statistics="time"' in report.findings[pooled.path][-1]

    caplog.clear()
    each = vp.segment(bleaching(), tmp_path / "each.zarr", model=vp.Threshold(), statistics="time", block=16)
    vp.run(each, **QUIET)
    assert [len(np.unique(frame)) - 1 for frame in each.read()] == [12] * 5
    assert not caplog.text
    assert vp.preview(bleaching(), model=vp.Threshold(), statistics="time", at=(4, 0, 0)).labels.max() == 12


def test_a_steady_time_lapse_gives_no_warning(tmp_path, caplog):
    frames = np.stack([nuclei(3 + 4 * time, seed=time) for time in range(4)])
    vp.run(vp.segment(vp.open(frames, axes="tyx"), tmp_path / "cells.zarr", model=vp.Threshold()), **QUIET)
    assert not caplog.text


@pytest.mark.slow
def test_an_audit_finds_the_thresholds_of_the_time_points_again(tmp_path):
    vp.run(vp.convert(bleaching(), tmp_path / "raw.zarr"), **QUIET)
    flags = ["--model=threshold", "--statistics=time", "--block=12", "--workers=0"]
    assert volproc("segment", "raw.zarr", "cells.zarr", *flags, cwd=tmp_path).returncode == 0
    clean(tmp_path / "cells.zarr")
    assert volproc("audit", tmp_path / "cells.zarr").stdout.startswith("0 wrong")


@pytest.mark.slow
@pytest.mark.cellpose
@pytest.mark.parametrize("separate", [False, True])
def test_cellpose_is_loaded_once_for_all_images(tmp_path, random_weights, monkeypatch, separate):
    built = []
    build = networks.network_class().__init__
    monkeypatch.setattr(networks.network_class(), "__init__", lambda *a, **k: built.append(build(*a, **k)))
    images = vp.open_images({name: nuclei(3, (32, 32)) for name in "abc"})

    def segment(source, name):
        return vp.segment(source, tmp_path / name, model=vp.Cellpose(random_weights, diameter=30, gpu=False))

    vp.run(segment(images["a"], "alone.zarr"), **QUIET)
    for_one_image = len(built)
    results = (
        [segment(volume, f"{name}.zarr") for name, volume in images.items()]
        if separate
        else segment(images, "all")
    )
    assert vp.run(results, **QUIET).complete
    assert len(built) == 2 * for_one_image > 0
