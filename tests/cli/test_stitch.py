import shutil

import numpy as np
import pytest
from click.testing import CliRunner
from PIL import Image

import volproc as vp
from tests.tiles import make_tiles, position_error, rms
from volproc.cli import main


@pytest.fixture(autouse=True)
def truth(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return make_tiles(tmp_path / "tiles", grid=(2, 2), shape=(128, 128), overlap=0.25, stage_error=4)


def stitch(line, status=0, workers=0):
    result = CliRunner().invoke(
        main, ["stitch", *line.split(), "--workers", str(workers)], catch_exceptions=False
    )
    assert result.exit_code == status, result.output
    return result.output


def test_stitch_writes_a_volume_a_layout_and_a_picture(tmp_path, truth):
    assert "6 of 6 links kept" in stitch("tiles fused.ome.zarr --fiji registered.txt")
    positions = vp.Layout("fused.layout.json").positions
    assert rms(position_error(truth, positions[[0, 2, 1, 3]])) < 0.05
    np.testing.assert_allclose(vp.open_tiles("registered.txt").positions, positions, atol=1e-4)
    picture = np.asarray(Image.open("fused.layout.png"))[60:]  # below the legend
    assert (picture == (0x1A, 0x7F, 0x37)).all(2).any() and not (picture == (0xCF, 0x22, 0x2E)).all(2).any()
    (tmp_path / "fused.layout.png").unlink()
    stitch("tiles fused.ome.zarr")
    assert (tmp_path / "fused.layout.png").exists()
    stitch("tiles again.zarr --layout fused.layout.json")
    np.testing.assert_array_equal(vp.open("again.zarr").read(), vp.open("fused.ome.zarr").read())


@pytest.mark.slow
def test_workers_give_the_same_volume(db):
    flags = "--grid 2,2 --swap --elastic on"
    stitch(f"tiles ours.zarr {flags}")
    stitch(f"tiles theirs.zarr {flags} --db {db or 'sqlite'}", workers=2)
    np.testing.assert_array_equal(vp.open("theirs.zarr").read(), vp.open("ours.zarr").read())


def test_tiles_may_be_named_one_by_one_and_fused_as_staged(tmp_path, truth):
    stitch(
        " ".join(f"tiles/{tile['path']}" for tile in truth["tiles"][:2])
        + " row.zarr --no-register --blend max"
    )
    assert vp.open("row.zarr").shape == (128, 224)
    assert not list(tmp_path.glob("*.layout.*"))


def test_the_block_can_be_chosen_and_does_not_show():
    stitch("tiles default.zarr --no-register")
    stitch("tiles small.zarr --no-register --block 64,32")
    assert vp.open("small.zarr").meta.chunks == (64, 32)
    np.testing.assert_array_equal(vp.open("small.zarr").read(), vp.open("default.zarr").read())


def test_an_output_among_its_tiles_does_not_become_one(tmp_path):
    for _ in range(2):
        stitch("tiles tiles/all.zarr --elastic off")
    assert len(vp.Layout("tiles/all.layout.json").positions) == 4


def test_overwrite_registers_again(tmp_path, truth):
    stitch("tiles fused.zarr --elastic off")
    shutil.rmtree(tmp_path / "tiles" / truth["tiles"][0]["path"])
    assert "another recipe" in stitch("tiles fused.zarr --elastic off", status=2)
    assert "3 tiles" in stitch("tiles fused.zarr --elastic off --overwrite")


@pytest.mark.parametrize(
    ("flags", "status", "message"),
    [
        ("--dry-run", 0, "pairs"),
        ("--grid 3x3", 2, "holds 9 tiles"),
        ("--block 8,8,8", 2, "3 numbers"),
        ("--grid two", 2, "such as 3,4"),
        ("--no-register --stride 8", 2, "skip the registration"),
        ("--fiji tiles/truth.json", 2, "not an export"),
        ("--channel 2", 2, "channel=2"),
    ],
)
def test_a_dry_run_or_a_refusal_writes_nothing(tmp_path, flags, status, message):
    assert message in stitch(f"tiles fused.zarr {flags}", status)
    assert [path.name for path in tmp_path.iterdir()] == ["tiles"]
