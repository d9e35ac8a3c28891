"""Outputs open as they were written, other programs read them, and writing them harms nothing."""

import errno
import resource
import warnings
from dataclasses import replace

import dask.array
import numpy as np
import pytest
import tensorstore
import tifffile
import zarr
from funlib.geometry import Roi
from funlib.persistence import open_ds
from hypothesis import given
from hypothesis import strategies as st
from ome_zarr.io import parse_url
from ome_zarr.reader import Reader
from ome_zarr_models import v04, v05

import volproc as vp
from tests.stores import converted, noise, placement, write_zarr
from volproc.storage.meta import Meta
from volproc.storage.options import FORMATS
from volproc.storage.zarr_n5.image_output import ImageOutput

VOXELS = noise(20, 30, 40)
MODELS = {"ome-zarr-0.4": v04, "ome-zarr-0.5": v05}
RICH = Meta(
    (2, 2, 5, 8, 9),
    np.dtype("uint16"),
    "tczyx",
    (25, 9.8, 9.8),
    (-3.5, 0.1, 7),
    "nanometer",
    calibrated=True,
    channels=({"label": "DAPI"}, {"label": "GFP", "color": "00FF00", "window": {"start": 3, "end": 90}}),
    time_step=0.5,
    time_unit="minute",
)
METAS = [
    RICH,
    Meta((8, 9), np.dtype(bool), "yx", (1, 1), (0, 0)),
    Meta((3, 8, 9), np.dtype("uint64"), "tyx", (4, 4), (2, 6), calibrated=True, labels=False, time_step=2),
    Meta((3, 8, 9), np.dtype("float32"), "cyx", (1, 1), (0.5, 0.5), calibrated=True),
    Meta((1, 8, 9), np.dtype("int8"), "zyx", (1, 1, 1), (0, 0, 0), "micrometer", True, labels=True),
]


def whole(shape):
    return tuple(slice(0, n) for n in shape)


def level_of(path, meta, block=8, **storage):
    """Create an empty image with one level, and return the writer of that level."""
    output = ImageOutput(path, vp.Storage(**storage))
    meta = output.fit(meta, (block,) * len(meta.spatial_axes))
    output.create_level(0, meta)
    output.publish([meta])
    return output.open_level(0, meta)


def files_in(path):
    """Return the chunks and shards below `path`."""
    return {each for each in path.rglob("*") if each.is_file() and each.name.isdecimal()}


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("meta", METAS, ids=lambda meta: meta.axes)
def test_an_output_opens_as_it_was_written(tmp_path, format, meta):
    level, voxels = level_of(tmp_path / "out", meta, format=format), noise(*meta.shape, dtype=meta.dtype)
    level.write(whole(meta.shape), voxels)
    for path in {level.path, level.location}:
        assert vp.open(path).meta == level.meta
        np.testing.assert_array_equal(vp.open(path).read(), voxels, strict=True)


@pytest.mark.parametrize(
    "format, storage",
    [("ome-zarr-0.5", {"chunks": 4, "shards": 8})]
    + [(format, {"codec": codec}) for format in MODELS for codec in ("blosc", "zstd", "gzip", "none")],
)
def test_other_readers_see_the_same_voxels_and_coordinates(tmp_path, format, storage):
    voxels = noise(*RICH.shape)
    level_of(tmp_path / "in", RICH).write(whole(RICH.shape), voxels)
    out = converted(tmp_path / "in", tmp_path / "out.ome.zarr", format=format, **storage).path
    group = zarr.open_group(out, mode="r")
    MODELS[format].Image.from_zarr(group)
    np.testing.assert_array_equal(group["s0"][...], voxels)
    node = next(iter(Reader(parse_url(out))()))
    np.testing.assert_array_equal(node.data[0], voxels)
    scale, shift = node.metadata["coordinateTransformations"][0]
    assert (scale["scale"], shift["translation"]) == ([0.5, 1, 25, 9.8, 9.8], [0, 0, -3.5, 0.1, 7])
    assert [axis.get("unit") for axis in node.metadata["axes"]] == ["minute", None, *["nanometer"] * 3]
    assert node.metadata["channel_names"] == ["DAPI", "GFP"]
    assert node.metadata["contrast_limits"][1] == [3, 90]


def test_n5_is_x_first_with_the_attributes_of_its_viewers(tmp_path):
    converted(vp.open(VOXELS, voxel_size=(4, 2, 1), unit="nm"), tmp_path / "out.n5" / "raw")
    array = tensorstore.open({"driver": "n5", "kvstore": f"file://{tmp_path}/out.n5/raw/s0"}).result()
    np.testing.assert_array_equal(array.read().result(), VOXELS.T)
    assert array.spec().to_json()["metadata"]["pixelResolution"] == {"dimensions": [1, 2, 4], "unit": "nm"}


@pytest.mark.parametrize("format", ["ome-zarr-0.5", "ome-zarr-0.4", "zarr"])
@pytest.mark.parametrize("voxels", [VOXELS, noise(2, 20, 30, 40)], ids=np.ndim)
@pytest.mark.parametrize("corner", [(80, 0, -8), (-20, -2, -2)])
def test_funlib_gets_the_same_roi(tmp_path, format, voxels, corner):
    source = vp.open(voxels, voxel_size=(40, 4, 4), translation=np.add(corner, (20, 2, 2)), unit="nm")
    converted(source, tmp_path / "out.zarr", format=format)
    with warnings.catch_warnings(action="ignore"):
        array = open_ds(tmp_path / "out.zarr" / ("" if format == "zarr" else "s0"))
    assert array.roi == Roi(corner, (800, 120, 160))
    np.testing.assert_array_equal(array[array.roi], voxels)


@pytest.mark.parametrize("format", MODELS)
def test_labels_are_registered_with_as_many_levels_as_their_image(tmp_path, format):
    image = tmp_path / "image.ome.zarr"
    storage = vp.Storage(format, chunks=8)
    raw = vp.open(VOXELS, voxel_size=(4, 2, 2), translation=(9, 0, 1), unit="um")
    vp.run(vp.pyramid(raw, image, factors=[2, 2], storage=storage), workers=0, progress=False)
    for name in ("cells", "nuclei"):
        assert converted(VOXELS > 60, image / "labels" / name).is_labels
    model = MODELS[format].Image.from_zarr(zarr.open_group(image, mode="r"))
    assert model.labels.ome_attributes.labels == ["cells", "nuclei"]
    MODELS[format].ImageLabel.from_zarr(zarr.open_group(image / "labels" / "cells", mode="r"))
    assert placement(vp.open(image / "labels" / "cells", level=2)) == placement(vp.open(image, level=2))


def test_consolidated_metadata_learns_of_a_new_member(tmp_path):
    zarr.create_group(tmp_path / "all.zarr", zarr_format=2).create_array("raw", data=VOXELS)
    zarr.consolidate_metadata(tmp_path / "all.zarr")
    converted(tmp_path / "all.zarr" / "raw", tmp_path / "all.zarr" / "copy")
    np.testing.assert_array_equal(zarr.open_group(tmp_path / "all.zarr", mode="r")["copy/s0"][...], VOXELS)


STORAGES = [{}, {"format": "ome-zarr-0.4"}, {"format": "n5"}, {"chunks": 8, "shards": 16}]


@pytest.mark.parametrize("storage", STORAGES)
def test_truncated_chunks_are_rewritten(tmp_path, storage):
    level = level_of(tmp_path / "out", vp.open(VOXELS).meta, 16, **storage)
    level.write(whole(VOXELS.shape), VOXELS + 1)
    for chunk in files_in(tmp_path):
        chunk.write_bytes(chunk.read_bytes()[:9])
    level.write(whole(VOXELS.shape), VOXELS)
    np.testing.assert_array_equal(vp.open(level.path).read(), VOXELS)


@pytest.mark.parametrize("storage", STORAGES)
def test_zeros_take_no_file_and_replace_what_was_there(tmp_path, storage):
    level = level_of(tmp_path / "out", vp.open(VOXELS).meta, 16, **storage)
    level.write(whole(VOXELS.shape), VOXELS)
    assert len(files_in(tmp_path)) == 12
    level.write(whole(VOXELS.shape), VOXELS * 0)
    assert not files_in(tmp_path)


def test_a_write_that_the_system_refuses_is_an_os_error_with_its_number(tmp_path):
    level = level_of(tmp_path / "out", vp.open(VOXELS).meta, 16)
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, before[1]))  # it fails a write as a full disk does
    try:
        with pytest.raises(OSError) as failure:
            level.write(whole(VOXELS.shape), VOXELS)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert failure.value.errno == errno.EFBIG


@given(st.lists(st.tuples(st.integers(1, 5000), st.integers(1, 700)), min_size=2, max_size=3))
def test_no_two_blocks_share_a_default_chunk(axes):
    shape, block = zip(*axes, strict=True)
    meta = replace(METAS[1], shape=shape, axes="zyx"[-len(shape) :])
    chunks = ImageOutput("/out.zarr").fit(meta, block).chunks
    assert all(b >= n or b % c == 0 for n, b, c in zip(shape, block, chunks, strict=True))


def test_blocks_that_would_share_a_chunk_are_refused(tmp_path):
    with pytest.raises(vp.InputError, match="not a multiple of the chunks"):
        vp.map_blocks(VOXELS, tmp_path / "out", fn=abs, block=10, storage=vp.Storage(chunks=8))


@pytest.mark.parametrize("out", ["", "s0", "s0/inner", "..", "labels", "../link"])
def test_an_output_never_harms_its_input(tmp_path, out):
    image = tmp_path / "raw.ome.zarr"
    converted(VOXELS, image)
    (tmp_path / "link").symlink_to(image)
    with pytest.raises(vp.InputError):
        vp.run(vp.convert(image, image / out), workers=0, progress=False, overwrite=True)
    np.testing.assert_array_equal(vp.open(image).read(), VOXELS)


@pytest.mark.parametrize("out", ["photos", "photos/a.tif", "photos/a.tif/inner", "new.tif"])
def test_other_files_are_never_replaced(tmp_path, out):
    (tmp_path / "photos").mkdir()
    tifffile.imwrite(tmp_path / "photos" / "a.tif", VOXELS)
    with pytest.raises(vp.InputError, match=str(tmp_path)):
        vp.run(vp.convert(VOXELS, tmp_path / out), workers=0, progress=False, overwrite=True)
    np.testing.assert_array_equal(tifffile.imread(tmp_path / "photos" / "a.tif"), VOXELS)


@pytest.mark.parametrize(
    "lazy",
    [
        lambda name: dask.array.from_zarr(name) + 1,
        lambda name: dask.array.from_zarr(name) + dask.array.from_zarr(write_zarr("other.zarr", VOXELS)),
        lambda name: dask.array.from_zarr(write_zarr("other.zarr", VOXELS)) + dask.array.from_zarr(name),
        lambda name: dask.array.from_array(zarr.open(name), inline_array=True),
        lambda name: vp.open(name).to_funlib(),
        lambda name: tensorstore.open(
            {"driver": "zarr3", "kvstore": {"driver": "file", "path": name}}
        ).result(),
    ],
)
def test_the_store_behind_a_lazy_array_is_an_input(tmp_path, monkeypatch, lazy):
    monkeypatch.chdir(tmp_path)
    write_zarr("raw.zarr", VOXELS)
    with pytest.raises(vp.InputError, match="is an input"):
        vp.convert(lazy("raw.zarr"), "raw.zarr")


@pytest.mark.parametrize("before", FORMATS)
@pytest.mark.parametrize("after", ["ome-zarr-0.4", "zarr"])
def test_overwriting_leaves_nothing_of_the_old_output(tmp_path, before, after):
    converted(VOXELS, tmp_path / "out", format=before, chunks=8)
    empty = vp.convert(VOXELS * 0, tmp_path / "out", storage=vp.Storage(after))
    vp.run(empty, workers=0, progress=False, overwrite=True)
    assert not files_in(tmp_path / "out")
    assert not vp.open(tmp_path / "out").read().any()


@pytest.mark.parametrize("format", FORMATS)
def test_a_table_is_kept_with_the_output(tmp_path, format):
    level_of(tmp_path / "out", METAS[1], format=format)
    ImageOutput.at(str(tmp_path / "out")).write_table("boxes", table := noise(7, 3, 2, dtype="int64"))
    np.testing.assert_array_equal(ImageOutput.at(str(tmp_path / "out")).read_table("boxes"), table)


@pytest.mark.parametrize(
    "options",
    [{"format": "tiff"}, {"codec": "lz"}, {"chunks": 0}, {"chunks": "8"}, {"format": "n5", "shards": 8}],
)
def test_impossible_storage_is_refused(options):
    with pytest.raises(vp.InputError):
        vp.Storage(**options)
