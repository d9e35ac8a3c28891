"""Masks of any resolution, as `map_blocks` applies them."""

import numpy as np
import pytest

import volproc as vp
from volproc.ops import mask as masks


def applied(folder, source, mask, block):
    """Which voxels come out, and how many blocks were read."""
    calls = []
    result = vp.map_blocks(
        source, folder / "out.zarr", fn=lambda x: calls.append(1) or x + 1, mask=mask, block=block, version=1
    )
    vp.run(result, workers=0, progress=False)
    return result.read() > 0, len(calls)


@pytest.mark.parametrize("limits", [{}, {"_SURVEY_LIMIT": 0, "_READ_LIMIT": 50}], ids=["surveyed", "huge"])
@pytest.mark.parametrize("shape", [(5, 7), (20, 30), (67, 61)])
def test_an_uncalibrated_mask_is_stretched_and_only_its_blocks_are_read(tmp_path, monkeypatch, shape, limits):
    for name, limit in limits.items():
        monkeypatch.setattr(masks, name, limit)
    mask = np.random.default_rng(0).random(shape) < 0.3
    mask[:, : shape[1] // 2] = False
    found, calls = applied(tmp_path, np.zeros((20, 30), np.uint8), mask, 5)
    picks = [((np.arange(n) + 0.5) * m / n + 1e-9).astype(int) for n, m in zip((20, 30), shape, strict=True)]
    np.testing.assert_array_equal(found, mask[np.ix_(*picks)])
    assert calls == found.reshape(4, 5, 6, 5).any(axis=(1, 3)).sum() < 24


def test_calibrated_volumes_are_aligned_in_space_across_units(tmp_path):
    source = vp.open(np.zeros((8, 12), np.uint8), voxel_size=0.5, translation=(0, 10), unit="um")
    mask = vp.open(np.uint8([[7, 0, 1]]), voxel_size=1000, translation=(1250, 11250), unit="nm")
    expected = np.zeros((8, 12), bool)
    expected[2:4, 2:4] = expected[2:4, 6:8] = True
    np.testing.assert_array_equal(applied(tmp_path, source, mask, 3)[0], expected)


@pytest.mark.parametrize("times", [1, 2])
def test_a_mask_has_one_time_point_for_all_or_one_for_each(tmp_path, times):
    mask = np.array([[[True, False]], [[False, True]]])[:times]
    source = vp.open(np.zeros((2, 2, 4), np.uint8), axes="tyx")
    found, calls = applied(tmp_path, source, vp.open(mask, axes="tyx"), 2)
    np.testing.assert_array_equal(found, np.broadcast_to(mask.repeat(2, 2), (2, 2, 4)))
    assert calls == 2


@pytest.mark.parametrize(
    ("mask", "message"),
    [
        (vp.open(np.ones((2, 4, 4), bool), axes="cyx"), "one channel"),
        (vp.open(np.ones((3, 4, 4), bool), axes="tyx"), "3 time points"),
        (vp.open(np.ones((4, 4), bool), voxel_size=1, translation=100), "wholly outside"),
    ],
)
def test_a_mask_that_does_not_fit_is_refused(tmp_path, mask, message):
    with pytest.raises(vp.InputError, match=message):
        applied(tmp_path, vp.open(np.zeros((4, 4)), voxel_size=2), mask, 2)
