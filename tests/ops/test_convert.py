import importlib
from collections import Counter

import numpy as np
import pytest
import tifffile
import zarr

import volproc as vp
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
def small_slabs(monkeypatch):
    monkeypatch.setattr(importlib.import_module("volproc.ops.convert"), "SLAB_BYTES", 8 * VOXELS[0].nbytes)


@pytest.fixture
def decoded(monkeypatch):
    """How often each file is decoded, apart from the samples that identify the input."""
    counts, window = Counter(), Tiff.window
    monkeypatch.setattr(Tiff, "window", lambda self, *rest: counts.update([self.path]) or window(self, *rest))
    monkeypatch.setattr("volproc.storage.reader.Reader.identity", lambda self: "unchanged")
    return counts


@pytest.mark.parametrize(
    "storage", [{}, {"chunks": (32, 64, 64)}, {"chunks": (5, 40, 50), "shards": (10, 80, 100)}]
)
@pytest.mark.parametrize("staged", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_each_slice_is_decoded_once(request, slices, tmp_path, decoded, storage, staged):
    if staged:
        request.getfixturevalue("small_slabs")
    copy = vp.convert(slices, tmp_path / "out.ome.zarr", storage=vp.Storage(**storage))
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


def test_time_channels_and_a_region_go_through_the_intermediate_store(tmp_path, small_slabs):
    voxels = noise(2, 2, 12, 150, 130)
    write_zarr(tmp_path / "in", voxels, chunks=(1, 1, 1, 150, 130))
    source = vp.open(tmp_path / "in", roi=np.s_[3:, 1:, :-1], voxel_size=(25, 9.8, 9.8), unit="nm")
    copy = converted(source, tmp_path / "out.n5")
    assert placement(copy) == ((25, 9.8, 9.8), (75, 9.8, 0), "nanometer")
    np.testing.assert_array_equal(copy.read(), voxels[:, :, 3:, 1:, :-1])


def test_a_stopped_conversion_continues(slices, tmp_path, small_slabs, decoded, monkeypatch):
    window = Tiff.window
    monkeypatch.setattr(
        Tiff, "window", lambda self, *rest: 1 / ("z33" not in self.path) and window(self, *rest)
    )
    with pytest.raises(vp.RunFailed):
        vp.run(vp.convert(slices, tmp_path / "out"), workers=0, progress=False, retries=0)
    with pytest.raises(vp.InputError, match="unfinished"):
        vp.open(tmp_path / "out").read()
    monkeypatch.setattr(Tiff, "window", window)
    np.testing.assert_array_equal(converted(slices, tmp_path / "out").read(), VOXELS)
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
