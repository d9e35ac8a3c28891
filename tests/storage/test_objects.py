"""Arrays that the caller holds, HDF5, and the way back to funlib."""

import json
import pickle

import cloudpickle
import dask.array
import h5py
import numpy as np
import pytest
import tensorstore
import zarr
from funlib.geometry import Roi
from funlib.persistence import Array

import volproc as vp
from tests.stores import noise, placement, write_zarr
from volproc.storage.units import normalise_unit

VOXELS = noise(6, 8, 10)


def stored_tensor(path):
    write_zarr(path, VOXELS)
    return tensorstore.open({"driver": "zarr3", "kvstore": f"file://{path}"}).result()


@pytest.mark.parametrize(
    "make",
    [
        lambda path: VOXELS,
        lambda path: np.asfortranarray(VOXELS.astype(">u2")),
        lambda path: write_zarr(path, VOXELS),
        lambda path: zarr.array(VOXELS),
        lambda path: dask.array.from_array(VOXELS - 1, 4) + 1,
        lambda path: tensorstore.array(VOXELS),
        stored_tensor,
        lambda path: Array(VOXELS),
        lambda path: np.save(path / "a.npy", VOXELS) or path / "a.npy",
    ],
)
def test_arrays_of_any_library_are_read_here_and_in_a_worker(tmp_path, make):
    volume = vp.open(make(tmp_path))
    for each in (volume, pickle.loads(cloudpickle.dumps(volume))):
        np.testing.assert_array_equal(each[1:, 2:5], VOXELS[1:, 2:5], strict=True)


def test_a_read_is_a_copy():
    voxels = VOXELS.copy()
    vp.open(voxels).read()[...] = 0
    assert voxels.all()


def test_a_funlib_array_keeps_its_roi_there_and_back():
    array = Array(VOXELS, offset=(80, 0, -8), voxel_size=(40, 4, 4), units=["nm"] * 3)
    volume = vp.open(array)
    assert placement(volume) == ((40, 4, 4), (100, 2, -6), "nanometer")
    back, roi = volume.to_funlib(), Roi((120, 4, 0), (80, 8, 8))
    assert back.roi == array.roi
    np.testing.assert_array_equal(back[roi], array[roi])


def test_a_fractional_voxel_size_cannot_go_to_funlib():
    volume = vp.open(VOXELS, voxel_size=0.325, unit="um")
    with pytest.raises(vp.InputError, match="fractional"):
        volume.to_funlib()
    assert tuple(vp.open(volume, unit="nm").to_funlib().voxel_size) == (325,) * 3


def test_an_unnamed_last_axis_of_three_warns_unless_axes_are_given(caplog):
    assert vp.open(noise(8, 9, 3), axes="yxc").shape == (3, 8, 9)
    assert not caplog.text
    vp.open(noise(8, 9, 3))
    assert "axes='yxc'" in caplog.text


@pytest.mark.parametrize(
    "source", [None, 3, [], np.zeros(5), np.zeros((0, 3)), np.zeros((3, 3), complex), ""]
)
def test_what_is_no_volume_is_refused(source):
    with pytest.raises(vp.InputError):
        vp.open(source)


def test_a_missing_path_and_an_unknown_format_are_named(tmp_path):
    (tmp_path / "scan.oib").write_text("of another microscope")
    for name, cause in (("scan.oib", "bioformats2raw"), ("absent.zarr", "does not exist"), ("", "neither")):
        with pytest.raises(vp.InputError, match=f"{tmp_path / name}.*{cause}"):
            vp.open(tmp_path / name)


@pytest.mark.parametrize("spelling", ["um", "µm", "\u03bcm", "micron", "Microns", "micrometre", "\\u00B5m"])
def test_units_are_spelled_as_ome_does(spelling):
    assert normalise_unit(spelling) == "micrometer"


def test_hdf5_takes_fijis_voxel_size_and_ilastiks_axes(tmp_path):
    voxels = noise(6, 8, 10, 2)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        dataset = file.create_dataset("run/raw", data=voxels, chunks=(2, 4, 4, 1), compression="gzip")
        dataset.attrs["element_size_um"] = np.float32([2, 0.1, 0.3])
        dataset.attrs["axistags"] = json.dumps({"axes": [{"key": key, "resolution": 0} for key in "xyzc"]})
    for path in (tmp_path / "a.h5" / "run" / "raw", tmp_path / "a.h5"):
        volume = pickle.loads(pickle.dumps(vp.open(path)))
        assert placement(volume) == ((2, 0.1, 0.3), (0, 0, 0), "micrometer")
        np.testing.assert_array_equal(volume[:, 1:5], voxels.T[:, 1:5])


@pytest.mark.parametrize("shape, expected", [((8, 9), (0.5, 0.25)), ((2, 5, 8, 9), (2, 0.5, 0.25))])
def test_element_size_belongs_to_the_last_axes(tmp_path, shape, expected):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("raw", data=noise(*shape)).attrs["element_size_um"] = [2, 0.5, 0.25]
        assert vp.open(file["raw"]).voxel_size == expected


def test_hdf5_lists_its_datasets(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["raw"], file["seg/cells"] = VOXELS, VOXELS
    for path in (tmp_path / "a.h5", tmp_path / "a.h5" / "absent"):
        with pytest.raises(vp.InputError, match="raw, seg/cells"):
            vp.open(path)


def test_a_virtual_dataset_with_a_missing_part_is_not_read_as_zeros(tmp_path):
    layout = h5py.VirtualLayout(VOXELS.shape, VOXELS.dtype)
    layout[...] = h5py.VirtualSource("part.h5", "raw", VOXELS.shape)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_virtual_dataset("raw", layout)
    with pytest.raises(vp.InputError, match=r"part\.h5"):
        vp.open(tmp_path / "a.h5")


@pytest.mark.parametrize("name", ["linked", "group"])
def test_a_link_to_another_hdf5_file_is_followed(tmp_path, name):
    with h5py.File(tmp_path / "b.h5", "w") as file:
        file["all/raw"] = VOXELS
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["all/raw"] = VOXELS + 1
        file["linked"], file["group"] = h5py.ExternalLink("b.h5", "all/raw"), h5py.ExternalLink("b.h5", "all")
    np.testing.assert_array_equal(vp.open(tmp_path / "a.h5" / name).read(), VOXELS)


@pytest.mark.parametrize("axes, expected", [("zyxc", (4, 2, 1)), ("yxc", (2, 1)), ("tyx", (2, 1))])
def test_element_size_follows_the_axes_that_are_given(tmp_path, axes, expected):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("raw", data=noise(*[5] * len(axes))).attrs["element_size_um"] = [4, 2, 1]
    assert vp.open(tmp_path / "a.h5", axes=axes).voxel_size == expected
