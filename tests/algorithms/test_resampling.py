import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests import resampled
from tests.properties import examples
from volproc.algorithms.resampling.resampler import Resampler
from volproc.algorithms.resampling.taps import inside_source, taps_for

WIDTHS = [0.25, 0.4, 1, 1.3, 2, 3, 4.5, 20]


@st.composite
def grids(draw):
    """A source shape, and for each axis the centres and the width of target voxels within it."""
    shape = draw(st.lists(st.integers(1, 8), min_size=2, max_size=3))
    widths = [draw(st.sampled_from(WIDTHS)) for _ in shape]
    starts = [draw(st.sampled_from([-0.5, -0.15, 0, 0.25, 0.37])) for _ in shape]
    centres = [np.arange(at, n - 0.501, w)[:7] for at, n, w in zip(starts, shape, widths, strict=True)]
    return shape, centres, widths


def run(data, centres, widths, method, dtype=None, **options):
    """The result, the resampler, and the boxes that it read."""
    boxes = []

    def read(box):
        boxes.append(box)
        return data[None][(..., *box)].copy()

    resampler = Resampler(read, method, np.dtype(dtype or data.dtype), **options)
    taps = [taps_for(method, *axis) for axis in zip(centres, widths, data.shape, strict=True)]
    return resampler(taps)[0], resampler, boxes


limits = st.sampled_from([4, 40, 2**24])


@examples(60)
@given(grids(), limits, st.sampled_from([("nearest", 0), ("linear", 1)]))
def test_interpolation_agrees_with_map_coordinates(grid, limit, kind):
    shape, centres, widths = grid
    data = np.random.default_rng(0).normal(size=shape)
    found, *_ = run(data, centres, widths, kind[0], limit=limit)
    expected = resampled.interpolated(data, [at + 1e-12 for at in centres], kind[1])
    np.testing.assert_allclose(found, expected, atol=1e-9)


@examples(80)
@given(grids(), limits, st.sampled_from(["mean", "mode", "max", "min"]), st.sampled_from([0, 0.4]))
def test_reductions_weigh_by_area_and_leave_out_nans(grid, limit, method, holes):
    shape, centres, widths = grid
    random = np.random.default_rng(1)
    data = np.where(random.random(shape) < holes, np.nan, random.integers(-2, 3, shape))
    found, *_ = run(data, centres, widths, method, limit=limit)
    np.testing.assert_allclose(found, resampled.by_area(data, centres, widths, method), atol=1e-9)


@examples(40)
@given(grids(), limits, st.sampled_from(["linear", "mean", "gaussian"]))
def test_ones_stay_exactly_ones(grid, limit, method):
    shape, centres, widths = grid
    assert (run(np.ones(shape), centres, widths, method, limit=max(limit, 600))[0] == 1).all()


@examples(40)
@given(grids(), limits)
def test_no_read_exceeds_the_limit_and_each_nan_counts_once(grid, limit):
    shape, _, widths = grid
    centres = [np.arange(0, n - 1e-9, w) + (w - 1) / 2 for n, w in zip(shape, widths, strict=True)]
    data = np.where(np.random.default_rng(2).random(shape) < 0.3, np.nan, 1.0)
    _, resampler, boxes = run(data, centres, widths, "mean", limit=limit * 5)
    assert resampler.nans == np.isnan(data).sum()
    assert max(data[box].size for box in boxes) <= limit * 5


def test_a_hole_keeps_its_size_under_linear_interpolation():
    data = np.ones((5, 5))
    data[2, 2] = np.nan
    found, *_ = run(data, [np.arange(10) / 2 - 0.25] * 2, [0.5, 0.5], "linear")
    np.testing.assert_array_equal(found, data.repeat(2, 0).repeat(2, 1))


def test_an_infinite_voxel_with_no_weight_leaves_no_trace():
    found, *_ = run(np.array([[1, np.inf, 3, 5]]), [np.zeros(1), np.array([0, 1, 2.5])], [1, 1], "linear")
    assert found.tolist() == [[1, np.inf, 4]]


@pytest.mark.parametrize("dtype", ["bool", "float16", "int64", "uint64"])
def test_the_extremes_of_a_type_survive_averaging(dtype):
    top = {"bool": True, "float16": 65504}.get(dtype) or np.iinfo(dtype).max
    found, *_ = run(np.full((3, 3), top, dtype), [np.array([0.3, 1.2])] * 2, [1, 1], "linear")
    assert found.dtype == dtype
    np.testing.assert_allclose(found.astype(float), float(top), rtol=1e-15)


def test_chunks_between_the_samples_are_not_read():
    data = np.arange(400.0).reshape(40, 10)
    found, _, boxes = run(data, [np.array([3.0, 23.0]), np.arange(10.0)], [20, 1], "nearest", chunks=(4, 10))
    np.testing.assert_array_equal(found, data[[3, 23]])
    assert [box[0] for box in boxes] == [slice(3, 4), slice(23, 24)]


def test_a_voxel_is_inside_by_its_centre_or_by_any_overlap():
    centres = np.arange(-3, 9, 2.0)
    assert inside_source(centres, 5) == slice(2, 4)
    assert inside_source(centres, 5, 2) == slice(1, 5)
    assert inside_source(centres + 100, 5) == slice(0, 0)
