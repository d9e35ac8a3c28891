import tempfile

import numpy as np
import pytest
import zarr
from hypothesis import assume, given
from hypothesis import strategies as st

import volproc as vp
from tests import resampled
from tests.properties import examples
from tests.scaled import interrupted, made, noise, ome_image, run, validate
from volproc.algorithms.resampling.resampler import MAX_READ_VOXELS
from volproc.graph.block import Block


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.ome.zarr"


@pytest.fixture
def reads(monkeypatch):
    """The level and the ROI of each read."""
    found, read = [], Block.read
    monkeypatch.setattr(Block, "read", lambda b, v, roi: found.append((v.level, roi)) or read(b, v, roi))
    return found


def placed(data, voxel_size=1, translation=0, **options):
    return vp.open(data, voxel_size=voxel_size, translation=translation, **options)


@st.composite
def targets(draw):
    shape = draw(st.lists(st.integers(2, 9), min_size=2, max_size=3))
    sizes = [draw(st.sampled_from([0.31, 0.5, 1, 1.7, 3])) for _ in shape]
    shifts = [draw(st.sampled_from([-0.93, -0.21, 0.04, 0.77])) for _ in shape]
    return shape, sizes, shifts, [draw(st.integers(3, 8)) for _ in shape]


@pytest.mark.parametrize("method", ["nearest", "linear", "mean", "mode"])
@examples(10)
@given(case=targets())
@pytest.mark.slow
def test_blocks_agree_with_the_whole_array(tmp_path_factory, method, case):
    shape, sizes, shifts, lengths = case
    data = noise(shape, float) % 5
    centres = [at + np.arange(n) * size for at, n, size in zip(shifts, lengths, sizes, strict=True)]
    # A target with no voxel inside the source is refused.
    assume(all(((at >= -0.5) & (at < n - 0.5)).any() for at, n in zip(centres, shape, strict=True)))
    if method in ("mean", "mode"):
        expected = np.nan_to_num(resampled.by_area(data, centres, sizes, method), nan=-1)
    else:
        expected = resampled.interpolated(data, centres, int(method == "linear"))
        for axis, (at, n) in enumerate(zip(centres, shape, strict=True)):
            np.moveaxis(expected, axis, 0)[(at < -0.5) | (at >= n - 0.5)] = -1
    target = {
        "voxel_size": np.multiply(sizes, 2),
        "translation": np.multiply(shifts, 2) + 10,
        "shape": lengths,
    }
    options = {"method": method, "fill": -1, "block": 4}
    with tempfile.TemporaryDirectory(dir=tmp_path_factory.getbasetemp()) as folder:
        found = made(vp.resample(placed(data, 2, 10), f"{folder}/out.zarr", **target, **options)).read()
    np.testing.assert_allclose(found, expected, atol=1e-9)


@pytest.mark.parametrize("method", ["nearest", "linear", "mean", "mode"])
def test_a_run_with_a_block_resumes_and_gives_the_same_voxels(tmp_path, out, method):
    source = placed(noise((9, 14), "float32") % 7)
    target = {"voxel_size": (0.7, 1.3), "shape": (12, 10), "method": method}
    result = vp.resample(source, out, **target, block=(5, 4))
    with interrupted(after=2):
        run(result)
    with pytest.raises(vp.StaleOutput, match="block"):
        run(vp.resample(source, out, **target, block=6))
    assert run(result).computed == 3 * 3 - 2
    whole = made(vp.resample(source, tmp_path / "whole.zarr", **target))
    np.testing.assert_array_equal(result.read(), whole.read())


def test_labels_go_onto_a_finer_reference_each_voxel_twice(out):
    labels = np.random.default_rng(0).choice(resampled.IDS, (4, 4, 4))
    crop = placed(np.zeros((8, 8, 8)), 0.004, 0, unit="um")
    result = made(vp.resample(placed(labels, 8, 2, unit="nm"), out, like=crop))
    np.testing.assert_array_equal(result.read(), labels.repeat(2, 0).repeat(2, 1).repeat(2, 2))
    stored = vp.open(out)
    assert (stored.voxel_size, stored.translation, stored.unit) == (
        crop.voxel_size,
        crop.translation,
        crop.unit,
    )
    validate(out)


@pytest.mark.parametrize(("method", "size"), [("nearest", 0.7), ("mode", 0.7), ("mode", 1.6)])
def test_no_id_is_invented(out, method, size):
    labels = np.random.default_rng(0).choice(resampled.IDS, (9, 9, 9))
    found = made(vp.resample(placed(labels), out, voxel_size=size, method=method)).read()
    assert set(found.ravel().tolist()) == set(resampled.IDS.tolist())


@pytest.mark.parametrize("size", [0.3, 1, 1.9])
def test_ones_stay_ones_up_to_the_edge(out, size):
    source = placed(np.ones((10, 10), np.float32))
    found = made(vp.resample(source, out, voxel_size=size, translation=-2.1, shape=50, fill=7)).read()
    centres = -2.1 + np.arange(50) * size
    inside = (centres >= -0.5) & (centres < 9.5)
    np.testing.assert_array_equal(found, np.where(np.outer(inside, inside), 1, 7))


def test_a_shift_of_whole_voxels_is_exact(out):
    data = np.random.default_rng(0).normal(size=(6, 9))
    found = made(vp.resample(placed(data, 0.1, 0.3), out, like=placed(np.zeros((9, 12)), 0.1))).read()
    np.testing.assert_array_equal(found, np.pad(data, ((3, 0), (3, 0))))


@pytest.mark.parametrize("target", [{"voxel_size": (50, 19.6, 4.9)}, {"shape": (2, 5, 20)}])
def test_a_size_or_a_shape_alone_covers_the_source(out, target):
    result = made(vp.resample(placed(np.ones((4, 10, 10), "uint8"), (25, 9.8, 9.8)), out, **target))
    assert (result.shape, result.voxel_size) == ((2, 5, 20), (50, 19.6, 4.9))
    assert result.translation == pytest.approx((12.5, 4.9, -2.45))
    assert result.read().all()


def test_channels_and_time_points_stay_apart(out):
    data = noise((2, 3, 4, 6, 6), "float32")
    found = made(vp.resample(placed(data), out, voxel_size=2, method="mean")).read()
    np.testing.assert_allclose(found, data.reshape(2, 3, 2, 2, 3, 2, 3, 2).mean((3, 5, 7)))


def test_only_the_needed_part_of_the_coarsest_fitting_level_is_read(tmp_path, out, reads):
    arrays = [np.full((64 >> n,) * 3, n, "uint8") for n in range(3)]
    source = ome_image(tmp_path / "image.zarr", arrays, [[4 << n] * 3 for n in range(3)], chunks=32)
    assert (made(vp.resample(source, out, voxel_size=12, translation=100, shape=4)).read() == 1).all()
    assert [(level, tuple(roi.shape)) for level, roi in reads] == [(1, (6, 6, 6))]


def test_levels_added_to_the_source_make_nothing_stale(tmp_path, out):
    source = ome_image(tmp_path / "image.zarr", [noise((16, 16, 16))], [[4, 4, 4]])
    run(vp.resample(source, out, voxel_size=8))
    run(vp.pyramid(source))
    assert run(vp.resample(source, out, voxel_size=8)).computed == 0
    assert "from level 1" in str(vp.plan(vp.resample(source, tmp_path / "other.zarr", voxel_size=8)))


@pytest.mark.parametrize(("size", "expected"), [(1, [0, 1]), (0.5, [0, 0, 1, 1])])
@pytest.mark.parametrize("dtype", ["bool", "uint8", "float32"])
def test_a_threshold_comes_after_interpolation_at_any_scale(out, size, expected, dtype):
    source = placed(np.array([[0, 1]], dtype))
    result = made(vp.resample(source, out, voxel_size=(1, size), method="linear", threshold=0.6))
    assert (result.read().tolist(), result.dtype, result.is_labels) == ([expected], np.uint8, True)


def test_nans_are_counted_and_do_not_spread(out):
    data = np.ones((8, 8), np.float32)
    data[3, 3] = data[4, 7] = np.nan
    result = vp.resample(placed(data), out, voxel_size=0.5, block=7)
    report = run(result)
    np.testing.assert_array_equal(result.read(), data.repeat(2, 0).repeat(2, 1))
    assert report.findings[result.path][0].startswith("2 of the voxels")


def test_centre_alignment_pads_and_crops_without_scaling(out):
    data = noise((4, 8))
    result = made(vp.resample(data, out, like=placed(np.zeros((8, 4)), 9.8), align="center", fill=3))
    np.testing.assert_array_equal(result.read(), np.pad(data[:, 2:6], ((2, 2), (0, 0)), constant_values=3))
    assert result.voxel_size == (9.8, 9.8)


def test_a_far_finer_source_is_read_in_pieces(tmp_path, out, reads):
    zarr.create_array(tmp_path / "fine.zarr", shape=(260, 260, 260), dtype="uint8", fill_value=9)
    found = made(vp.resample(placed(tmp_path / "fine.zarr"), out, shape=1, method="mean")).read()
    assert found.tolist() == [[[9]]]
    assert max(roi.size for _, roi in reads) <= MAX_READ_VOXELS < 260**3


@pytest.mark.slow
def test_workers_continue_an_interrupted_run(out):
    labels = noise((2, 6, 6), "uint32")
    result = vp.resample(vp.open(labels, axes="tyx", voxel_size=2), out, voxel_size=1)
    with interrupted(after=1):
        run(result)
    assert run(result, workers=1).computed == 1
    np.testing.assert_array_equal(result.read(), labels.repeat(2, 1).repeat(2, 2))


def test_another_translation_is_stale(out):
    run(vp.resample(placed(noise((6, 6))), out, translation=1, shape=4))
    with pytest.raises(vp.StaleOutput, match="translation"):
        run(vp.resample(placed(noise((6, 6))), out, translation=2, shape=4))


@pytest.mark.parametrize(
    ("opening", "options", "message"),
    [
        ({}, {"voxel_size": 2}, "states no voxel size.*voxel_size="),
        ({}, {"like": placed(np.zeros((4, 4)), 2)}, "states no voxel size.*align='center'"),
        ({"voxel_size": 2}, {"translation": 100, "shape": 4}, "does not overlap.*translation="),
        ({"voxel_size": 2}, {"translation": 100}, "does not overlap"),
        ({"voxel_size": 2}, {"voxel_size": 1e-9}, "over the limit"),
        ({"voxel_size": 2}, {"voxel_size": 0}, "positive"),
        ({}, {}, "give the target"),
        ({}, {"like": np.zeros((4, 4)), "shape": 4}, "give the target"),
        ({}, {"like": np.zeros((4, 4, 4))}, "spatial axes"),
        ({}, {"shape": 4, "block": 0}, "block must be a whole number of at least 1"),
        ({}, {"shape": 4, "block": (2, 2, 2)}, "2 spatial axes"),
        ({}, {"shape": 12, "block": 6, "storage": vp.Storage(chunks=4)}, "not a multiple of the chunks"),
        ({}, {"shape": 4, "fill": -1}, "fill must be"),
        ({}, {"shape": 4, "fill": 10**30}, "fill must be"),
        ({}, {"shape": 4, "threshold": np.nan}, "finite"),
        ({"labels": True}, {"shape": 4, "method": "linear"}, "marked as labels"),
    ],
)
def test_bad_targets_are_refused_with_a_remedy(out, opening, options, message):
    with pytest.raises(vp.InputError, match=message):
        vp.resample(vp.open(noise((6, 6)), **opening), out, **options)
