"""The usual variants and faults of each format."""

import os
import struct

import h5py
import mrcfile
import numpy as np
import pytest
import tifffile

import volproc as vp
from tests import microscopes
from tests.microscopes import VOXEL_SIZE, bright, write_bdv, write_czi, write_lif, write_nd2, write_ndtiff
from volproc.storage.readers.opening import image_names

IMAGE = bright(3, 2, 5, 8, 10)
OTHER = bright(3, 2, 5, 8, 10, seed=1)
SIDE_BY_SIDE = [(0, 0), (2, 6)]


def assert_reads(path, voxels, **options):
    np.testing.assert_array_equal(vp.open(path, **options).read(), voxels, strict=True)


def shift_between(tiles):
    return pytest.approx(((tiles.positions[1] - tiles.positions[0]) / tiles.voxel_size)[-2:].tolist())


# CZI


@pytest.mark.parametrize("compression", [None, "zstd0:ExplicitLevel=1", "zstd1:ExplicitLevel=1"])
def test_the_colours_of_a_czi_are_red_green_and_blue(tmp_path, compression):
    blue_first = bright(1, 1, 1, 8, 10, 3).astype(np.uint8)
    path = write_czi(tmp_path / "a.czi", [blue_first], [(-20, -30)], compression=compression)
    assert_reads(path, np.moveaxis(blue_first[0, 0, 0], -1, 0)[::-1])


def test_czi_subblocks_that_abut_are_one_image(tmp_path):
    path = write_czi(tmp_path / "a.czi", [IMAGE, OTHER], [(-5, -10), (-5, 0)])
    assert image_names(path) == []
    assert_reads(path, np.concatenate([IMAGE, OTHER], -1))


def test_each_scene_of_a_czi_is_a_mosaic(tmp_path):
    corners = [*SIDE_BY_SIDE, (100, 0), (100, 7)]
    path = write_czi(tmp_path / "a.czi", [IMAGE, IMAGE, IMAGE, OTHER], corners, scenes=[0, 0, 1, 1])
    assert image_names(path) == ["0/0", "0/1", "1/0", "1/1"]
    with pytest.raises(vp.InputError, match=r"several mosaics: 0, 1.*a\.czi/0"):
        vp.open_tiles(path)
    tiles = vp.open_tiles(path / "1")
    assert shift_between(tiles) == [0, 7]
    np.testing.assert_array_equal(tiles[1].read(), OTHER)


def patch_czi(path, old, new):
    """Replace entries of the directory, each a letter with its start, size and stored size."""

    def packed(letter, start, size, stored):
        return struct.pack("<4siifi", letter, start, size, 0, stored)

    content = path.read_bytes()
    assert packed(*old) in content
    path.write_bytes(content.replace(packed(*old), packed(*new)))


def test_the_pyramid_of_a_czi_gives_levels(tmp_path):
    fine, coarse = bright(1, 1, 1, 40, 48), bright(1, 1, 1, 20, 24)
    path = write_czi(tmp_path / "a.czi", [fine, coarse], [(6, 4), (6, 4)])
    patch_czi(path, (b"Y", 6, 20, 20), (b"Y", 6, 40, 20))
    patch_czi(path, (b"X", 4, 24, 24), (b"X", 4, 48, 24))
    assert_reads(path, fine[0, 0, 0])
    assert_reads(path, coarse[0, 0, 0], level=1)
    assert (vp.open(path, level=1).voxel_size, vp.open(path, level=1).translation) == ((1, 1), (0.25, 0.25))


def test_the_phases_of_a_czi_are_refused(tmp_path):
    path = write_czi(tmp_path / "a.czi", [IMAGE[:2]])
    for time in range(2):
        patch_czi(path, (b"T", time, 1, 1), (b"H", time, 1, 1))
    with pytest.raises(vp.InputError, match="2 steps along the axis phase"):
        vp.open(path)


def test_a_czi_channel_with_one_slice_is_never_filled_with_zeros(tmp_path, caplog):
    czi = pytest.importorskip("pylibCZIrw.czi")
    with czi.create_czi(str(tmp_path / "a.czi")) as file:
        for c, z in [(0, 0), (0, 1), (0, 2), (1, 0)]:
            file.write(IMAGE[0, c, z, ..., None], plane={"C": c, "Z": z})
    assert_reads(tmp_path / "a.czi", IMAGE[0, 0, :3], channel=0)
    assert "4 of its 6 planes" in caplog.text and "no step along z" not in caplog.text
    with pytest.raises(vp.InputError, match="no plane at time 0, channel 1, z 1"):
        vp.open(tmp_path / "a.czi").read()


# ND2 and NDTiff


@pytest.mark.parametrize("camera", [(0, -1, 1, 0), (-1, 0, 0, -1), (1, 0, 0, -1)])
@pytest.mark.parametrize(("write", "name"), [(write_nd2, "a.nd2"), (write_ndtiff, "a")])
def test_a_turned_camera_is_taken_from_the_metadata(tmp_path, write, name, camera):
    path = write(tmp_path / name, [IMAGE, OTHER], SIDE_BY_SIDE, camera)
    assert shift_between(vp.open_tiles(path)) == [2, 6]


@pytest.mark.parametrize("compressed", [False, True])
def test_a_stopped_nd2_gives_its_whole_time_points(tmp_path, caplog, compressed):
    path = write_nd2(tmp_path / "a.nd2", [IMAGE, OTHER], SIDE_BY_SIDE, frames=27, compressed=compressed)
    assert_reads(path / "0", IMAGE)
    assert (vp.open(path / "0").meta.time_step, caplog.text) == (1.5, "")
    assert_reads(path / "1", OTHER[:2])
    assert "first 2 of its 3 time points" in caplog.text


def test_a_stopped_ndtiff_gives_its_whole_time_points_with_or_without_its_index(tmp_path, caplog):
    folder = write_ndtiff(tmp_path / "a", [IMAGE], pages=24)
    for path in (folder, folder / "NDTiff.index", folder / "scan_NDTiffStack.tif"):
        assert_reads(path, IMAGE[:2])
    assert "first 2 of its 3 time points" in caplog.text
    (folder / "NDTiff.index").unlink()
    assert_reads(folder, IMAGE[:2])
    assert vp.open(folder).voxel_size == VOXEL_SIZE


def test_the_index_of_an_ndtiff_arranges_pages_that_name_no_axes(tmp_path):
    stack = write_ndtiff(tmp_path / "a", [IMAGE]) / "scan_NDTiffStack.tif"
    stack.write_bytes(stack.read_bytes().replace(b'"Axes"', b'"Note"'))
    assert_reads(stack, IMAGE)


def test_an_ndtiff_with_an_axis_of_its_own_is_refused(tmp_path):
    with pytest.raises(vp.InputError, match="3 steps along the axis angle"):
        vp.open(write_ndtiff(tmp_path / "a", [IMAGE], other_axis="angle"))


def test_a_micromanager_stack_without_ome_xml_is_arranged_by_its_pages(tmp_path):
    with tifffile.TiffWriter(tmp_path / "a.ome.tif", ome=False) as file:
        for t, z, c in np.ndindex(3, 5, 2):
            place = f'{{"FrameIndex": {t}, "SliceIndex": {z}, "ChannelIndex": {c}}}'
            file.write(IMAGE[t, c, z], metadata=None, extratags=[(51123, "s", 0, place, False)])
    assert_reads(tmp_path / "a.ome.tif", IMAGE)


# LIF


@pytest.mark.parametrize("order", ["tmczyx", "mzyctx", "ctmyzx", "tmzyxc"])
def test_a_lif_may_have_its_axes_in_any_order(tmp_path, order):
    path = write_lif(tmp_path / "a.lif", {"Series 1": [IMAGE], "Series 2": [OTHER]}, order)
    assert image_names(path) == ["Series 1", "Series 2"]
    assert_reads(path / "Series 2", OTHER)
    assert (vp.open(path / "0").voxel_size, vp.open(path / "0").meta.time_step) == (VOXEL_SIZE, 1.5)


def test_the_colours_of_a_lif_are_red_green_and_blue(tmp_path):
    blue_first = bright(1, 3, 1, 8, 10)
    assert_reads(
        write_lif(tmp_path / "a.lif", {"a": [blue_first]}, "tmzyxc", colours=True), blue_first[0, ::-1, 0]
    )


def test_the_tile_scan_of_a_lif_is_found_beside_other_images_and_its_flags_apply(tmp_path):
    images = {"Overview": [IMAGE], "Scan": [IMAGE, OTHER]}
    path = write_lif(tmp_path / "a.lif", images, corners=SIDE_BY_SIDE, flags='FlipX="1" SwapXY="1"')
    assert shift_between(vp.open_tiles(path)) == [6, -2]


def test_a_lambda_scan_is_refused_and_a_cut_lif_gives_what_is_whole(tmp_path, caplog):
    with pytest.raises(vp.InputError, match="3 steps along the axis emission wavelength"):
        vp.open(write_lif(tmp_path / "a.lif", {"a": [IMAGE]}, "wmzcyx"))
    path = write_lif(tmp_path / "b.lif", {"a": [IMAGE]})
    os.truncate(path, path.stat().st_size - 10)
    assert_reads(path, IMAGE[:2])
    assert "first 2 of its 3 time points" in caplog.text


# Imaris and BigDataViewer


def test_imaris_levels_are_read_without_their_padding(tmp_path):
    path = microscopes.write_imaris(tmp_path / "a.ims", IMAGE)
    volume = vp.open(path)
    assert (volume.voxel_size, volume.translation, volume.unit) == (
        VOXEL_SIZE,
        (11, 10.25, 10.25),
        "micrometer",
    )
    assert volume.meta.time_step == 1.5
    assert_reads(path, IMAGE[:, 1], channel="GFP")
    assert_reads(path, IMAGE[..., 1::2, 1::2], level=1)
    assert_reads(path.rename(tmp_path / "a.h5"), IMAGE)


def test_a_path_into_an_imaris_file_opens_that_level_and_channel(tmp_path):
    path = microscopes.write_imaris(tmp_path / "a.ims", IMAGE) / "DataSet/ResolutionLevel 1/TimePoint 2"
    assert_reads(path, IMAGE[2, ..., 1::2, 1::2])
    assert_reads(path / "Channel 1/Data", IMAGE[2, 1, :, 1::2, 1::2])
    assert vp.open(path / "Channel 1/Data").voxel_size == (2, 1, 1)


@pytest.mark.parametrize("loader", ["hdf5", "n5", "zarr"])
def test_a_project_has_its_levels_and_its_translation(tmp_path, loader):
    coarse = vp.open(write_bdv(tmp_path / "a.xml", [IMAGE], [(4, 6)], loader), level=1)
    assert (coarse.voxel_size, coarse.translation) == ((2, 1, 1), (0, 2.25, 3.25))
    np.testing.assert_array_equal(coarse.read(), IMAGE[..., 1::2, 1::2])


def test_bigdataviewers_hdf5_is_uint16_with_or_without_its_xml(tmp_path):
    xml = write_bdv(tmp_path / "a.xml", [IMAGE])
    assert_reads(tmp_path / "a.h5", IMAGE)
    assert_reads(tmp_path / "a.h5/t00002/s01/1/cells", IMAGE[2, 1, :, 1::2, 1::2])
    assert vp.open(tmp_path / "a.h5/t00002/s01/1/cells").voxel_size == (2, 1, 1)
    xml.unlink()
    assert_reads(tmp_path / "a.h5/1", IMAGE[:, 1])
    with h5py.File(tmp_path / "a.h5", "a") as file:
        file["s01"].attrs["dataType"] = "int16"
    assert_reads(tmp_path / "a.h5/1", IMAGE[:, 1].astype("int16"))


def test_a_mirrored_view_is_flipped_and_a_rotated_one_refused(tmp_path):
    mirrored = write_bdv(tmp_path / "a.xml", [IMAGE], transform=np.diag([-1, 1, 1]))
    assert_reads(mirrored, IMAGE[..., ::-1])
    assert vp.open(mirrored).translation == (0, 0, -4.5)
    with pytest.raises(vp.InputError, match="rotated"):
        vp.open(write_bdv(tmp_path / "b.xml", [IMAGE], transform=[[1, 0, 0], [0, 0, 1], [0, -1, 0]]))


def test_two_sides_of_illumination_are_two_mosaics(tmp_path):
    path = write_bdv(tmp_path / "a.xml", [IMAGE[:1], OTHER[:1]], SIDE_BY_SIDE, sides=2)
    with pytest.raises(vp.InputError, match="several mosaics: illumination0, illumination1"):
        vp.open_tiles(path)
    assert shift_between(vp.open_tiles(path / "illumination1")) == [2, 6]


def test_a_project_with_lost_voxels_says_so(tmp_path, caplog):
    path = write_bdv(tmp_path / "a.xml", [IMAGE])
    with h5py.File(tmp_path / "a.h5", "a") as file:
        del file["t00002/s01"]
    assert_reads(path, IMAGE[:2])
    assert "first 2 of its 3 time points" in caplog.text
    (tmp_path / "a.h5").unlink()
    with pytest.raises(vp.InputError, match=r"a\.h5, which does not exist"):
        vp.open(path)


def test_bigstitchers_translations_are_the_positions(data, tmp_path):
    (tmp_path / "project.xml").symlink_to(data / "microscopes/bdv/mesospim_bdv.xml")
    with h5py.File(tmp_path / "test_data_bdv.h5", "w") as file:
        for setup in range(8):
            file[f"s{setup:02}/resolutions"] = [[1.0, 1, 1]]
            file.create_dataset(f"t00000/s{setup:02}/0/cells", (107, 128, 128), "int16")
    tiles = vp.open_tiles(tmp_path / "project.xml")
    assert (len(tiles), tiles[0].shape) == (4, (2, 107, 128, 128))
    assert tiles.positions[1] == pytest.approx(np.multiply([-1.024911391, 116.124787364, -2.331994564], 4.08))


# MRC


def test_an_mrc_follows_its_order_of_axes_and_its_origin(tmp_path):
    with mrcfile.new(tmp_path / "a.mrc", IMAGE[0, 0].astype(">f4")) as file:
        file.set_extended_header(np.zeros(24, "V1"))
        file.voxel_size = (1.1, 2.2, 3.3)
        file.header.origin = (5, 6, 7)
        file.header.mapc, file.header.maps = 3, 1
    volume = vp.open(tmp_path / "a.mrc")
    assert (volume.voxel_size, volume.translation, volume.unit) == ((3.3, 2.2, 1.1), (7, 6, 5), "angstrom")
    assert_reads(tmp_path / "a.mrc", IMAGE[0, 0].T.astype("float32"))


def test_imods_bytes_are_unsigned_and_a_cut_mrc_is_refused(tmp_path):
    voxels = IMAGE[0, 0].astype("int8")
    with mrcfile.new(tmp_path / "a.rec", voxels) as file:
        file.header.extra2 = bytes(40) + b"IMOD" + bytes(40)
    assert_reads(tmp_path / "a.rec", voxels.view("uint8"))
    assert not vp.open(tmp_path / "a.rec").meta.calibrated
    os.truncate(tmp_path / "a.rec", 1030)
    with pytest.raises(vp.InputError, match="truncated"):
        vp.open(tmp_path / "a.rec")


def test_a_microscopes_file_beside_exported_slices_is_left_out(tmp_path):
    for name in "ab":
        write_czi(tmp_path / f"{name}.czi", [IMAGE])
    tifffile.imwrite(tmp_path / "slice.tif", OTHER[0, 0, 0])
    assert_reads(tmp_path, OTHER[0, 0, 0])
    assert len(vp.open_tiles(tmp_path)) == 1
