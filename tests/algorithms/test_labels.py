import numpy as np
import pytest
from scipy import ndimage

from tests.segmented import in_raster_order
from volproc.algorithms.labels import Runs, bounding_boxes, components, renumber
from volproc.algorithms.segmentation.seams import SeamScore, seam_score


@pytest.mark.parametrize(("ndim", "connectivity"), [(2, 1), (2, 2), (3, 1), (3, 2), (3, 3)])
def test_components_are_those_of_scipy_at_any_small_shape(ndim, connectivity):
    """cc3d fails this for bool arrays."""
    rng, structure = np.random.default_rng(0), ndimage.generate_binary_structure(ndim, connectivity)
    for _ in range(300):
        foreground = rng.random(rng.integers(1, 40 // ndim, ndim)) < rng.uniform(0.05, 0.6)
        expected = ndimage.label(foreground, structure)[0]
        np.testing.assert_array_equal(in_raster_order(components(foreground, connectivity)), expected)


def test_runs_number_crop_and_measure_as_voxels_do():
    labels = np.random.default_rng(0).choice([0, 2**40, 7, 9, 11], (5, 6, 7), p=[0.4, 0.3, 0.2, 0.09, 0.01])
    ordered, count = renumber(labels)
    np.testing.assert_array_equal(ordered, in_raster_order(labels))
    boxes = [tuple(map(slice, *box)) for box in bounding_boxes(ordered, count)[1:]]
    assert boxes == ndimage.find_objects(ordered)
    np.testing.assert_array_equal(Runs.of(ordered).cropped(boxes[-1]).to_array(), ordered[boxes[-1]])
    assert renumber(labels, min_size=30)[1] == 2


def test_the_seam_score_counts_each_kind_of_wrong_object():
    reference = np.array([[1, 1, 1, 1, 2, 2, 2, 3, 3, 4, 0, 0]])
    found = np.array([[1, 1, 2, 2, 3, 3, 3, 3, 3, 0, 0, 4]])
    assert seam_score(reference, found, (1, 2)) == SeamScore(cut=3, split=1, merged=1, lost=1, invented=1)
