"""Blocks do not show in a segmentation, whatever their faces cut."""

import numpy as np
import pytest
from hypothesis import given
from scipy import ndimage
from skimage import feature, segmentation

import volproc as vp
from tests.properties import examples
from tests.segmented import ball, blocky, grids, in_raster_order, known, segmented
from volproc.algorithms.segmentation.cells import cells, render
from volproc.algorithms.segmentation.seams import seam_score


def components(image):
    return ndimage.label(image)[0]


MODELS = {
    "threshold": {"model": vp.Threshold(0)},
    "watershed": {"model": vp.Watershed(16)},
    "function": {"model": components, "halo": 4},
}


@examples(10)
@given(grids())
def test_true_labels_come_out_as_they_are(grid):
    shape, block, rng = grid
    truth = cells(shape, rng.uniform(5, 20), rng.choice([0.7, 1]), rng.integers(1000))
    found = segmented(truth, model=known(truth), block=block, halo=rng.integers(1, 14, len(shape)))
    np.testing.assert_array_equal(found, in_raster_order(truth))


@examples(10)
@given(grids())
def test_threshold_gives_the_components_of_the_whole_volume(grid):
    shape, block, rng = grid
    connectivity = rng.integers(1, len(shape) + 1)
    # Near these densities the components are large, and wind through many blocks.
    threshold = 1 - {2: (0.55, 0.4), 3: (0.3, 0.13, 0.1)}[len(shape)][connectivity - 1]
    image, mask = rng.random(shape), blocky(rng, shape, block) if rng.random() < 0.4 else None
    options = {"block": block, "halo": rng.integers(1, 4), "merge": ["any", "best"][rng.integers(2)]}
    found = segmented(image, model=vp.Threshold(threshold, connectivity), mask=mask, **options)
    foreground = (image > threshold) & (True if mask is None else mask)
    whole = ndimage.label(foreground, ndimage.generate_binary_structure(len(shape), connectivity))[0]
    np.testing.assert_array_equal(found, whole)


@pytest.mark.slow
@examples(5)
@given(grids())
def test_a_mask_takes_its_voxels_from_true_labels_and_no_others(grid):
    shape, block, rng = grid
    truth, mask = cells(shape, 14, seed=rng.integers(1000)), blocky(rng, shape, block)
    found = segmented(truth, model=known(truth), block=block, halo=12, mask=mask)
    np.testing.assert_array_equal(found > 0, (truth > 0) & mask)
    assert len(np.unique(np.stack([found, truth])[:, found > 0], axis=1).T) == found.max()


@pytest.mark.parametrize("flip", [(), (0, 1)])
@pytest.mark.parametrize("last", [(1, 1, 1), (0, 1, 1)])
def test_an_object_that_passes_through_a_masked_out_block_keeps_one_id(last, flip):
    truth, mask = np.zeros((32, 32, 32), np.uint8), np.zeros((2, 2, 2), bool)
    truth[8:20, 8:11, 8:24] = truth[8:20, 8:24, 21:24] = 1  # an L, well clear of the blocks' common edge
    mask[0, 0, 0] = mask[last] = True
    truth, mask = np.flip(truth, flip), np.flip(mask, flip)
    found = segmented(truth, model=known(truth), block=16, halo=16, mask=mask)
    np.testing.assert_array_equal(found, truth * np.kron(mask, np.ones((16, 16, 16), bool)))


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize(("shape", "block"), [((64, 64, 64), 32), ((128, 128), 64)])
def test_a_ball_on_the_corner_of_all_blocks_is_one_object(shape, block, model):
    image = ball(shape, [block] * len(shape), 8)
    found = segmented(image.astype(np.uint8), block=block, **MODELS[model])
    assert found.max() == 1
    assert (found != image).sum() <= (0.1 * image.sum() if model == "watershed" else 0)


@pytest.mark.parametrize("halo", [1, 8])
def test_cubes_that_touch_exactly_at_a_face_stay_apart(halo):
    truth = np.zeros((16, 16, 32), np.uint32)
    truth[4:12, 4:12, 8:16], truth[4:12, 4:12, 16:24] = 1, 2
    np.testing.assert_array_equal(segmented(truth, model=known(truth), block=16, halo=halo), truth)


def test_a_rod_through_three_blocks_is_one_object():
    image = np.zeros((8, 8, 24), np.uint8)
    image[3, 3] = 1
    np.testing.assert_array_equal(segmented(image, model=vp.Threshold(0), block=8), image)


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("flip", [(), (2,), (1, 2)])
def test_a_diagonal_line_is_one_object_only_if_corners_connect(flip, masked):
    image = np.zeros((8, 8, 8), np.uint8)
    image[np.diag_indices(8, 3)] = 1
    image = np.flip(image, flip)
    options = {"block": 4, "mask": image if masked else None}  # the mask leaves only blocks on the diagonal
    np.testing.assert_array_equal(segmented(image, model=vp.Threshold(0, connectivity=3), **options), image)
    assert segmented(image, model=vp.Threshold(0), **options).max() == 8


def test_a_u_whose_bend_lies_beyond_the_halo_is_one_object():
    image = np.zeros((12, 48), np.uint8)
    image[2, 2:44] = image[9, 2:44] = image[2:10, 43] = 1
    np.testing.assert_array_equal(segmented(image, model=vp.Threshold(0), block=16), image)


@pytest.mark.parametrize(
    ("shape", "block", "diameter"),
    [
        ((40, 40), 9, 19),
        ((30, 40, 40), 64, 19),
        ((17, 33, 33), 16, 12),
        ((70, 70), 32, 17.5),
        ((1, 40, 40), 20, 12),
    ],
    ids=["halo larger than block", "single block", "last block one voxel thick", "fractional", "one plane"],
)
def test_awkward_grids_give_the_result_of_the_whole_volume(shape, block, diameter):
    truth = cells(shape, diameter)
    image, model = render(truth), vp.Watershed(diameter)
    whole = model(image)
    assert whole.max() > 3
    np.testing.assert_array_equal(segmented(image, model=model, block=block), whole)
    found = segmented(image, model=known(truth), block=block, halo=round(diameter))
    np.testing.assert_array_equal(found, in_raster_order(truth))


@pytest.mark.parametrize("model", [vp.Threshold(), vp.Watershed(5)], ids=repr)
def test_an_empty_volume_has_no_objects(model, tmp_path):
    result = vp.segment(np.zeros((8, 16, 16), np.uint16), tmp_path / "cells.zarr", model=model, block=8)
    report = vp.run(result, workers=0, progress=False)
    assert not result.read().any() and result.boxes() == []
    assert "0 objects" in report.findings[result.path]


def test_objects_in_very_late_blocks_get_ids_from_one():
    image, mask = np.zeros((880, 800), np.uint8), np.zeros((220, 200), bool)  # 44,000 blocks
    mask[216:218, 100:103] = True
    image[865:870, 401:403] = image[866, 405:411] = image[871, 410] = image[5, 5] = 1
    found = segmented(image, model=vp.Threshold(0), block=4, mask=mask)
    image[5, 5] = 0
    np.testing.assert_array_equal(found, components(image))


@pytest.mark.parametrize(
    "ids", [np.uint16([65535, 1, 256]), np.uint64([2**64 - 1, 2**60 + 1, 2**60])], ids=str
)
def test_any_ids_of_the_model_become_one_to_n(ids):
    stripes = np.repeat([1, 2, 0, 3], 6)[None].repeat(8, 0)
    labels = np.append(ids.dtype.type(0), ids)[stripes]
    np.testing.assert_array_equal(segmented(stripes, model=known(labels), block=4, halo=2), stripes)


def left_and_right(left, right):
    """A model whose two blocks disagree."""
    return lambda image, crop: (right if crop[1].start else left)[crop]


def test_a_sliver_joins_the_object_that_it_overlaps_most():
    right = np.zeros((20, 40), np.uint32)
    right[2:18, 20:32] = 1
    left = np.zeros_like(right)
    left[2:5, 19:28] = 1  # too little of the other block's object for a match
    found = segmented(right, model=left_and_right(left, right), block=20, halo=10)
    np.testing.assert_array_equal(found, np.hstack([left[:, :20], right[:, 20:]]))


def test_a_sliver_of_nothing_is_dropped_but_a_small_object_is_not():
    left = np.zeros((20, 40), np.uint32)
    left[2:8, 19:28], left[12, 19] = 1, 2
    found = segmented(left, model=left_and_right(left, 0 * left), block=20, halo=10)
    np.testing.assert_array_equal(found, left == 2)


def test_min_iou_and_merge_decide_whether_a_poor_match_joins():
    left, right = np.zeros((2, 20, 40), np.uint32)
    left[2:12, 10:24], right[7:17, 16:30] = 1, 1  # they share a third of their union
    options = {"model": left_and_right(left, right), "block": 20, "halo": 4}
    assert segmented(left, **options).max() == 1
    assert segmented(left, min_iou=0.5, **options).max() == 2
    assert segmented(left, min_iou=0.5, merge="any", **options).max() == 1


def flooded(image):
    """A classical watershed, which depends a little on where its array ends."""
    depth = ndimage.gaussian_filter(
        ndimage.distance_transform_edt(ndimage.gaussian_filter(image, 1) > 120), 2
    )
    markers = np.zeros(image.shape, int)
    peaks = feature.peak_local_max(depth, 5, threshold_abs=2, exclude_border=False)
    markers[tuple(peaks.T)] = np.arange(1, len(peaks) + 1)
    return segmentation.watershed(-depth, markers, mask=depth > 0.8)


def test_a_model_that_sees_context_has_no_wrong_object_with_a_halo_of_one_diameter():
    image = render(cells((200, 200)))
    score = seam_score(flooded(image), segmented(image, model=flooded, block=40, halo=19), (40, 40))
    assert score.cut > 60 and score.wrong == 0


def test_min_size_counts_the_merged_object():
    image = np.zeros((8, 16), np.uint8)
    image[1, 5:11] = image[5, 1:6] = 1
    found = segmented(image, model=vp.Threshold(0), block=4, min_size=6)
    np.testing.assert_array_equal(found, components(image) == 1)


def test_time_points_never_merge_and_boxes_name_theirs(tmp_path):
    image = np.stack([ball((16, 16), (8, 8), radius) for radius in (3, 4)]).astype(np.uint8)
    result = vp.segment(vp.open(image, axes="tyx"), tmp_path / "cells.zarr", model=vp.Threshold(0), block=8)
    vp.run(result, workers=0, progress=False)
    expected = image * np.array([1, 2])[:, None, None]
    assert result.axes == "tyx"
    np.testing.assert_array_equal(result.read(), expected)
    assert result.boxes() == ndimage.find_objects(expected)


def test_the_output_has_the_calibration_of_the_source_and_the_boxes_of_its_objects(tmp_path):
    truth = cells((12, 30, 30), 9)
    source = vp.open(truth, voxel_size=(25, 9.8, 9.8), translation=(1.5, -2, 0.1), unit="nm")
    result = vp.segment(source, tmp_path / "cells.ome.zarr", model=known(truth), block=(6, 16, 16), halo=2)
    vp.run(result, workers=0, progress=False)
    stored = vp.open(tmp_path / "cells.ome.zarr")
    assert (stored.voxel_size, stored.translation, stored.unit) == (
        (25, 9.8, 9.8),
        (1.5, -2, 0.1),
        "nanometer",
    )
    assert stored.is_labels and stored.dtype == np.uint32
    assert stored.boxes() == ndimage.find_objects(stored.read())


def test_a_function_gets_all_channels_and_preprocessing_runs_in_order():
    image = np.random.default_rng(0).random((2, 24, 24))
    source, ramp = vp.open(image, axes="cyx"), np.linspace(0.5, 1.5, 24) * np.ones((24, 1))
    found = segmented(source, model=lambda both: components(both[0] > both[1]), block=12, halo=1, merge="any")
    np.testing.assert_array_equal(found, components(image[0] > image[1]))
    steps = [
        (np.mean, {"axis": 0}),
        lambda mean, crop: mean * ramp[crop],
        (ndimage.median_filter, {"size": 3}),
    ]
    found = segmented(source, model=vp.Threshold(0.5), preprocess=steps, block=8, halo=2)
    np.testing.assert_array_equal(found, components(ndimage.median_filter(image.mean(0) * ramp, 3) > 0.5))


@pytest.mark.parametrize("block", [7, 40])
def test_the_automatic_threshold_is_that_of_all_preprocessed_voxels_inside_the_mask(block):
    from skimage.filters import threshold_otsu

    image = np.random.default_rng(0).integers(0, 30, (21, 40), np.uint16)
    image[3:9, 3:9] += 200
    image[:, 30:] = 9000
    mask = image < 9000
    found = segmented(image, model=vp.Threshold(), preprocess=[lambda x: 2 * x], mask=mask, block=block)
    np.testing.assert_array_equal(found, components(mask & (2 * image > threshold_otsu(2 * image[mask]))))
    assert found.max() == 1


@pytest.mark.parametrize("steps", [[], [(ndimage.gaussian_filter, {"sigma": 1, "output": float})]], ids=len)
def test_padding_does_not_pull_the_automatic_threshold_below_the_background(steps, caplog):
    spots = ball((96, 96), (30, 30), 9) | ball((96, 96), (60, 50), 9)
    image = (np.random.default_rng(0).normal(300, 5, spots.shape) + 200 * spots).astype(np.uint16)
    image[:, :12] = 0
    found = segmented(image, model=vp.Threshold(), preprocess=steps, block=48, halo=5)
    assert found.max() == 2 and ((found > 0) != spots).mean() < 0.01
    assert "look like padding" in caplog.text


def test_one_voxel_of_a_coarse_mask_has_all_the_blocks_that_it_covers_computed_and_no_others():
    mask, seen = np.zeros((1, 14), bool), []
    mask[0, 4] = True  # it covers voxels 29 to 35

    def model(image, crop):
        seen.append(crop[1].start + 1)
        return image

    found = segmented(np.ones((3, 100), np.uint8), model=model, block=10, halo=1, mask=mask, version=1)
    assert sorted(seen) == [20, 30]
    assert np.flatnonzero(found.any(axis=0)).tolist() == list(range(29, 36)) and found.max() == 1


def test_a_halo_too_small_for_the_objects_is_reported(tmp_path):
    truth = cells((40, 40))
    result = vp.segment(truth, tmp_path / "cells.zarr", model=known(truth), block=20, halo=2)
    assert "reach past the halo" in vp.run(result, workers=0, progress=False).findings[result.path][-1]


def test_merging_any_overlap_does_not_excuse_a_watershed_from_its_halo(tmp_path):
    image, options = render(cells((40, 40))), {"block": 20, "halo": 2, "merge": "any"}
    result = vp.segment(image, tmp_path / "cells.zarr", model=vp.Watershed(19), **options)
    assert "reach past the halo" in vp.run(result, workers=0, progress=False).findings[result.path][-1]
    assert "larger than the halo" in vp.preview(image, model=vp.Watershed(19), **options).warnings[-1]


@pytest.mark.parametrize("own_roi", [False, True])
def test_a_whole_mask_that_is_stretched_over_a_region_is_pointed_out(tmp_path, own_roi):
    source = vp.open(np.ones((16, 16), np.uint8), roi=np.s_[:8, :8])
    mask = vp.open(np.ones((8, 8), bool), roi=np.s_[:4, :4]) if own_roi else np.ones((16, 16), bool)
    plan = vp.plan(vp.segment(source, tmp_path / "cells.zarr", model=vp.Threshold(0), mask=mask))
    assert ("stretched" in str(plan)) != own_roi
