"""Where a file says what its values or axes mean, that is followed."""

import os

import h5py
import numpy as np
import pytest
import tifffile
import zarr
from PIL import Image

import volproc as vp
from tests.microscopes import bright, write_metamorph, write_signed_imagej
from tests.stores import noise, placement
from tests.tiles import computed, write_ome_zarr

STACK = noise(5, 8, 9)


def test_a_signed_tiff_from_imagej_is_signed(tmp_path):
    signed = bright(5, 8, 9).view("int16")
    volume = vp.open(write_signed_imagej(tmp_path / "a.tif", signed))
    np.testing.assert_array_equal(volume.read(), signed, strict=True)
    assert volume.meta.channels[0]["window"] == {"start": -768, "end": 1232}


def test_any_other_calibration_of_values_gets_a_warning(tmp_path, caplog):
    tifffile.imwrite(
        tmp_path / "a.tif", STACK, imagej=True, metadata={"axes": "ZYX", "cf": 0, "c0": 5, "c1": 2}
    )
    np.testing.assert_array_equal(vp.open(tmp_path / "a.tif").read(), STACK)
    assert "calibration of its values" in caplog.text


def test_five_unnamed_axes_that_end_in_one_channel_are_ilastiks(tmp_path, caplog):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["data"] = STACK[None, :1, ..., None]
    assert vp.open(tmp_path / "a.h5").shape == (1, 1, 1, 8, 9)
    assert "axes=" in caplog.text


@pytest.mark.parametrize("name", ["a.png", "a.bmp"])
def test_a_palette_gives_colours_but_labels_keep_their_indices(tmp_path, name):
    indices, palette = STACK[0].astype("uint8") % 4, np.uint8([[9, 9, 9], [200, 0, 0], [0, 90, 7], [1, 2, 3]])
    picture = Image.fromarray(indices)
    picture.putpalette(palette.tobytes())
    picture.save(path := tmp_path / name)
    np.testing.assert_array_equal(vp.open(path).read(), np.moveaxis(palette[indices], -1, 0))
    np.testing.assert_array_equal(vp.open([path, path], labels=True).read(), [indices, indices])
    assert computed(vp.measure(path, tmp_path / "a.csv")).read()["label"].tolist() == [1, 2, 3]


def test_a_palette_of_greys_gives_one_channel(tmp_path):
    picture = Image.fromarray(STACK[0].astype("uint8"))
    picture.putpalette(np.repeat(np.arange(255, -1, -1, dtype="uint8"), 3).tobytes())
    picture.save(tmp_path / "a.png")
    np.testing.assert_array_equal(vp.open(tmp_path / "a.png").read(), 255 - STACK[0])


@pytest.mark.parametrize("ending", ["closed", "cut", "unlisted"])
def test_a_stopped_ome_tiff_gives_its_whole_time_points(tmp_path, caplog, ending):
    planes, path = bright(20, 8, 9), tmp_path / "a.tif"
    listed = 7 if ending == "unlisted" else 20
    xml = (
        '<OME><Image><Pixels DimensionOrder="XYZCT" SizeX="9" SizeY="8" SizeZ="2" SizeC="1" SizeT="10">'
        f'<TiffData IFD="0" PlaneCount="{listed}"/></Pixels></Image></OME>'
    )
    with tifffile.TiffWriter(path) as file:
        for number, plane in enumerate(planes[: 20 if ending == "cut" else 7]):
            file.write(plane, description=None if number else xml, metadata=None)
    if ending == "cut":
        with tifffile.TiffFile(path) as file:
            end = file.pages[7].dataoffsets[0] + 5
        os.truncate(path, end)
    np.testing.assert_array_equal(vp.open(path).read(), planes[:6].reshape(3, 2, 8, 9))
    assert "first 3 of its 10 time points" in caplog.text


@pytest.mark.parametrize("compression", [None, "zlib"])
@pytest.mark.parametrize("depth", [20, 17])
def test_slabs_that_were_appended_are_one_stack(tmp_path, depth, compression):
    voxels, path = noise(depth, 8, 9), tmp_path / "a.tif"
    for start in range(0, depth, 5):
        tifffile.imwrite(path, voxels[start : start + 5], append=True, compression=compression)
    np.testing.assert_array_equal(vp.open(path).read(), voxels)
    np.testing.assert_array_equal(vp.open(path / "1").read(), voxels[5:10])
    in_a_list = vp.open([path / "0", path / "2"], axes="tzyx")
    np.testing.assert_array_equal(in_a_list.read(), [voxels[:5], voxels[10:15]])


@pytest.mark.parametrize("depth", [1, 3])
def test_a_number_that_follows_the_channel_is_no_axis(tmp_path, depth):
    voxels = noise(2, depth, 8, 9)
    for c, z in np.ndindex(2, depth):
        tifffile.imwrite(tmp_path / f"plate_B03_T0001F001L01A0{c + 1}Z0{z + 1}C0{c + 1}.tif", voxels[c, z])
    assert vp.open(tmp_path).axes == ("czyx" if depth > 1 else "cyx")
    np.testing.assert_array_equal(vp.open(tmp_path).read(), voxels.squeeze())


def test_a_negative_scale_flips_the_axis_and_each_voxel_keeps_its_position(tmp_path):
    write_ome_zarr(path := tmp_path / "a.zarr", STACK, [0, 100, 0])
    group = zarr.open_group(path)
    multiscales = group.attrs["multiscales"]
    multiscales[0]["datasets"][0]["coordinateTransformations"][0]["scale"] = [1, -8, 2]
    group.attrs["multiscales"] = multiscales
    assert placement(vp.open(path)) == ((1, 8, 2), (0, 44, 0), "micrometer")
    np.testing.assert_array_equal(vp.open(path)[1:, 2:5], STACK[:, ::-1][1:, 2:5])
    with pytest.raises(vp.InputError, match="negative scale"):
        vp.pyramid(path)


def test_metamorph_and_fei_state_their_voxel_size(tmp_path):
    assert placement(vp.open(write_metamorph(tmp_path / "a.tif", STACK[0]))) == (
        (0.65, 0.65),
        (0, 0),
        "micrometer",
    )
    assert not vp.open(write_metamorph(tmp_path / "b.tif", STACK[0], calibrated="off")).meta.calibrated
    settings = "[Scan]\r\nPixelWidth=4.5e-009\r\nPixelHeight=5e-009\r\n"
    tifffile.imwrite(tmp_path / "c.tif", STACK[0], metadata=None, extratags=[(34682, "s", 0, settings, True)])
    assert placement(vp.open(tmp_path / "c.tif")) == ((5, 4.5), (0, 0), "nanometer")


@pytest.mark.parametrize("name", ["a.tif", "a.ome.tif"])
def test_angles_are_never_taken_for_slices_unasked(tmp_path, name):
    views = np.arange(5 * 6 * 8, dtype="uint8").reshape(5, 6, 8)
    tifffile.imwrite(tmp_path / name, views, metadata={"axes": "AYX"})
    with pytest.raises(vp.InputError, match=r"angle.*axes="):
        vp.open(tmp_path / name)
    np.testing.assert_array_equal(vp.open(tmp_path / name, axes="zyx").read(), views)
