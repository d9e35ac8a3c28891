"""The table of formats, and what a row in it gives a new reader."""

import doctest
import pkgutil
import sys
from types import SimpleNamespace

import h5py
import numpy as np
import pytest
import tifffile

import volproc as vp
from tests.stores import noise
from volproc.storage.file_metadata import ArrayLayout, FileMetadata, interpret
from volproc.storage.reader import Reader
from volproc.storage.readers import formats

VOXELS = noise(3, 8, 9)


class TextReader(Reader):
    def connect(self):
        return np.loadtxt(self.path, "uint16")


def open_text(file, image_name, options):
    pixels = np.loadtxt(file, "uint16")
    layout = ArrayLayout(pixels.shape, pixels.dtype)
    return [TextReader(file, *interpret(layout, FileMetadata("xy"), options, file))]


@pytest.fixture
def text_format(monkeypatch):
    row = formats.Format("Text", (".text",), "text:open_text", signature=rb"# pixels")
    monkeypatch.setitem(sys.modules, "volproc.storage.readers.text", SimpleNamespace(open_text=open_text))
    monkeypatch.setattr(formats, "FORMATS", (*formats.FORMATS, row))


def test_a_new_row_opens_files_and_folders_and_is_named_in_the_error(tmp_path, text_format):
    for z, plane in enumerate(VOXELS):
        np.savetxt(tmp_path / f"z{z}.text", plane.T, "%d", header="pixels")
    np.testing.assert_array_equal(vp.open(tmp_path).read(), VOXELS)
    unnamed = (tmp_path / "z1.text").rename(tmp_path / "unnamed")
    np.testing.assert_array_equal(vp.open(unnamed).read(), VOXELS[1])
    with pytest.raises(vp.InputError, match="holds one image"):
        vp.open(unnamed / "raw")
    unnamed.write_text("something else")
    with pytest.raises(vp.InputError, match=r"no format that volproc reads \(Zarr, N5, TIFF, .*, Text\)"):
        vp.open(unnamed)


@pytest.mark.parametrize("row", formats.FORMATS, ids=lambda row: row.name)
def test_each_row_names_a_function(row):
    assert callable(pkgutil.resolve_name(f"volproc.storage.readers.{row.opener}"))


def test_tiff_and_hdf5_are_recognised_without_a_suffix(tmp_path):
    tifffile.imwrite(tmp_path / "a", VOXELS, photometric="minisblack")
    with h5py.File(tmp_path / "b", "w") as file:
        file["raw"] = VOXELS
    for name in ("a", "b", "b/raw"):
        np.testing.assert_array_equal(vp.open(tmp_path / name).read(), VOXELS)


def test_the_example_of_a_new_reader_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    [example] = doctest.DocTestFinder(recurse=False).find(Reader, globs={})
    result = doctest.DocTestRunner().run(example)
    assert result.attempted > 0
    assert result.failed == 0
