"""`vp.Watershed` finds the objects, and finds the same ones in blocks."""

import numpy as np
import pytest
import tifffile
from hypothesis import given
from scipy import ndimage

import volproc as vp
from tests.properties import examples
from tests.segmented import ball, blocky, grids, segmented
from volproc.algorithms.segmentation.cells import cells, render
from volproc.algorithms.segmentation.seams import seam_score


def f1(truth, found):
    """An object is found if another has an intersection over union above one half with it."""
    shared = np.zeros((truth.max() + 1, found.max() + 1))
    np.add.at(shared, (truth, found), 1)
    union = shared.sum(0) + shared.sum(1)[:, None] - shared
    return 2 * (2 * shared > union)[1:, 1:].sum() / (len(np.unique(truth)) - 1 + found.max())


@examples(10)
@given(grids())
def test_blocks_equal_the_whole_volume_at_the_default_halo(grid):
    shape, block, rng = grid
    model, voxel_size = (
        vp.Watershed(rng.uniform(2, 16)),
        [*rng.choice([0.5, 1, 1, 3.3, 12], len(shape) - 1), 1],
    )
    if rng.random() < 0.6:
        image = render(cells(shape, max(model.diameter * rng.uniform(0.7, 1.6), 3), 0.8, rng.integers(1000)))
    else:  # winding objects, far longer than the halo, whose heights are full of ties
        image = ndimage.gaussian_filter(rng.normal(size=shape), 2) > 0
    found = segmented(vp.open(image, voxel_size=voxel_size), model=model, block=block)
    np.testing.assert_array_equal(found, model(image, voxel_size))


@pytest.mark.slow
@examples(3)
@given(grids())
def test_a_masked_result_does_not_depend_on_the_block(grid):
    shape, block, rng = grid
    image, mask = render(cells(shape, 9, seed=rng.integers(1000))), blocky(rng, shape, block)
    found = segmented(image, model=vp.Watershed(9), block=block, mask=mask)
    np.testing.assert_array_equal(found, segmented(image, model=vp.Watershed(9), block=shape, mask=mask))
    assert not found[~mask].any()


@pytest.mark.parametrize("diameter", [14, 19, 24])
def test_touching_cells_are_found_with_a_rough_diameter(diameter):
    truth = cells((200, 200), 19, seed=11)
    assert f1(truth, vp.Watershed(diameter)(render(truth))) > 0.9


@pytest.mark.parametrize("ndim", [2, 3])
def test_overlapping_balls_of_one_brightness_are_divided_at_their_neck(ndim):
    first, second = (ball((48,) * ndim, (*(24,) * (ndim - 1), x), 10) for x in (15.5, 32.5))
    assert f1(np.where(first, 1, 2 * second), vp.Watershed(20)(first | second)) == 1


def test_offset_gain_and_values_that_are_not_finite_do_not_matter():
    image = render(cells((60, 60)))
    plain, scaled = vp.Watershed(19, 120)(image), image * 2.0**-20 - 1e6
    scaled[image < 30] = np.nan
    np.testing.assert_array_equal(vp.Watershed(19, 120 * 2.0**-20 - 1e6)(scaled), plain)
    scaled[image == image.max()] = np.inf
    assert f1(plain, vp.Watershed(19, 120 * 2.0**-20 - 1e6)(scaled)) > 0.9


def test_the_default_halo_is_one_diameter_along_each_axis():
    crops = []
    source = vp.open(np.zeros((20, 40, 40), np.uint8), voxel_size=(4, 1, 1))
    steps = [lambda image, crop: crops.append(crop) or image]
    segmented(source, model=vp.Watershed(7.5, 1), block=(10, 20, 20), preprocess=steps, version=1)
    assert (slice(0, 12), slice(0, 28), slice(0, 28)) in crops


def test_a_smaller_halo_is_nearly_right_and_says_that_it_is_not_exact(caplog):
    image, model = render(cells((160, 160))), vp.Watershed(19)
    score = seam_score(model(image), segmented(image, model=model, block=40, halo=12), (40, 40))
    assert score.cut > 40 and score.wrong <= 2
    assert "less than one diameter" in caplog.text


@pytest.mark.parametrize("diameter", [None, 0.5, 1e9, "8", float("nan")])
def test_a_senseless_diameter_is_refused(diameter):
    with pytest.raises(vp.InputError, match="diameter"):
        vp.Watershed(diameter)


@pytest.mark.parametrize(
    ("name", "diameter", "block", "counts"),
    [
        ("xy_16bit_calibrated__nuclei_various_shapes.tif", 30, (60, 48), range(18, 24)),
        ("xyz_8bit__nuclei_autothresh.tif", 10, (19, 40, 44), range(30, 200)),
    ],
)
def test_real_nuclei_are_the_same_in_blocks(data, name, diameter, block, counts):
    source, model = vp.open(data / "formats" / "imagej" / name), vp.Watershed(diameter)
    found = segmented(source, model=model, block=block)
    np.testing.assert_array_equal(found, model(source.read(), source.voxel_size))
    assert found.max() in counts and seam_score(found, found, block).cut > 10


@pytest.mark.slow
def test_the_nuclei_of_a_real_embryo_are_near_the_published_ones(data):
    source = vp.open(data / "formats" / "ome_zarr" / "v05_idr0062_6001240_labels.zarr", channel=1)
    found = segmented(source, model=vp.Watershed(8), block=(64, 32, 32))
    np.testing.assert_array_equal(found, vp.Watershed(8)(source.read(), source.voxel_size))
    assert 55 <= found.max() <= 67  # the study has 61
    assert f1(tifffile.imread(data / "volumes" / "idr0062_nuclei_labels.tif"), found) > 0.6
