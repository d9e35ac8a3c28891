import tempfile

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage, signal

import volproc as vp
from tests.properties import examples
from tests.runs import IMAGE, QUIET, copy


@examples(12)
@given(
    st.sampled_from(["yx", "zyx", "cyx", "tzyx", "tczyx"]),
    st.integers(4, 12),
    st.integers(0, 5),
    st.randoms(),
)
def test_blocks_equal_the_whole(axes, block, reach, chance):
    shape = [chance.randint(1, 2) if axis in "tc" else chance.randint(1, 13) for axis in axes]
    data = np.random.default_rng(0).integers(0, 999, shape, np.int16)
    spatial = tuple(range(-len(axes.lstrip("tc")), 0))

    def largest(part):
        return ndimage.maximum_filter(part, 2 * reach + 1, axes=spatial)

    with tempfile.TemporaryDirectory() as folder:
        result = vp.map_blocks(
            vp.open(data, axes=axes), f"{folder}/o.zarr", fn=largest, block=block, halo=reach
        )
        vp.run(result, **QUIET)
        np.testing.assert_array_equal(vp.open(result.path).read(), largest(data), strict=True)


def test_crop_kwargs_channels_and_dtype(tmp_path):
    def places(part, crop, scale):
        return np.mgrid[crop] * scale

    options = {"kwargs": {"scale": 0.5}, "channels": 3, "dtype": "f4", "block": 16, "halo": 3}
    vp.run(result := vp.map_blocks(IMAGE, tmp_path / "o.zarr", fn=places, **options), **QUIET)
    assert result.axes == "czyx" and np.array_equal(result.read(), np.indices(IMAGE.shape) / 2)


def test_blocks_outside_the_mask_are_not_computed(tmp_path):
    mask = np.zeros((4, 4, 4), bool)
    mask[1, 2, 3] = True
    result, trace = copy(tmp_path, mask=mask)
    vp.run(result, **QUIET)
    assert trace.corners() == ["0_16_16"]
    assert np.array_equal(result.read(), IMAGE * np.kron(mask, np.ones((8, 8, 8), np.uint8)))


def test_a_whole_mask_over_a_region_is_pointed_out(tmp_path):
    region = vp.open(IMAGE, roi=(slice(0, 8),) * 3)
    assert "stretched" in str(vp.plan(vp.map_blocks(region, tmp_path / "out.zarr", fn=abs, mask=IMAGE > 0)))


@pytest.mark.parametrize(
    ("fn", "message"),
    [(lambda x: x / 2, "uint8"), (lambda x: x[1:], "spatial shape"), (lambda x: None, "one array")],
)
def test_a_wrong_result_fails_its_block(tmp_path, fn, message):
    with pytest.raises(vp.RunFailed, match=message):
        vp.run(vp.map_blocks(IMAGE, tmp_path / "o.zarr", fn=fn), **QUIET)


@pytest.mark.parametrize(
    "options",
    [{"fn": 3}, {"block": (8, 8)}, {"halo": -1}, {"dtype": "text"}, {"kwargs": {"nope": 1}}, {"pad": "mean"}],
)
def test_bad_arguments_are_refused_at_the_call(tmp_path, options):
    with pytest.raises(vp.InputError):
        vp.map_blocks(IMAGE, tmp_path / "o.zarr", **{"fn": lambda x: x} | options)


@examples(6)
@given(
    st.sampled_from(["constant", "edge", "reflect", "symmetric", "linear_ramp", "wrap"]),
    st.sampled_from(["yx", "cyx", "zyx"]),
    st.integers(4, 9),
    st.booleans(),
    st.randoms(),
)
def test_padded_blocks_equal_the_padded_whole(mode, axes, block, returns_core, chance):
    shape = [2 if axis == "c" else chance.randint(1, 10) for axis in axes]
    halo = [chance.randint(0, 6) for _ in axes.lstrip("c")]
    data = np.random.default_rng(0).integers(0, 999, shape)
    weights = np.random.default_rng(1).integers(0, 9, [1] * axes.count("c") + [2 * each + 1 for each in halo])

    def convolve(part):
        return signal.convolve(part, weights, "valid" if returns_core else "same", method="direct")

    padded = np.pad(data, [(length // 2,) * 2 for length in weights.shape], mode)
    with tempfile.TemporaryDirectory() as folder:
        options = {"fn": convolve, "block": block, "halo": halo, "pad": mode}
        vp.run(result := vp.map_blocks(vp.open(data, axes=axes), f"{folder}/o.zarr", **options), **QUIET)
        assert np.array_equal(result.read(), signal.convolve(padded, weights, "valid", method="direct"))


def test_a_padded_crop_reaches_beyond_the_volume(tmp_path):
    options = {"channels": 3, "dtype": "i2", "block": 16, "halo": 3, "pad": "edge"}
    result = vp.map_blocks(IMAGE, tmp_path / "o.zarr", fn=lambda part, crop: np.mgrid[crop], **options)
    vp.run(result, **QUIET)
    assert np.array_equal(result.read(), np.indices(IMAGE.shape))


def test_a_result_that_loses_half_its_halo_is_not_taken_for_a_clipped_one(tmp_path):
    result = vp.map_blocks(
        IMAGE, tmp_path / "o.zarr", fn=lambda part: part[1:-1, 1:-1, 1:-1], block=16, halo=2, pad="edge"
    )
    with pytest.raises(
        vp.RunFailed, match=r"8 of 8 blocks(.|\n)*lose just the halo and return \(16, 16, 16\)"
    ):
        vp.run(result, retries=0, **QUIET)


def test_another_padding_makes_an_output_stale(tmp_path):
    vp.run(vp.map_blocks(IMAGE, tmp_path / "o.zarr", fn=abs, halo=1), **QUIET)
    with pytest.raises(vp.StaleOutput, match="pad"):
        vp.run(vp.map_blocks(IMAGE, tmp_path / "o.zarr", fn=abs, halo=1, pad="edge"), **QUIET)
