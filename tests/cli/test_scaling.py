"""The commands convert, pyramid, resample and measure."""

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner

import volproc as vp
from tests.scaled import levels, noise, ome_image
from volproc.cli import main

DATA = noise((8, 16, 16))


@pytest.fixture(autouse=True)
def image(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ome_image("raw.zarr", [DATA], [[4, 2, 2]])


def volproc(line, status=0):
    result = CliRunner().invoke(main, [*line.split(), "--workers", "0"], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


@pytest.mark.parametrize(
    ("flags", "shapes"),
    [
        ("--factors 1,2,2 --factors 2", [(8, 8, 8), (4, 4, 4)]),
        ("--factors 1,2,2;4", [(8, 8, 8), (2, 2, 2)]),
        ("--chunks 2 --min-length 4", [(8, 8, 8), (4, 4, 4)]),
    ],
)
@pytest.mark.parametrize("out", ["out.zarr", ""])
def test_pyramid_takes_its_steps_from_flags(flags, shapes, out):
    volproc(f"pyramid raw.zarr {out} {flags}")
    assert [v.shape for v in levels(out or "raw.zarr")[1:]] == shapes


def test_a_dry_run_shows_the_method_and_adds_nothing():
    assert "mode by 1x2x2" in volproc("pyramid raw.zarr --labels --dry-run")
    assert len(levels("raw.zarr")) == 1


def test_resample_goes_to_a_voxel_size_and_back_to_a_reference():
    volproc("resample raw.zarr fine.zarr --voxel-size 2,1,1 --labels")
    volproc("resample fine.zarr back.zarr --like raw.zarr --method mode")
    assert vp.open("fine.zarr").shape == (16, 32, 32)
    np.testing.assert_array_equal(vp.open("back.zarr").read(), DATA)


def test_measure_takes_the_same_region_of_labels_and_intensity():
    volproc("measure raw.zarr table.csv --intensity raw.zarr --roi 2:4,:,3:")
    table = pd.read_csv("table.csv")
    assert table["voxels"].sum() == np.count_nonzero(DATA[2:4, :, 3:])
    assert (table["mean_intensity"] == table["label"]).all()


@pytest.mark.parametrize(
    ("line", "blocks"),
    [
        ("convert raw.zarr out.zarr --block 8", 4),
        ("pyramid raw.zarr out.zarr --factors 2 --chunks 2 --block 4,8,8", 8),
        ("pyramid raw.zarr --factors 2 --block 4", 4),
        ("resample raw.zarr out.zarr --shape 12 --block 4,6,12", 6),
        ("measure raw.zarr table.csv --block 8,8,2", 16),
    ],
)
def test_each_command_takes_a_block(line, blocks):
    assert f" {blocks} blocks" in volproc(line)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("convert raw.zarr out.zarr --block 6 --chunks 4", "use a block such as"),
        ("pyramid raw.zarr --factors two", "not a list of whole numbers"),
        ("resample raw.zarr out.zarr", "give the target"),
        ("resample raw.zarr out.zarr --shape 4 --like-level 1", "need --like"),
        ("measure raw.zarr t.csv --intensity-channel 1", "needs --intensity"),
    ],
)
def test_a_mistake_gets_status_2_and_a_remedy(line, message):
    assert message in volproc(line, status=2)
