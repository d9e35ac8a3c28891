from collections import Counter

import numpy as np
import pytest
import tifffile
import zarr

import volproc as vp
from tests.scaled import made
from tests.stores import converted, noise, placement, write_zarr
from volproc.storage.readers.tiff.pages import Tiff

VOXELS = noise(34, 150, 130)


@pytest.fixture
def slices(tmp_path):
    (tmp_path / "slices").mkdir()
    for z, plane in enumerate(VOXELS):
        tifffile.imwrite(tmp_path / "slices" / f"z{z}.tif", plane, compression="zlib")
    return tmp_path / "slices"


@pytest.fixture
def decoded(monkeypatch):
    """How often each file is decoded, apart from the samples that identify the input."""
    counts, window = Counter(), Tiff.window
    monkeypatch.setattr(Tiff, "window", lambda self, *rest: counts.update([self.path]) or window(self, *rest))
    monkeypatch.setattr("volproc.storage.reader.Reader.identity", lambda self: "unchanged")
    return counts


@pytest.mark.parametrize(
    ("storage", "narrow_block"),
    [
        ({}, 64),
        ({"chunks": (32, 64, 64)}, (32, 64, 128)),
        ({"chunks": (5, 40, 50), "shards": (10, 80, 100)}, (10, 80, 100)),
    ],
)
@pytest.mark.parametrize("staged", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_each_slice_is_decoded_once(slices, tmp_path, decoded, storage, narrow_block, staged):
    block = narrow_block if staged else None
    copy = vp.convert(slices, tmp_path / "out.ome.zarr", block=block, storage=vp.Storage(**storage))
    assert [stage.name for stage in copy.operation.stages()] == ["split"] * staged + ["copy"]
    vp.run(copy, workers=0, progress=False)
    assert list(decoded.values()) == [1] * len(VOXELS)
    np.testing.assert_array_equal(zarr.open_array(tmp_path / "out.ome.zarr" / "s0")[...], VOXELS)


@pytest.mark.parametrize("plane", [(2048, 2048), (6000, 5001), (100_000, 100_000)])
@pytest.mark.parametrize("storage", [{}, {"chunks": 128}])
def test_blocks_stay_small_however_large_the_slices(tmp_path, plane, storage):
    chunks = (1, min(plane[0], 10**8 // plane[1]), plane[1])
    zarr.create_array(tmp_path / "in", shape=(3000, *plane), chunks=chunks, dtype="uint16")
    copy = vp.convert(tmp_path / "in", tmp_path / "out", storage=vp.Storage(**storage))
    assert max(2 * np.prod(stage.grid.block) for stage in copy.operation.stages()) <= 2**28
    assert min(copy.meta.chunks) >= 16
    if plane[0] > 2048:
        assert [stage.name for stage in copy.operation.stages()] == ["split", "copy"]


@pytest.mark.parametrize(("block", "staged"), [((5, 150, 130), False), (1000, False), ((34, 75, 130), True)])
def test_the_block_is_kept_and_the_plan_says_if_it_needs_a_second_copy(slices, tmp_path, block, staged):
    copy = vp.convert(slices, tmp_path / "out.ome.zarr", block=block)
    assert copy.operation.stages()[-1].grid.block == tuple(np.minimum(block, VOXELS.shape))
    assert ("second copy" in str(vp.plan(copy))) == staged
    vp.run(copy, workers=0, progress=False)
    np.testing.assert_array_equal(copy.read(), VOXELS)


@pytest.mark.parametrize(
    ("block", "message"),
    [(0, "at least 1"), ((8, 8), "3 spatial axes"), (24, "not a multiple of the chunks")],
)
def test_a_bad_block_is_refused_at_the_call(tmp_path, block, message):
    with pytest.raises(vp.InputError, match=message):
        vp.convert(VOXELS, tmp_path / "out", block=block, storage=vp.Storage(chunks=16))


def test_time_channels_and_a_region_go_through_the_intermediate_store(tmp_path):
    voxels = noise(2, 2, 12, 150, 130)
    write_zarr(tmp_path / "in", voxels, chunks=(1, 1, 1, 150, 130))
    source = vp.open(tmp_path / "in", roi=np.s_[3:, 1:, :-1], voxel_size=(25, 9.8, 9.8), unit="nm")
    result = vp.convert(source, tmp_path / "out.n5", block=(4, 80, 80))
    assert [stage.name for stage in result.operation.stages()] == ["split", "copy"]
    copy = vp.open(made(result).path)
    assert placement(copy) == ((25, 9.8, 9.8), (75, 9.8, 0), "nanometer")
    np.testing.assert_array_equal(copy.read(), voxels[:, :, 3:, 1:, :-1])


def test_a_stopped_conversion_continues(slices, tmp_path, decoded, monkeypatch):
    window = Tiff.window
    monkeypatch.setattr(
        Tiff, "window", lambda self, *rest: 1 / ("z33" not in self.path) and window(self, *rest)
    )
    with pytest.raises(vp.RunFailed):
        vp.run(vp.convert(slices, tmp_path / "out", block=64), workers=0, progress=False, retries=0)
    with pytest.raises(vp.InputError, match="unfinished"):
        vp.open(tmp_path / "out").read()
    monkeypatch.setattr(Tiff, "window", window)
    np.testing.assert_array_equal(made(vp.convert(slices, tmp_path / "out", block=64)).read(), VOXELS)
    assert decoded[str(slices / "z0.tif")] == 1


def test_a_changed_slice_makes_the_copy_stale(slices, tmp_path):
    converted(slices, tmp_path / "out")
    tifffile.imwrite(slices / "z9.tif", VOXELS[0])
    with pytest.raises(vp.StaleOutput):
        converted(slices, tmp_path / "out")


@pytest.mark.slow
def test_workers_convert_slices(slices, tmp_path):
    vp.run(copy := vp.convert(slices, tmp_path / "out.ome.zarr"), workers=2, progress=False)
    np.testing.assert_array_equal(copy.read(), VOXELS)
