"""Segmentations on workers, resumed, changed and refused."""

import numpy as np
import pytest

import volproc as vp
from tests.segmented import in_raster_order, segmented
from volproc.algorithms.segmentation.cells import cells, render

TRUTH = cells((36, 48), 10)
QUIET = {"workers": 0, "progress": False}


class Counted:
    """The true labels as a model, which notes its calls and can be told to fail."""

    def __init__(self, fails_after=None):
        self.calls, self.fails_after = 0, fails_after

    def __call__(self, image):
        if self.calls == self.fails_after:
            raise KeyboardInterrupt
        self.calls += 1
        return image

    def segment(self, folder, **options):
        return vp.segment(TRUTH, folder / "cells.zarr", model=self, block=12, halo=8, version=1, **options)


@pytest.mark.slow
def test_workers_give_the_ids_of_the_whole_volume(tmp_path, db):
    image, model = render(cells((24, 40, 40), 12)), vp.Watershed(12)
    result = vp.segment(image, tmp_path / "cells.ome.zarr", model=model, block=(12, 20, 14))
    vp.run(result, workers=2, db=db, progress=False)
    np.testing.assert_array_equal(result.read(), model(image))


def test_a_resumed_run_gives_the_model_only_the_unfinished_blocks(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        vp.run(Counted(fails_after=5).segment(tmp_path), **QUIET)
    vp.run(result := (model := Counted()).segment(tmp_path), **QUIET)
    assert model.calls == 12 - 5
    np.testing.assert_array_equal(result.read(), in_raster_order(TRUTH))


@pytest.mark.parametrize("change", [{"min_size": 60}, {"min_iou": 1}, {"merge": "any"}], ids=str)
def test_merging_again_does_not_run_the_model(tmp_path, change):
    vp.run(Counted().segment(tmp_path), **QUIET)
    result = (model := Counted()).segment(tmp_path, **change)
    with pytest.raises(vp.StaleOutput, match=next(iter(change))):
        vp.run(result, **QUIET)
    vp.run(result, on_change="redo", **QUIET)
    assert model.calls == 0
    fresh = segmented(TRUTH, model=np.copy, block=12, halo=8, **change)
    np.testing.assert_array_equal(result.read(), fresh)
    assert len(result.boxes()) == fresh.max()


def test_objects_that_a_new_min_size_drops_leave_no_voxels_behind(tmp_path):
    vp.run(Counted().segment(tmp_path), **QUIET)
    vp.run(result := Counted().segment(tmp_path, min_size=10**6), on_change="redo", **QUIET)
    assert not result.read().any()


def test_a_wider_mask_is_refused_by_name(tmp_path):
    vp.run(Counted().segment(tmp_path, mask=np.array([[True, False]])), **QUIET)
    with pytest.raises(vp.StaleOutput, match="mask"):
        vp.run(Counted().segment(tmp_path, mask=np.array([[True, True]])), **QUIET)


@pytest.mark.parametrize("damage", [lambda path: path.unlink(), lambda path: path.write_bytes(b"x")])
def test_lost_fragments_fail_the_run_and_never_pass_for_background(tmp_path, damage):
    vp.run(Counted().segment(tmp_path), **QUIET)
    damage(next(tmp_path.glob("cells.zarr.volproc/**/fragments/0/5")))
    with pytest.raises(vp.RunFailed, match="missing or damaged"):
        vp.run(Counted().segment(tmp_path, min_size=2), on_change="redo", **QUIET)


def test_only_the_model_asks_for_gpu_workers(tmp_path):
    lines = str(vp.plan(Counted().segment(tmp_path, needs="gpu"))).splitlines()
    assert ["predict" in line for line in lines if "gpu" in line.split()] == [True]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": np.copy}, "needs halo="),
        ({"model": "cellpose"}, "model must be"),
        ({"model": vp.Threshold}, "call it"),
        ({"model": vp.Threshold(connectivity=3)}, "needs a z axis"),
        ({"halo": 0}, "at least 1"),
        ({"block": (4, 4, 4)}, "2 spatial axes"),
        ({"merge": "all"}, "best, any"),
        ({"min_iou": 25}, "from 0 to 1"),
        ({"min_size": -1}, "min_size"),
        ({"needs": "tpu"}, "cpu, gpu"),
        ({"preprocess": np.sqrt}, "must be a list"),
        ({"preprocess": [(lambda image: image, {"sigma": 1})]}, "sigma"),
        ({"mask": np.ones((2, 2, 2), bool)}, "spatial axes"),
        ({"source": vp.open(np.zeros((2, 4, 4)), axes="cyx")}, "pick one with channel="),
    ],
)
def test_bad_options_are_refused_before_any_work(tmp_path, options, message):
    with pytest.raises(vp.InputError, match=message):
        vp.segment(**{"source": TRUTH, "out": tmp_path / "cells.zarr", "model": vp.Threshold(), **options})
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda image: image / 2, "must return integer labels"),
        (lambda image: image > 0, "vp.Threshold"),
        (lambda image: image[1:], "halo included"),
        (lambda image: (image, 3), "one array"),
        (lambda image: image.astype(int) - 1, "the label -1"),
    ],
)
def test_what_is_not_labels_fails_the_block_with_the_reason(model, message):
    with pytest.raises(vp.RunFailed, match=message):
        segmented(TRUTH, model=model, halo=1)
