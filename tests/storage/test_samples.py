"""Files that other programs wrote."""

import hashlib
import json
import pickle

import cloudpickle
import pytest

import volproc as vp


def facts(volume):
    voxels = volume.read()
    return {
        "axes": volume.axes,
        "shape": list(volume.shape),
        "dtype": volume.dtype.name,
        "voxel_size": pytest.approx(list(volume.voxel_size), rel=1e-12),
        "translation": pytest.approx(list(volume.translation), rel=1e-12),
        "unit": volume.unit,
        "sha256": hashlib.sha256(voxels.astype(voxels.dtype.newbyteorder("<")).tobytes()).hexdigest(),
        "is_labels": volume.is_labels,
    }


def test_every_sample_opens_with_the_expected_voxels_and_coordinates(data, subtests):
    samples = json.loads((data / "formats" / "expected.json").read_text())
    assert samples
    for name, expected in samples.items():
        with subtests.test(name):
            volume = pickle.loads(cloudpickle.dumps(vp.open(data / "formats" / name)))
            found = facts(volume)
            assert {key: found[key] for key in expected} == expected


@pytest.mark.parametrize("name", ["", "multifile-Z3.ome.tiff"])
def test_any_part_of_an_ome_tiff_set_opens_all_of_it(data, name):
    folder = data / "formats" / "ome_tiff" / "multifile"
    assert (vp.open(folder / name).read() == vp.open(folder / "multifile.companion.ome").read()).all()


def test_a_glob_takes_only_the_files_of_an_ome_tiff_set_that_it_matches(data):
    folder = data / "formats" / "ome_tiff" / "multifile"
    assert (vp.open(folder / "*Z[23].ome.tiff").read() == vp.open(folder)[1:3]).all()


def test_a_container_with_several_images_lists_them(data):
    with pytest.raises(vp.InputError, match="several images: 0, 1"):
        vp.open(data / "formats" / "ome_zarr" / "v05_bf2raw_layout3_two_series.zarr")


def test_a_plate_with_one_image_opens_it(data):
    plate = data / "formats" / "ome_zarr" / "v04_fractal_plate.zarr"
    assert vp.open(plate).path == str(plate / "B" / "03" / "0")


def test_imagej_display_settings_are_kept(data):
    channels = vp.open(data / "formats" / "imagej" / "xyzc_16bit__spots.tif").meta.channels
    assert [channel["window"] for channel in channels] == [{"start": 200, "end": 47602}] * 2
    assert len({channel["color"] for channel in channels}) == 2
