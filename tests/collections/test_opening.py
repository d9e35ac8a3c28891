"""What `vp.open_images` finds, and how it names it."""

import numpy as np
import pytest
import tifffile
import zarr
from hypothesis import given
from hypothesis import strategies as st

import volproc as vp
from tests.plates import FIELDS, nuclei, small_plate, write_tiffs
from volproc.storage.collections import plate_files


def test_a_plate_has_its_fields_by_their_paths(tmp_path):
    images = small_plate(tmp_path / "plate.ome.zarr")
    plate = vp.open_images(tmp_path / "plate.ome.zarr")
    assert list(plate) == FIELDS
    assert np.array_equal(plate["B/04/0"].read(), images["B/04/0"])
    dapi = vp.open_images(plate, channel="DAPI")
    assert [volume.shape for volume in dapi.values()] == [image.shape[1:] for image in images.values()]
    with pytest.raises(vp.InputError, match="pick one of the images, such as 'B/03/0'"):
        vp.open(plate)


def test_a_real_plate(data):
    plate = vp.open_images(data / "formats/ome_zarr/v04_fractal_plate.zarr")
    assert list(plate) == ["B/03/0"]
    assert plate["B/03/0"].shape == zarr.open_array(f"{plate['B/03/0'].path}/0", mode="r").shape


@pytest.mark.parametrize("way", ["folder", "glob", "list"])
def test_files_are_named_by_their_stems_in_natural_order(tmp_path, way):
    images = write_tiffs(tmp_path / "day [1]", {"a2": 1, "a10": 2, "b.v1.ome": 3})
    (tmp_path / "day [1]/notes.txt").write_text("no image")
    (tmp_path / "day [1]/._a2.tif").write_text("from a Mac")
    files = [tmp_path / "day [1]" / f"{name}.tif" for name in images]
    found = vp.open_images(
        {"folder": tmp_path / "day [1]", "glob": tmp_path / "day [1]/*.tif", "list": files}[way]
    )
    assert list(found) == ["a2", "a10", "b.v1"]
    assert np.array_equal(found["a10"].read(), images["a10"])


def test_equal_stems_are_told_apart_by_their_folders(tmp_path):
    write_tiffs(tmp_path / "day1", {"a": 1})
    write_tiffs(tmp_path / "day2", {"a": 2})
    assert list(vp.open_images(tmp_path / "*/a.tif")) == ["day1", "day2"]
    write_tiffs(tmp_path / "day2", {"b": 2})
    assert list(vp.open_images(tmp_path / "*/*.tif")) == ["day1/a", "day2/a", "day2/b"]
    np.save(tmp_path / "day1/a.npy", nuclei(1))
    with pytest.raises(vp.InputError, match="would both be the image 'a'"):
        vp.open_images(tmp_path / "day1")


def test_containers_files_of_several_images_and_folders_of_slices(tmp_path):
    group = zarr.open_group(tmp_path / "all.zarr")
    group["left"] = group["deep/right"] = nuclei(1)
    assert sorted(vp.open_images(tmp_path / "all.zarr")) == ["deep/right", "left"]

    (tmp_path / "files").mkdir()
    with tifffile.TiffWriter(tmp_path / "files/two.tif") as tiff:
        tiff.write(nuclei(1))
        tiff.write(nuclei(1, (16, 16)))
    assert list(vp.open_images(tmp_path / "files/two.tif")) == ["0", "1"]
    assert list(vp.open_images(tmp_path / "files")) == ["two/0", "two/1"]

    (tmp_path / "stacks").mkdir()
    for name in ("first", "second"):
        write_tiffs(tmp_path / "stacks" / name, {"z0": 1, "z1": 2})
    stacks = vp.open_images(tmp_path / "stacks")
    assert {name: volume.shape for name, volume in stacks.items()} == dict.fromkeys(
        ["first", "second"], (2, 32, 48)
    )


NAMINGS = {
    "Yokogawa": (
        "plate_{row}{column:02}_T0001F{field:03}L01A{c:02}Z01C{c:02}.tif",
        r"_{well}_T\d+F{field}.*C{c}",
    ),
    "Opera": ("r{row_number:02}c{column:02}f{field:02}p01-ch{c}sk1fk1fl1.tiff", r"{well}f{field}p\d+-ch{c}"),
    "ImageXpress": (
        "day1_{row}{column:02}_s{field}_w{c}7F3A{field}-{c}B.tif",
        r"_{well}_s{field}_w(?P<c>\d)",
    ),
}


@pytest.mark.parametrize(("naming", "pattern"), NAMINGS.values(), ids=NAMINGS)
def test_files_named_by_well_and_field_are_a_plate(tmp_path, naming, pattern):
    for row, column, field, c in np.ndindex(2, 2, 2, 2):
        numbers = {
            "row": "BC"[row],
            "row_number": row + 2,
            "column": 9 + column,
            "field": field + 1,
            "c": c + 1,
        }
        value = np.ravel_multi_index((row, column, field, c), (2, 2, 2, 2))
        tifffile.imwrite(tmp_path / naming.format(**numbers), np.full((8, 8), value, np.uint8))
    tifffile.imwrite(tmp_path / "day1_B09_s1_w1_thumb7F3A.tif", np.zeros((2, 2), np.uint8))
    plate = vp.open_images(tmp_path, pattern=pattern)
    assert list(plate)[:3] == ["B/09/1", "B/09/2", "B/10/1"]
    assert len(plate) == 8
    assert plate["C/10/1"].axes == "cyx"
    assert plate["C/10/1"][:, 0, 0].tolist() == [12, 13]


def test_the_digits_of_an_identifier_after_the_wavelength_are_no_channel(tmp_path):
    for wavelength, identifier in ((1, "90412345"), (2, "A0412345")):
        name = f"x_B03_s1_w{wavelength}{identifier}-0000-4000-8000-000000000000.tif"
        tifffile.imwrite(tmp_path / name, np.full((8, 8), wavelength, np.uint8))
    plate = vp.open_images(tmp_path, pattern="_{well}_s{field}_w{c}")
    assert plate["B/03/1"][:, 0, 0].tolist() == [1, 2]


@given(st.integers(1, 48), st.integers(1, 72), st.integers(0, 999))
def test_a_well_has_one_name_however_it_is_written(row, column, field):
    letters = ("", "A")[row > 26] + chr(ord("A") + (row - 1) % 26)
    for well in (f"{letters}{column}", f"{letters.lower()}{column:03}", f"r{row:02}c{column:02}"):
        [name] = plate_files.group([f"/data/x_{well}_f{field}.tif"], "_{well}_f{field}")
        assert name == f"{letters}/{column:02}/{field}"


def test_an_unreadable_image_keeps_its_name(tmp_path):
    write_tiffs(tmp_path, {"a": 1})
    (tmp_path / "b.tif").write_bytes(b"cut short")
    images = vp.open_images(tmp_path)
    assert list(images) == ["a", "b"] and "b" in images
    with pytest.raises(vp.InputError, match=r"b\.tif"):
        images["b"]


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ("nothing", {}, "does not exist"),
        ("*.png", {}, "no image matches"),
        (".", {"channel": "DAPI"}, "names no channels"),
        (".", {"pattern": "{well}_s{field}"}, "matches none of the files"),
        ({"../up": nuclei(1)}, {}, "becomes part of a path"),
        ([], {}, "not empty"),
    ],
)
def test_bad_sources_are_refused(tmp_path, monkeypatch, source, options, message):
    write_tiffs(tmp_path, {"a": 1, "b": 2})
    monkeypatch.chdir(tmp_path)
    with pytest.raises(vp.InputError, match=message):
        vp.open_images(source, **options)
