"""Paths with brackets, backslashes or bytes that are not UTF-8 either work, or are refused in one line."""

import os

import numpy as np
import pytest

import volproc as vp
from tests.runs import IMAGE, QUIET

ODD_NAMES = ["a\\b", os.fsdecode(b"caf\xe9")]


def test_a_tile_glob_works_inside_a_folder_with_brackets(tmp_path):
    folder = tmp_path / "run [1]"
    folder.mkdir()
    for number in range(2):
        np.save(folder / f"tile{number}.npy", IMAGE[number])
    assert len(vp.open_tiles(folder / "tile*.npy", grid=(1, 2), overlap=0.2)) == 2


@pytest.mark.parametrize("name", ODD_NAMES, ids=["backslash", "latin-1"])
@pytest.mark.parametrize("out", ["{}.zarr", "{}/copy.n5"])
def test_a_volume_with_an_odd_path_is_refused_in_one_line(tmp_path, name, out):
    with pytest.raises(vp.InputError, match="choose another output") as refusal:
        vp.convert(IMAGE, tmp_path / out.format(name))
    assert b"\n" not in str(refusal.value).encode()
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ODD_NAMES, ids=["backslash", "latin-1"])
@pytest.mark.parametrize("suffix", [".csv", ".parquet"])
def test_a_table_may_have_an_odd_path(tmp_path, name, suffix):
    table = vp.measure(np.array([[0, 4, 4]], np.uint8), tmp_path / f"{name}{suffix}")
    vp.run(table, **QUIET)
    assert table.read().voxels.tolist() == [2]
