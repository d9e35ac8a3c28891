"""Listing the images in a file or container."""

import h5py
import numpy as np
import pytest
import tifffile

import volproc as vp
from tests.stores import converted, noise, write_n5, write_zarr
from volproc.storage.readers.opening import image_names

IMAGES = [noise(5, 8, 9), noise(6, 8, 9)]


def assert_lists(path, names):
    assert image_names(path) == names
    for name, voxels in zip(names, IMAGES, strict=True):
        np.testing.assert_array_equal(vp.open(f"{path}/{name}").read(), voxels)
        assert image_names(f"{path}/{name}") == []


@pytest.mark.parametrize("ome", [True, False])
def test_the_series_of_a_tiff_are_numbered(tmp_path, ome):
    with tifffile.TiffWriter(tmp_path / "a.tif", ome=ome) as file:
        for voxels in IMAGES:
            file.write(voxels)
    assert_lists(tmp_path / "a.tif", ["0", "1"])


def test_the_datasets_of_an_hdf5_file_or_group_are_in_natural_order(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["raw/2"], file["raw/10"] = IMAGES
        file["times"] = [1, 2]
    assert_lists(tmp_path / "a.h5", ["raw/2", "raw/10"])
    assert_lists(tmp_path / "a.h5/raw", ["2", "10"])


def test_a_container_lists_its_images_and_not_their_levels(tmp_path):
    converted(IMAGES[0], tmp_path / "a.zarr/first")
    write_zarr(tmp_path / "a.zarr/more/second", IMAGES[1])
    assert_lists(tmp_path / "a.zarr", ["first", "more/second"])
    for name, voxels in zip("ab", IMAGES, strict=True):
        write_n5(tmp_path / "a.n5" / name / "s0", voxels)
    assert_lists(tmp_path / "a.n5", ["a", "b"])


def test_bioformats2raw_series_are_listed(data):
    assert image_names(data / "formats/ome_zarr/v05_bf2raw_layout3_two_series.zarr") == ["0", "1"]


def test_one_image_and_a_plain_folder_have_no_names(tmp_path):
    for plane in IMAGES[0]:
        tifffile.imwrite(tmp_path / "pages.tif", plane, append=True)
    np.save(tmp_path / "a.npy", IMAGES[0])
    for name in ("pages.tif", "a.npy", "", "missing"):
        assert image_names(tmp_path / name) == []
