"""Ranges of time points, lists of channels, and functions that are told their time point."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import volproc as vp
from tests.runs import QUIET

MOVIE = np.arange(6 * 4 * 5 * 7, dtype=np.uint16).reshape(6, 4, 5, 7)


@given(
    st.integers(0, 5),
    st.integers(1, 6),
    st.integers(1, 3),
    st.one_of(st.integers(0, 3), st.lists(st.integers(0, 3), min_size=1, max_size=4)),
)
def test_time_points_and_channels_are_picked_as_numpy_picks_them(start, length, step, channel):
    times = slice(start, min(start + length, 6), step)
    volume = vp.open(MOVIE, axes="tcyx", time=times, channel=channel, roi=np.s_[1:4, 2:])
    expected = MOVIE[times][:, channel][..., 1:4, 2:]
    assert np.array_equal(volume.read(), expected)
    assert np.array_equal(volume[-1:, -1:], expected[-1:, -1:])


@pytest.mark.parametrize(
    "options", [{"time": slice(4, 9)}, {"time": slice(3, 3)}, {"channel": [0, 4]}, {"channel": []}]
)
def test_a_pick_beyond_the_volume_is_refused(options):
    with pytest.raises(vp.InputError):
        vp.open(MOVIE, axes="tcyx", **options)


def test_another_range_is_another_input(tmp_path):
    vp.run(vp.convert(vp.open(MOVIE, axes="tcyx", time=slice(0, 2)), tmp_path / "out.zarr"), **QUIET)
    with pytest.raises(vp.StaleOutput, match="time"):
        vp.run(vp.convert(vp.open(MOVIE, axes="tcyx", time=slice(2, 4)), tmp_path / "out.zarr"), **QUIET)


def test_a_function_with_the_parameter_time_gets_the_time_point(tmp_path):
    movie = vp.open(MOVIE[:, 0], axes="tyx")
    other = vp.open(MOVIE[:, 1], axes="tyx")

    def add(image, crop, time, other):
        return image + other[time, *crop]

    def label(image, time):
        return (image > 0) * np.uint8(time % 2)

    total = vp.map_blocks(movie, tmp_path / "sum.zarr", fn=add, kwargs={"other": other}, block=4)
    fixed = vp.map_blocks(movie, tmp_path / "fixed.zarr", fn=add, kwargs={"other": other, "time": 2})
    default = vp.map_blocks(movie, tmp_path / "default.zarr", fn=lambda image, time=3: image + time)
    steps = [(add, {"other": other})]
    cells = vp.segment(movie, tmp_path / "cells.zarr", model=label, halo=1, preprocess=steps)
    vp.run(total, fixed, default, cells, **QUIET)
    assert np.array_equal(total.read(), MOVIE[:, 0] + MOVIE[:, 1])
    assert np.array_equal(fixed.read(), MOVIE[:, 0] + MOVIE[2, 1])
    assert np.array_equal(default.read(), MOVIE[:, 0] + 3)
    assert cells.read().any(axis=(1, 2)).tolist() == [False, True] * 3


def test_the_error_of_a_function_that_forgets_the_time_axis_points_to_time(tmp_path):
    movie = vp.open(MOVIE[:, 0], axes="tyx")
    result = vp.map_blocks(movie, tmp_path / "out.zarr", fn=lambda image, crop: image + movie[crop], block=4)
    with pytest.raises(vp.RunFailed, match=r"other\[time, \*crop\]"):
        vp.run(result, retries=0, **QUIET)
