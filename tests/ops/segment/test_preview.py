import logging

import numpy as np
import pytest
from click.testing import CliRunner
from PIL import Image
from scipy import ndimage

import volproc as vp
from tests.networks import balls
from volproc.algorithms.labels import renumber
from volproc.algorithms.segmentation.cells import cells, render
from volproc.cli import main
from volproc.ops.segment.preview import sampling

TRUTH = cells((40, 48, 56), 12)


def true_labels(block, crop):
    return TRUTH[crop]


def test_a_preview_has_the_labels_that_a_run_gives_its_block(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    image = render(TRUTH) * np.linspace(0.5, 1, 56)  # a block alone would get another threshold
    options = {"model": vp.Threshold(), "block": (20, 24, 28)}
    seen = vp.preview(image, at=(25, 3, 30), **options)
    assert not list(tmp_path.iterdir())
    vp.run(labels := vp.segment(image, "cells.ome.zarr", **options), workers=0, progress=False)
    assert seen.crop == np.s_[20:40, 0:24, 28:56]
    assert np.array_equal(seen.labels > 0, labels[seen.crop] > 0)
    assert np.array_equal(seen.image, image[seen.crop])


def test_the_model_runs_once_and_boxes_are_in_voxels_of_the_volume():
    crops = []
    model = lambda block, crop: crops.append(crop) or TRUTH[crop]  # noqa: E731
    seen = vp.preview(TRUTH, model=model, block=16, halo=13, at=(16, 31, 55))
    assert crops == [np.s_[3:40, 3:45, 35:56]]
    assert np.array_equal(seen.labels, renumber(TRUTH[seen.crop])[0])
    placed = np.zeros_like(TRUTH)
    placed[seen.crop] = seen.labels
    assert seen.boxes() == ndimage.find_objects(placed)


def test_without_a_place_it_finds_the_block_with_signal():
    image = np.random.default_rng(0).integers(0, 20, (200, 300), np.uint8)
    image[130:140, 270:280] = 200
    seen = vp.preview(image, model=vp.Threshold(), block=32)
    assert seen.boxes() == [np.s_[130:140, 270:280]]


def test_a_coarse_level_leads_to_signal_that_the_sample_misses(tmp_path, monkeypatch):
    monkeypatch.setattr(sampling, "MAX_SAMPLE_BLOCKS", 4)
    image = np.zeros((256, 256), np.uint8)
    image[200:208, 36:44] = 200
    vp.run(stored := vp.pyramid(image, tmp_path / "raw.ome.zarr", factors=[4]), workers=0, progress=False)
    seen = vp.preview(stored.path, model=vp.Threshold(), block=16)
    assert seen.boxes() == [np.s_[200:208, 36:44]]
    assert "from 5 of 256 blocks" in str(seen)


def test_the_mask_chooses_the_block_clears_labels_and_shortens_the_estimate():
    mask = np.zeros(TRUTH.shape, bool)
    mask[20:30, 24:, :28] = True
    options = {"model": true_labels, "block": (20, 24, 28), "halo": 12}
    seen, whole = vp.preview(TRUTH, mask=mask, **options), vp.preview(TRUTH, **options)
    assert np.array_equal(seen.labels, renumber((TRUTH * mask)[20:, 24:, :28])[0])
    assert (seen.blocks, whole.blocks) == (1, 8)
    assert seen.total_seconds == pytest.approx(seen.seconds)
    assert whole.total_seconds == pytest.approx(8 * whole.seconds)
    with pytest.raises(vp.InputError, match="outside the mask"):
        vp.preview(TRUTH, mask=mask, at=(0, 0, 0), **options)
    with pytest.raises(vp.InputError, match="mask covers none"):
        vp.preview(TRUTH, mask=mask & False, **options)


def test_memory_is_measured():
    def greedy(block):
        return block + int(np.ones(2**25).sum() > 2**30)

    lean = vp.preview(TRUTH, model=true_labels, halo=12)
    assert vp.preview(TRUTH, model=greedy, halo=12).memory > lean.memory + 2**27


@pytest.mark.parametrize(("halo", "warns"), [(4, True), (12, False)])
def test_it_warns_of_objects_larger_than_the_halo(caplog, halo, warns):
    with caplog.at_level(logging.WARNING, "volproc"):
        seen = vp.preview(TRUTH, model=true_labels, block=24, halo=halo)
    assert ("larger than the halo" in caplog.text) == bool(seen.warnings) == warns


def test_components_may_be_larger_than_the_halo_and_an_empty_block_is_pointed_out():
    assert not vp.preview(TRUTH, model=vp.Threshold(0), block=24).warnings
    assert "no object" in vp.preview(0 * TRUTH, model=vp.Threshold(0), block=24).warnings[0]


def test_min_size_spares_an_object_that_runs_out_of_sight():
    image = np.zeros((32, 64), np.uint8)
    image[4:6, 4:6] = image[20, 30:] = 1
    seen = vp.preview(image, model=vp.Threshold(0), block=32, halo=3, min_size=10, at=(0, 0))
    assert seen.boxes() == [np.s_[20:21, 30:32]]


def test_a_place_can_name_a_time_point_and_channels_are_preprocessed(tmp_path):
    movie = np.zeros((2, 3, 20, 20), np.uint8)
    movie[1, 2, 5:9, 5:9] = 9
    source = vp.open(movie, axes="tcyx")
    options = {"model": vp.Threshold(0), "preprocess": [lambda block: block.max(axis=0)], "halo": 1}
    assert vp.preview(source, at=(0, 0), **options).boxes() == []
    assert vp.preview(source, at=(1, 0, 0), **options).boxes() == [np.s_[5:9, 5:9]]
    assert vp.preview(source, **options).time == 1
    vp.preview(source, model=lambda block: block[2], halo=5).save(tmp_path / "channels.png")
    assert np.ptp(np.asarray(Image.open(tmp_path / "channels.png")), axis=-1).any()


@pytest.mark.parametrize(
    ("at", "message"), [((0, 48, 0), "outside"), ((1, 2), "3 spatial axes"), ((0, 0, -1), "at least 0")]
)
def test_a_bad_place_is_refused(at, message):
    with pytest.raises(vp.InputError, match=message):
        vp.preview(TRUTH, model=vp.Threshold(0), at=at)


def test_an_unfinished_source_is_not_computed(tmp_path):
    with pytest.raises(vp.InputError, match="not been computed"):
        vp.preview(vp.convert(TRUTH, tmp_path / "raw.ome.zarr"), model=vp.Threshold(0))


def test_the_command_draws_a_ball_round_in_three_planes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("ball.npy", balls((16, 64, 64), [(8, 30, 36)], radius=20, squash=4))
    flags = ["--model", "threshold", "--voxel-size", "4,1,1"]
    done = CliRunner().invoke(main, ["preview", "ball.npy", *flags])
    assert "1 object in" in done.stdout and "whole run: 1 block" in done.stdout
    assert sorted(path.name for path in tmp_path.iterdir()) == ["ball.npy", "preview.png"]
    coloured = np.ptp(np.asarray(Image.open("preview.png")), axis=-1) > 0
    sides = [
        [part.stop - part.start for part in box] for box in ndimage.find_objects(ndimage.label(coloured)[0])
    ]
    assert len(sides) == 3
    assert np.max(sides) < 1.1 * np.min(sides)


@pytest.mark.parametrize(("picture", "message"), [("raw.png", "is an input"), ("out.zarr", "end in .png")])
def test_the_command_never_draws_over_data(tmp_path, monkeypatch, picture, message):
    monkeypatch.chdir(tmp_path)
    Image.fromarray(render(TRUTH)[0]).save("raw.png")
    done = CliRunner().invoke(main, ["preview", "raw.png", picture, "--model", "threshold"])
    assert (done.exit_code, message in done.stderr) == (2, True)
