import functools
import operator

import numpy as np
import pytest
from skimage.filters import threshold_otsu

from volproc.algorithms.histogram import Histogram


def two_peaks(dtype):
    rng = np.random.default_rng(0)
    values = np.append(rng.normal(30, 8, 60_000), rng.normal(90, 9, 20_000)).clip(0, 127)
    shift = 0 if np.dtype(dtype).kind == "u" else 50
    return (rng.permutation(values) - shift).astype(dtype)


@pytest.mark.parametrize("dtype", ["u1", "i1", "u2", "i8", "f2", "f4", "f8"])
def test_stored_parts_add_up_to_the_histogram_of_the_whole(dtype):
    data = two_peaks(dtype)
    parts = [Histogram.unpacked(Histogram.of(part).packed()) for part in np.split(data, [0, 9, 30_000])]
    total, whole = functools.reduce(operator.add, parts), Histogram.of(data)
    assert total.packed().tobytes() == whole.packed().tobytes()
    exact = np.percentile(data.astype(float), (0, 1, 50, 99, 100))
    assert total.percentiles((0, 1, 50, 99, 100)) == pytest.approx(exact, abs=0.05 * (dtype[0] == "f") + 1e-9)


@pytest.mark.parametrize("dtype", ["u1", "i2", "f4"])
def test_otsu_agrees_with_scikit_image(dtype):
    data = two_peaks(dtype)
    assert Histogram.of(data).otsu() == pytest.approx(threshold_otsu(data, 4096), abs=0.5)


def test_values_that_are_not_finite_are_left_out():
    histogram = Histogram.of(np.array([np.nan, -np.inf, 1, 1, 5, np.inf]))
    assert (histogram.percentiles((0, 100)), histogram.otsu()) == ((1, 5), 1)


@pytest.mark.parametrize(
    "objects",
    [[], [255] * 80, [100] * 70 + [200] * 10, range(130, 210), [*range(100, 130), 200]],
    ids=["none", "binary", "flat", "crowded", "sparse"],
)
def test_a_background_of_zeros_is_not_taken_for_padding(objects):
    assert Histogram.of(np.array([0] * 40 + list(objects), np.uint8)).unpadded() is None
