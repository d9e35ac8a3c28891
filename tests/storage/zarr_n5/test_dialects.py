"""Zarr and N5 as other programs write them."""

import json
import warnings

import numcodecs
import numpy as np
import pytest
import zarr
from hypothesis import given
from hypothesis import strategies as st

import volproc as vp
from tests.properties import examples
from tests.stores import change_json, noise, placement, write_json, write_n5, write_zarr

VOXELS = noise(20, 30, 40)
HALF = VOXELS[::2, ::2, ::2]


def scale(*numbers):
    return {"type": "scale", "scale": numbers}


def shift(*numbers):
    return {"type": "translation", "translation": numbers}


def multiscale(axes="zyx", **more):
    datasets = [
        {"path": "0", "coordinateTransformations": [scale(4, 2, 1), shift(1, 2, 3)]},
        {"path": "1", "coordinateTransformations": [scale(8, 4, 2), shift(3, 3, 3.5)]},
    ]
    return {
        "axes": [{"name": a, "type": "space", "unit": "nanometer"} for a in axes],
        "datasets": datasets,
    } | more


def write_image(path, image, **attributes):
    zarr.create_group(path, zarr_format=2, attributes={"multiscales": [image], **attributes})
    for name, voxels in enumerate((VOXELS, HALF)):
        write_zarr(path / str(name), voxels, zarr_format=2)
    return path


def test_transforms_of_the_dataset_come_before_those_of_the_multiscale(tmp_path):
    write_image(tmp_path, multiscale(coordinateTransformations=[scale(10, 10, 10), shift(5, 0, 0)]))
    assert placement(vp.open(tmp_path)) == ((40, 20, 10), (15, 20, 30), "nanometer")


def test_the_path_of_a_level_keeps_its_calibration(tmp_path):
    write_image(tmp_path, multiscale())
    for volume in (vp.open(tmp_path / "1"), vp.open(tmp_path, level=1), vp.open(tmp_path / "1" / ".zarray")):
        assert placement(volume) == ((8, 4, 2), (3, 3, 3.5), "nanometer")
        np.testing.assert_array_equal(volume.read(), HALF)


def test_another_stored_order_is_transposed(tmp_path):
    volume = vp.open(write_image(tmp_path, multiscale("xyz")))
    assert placement(volume) == ((1, 2, 4), (3, 2, 1), "nanometer")
    np.testing.assert_array_equal(volume[1:9, 2, 3:], VOXELS.T[1:9, 2, 3:])


def test_drafts_with_odd_versions_and_integer_paths_are_read(tmp_path):
    write_image(
        tmp_path, {"version": "0.4-dev", "axes": ["z", "y", "x"], "datasets": [{"path": 0}, {"path": 1}]}
    )
    assert placement(vp.open(tmp_path, level=1)) == ((2, 2, 2), (0.5, 0.5, 0.5), None)


@pytest.mark.parametrize("size", [0, float("nan")])
def test_an_impossible_voxel_size_is_refused_until_one_is_given(tmp_path, size):
    write_image(tmp_path, multiscale(coordinateTransformations=[scale(size, 1, 1)]))
    with pytest.raises(vp.InputError, match=f"{tmp_path}.*voxel_size="):
        vp.open(tmp_path)
    assert vp.open(tmp_path, voxel_size=(3, 2, 1)).voxel_size == (3, 2, 1)


def test_a_rotation_is_not_ignored(tmp_path):
    write_image(tmp_path, multiscale(coordinateTransformations=[{"type": "affine", "affine": [[0, 1]]}]))
    with pytest.raises(vp.InputError, match="affine"):
        vp.open(tmp_path)


@pytest.mark.parametrize(
    "attributes, expected",
    [
        (
            {"voxel_size": [40, 4, 4], "offset": [80, 0, 8], "units": ["nm"] * 3},
            ((40, 4, 4), (100, 2, 10), "nanometer"),
        ),
        ({"resolution": [40, 4, 4], "offset": [0, 0, 0]}, ((40, 4, 4), (20, 2, 2), None)),
        ({"voxel_size": 4, "offset": [0, 4, 8]}, ((4, 4, 4), (2, 6, 10), None)),
        ({"voxel_size": [25, 9.8, 9.8]}, ((25, 9.8, 9.8), (0, 0, 0), None)),
        ({"scale": [4, 2, 1], "translation": [1, 2, 3], "unit": "µm"}, ((4, 2, 1), (1, 2, 3), "micrometer")),
        (
            {
                "transform": {
                    "axes": [*"zyx"],
                    "scale": [4, 2, 1],
                    "translate": [1, 2, 3],
                    "units": ["nm"] * 3,
                }
            },
            ((4, 2, 1), (1, 2, 3), "nanometer"),
        ),
        ({"voxel_size": [1, 1, 1], "units": ["pixel"] * 3}, ((1, 1, 1), (0, 0, 0), None)),
    ],
)
def test_attributes_place_a_zarr_array(tmp_path, attributes, expected):
    write_zarr(tmp_path, VOXELS, attributes)
    assert placement(vp.open(tmp_path)) == expected


def test_a_voxel_size_of_two_numbers_makes_the_first_axis_channels(tmp_path):
    write_zarr(tmp_path, VOXELS, {"resolution": [4, 4]})
    assert vp.open(tmp_path).axes == "cyx"


def test_levels_follow_a_voxel_size_of_one_number(tmp_path):
    write_zarr(tmp_path / "a.zarr" / "s0", VOXELS, {"voxel_size": 4})
    vp.run(vp.pyramid(tmp_path / "a.zarr", factors=[2]), workers=0, progress=False)
    assert placement(vp.open(tmp_path / "a.zarr", level=1)) == ((8, 8, 8), (2, 2, 2), None)


def test_a_group_of_s0_and_s1_is_an_image(tmp_path):
    write_zarr(tmp_path / "s0", VOXELS, {"voxel_size": [4, 4, 4], "offset": [0, 0, 0]})
    write_zarr(tmp_path / "s1", HALF, {"voxel_size": [8, 8, 8], "offset": [0, 0, 0]})
    assert placement(vp.open(tmp_path, level=1)) == ((8, 8, 8), (4, 4, 4), None)


@pytest.mark.parametrize(
    "options",
    [
        {"zarr_format": 2, "filters": [numcodecs.Delta("<u2")]},
        {"zarr_format": 2, "compressors": numcodecs.LZ4()},
        {"zarr_format": 2, "compressors": numcodecs.LZMA(), "order": "F"},
        {"zarr_format": 2, "compressors": numcodecs.GZip(-1)},
        {"zarr_format": 2, "compressors": numcodecs.Zstd(checksum=True)},
        {"zarr_format": 2, "chunk_key_encoding": {"name": "v2", "separator": "/"}},
        {"compressors": {"name": "numcodecs.lz4", "configuration": {}}},
        {"shards": (16, 16, 32)},
    ],
)
def test_every_codec_of_zarr_python_is_read(tmp_path, options):
    with warnings.catch_warnings(action="ignore"):
        written = write_zarr(tmp_path, VOXELS.astype(">u2"), chunks=(16, 16, 16), **options)
    np.testing.assert_array_equal(vp.open(tmp_path)[3:, 5:20], written[3:, 5:20])


def test_pickled_chunks_are_never_loaded(tmp_path):
    write_zarr(tmp_path, VOXELS, zarr_format=2)
    described = json.loads((tmp_path / ".zarray").read_text())
    write_json(tmp_path / ".zarray", described | {"filters": [{"id": "pickle"}]})
    with pytest.raises(vp.InputError, match="pickle"):
        vp.open(tmp_path).read()


@pytest.mark.parametrize("options", [{}, {"compressors": None}, {"shards": (20, 30, 40)}])
@pytest.mark.parametrize("kept", [0, 50])
def test_a_truncated_chunk_is_an_error_that_names_the_array(tmp_path, options, kept):
    write_zarr(tmp_path, VOXELS, chunks=(10, 30, 40), **options)
    chunk = tmp_path / "c/0/0/0"
    chunk.write_bytes(chunk.read_bytes()[:kept])
    with pytest.raises(vp.InputError, match=f"cannot read {tmp_path}"):
        vp.open(tmp_path).read()


def test_an_array_that_was_moved_away_is_not_read_as_zeros(tmp_path):
    write_zarr(tmp_path / "raw", VOXELS)
    volume = vp.open(tmp_path / "raw")
    volume[0]
    (tmp_path / "raw").rename(tmp_path / "moved")
    with pytest.raises(vp.InputError, match="raw is gone"):
        volume[1]


def test_n5_axes_are_reversed(tmp_path):
    write_n5(tmp_path, VOXELS, {"resolution": [2, 2, 4], "offset": [1, 2, 3]})
    volume = vp.open(tmp_path)
    assert (volume.shape, volume.voxel_size, volume.translation) == ((20, 30, 40), (4, 2, 2), (3, 2, 1))
    np.testing.assert_array_equal(volume.read(), VOXELS)


def test_paintera_labels_take_their_place_from_the_data_group(tmp_path):
    root = tmp_path / "project.n5" / "cells"
    write_json(root / "attributes.json", {"painteraData": {"type": "label"}})
    write_json(root / "data" / "attributes.json", {"resolution": [4, 4, 40], "offset": [8, 0, 0]})
    write_n5(root / "data" / "s0", VOXELS)
    write_n5(root / "data" / "s1", VOXELS[:, ::2, ::2], {"downsamplingFactors": [2, 2, 1]})
    volume = vp.open(root, level=1)
    assert placement(volume) == ((40, 8, 8), (0, 2, 10), None)
    assert volume.is_labels


def test_paintera_label_multisets_are_refused(tmp_path):
    write_n5(tmp_path, VOXELS.astype("uint8"), {"isLabelMultiset": True})
    with pytest.raises(vp.InputError, match="multisets"):
        vp.open(tmp_path)


def test_big_data_viewer_takes_its_voxel_size_from_the_xml(tmp_path):
    setup = tmp_path / "fish.n5" / "setup0"
    write_json(
        setup / "attributes.json", {"downsamplingFactors": [[1, 1, 1], [2, 2, 2]], "dataType": "uint16"}
    )
    write_n5(setup / "timepoint0" / "s0", VOXELS)
    write_n5(setup / "timepoint0" / "s1", HALF)
    size = "<voxelSize><unit>um</unit><size>0.5 0.5 2.0</size></voxelSize>"
    (tmp_path / "fish.xml").write_text(f"<SpimData><ViewSetup><id>0</id>{size}</ViewSetup></SpimData>")
    assert placement(vp.open(tmp_path / "fish.n5", level=1)) == ((4, 1, 1), (1, 0.25, 0.25), "micrometer")


@pytest.mark.parametrize("step", [1, -1])
def test_n5_with_ome_metadata_is_read_in_either_order(tmp_path, step):
    dataset = {"path": "s0", "coordinateTransformations": [scale(*(4, 2, 1)[::step])]}
    write_json(tmp_path / "attributes.json", {"multiscales": [multiscale("zyx"[::step], datasets=[dataset])]})
    write_n5(tmp_path / "s0", VOXELS)
    assert (vp.open(tmp_path).shape, vp.open(tmp_path).voxel_size) == ((20, 30, 40), (4, 2, 1))


@pytest.mark.parametrize("text", ["", "{", "[]", "[" * 100_000, '{"node_type": "array"}'], ids=len)
def test_broken_metadata_names_its_file(tmp_path, text):
    (tmp_path / "zarr.json").write_text(text)
    with pytest.raises(vp.InputError, match=str(tmp_path)):
        vp.open(tmp_path)


def test_enormous_metadata_is_refused(tmp_path):
    with (tmp_path / "zarr.json").open("wb") as file:
        file.truncate(2**33)
    with pytest.raises(vp.InputError, match="too large for metadata"):
        vp.open(tmp_path)


def paths_in(value, path=()):
    members = (
        value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    )
    return [path] * bool(path) + [inner for key, each in members for inner in paths_in(each, (*path, key))]


@pytest.fixture(scope="module")
def image(tmp_path_factory):
    shown = {"channels": [{"label": "DAPI", "window": {"start": 1}}]}
    return write_image(tmp_path_factory.mktemp("image"), multiscale(), omero=shown)


@examples(150)
@given(
    st.sampled_from([".zattrs", "0/.zarray"]),
    st.sampled_from([None, 0, -1, 1e300, 10**30, "", "x", [], [[]], {}, True]),
    st.data(),
)
def test_any_wrong_value_in_the_metadata_opens_or_is_refused_cleanly(image, name, wrong, data):
    original = (image / name).read_text()
    inner = document = json.loads(original)
    *path, last = data.draw(st.sampled_from(paths_in(document)))
    for key in path:
        inner = inner[key]
    inner[last] = wrong
    write_json(image / name, document)
    try:
        volume = vp.open(image)
        assert volume[..., :1].dtype == volume.dtype
    except vp.InputError as error:
        assert str(image) in str(error)
    finally:
        (image / name).write_text(original)


@pytest.mark.parametrize("codec", [numcodecs.Blosc(), numcodecs.LZ4()], ids=["tensorstore", "zarr-python"])
@pytest.mark.parametrize(
    "used, stated", [("/", {}), ("/", {"dimension_separator": "."}), (".", {"dimension_separator": "/"})]
)
def test_chunks_are_found_whatever_separator_is_stated(tmp_path, codec, used, stated):
    keys = {"name": "v2", "separator": used}
    write_zarr(
        tmp_path, VOXELS, zarr_format=2, chunks=(8, 16, 40), chunk_key_encoding=keys, compressors=codec
    )
    change_json(tmp_path / ".zarray", {"dimension_separator": None} | stated)
    np.testing.assert_array_equal(vp.open(tmp_path).read(), VOXELS)


def test_nan_among_the_attributes_does_no_harm(tmp_path):
    write_zarr(tmp_path, VOXELS, {"mean": float("nan")})
    np.testing.assert_array_equal(vp.open(tmp_path).read(), VOXELS)


BLOSC = {"type": "blosc", "cname": "zstd", "clevel": 5, "shuffle": 2}


@pytest.mark.parametrize(
    "written, stated",
    [
        (BLOSC, {"compression": BLOSC | {"nthreads": 1, "shuffle": -1}}),
        ({"type": "zstd"}, {"compression": {"type": "zstd", "id": "zstd", "checksum": False}}),
        ({"type": "gzip"}, {"compression": None, "compressionType": "gzip"}),
        ({"type": "gzip", "useZlib": True}, {"units": "nm", "mean": float("nan")}),
        ({"type": "raw"}, {"axes": [{"name": axis, "type": "space"} for axis in "xyz"]}),
    ],
)
def test_n5_is_read_with_the_options_of_any_writer(tmp_path, written, stated):
    write_n5(tmp_path, VOXELS, {"compression": written})
    change_json(tmp_path / "attributes.json", stated)
    np.testing.assert_array_equal(vp.open(tmp_path).read(), VOXELS)


def test_an_n5_compression_that_cannot_be_read_is_named(tmp_path):
    write_n5(tmp_path, VOXELS)
    change_json(tmp_path / "attributes.json", {"compression": {"type": "lz4"}})
    with pytest.raises(vp.InputError, match="N5 compression 'lz4'"):
        vp.open(tmp_path).read()


def test_what_an_image_lists_as_labels_is_labels(tmp_path):
    for name in ("cells", "odds"):
        write_image(tmp_path / "labels" / name, multiscale())
    write_json(tmp_path / "labels/.zattrs", {"labels": ["cells"]})
    assert vp.open(tmp_path / "labels/cells/1").is_labels
    assert not vp.open(tmp_path / "labels/odds").is_labels


def test_given_axes_decide_where_three_numbers_belong(tmp_path, caplog):
    write_zarr(tmp_path, noise(5, 6, 7, 3), {"resolution": [4, 2, 1], "offset": [8, 0, 0]})
    assert placement(vp.open(tmp_path, axes="zyxc")) == ((4, 2, 1), (10, 1, 0.5), None)
    assert not caplog.text
    assert vp.open(tmp_path).axes == "czyx"
    assert "axes='zyxc'" in caplog.text
