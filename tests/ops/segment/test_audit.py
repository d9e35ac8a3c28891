import json
import shutil

import numpy as np
import pytest
import zarr
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st

import volproc as vp
from volproc.algorithms.segmentation.auditing import Zones, verdicts
from volproc.algorithms.segmentation.cells import cells, render
from volproc.algorithms.segmentation.seams import seam_score
from volproc.cli import main

PLANE, VOLUME = cells((160, 192), 16), cells((48, 48, 72), 12)


def by_size(labels):
    """Takes for debris a cell of which it sees too little."""
    return np.where(np.bincount(labels.ravel())[labels] >= 150, labels, 0)


def segmented(source, folder, **options):
    labels = vp.segment(source, folder / "cells.zarr", storage=vp.Storage(format="zarr"), **options)
    vp.run(labels, workers=0, progress=False)
    return labels


def audit(labels, *flags):
    return CliRunner().invoke(main, ["audit", labels.path, *map(str, flags)], catch_exceptions=False)


def audited(labels, windows=1000):
    return json.loads(audit(labels, "--json", "--windows", windows).stdout)


@pytest.mark.parametrize(
    ("truth", "block"), [(PLANE, (32, 48)), (VOLUME, (24, 24, 24)), (VOLUME, (48, 48, 24))]
)
def test_a_good_run_has_no_errors_and_each_cut_object_counts_once(tmp_path, truth, block):
    labels = segmented(truth, tmp_path, model=lambda block: block, block=block, halo=16)
    result = audited(labels)
    assert (result["wrong"], result["per_thousand"], result["too_large"]) == (0, 0, 0)
    assert result["cut"] == seam_score(truth, truth, block).cut
    assert result == json.loads((tmp_path / "cells.zarr.volproc" / "audit.json").read_text())


def test_it_finds_the_errors_of_too_small_a_halo(tmp_path):
    labels = segmented(PLANE, tmp_path, model=by_size, block=32, halo=2)
    truth = seam_score(by_size(PLANE), labels.read(), (32, 32))
    result = audited(labels)
    assert truth.wrong > 10
    assert (result["wrong"], result["cut"]) == (truth.wrong, truth.cut)
    assert "try --halo" in audit(labels).stdout
    assert audited(segmented(PLANE, tmp_path / "good", model=by_size, block=32, halo=18))["wrong"] == 0


def test_each_kind_of_error_is_named_with_a_voxel_of_it(tmp_path):
    movie = np.zeros((2, 64, 128), np.uint8)
    boxes = {
        "split": np.s_[1, 28:36, 10:18],
        "merged": np.s_[1, 28:34, 40:46],
        "lost": np.s_[1, 28:36, 70:78],
    }
    for box in [*boxes.values(), np.s_[1, 28:36, 47:55]]:
        movie[box] = 1
    labels = segmented(vp.open(movie, axes="tyx"), tmp_path, model=vp.Threshold(0), block=32)
    stored = zarr.open_array(labels.path)
    boxes["invented"] = np.s_[1, 30:34, 94:98]
    stored[1, 32:36, 10:18], stored[boxes["merged"]] = 90, stored[1, 30, 50]
    stored[boxes["lost"]], stored[boxes["invented"]] = 0, 91
    errors = audited(labels)["errors"]
    assert sorted(error["kind"] for error in errors) == sorted(boxes)
    for error in errors:
        inside = np.zeros(movie.shape, bool)
        inside[boxes[error["kind"]]] = True
        assert inside[(error["time"], *error["at"])]
        assert stored[(error["time"], *error["at"])] == error["label"]
    assert "invented at 1,30,94, label 91" in audit(labels).stdout


def test_threshold_mask_and_min_size_are_the_runs_even_after_cleaning(tmp_path):
    image = render(PLANE) * np.linspace(0.4, 1, 192)
    mask = np.random.default_rng(0).random((5, 7)) < 0.8
    labels = segmented(image, tmp_path, model=vp.Threshold(), block=32, mask=mask, min_size=30)
    before = audited(labels)
    assert (before["wrong"], before["cut"] > 10) == (0, True)
    assert CliRunner().invoke(main, ["clean", labels.path]).exit_code == 0
    assert audited(labels) == before


def test_few_windows_find_the_few_objects_of_a_sparse_volume(tmp_path):
    image = np.zeros((1024, 1024), np.uint8)
    image[250:260, 700:710] = image[765:770, 510:515] = 1
    result = audited(segmented(image, tmp_path, model=vp.Threshold(0), block=256), windows=2)
    assert (result["cut"], len(result["windows"])) == (2, 2)


def test_objects_too_large_to_judge_are_not_passed_off_as_right(tmp_path):
    labels = segmented(np.ones((8, 400), np.uint8), tmp_path, model=vp.Threshold(0), block=100)
    printed = audit(labels).stdout
    assert all(words in printed for words in ("nothing was measured", "too large"))


def test_what_cannot_be_audited_is_refused(tmp_path):
    def refusal(labels, *flags):
        done = audit(labels, *flags)
        assert done.exit_code == 2
        return done.stderr

    vp.run(copy := vp.convert(PLANE, tmp_path / "raw.ome.zarr"), workers=0, progress=False)
    assert "only a segmentation" in refusal(copy)
    assert "no seams" in refusal(segmented(PLANE, tmp_path / "one", model=vp.Threshold(0)))
    np.save(tmp_path / "raw.npy", PLANE)
    labels = segmented(tmp_path / "raw.npy", tmp_path, model=vp.Threshold(0), block=64)
    assert "windows must be" in refusal(labels, "--windows", 0)
    np.save(tmp_path / "raw.npy", PLANE[::-1])
    assert "would now differ: source" in refusal(labels)
    shutil.rmtree(tmp_path / "cells.zarr.volproc")
    assert "is gone" in refusal(labels)


@given(st.integers(0, 10**6))
def test_verdicts_count_what_the_seam_score_counts(seed):
    fresh, stored = np.random.default_rng(seed).integers(0, 6, (2, 5, 4))
    score = seam_score(fresh, stored, (5, 4))
    kinds, _, _ = verdicts(fresh, stored)
    assert (np.sum(kinds == 0), np.sum(kinds == 3)) == (score.split, score.invented)
    assert (kinds >= 0).any() == (score.wrong > 0)


@given(st.integers(1, 60), st.integers(1, 20), st.integers(0, 10), st.integers(0, 280))
def test_an_object_of_the_usual_size_has_its_margin_in_its_window(block, size, margin, begin):
    zones = Zones([300], [block], [size])
    (low,), (high,) = zones.window(zones.of(np.array([[[begin], [begin + size]]]))[0], [margin])
    assert low <= max(begin - margin, 0) and high >= min(begin + size + margin, 300)
