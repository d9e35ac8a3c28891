"""A volume among the keyword arguments of a user's function is an input like any other."""

import numpy as np
import pytest

import volproc as vp
from tests.runs import IMAGE, QUIET, components


def larger_of(block, others, crop):
    return np.maximum(block, others["volumes"][0][crop])


@pytest.mark.parametrize("workers", [0, 2])
def test_an_unfinished_volume_in_kwargs_is_computed_first(tmp_path, workers):
    inverted = vp.map_blocks(IMAGE, tmp_path / "inverted.zarr", fn=np.invert, block=16)
    kwargs = {"others": {"volumes": [inverted]}}
    larger = vp.map_blocks(IMAGE, tmp_path / "larger.zarr", fn=larger_of, kwargs=kwargs, block=16)
    steps = [(larger_of, kwargs)]
    cells = vp.segment(IMAGE, tmp_path / "cells.zarr", model=vp.Threshold(135), preprocess=steps, block=16)
    vp.run(larger, cells, workers=workers, progress=False)

    expected = np.maximum(IMAGE, ~IMAGE)
    assert np.array_equal(larger.read(), expected)
    assert np.array_equal(cells.read(), components(expected, 135))
    assert vp.run(larger, cells, **QUIET).computed == 0


def test_a_volume_in_kwargs_cannot_be_the_output(tmp_path):
    vp.run(vp.convert(IMAGE, tmp_path / "flat.zarr"), **QUIET)
    kwargs = {"others": {"volumes": [vp.open(tmp_path / "flat.zarr")]}}
    with pytest.raises(vp.InputError, match="is an input"):
        vp.map_blocks(IMAGE, tmp_path / "flat.zarr", fn=larger_of, kwargs=kwargs)


def test_a_preview_refuses_an_unfinished_volume_in_kwargs(tmp_path):
    steps = [(larger_of, {"others": {"volumes": [vp.convert(IMAGE, tmp_path / "flat.zarr")]}})]
    with pytest.raises(vp.InputError, match="has not been computed"):
        vp.preview(IMAGE, model=vp.Threshold(135), preprocess=steps)
