import itertools

import imagecodecs
import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import volproc as vp
from tests.stores import noise, placement
from volproc.storage.readers.naming import arrange

VOXELS = noise(12, 8, 9)


def write_slices(folder, name="s{}.tif", voxels=VOXELS, **options):
    for z, plane in enumerate(voxels):
        tifffile.imwrite(folder / name.format(z), plane, **options)


def write_blocks(folder, voxels, block, name="b_Z{:03}Y{:03}X{:03}.tif"):
    for cell in itertools.product(*(range(-(-n // b)) for n, b in zip(voxels.shape, block, strict=True))):
        box = tuple(slice(c * b, (c + 1) * b) for c, b in zip(cell, block, strict=True))
        tifffile.imwrite(folder / name.format(*cell), voxels[box], photometric="minisblack")


def test_slices_are_in_natural_order_whatever_lies_beside_them(tmp_path):
    write_slices(tmp_path)
    (tmp_path / "s3.tif").rename(tmp_path / "s3.TIF")
    (tmp_path / "s4.tif").rename(tmp_path / "s4.tiff")
    for stray in ("Thumbs.db", "._1.tif", "notes.txt"):
        (tmp_path / stray).write_text("no image")
    np.testing.assert_array_equal(vp.open(tmp_path).read(), VOXELS)


def test_a_glob_picks_some_slices(tmp_path):
    write_slices(tmp_path, "dapi_{}.tif")
    write_slices(tmp_path, "gfp_{}.tif", VOXELS + 1)
    np.testing.assert_array_equal(vp.open(tmp_path / "gfp_*.tif").read(), VOXELS + 1)
    with pytest.raises(vp.InputError, match="is not named like"):
        vp.open(tmp_path)


@pytest.mark.parametrize("name", ["s{}.tif", "run2_z{:04}_ch01.tif"])
def test_a_missing_slice_is_named(tmp_path, name):
    write_slices(tmp_path, name)
    (tmp_path / name.format(10)).unlink()
    with pytest.raises(vp.InputError, match=f"{name.format(10)} is missing"):
        vp.open(tmp_path)


def test_a_list_of_files_is_taken_as_it_is(tmp_path):
    write_slices(tmp_path)
    np.testing.assert_array_equal(
        vp.open([tmp_path / f"s{z}.tif" for z in (7, 1, 2)]).read(), VOXELS[[7, 1, 2]]
    )


@pytest.mark.parametrize("z", [0, 5, 11])
@pytest.mark.parametrize("odd", [noise(8, 8), noise(9, 8), noise(8, 9, dtype="uint8"), noise(2, 8, 9)])
def test_a_slice_of_another_size_or_type_is_named(tmp_path, z, odd):
    write_slices(tmp_path)
    tifffile.imwrite(tmp_path / f"s{z}.tif", odd)
    with pytest.raises(vp.InputError, match=rf"s{z}\.tif"):
        vp.open(tmp_path)


def test_a_truncated_slice_is_found_before_any_work(tmp_path):
    write_slices(tmp_path)
    (tmp_path / "s6.tif").write_bytes((tmp_path / "s6.tif").read_bytes()[:-20])
    with pytest.raises(vp.InputError, match=r"s6\.tif is truncated"):
        vp.open(tmp_path)


def test_a_slice_that_vanishes_is_not_read_as_zeros(tmp_path):
    write_slices(tmp_path)
    volume = vp.open(tmp_path)
    (tmp_path / "s6.tif").unlink()
    with pytest.raises(vp.InputError, match=r"s6\.tif"):
        volume.read()


def test_numbers_for_channel_and_time_become_axes(tmp_path):
    voxels = noise(2, 2, 3, 8, 9)
    for t, c, z in np.ndindex(voxels.shape[:3]):
        tifffile.imwrite(tmp_path / f"fish_z{z}_ch{(488, 561)[c]}_t{t:02}.tif", voxels[t, c, z])
    np.testing.assert_array_equal(vp.open(tmp_path).read(), voxels)


def test_colour_slices_and_pictures_are_read(tmp_path):
    voxels = noise(5, 8, 9, 3) * 500
    for z, plane in enumerate(voxels):
        (tmp_path / f"{z}.png").write_bytes(imagecodecs.png_encode(plane))
    np.testing.assert_array_equal(vp.open(tmp_path).read(), voxels.transpose(3, 0, 1, 2), strict=True)


def test_slices_keep_their_pixel_size_and_say_that_z_is_unknown(tmp_path, caplog):
    write_slices(tmp_path, imagej=True, resolution=(4, 4), metadata={"unit": "micron"})
    assert placement(vp.open(tmp_path)) == ((1, 0.25, 0.25), (0, 0, 0), "micrometer")
    assert "no step along z" in caplog.text


@pytest.mark.parametrize("dtype", [bool, "uint8", "uint16"])
def test_grey_pictures_keep_their_values(tmp_path, dtype):
    voxels = VOXELS > 60 if dtype is bool else VOXELS.astype(dtype)
    for z, plane in enumerate(voxels):
        Image.fromarray(plane).save(tmp_path / f"{z}.png")
    np.testing.assert_array_equal(vp.open(tmp_path).read(), voxels, strict=True)


def test_channels_that_take_turns_are_not_stacked_as_slices(tmp_path):
    for number, plane in enumerate(VOXELS):
        tifffile.imwrite(tmp_path / f"image{number}_ch{number % 2}.tif", plane)
    with pytest.raises(vp.InputError):
        vp.open(tmp_path)
    np.testing.assert_array_equal(vp.open(tmp_path / "*ch1.tif").read(), VOXELS[1::2])


def test_a_glob_reaches_into_folders_with_brackets_in_their_names(tmp_path):
    (folder := tmp_path / "run [2]" / "a").mkdir(parents=True)
    write_slices(folder, "frame_t{}.tif")
    volume = vp.open(tmp_path / "run [2]" / "*" / "*.tif")
    assert (volume.axes, volume.shape) == ("tyx", VOXELS.shape)


def test_axes_turn_slices_into_time_points(tmp_path):
    write_slices(tmp_path)
    assert vp.open(tmp_path, axes="tyx").axes == "tyx"


@pytest.mark.parametrize(
    "pattern", [None, "_Z{z}Y{y}X{x}", r"Z(\d+)Y(\d+)X(\d+)", r"Z(?P<z>\d{3})Y(?P<y>\d{3})X(?P<x>\d{3})"]
)
@pytest.mark.parametrize("shape", [(10, 12, 21), (9, 11, 16), (5, 6, 14), (10, 6, 7)])
def test_blocks_are_one_volume(tmp_path, pattern, shape):
    voxels = noise(*shape)
    write_blocks(tmp_path, voxels, (5, 6, 7))
    volume = vp.open(tmp_path, pattern=pattern)
    np.testing.assert_array_equal(volume.read(), voxels)
    np.testing.assert_array_equal(volume[3:7, 5:, 6:15], voxels[3:7, 5:, 6:15])


def test_a_missing_block_is_named(tmp_path):
    write_blocks(tmp_path, noise(10, 12, 14), (5, 6, 7))
    (tmp_path / "b_Z001Y000X001.tif").unlink()
    with pytest.raises(vp.InputError, match=r"b_Z001Y000X001\.tif is missing"):
        vp.open(tmp_path)


def test_blocks_that_overlap_are_refused(tmp_path):
    for x in (0, 5, 10):
        tifffile.imwrite(tmp_path / f"tile_x{x}.tif", noise(5, 6, 7))
    with pytest.raises(vp.InputError, match="open_tiles"):
        vp.open(tmp_path, pattern="x{x}")


def test_stacks_need_to_be_told_where_they_belong(tmp_path):
    voxels = noise(2, 5, 8, 9)
    write_slices(tmp_path, "stack{}.tif", voxels)
    with pytest.raises(vp.InputError, match="pattern="):
        vp.open(tmp_path)
    np.testing.assert_array_equal(vp.open(tmp_path, axes="tzyx").read(), voxels)
    np.testing.assert_array_equal(vp.open(tmp_path, pattern="stack{z}").read(), voxels.reshape(10, 8, 9))


@pytest.mark.parametrize("pattern", ["(", "s", "q{z}", "(?P<w>.)", "(s)", 3])
def test_a_useless_pattern_is_refused(tmp_path, pattern):
    write_slices(tmp_path)
    with pytest.raises(vp.InputError, match="pattern"):
        vp.open(tmp_path, pattern=pattern)


@given(st.integers(0, 2000), st.integers(1, 20), st.integers(0, 5), st.permutations(range(7)))
def test_slices_are_ordered_by_their_number(start, step, width, order):
    names = [f"/data/day3_{start + i * step:0{width}}_v2.tif" for i in range(7)]
    assert arrange([names[i] for i in order], None).files == names


def test_a_missing_block_in_one_column_is_noticed(tmp_path):
    write_blocks(tmp_path, VOXELS, (4, 8, 9))
    (tmp_path / "b_Z001Y000X000.tif").unlink()
    with pytest.raises(vp.InputError, match="blocks are missing"):
        vp.open(tmp_path)


def test_stacks_named_after_their_wavelengths_are_channels(tmp_path):
    for i, wavelength in enumerate((488, 561, 640)):
        tifffile.imwrite(tmp_path / f"stack_ch{wavelength}.tif", VOXELS + i)
    np.testing.assert_array_equal(vp.open(tmp_path).read(), [VOXELS, VOXELS + 1, VOXELS + 2])


def test_the_numbers_of_folders_place_files_of_the_same_name(tmp_path):
    for c in range(2):
        (tmp_path / f"ch{c}").mkdir()
        write_slices(tmp_path / f"ch{c}", voxels=VOXELS + c)
    np.testing.assert_array_equal(vp.open(tmp_path / "*/*.tif").read(), [VOXELS, VOXELS + 1])
    (tmp_path / "ch1/s4.tif").unlink()
    with pytest.raises(vp.InputError, match=r"ch1/s4\.tif is missing"):
        vp.open(tmp_path / "*/*.tif")


@pytest.mark.parametrize("depths", [(4, 4, 4), (9, 3)])
def test_thin_blocks_that_tifffile_took_for_colours_are_slices(tmp_path, depths):
    for z, slab in enumerate(np.split(VOXELS, np.cumsum(depths)[:-1])):
        guess = {"photometric": "rgb", "planarconfig": "separate"} if len(slab) < 5 else {}
        for y in range(2):
            tifffile.imwrite(tmp_path / f"b_Z{z}Y{y}X0.tif", slab[:, 4 * y : 4 * y + 4], **guess)
    np.testing.assert_array_equal(vp.open(tmp_path).read(), VOXELS)
