import contextlib
import logging
import pickle
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import imagecodecs
import numpy as np
import psutil
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st

import volproc as vp
from tests.properties import examples
from tests.stores import noise, placement
from volproc.storage.readers.tiff import damage


@pytest.fixture
def path(tmp_path):
    return tmp_path / "image.tif"


@examples(60)
@given(
    shape=st.tuples(st.integers(2, 5), st.integers(5, 50), st.integers(5, 50)),
    colours=st.sampled_from([None, "contig", "separate"]),
    layout=st.sampled_from([{}, {"rowsperstrip": 7}, {"tile": (16, 32)}, {"tile": (16, 16)}]),
    codec=st.sampled_from([{}, {"compression": "lzw"}, {"compression": "zlib", "predictor": True}]),
    flavour=st.sampled_from([{}, {"ome": True}, {"bigtiff": True}, {"byteorder": ">"}, {"metadata": None}]),
    dtype=st.sampled_from(["uint8", "int16", "float32"]),
    data=st.data(),
)
def test_any_window_of_any_layout_holds_what_was_written(shape, colours, layout, codec, flavour, dtype, data):
    voxels = noise(*([3] if colours else []), *shape, dtype=dtype)
    axes = {None: "ZYX", "contig": "ZYXS", "separate": "ZSYX"}[colours]
    stored = np.moveaxis(voxels, 0, axes.index("S")) if colours else voxels
    options = {"photometric": "rgb" if colours else "minisblack", "metadata": {"axes": axes}}
    window = tuple(data.draw(st.slices(n)) for n in voxels.shape)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "image.tif")
        tifffile.imwrite(path, stored, planarconfig=colours, **options | layout | codec | flavour)
        volume = vp.open(path)
        assert volume.axes == ("czyx" if colours else "zyx")
        np.testing.assert_array_equal(volume[window], voxels[window], strict=True)
        np.testing.assert_array_equal(volume.read(), voxels, strict=True)


@pytest.mark.parametrize(
    "voxels, options",
    [
        (noise(9, 40, 40), {"volumetric": True, "tile": (4, 16, 16), "compression": "zstd"}),
        (noise(9, 40, 40), {"volumetric": True}),
        (noise(5, 9, 21) > 60, {}),
        (noise(5, 20, 30), {"truncate": True}),
        (noise(5, 20, 30), {"truncate": True, "imagej": True, "metadata": {"axes": "ZYX"}}),
        (noise(1, 20, 30), {}),
        (noise(2, 1, 30), {}),
        (noise(2, 5, 6, 20, 30), {}),
        (noise(2, 3, 20_000), {"photometric": "minisblack"}),
    ],
)
def test_rarer_layouts_are_read(path, voxels, options):
    tifffile.imwrite(path, voxels, **options)
    np.testing.assert_array_equal(vp.open(path).read(), voxels, strict=True)
    np.testing.assert_array_equal(vp.open(path)[-1, ..., 3:9], voxels[-1, ..., 3:9])


def test_jpeg_tiles_are_read_as_tifffile_reads_them(path):
    tifffile.imwrite(path, noise(70, 50, 3, dtype="uint8"), tile=(32, 32), compression="jpeg")
    np.testing.assert_array_equal(vp.open(path).read(), tifffile.imread(path).transpose(2, 0, 1))


def test_one_window_of_a_large_tiled_file_decodes_one_tile(path, monkeypatch):
    tile = noise(256, 256, dtype="uint8")
    packed = imagecodecs.zstd_encode(tile)
    tiles = (packed for _ in range(32 * 32))
    tifffile.imwrite(path, tiles, shape=(8192, 8192), dtype="uint8", tile=(256, 256), compression="zstd")
    calls = []
    counted = lambda *args, **options: calls.append(1) or imagecodecs.zstd_decode(*args, **options)  # noqa: E731
    monkeypatch.setitem(tifffile.TIFF.DECOMPRESSORS._codecs, tifffile.COMPRESSION.ZSTD, counted)
    np.testing.assert_array_equal(vp.open(path)[512:768, 4096:4352], tile)
    assert len(calls) == 1


def test_an_imagej_hyperstack_keeps_its_order_and_calibration(path):
    voxels = noise(2, 5, 3, 8, 9)
    info = {
        "axes": "TZCYX",
        "unit": "um",
        "spacing": 2.5,
        "finterval": 30,
        "xorigin": -4,
        "Labels": [*"abc"] * 10,
    }
    tifffile.imwrite(path, voxels, imagej=True, resolution=(4, 2), metadata=info)
    volume = vp.open(path)
    assert placement(volume) == ((2.5, 0.5, 0.25), (0, 0, 1), "micrometer")
    assert (volume.meta.time_step, volume.meta.time_unit) == (30, "second")
    np.testing.assert_array_equal(volume.read(), voxels.transpose(0, 2, 1, 3, 4))
    np.testing.assert_array_equal(vp.open(path, channel="b").read(), voxels[:, :, 1])


@pytest.mark.parametrize(
    "resolution, unit, expected",
    [(20_000, "CENTIMETER", (0.5, "micrometer")), (72, "INCH", (1, None)), (5, "NONE", (1, None))],
)
def test_resolution_tags_count_unless_they_are_a_printers(path, resolution, unit, expected):
    tifffile.imwrite(path, noise(8, 9), resolution=(resolution, resolution), resolutionunit=unit)
    assert (vp.open(path).voxel_size[0], vp.open(path).unit) == expected


@pytest.mark.parametrize("axes", ["TCZYX", "ZCTYX", "CZTYX"])
def test_an_ome_tiff_keeps_its_order_calibration_and_names(path, axes):
    voxels = noise(2, 3, 4, 8, 9)
    info = {
        "axes": axes,
        "PhysicalSizeX": 0.2,
        "PhysicalSizeY": 0.3,
        "PhysicalSizeZ": 500,
        "PhysicalSizeZUnit": "nm",
    }
    stored = voxels.transpose(["TCZYX".index(axis) for axis in axes])
    info["Channel"] = {"Name": ["DAPI", "GFP", "RFP"]}
    tifffile.imwrite(path, stored, ome=True, photometric="minisblack", metadata=info)
    assert placement(vp.open(path)) == ((0.5, 0.3, 0.2), (0, 0, 0), "micrometer")
    np.testing.assert_array_equal(vp.open(path, channel="GFP").read(), voxels[:, 1])


@pytest.mark.parametrize("ome", [True, False])
def test_the_levels_of_a_pyramid_lie_on_each_other(path, ome):
    voxels = noise(2, 64, 48)
    with tifffile.TiffWriter(path, ome=ome) as file:
        options = {"tile": (16, 16), "metadata": {"axes": "CYX"}}
        file.write(voxels, subifds=1, **options)
        file.write(voxels[:, ::2, ::2], subfiletype=1, **options)
    coarse = vp.open(path, level=1)
    assert placement(coarse) == ((2, 2), (0.5, 0.5), None)
    np.testing.assert_array_equal(coarse.read(), voxels[:, ::2, ::2])


@pytest.mark.parametrize("ome", [True, False])
def test_a_file_with_several_images_asks_which(path, ome):
    with tifffile.TiffWriter(path, ome=ome) as file:
        file.write(noise(5, 8, 9))
        file.write(noise(6, 8, 9))
    with pytest.raises(vp.InputError, match=r"several images: 0 to 1.*image\.tif/0"):
        vp.open(path)
    np.testing.assert_array_equal(vp.open(path / "1").read(), noise(6, 8, 9))


@pytest.mark.parametrize("compression", [None, "zlib"])
def test_pages_that_were_appended_one_by_one_are_a_stack(path, compression):
    for plane in noise(5, 8, 9):
        tifffile.imwrite(path, plane, append=True, compression=compression)
    np.testing.assert_array_equal(vp.open(path).read(), noise(5, 8, 9))


@pytest.mark.parametrize("options", [{}, {"imagej": True}, {"ome": True}, {"metadata": None}])
@pytest.mark.parametrize("compression", [None, "zlib"])
def test_a_truncated_file_is_refused_or_lost_no_voxel(path, options, compression):
    voxels = noise(6, 30, 30)
    tifffile.imwrite(path, voxels, compression=compression, **options)
    whole = path.read_bytes()
    for length in [*range(0, len(whole), 523), len(whole) - 30, len(whole) - 1]:
        path.write_bytes(whole[:length])
        try:
            with contextlib.suppress(vp.InputError):
                vp.open(path)  # a second attempt must fare no better
            volume = vp.open(path)
        except vp.InputError as error:
            assert str(path) in str(error)
        else:
            np.testing.assert_array_equal(volume.read(), voxels)


def write_damaged(path, phrase):
    """Write a stack with the damage for which tifffile logs `phrase`."""
    options = {} if phrase == "shaped series" else {"metadata": None}
    tifffile.imwrite(path, noise(5, 8, 9), compression="zlib", rowsperstrip=4, **options)
    with tifffile.TiffFile(path, mode="r+") as file:
        offsets = [page.offset for page in file.pages]
        last_link = file.pages.next_page_offset
        if phrase == "incorrect Strip":
            file.pages[0].tags["RowsPerStrip"].overwrite(2)
        if phrase == "shaped series":
            file.pages[0].tags["ImageDescription"].overwrite('{"shape": [5, 8, 7]}')
    content = bytearray(path.read_bytes())
    if phrase == "circular":
        content[last_link : last_link + 4] = offsets[0].to_bytes(4, "little")
    ends = {"invalid page": offsets[3], "corrupted": offsets[3] + 1, "invalid offset": offsets[3] + 2}
    path.write_bytes(content[: ends.get(phrase)])


@pytest.mark.parametrize("phrase", damage.DAMAGE_PHRASES)
def test_tifffile_still_logs_each_phrase_that_shows_damage(path, phrase):
    write_damaged(path, phrase)
    found = []
    with damage.collecting_damage(found), contextlib.suppress(Exception), tifffile.TiffFile(path) as file:
        list(file.series)  # it parses the pages
    assert any(phrase in message for message in found)
    with pytest.raises(vp.InputError, match="damaged"):
        vp.open(path)


def test_lost_pages_are_noticed_when_tifffile_is_silenced(path, caplog):
    write_damaged(path, "invalid page")
    with caplog.at_level(logging.CRITICAL, "tifffile"), pytest.raises(vp.InputError, match="truncated"):
        vp.open(path)


def test_tifffile_still_logs_for_other_callers(path, caplog):
    write_damaged(path, "invalid page")
    tifffile.imread(path)
    assert "invalid page" in caplog.text


def test_a_page_whose_strips_lie_apart_is_read_strip_by_strip(path):
    voxels = noise(5, 8, 9)
    tifffile.imwrite(path, voxels, rowsperstrip=4, metadata=None)
    with tifffile.TiffFile(path, mode="r+") as file:
        strips = file.pages[2].tags["StripOffsets"]
        strips.overwrite(strips.value[::-1])
    voxels[2] = np.roll(voxels[2], 4, 0)
    np.testing.assert_array_equal(vp.open(path).read(), voxels)


def test_a_corrupt_strip_names_the_file(path):
    tifffile.imwrite(path, noise(5, 30, 30), compression="zlib")
    with tifffile.TiffFile(path) as file, path.open("r+b") as raw:
        raw.seek(file.pages[2].dataoffsets[0] + 20)
        raw.write(b"\xff" * 50)
    with pytest.raises(vp.InputError, match=r"cannot read .*image\.tif"):
        vp.open(path).read()


def test_a_missing_file_of_an_ome_set_is_named(tmp_path):
    runs = "".join(
        f'<TiffData FirstZ="{z}" IFD="0"><UUID FileName="{z}.tif">id{z}</UUID></TiffData>' for z in (0, 1)
    )
    sizes = 'SizeX="9" SizeY="8" SizeZ="2" SizeC="1" SizeT="1"'
    companion = tmp_path / "set.companion.ome"
    companion.write_text(f'<OME><Image><Pixels DimensionOrder="XYZCT" {sizes}>{runs}</Pixels></Image></OME>')
    tifffile.imwrite(tmp_path / "0.tif", noise(8, 9))
    with pytest.raises(vp.InputError, match=r"1\.tif, which does not exist"):
        vp.open(companion)


def test_a_pickled_reader_serves_several_threads(path):
    voxels = noise(40, 64, 64)
    tifffile.imwrite(path, voxels, compression="zlib", rowsperstrip=8)
    volume = vp.open(path)
    volume[0]
    copy = pickle.loads(pickle.dumps(volume))
    with ThreadPoolExecutor(4) as pool:
        np.testing.assert_array_equal(list(pool.map(copy.__getitem__, range(40))), voxels)


def test_many_open_volumes_hold_few_descriptors(tmp_path):
    before, volumes = psutil.Process().num_fds(), []
    for number in range(100):
        tifffile.imwrite(tmp_path / f"{number}.tif", np.full((2, 2), number))
        volumes.append(vp.open(tmp_path / f"{number}.tif"))
    assert [volume[0, 0] for volume in volumes] == list(range(100))
    assert psutil.Process().num_fds() - before < 70


def test_a_replaced_file_changes_the_identity(path):
    tifffile.imwrite(path, noise(5, 8, 9))
    volume = vp.open(path)
    before = volume.identity()
    assert volume.identity() == before
    tifffile.imwrite(path, noise(5, 8, 9) + 1)
    assert volume.identity() != before


def test_each_page_is_decoded_by_its_own_tags(path):
    voxels = noise(12, 20, 30)
    with tifffile.TiffWriter(path) as writer:
        for z, plane in enumerate(voxels):
            writer.write(plane, metadata=None, compression="zlib" if z == 3 else None)
    np.testing.assert_array_equal(vp.open(path).read(), voxels)


def test_a_page_of_another_type_is_not_read_like_the_first(path):
    with tifffile.TiffWriter(path) as writer:
        for z in range(12):
            writer.write(noise(20, 30, dtype="int16" if z == 3 else "uint16"), metadata=None)
    with pytest.raises(vp.InputError, match="int16, which does not belong"):
        vp.open(path).read()


def test_a_last_axis_of_one_leaves_the_slices_along_z(path):
    tifffile.imwrite(path, noise(6, 20, 30, 1))
    assert (vp.open(path).axes, vp.open(path).shape) == ("czyx", (1, 6, 20, 30))


def test_planes_that_may_be_slices_or_colours_get_a_warning(path, caplog):
    tifffile.imwrite(path, noise(3, 20, 30), photometric="rgb", planarconfig="separate")
    assert vp.open(path, axes="zyx").axes == "zyx"
    assert not caplog.text
    assert vp.open(path).axes == "cyx"
    assert "axes='zyx'" in caplog.text


def test_an_imagej_resolution_of_zero_is_refused(path):
    tifffile.imwrite(path, noise(20, 30), imagej=True, resolution=((0, 1), (0, 1)), metadata={"unit": "um"})
    with pytest.raises(vp.InputError, match="voxel_size="):
        vp.open(path)


@pytest.mark.parametrize("pixels, expected", [(20000, ((1, 0.5, 0.5), "micrometer")), (0, ((1, 1, 1), None))])
def test_the_tags_calibrate_an_imagej_file_from_bio_formats(path, pixels, expected):
    tags = {"resolution": [(pixels, 1)] * 2, "resolutionunit": "CENTIMETER"}
    tifffile.imwrite(path, noise(5, 20, 30), imagej=True, metadata={"axes": "ZYX"}, **tags)
    assert placement(vp.open(path))[::2] == expected
