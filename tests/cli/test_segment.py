import numpy as np
import pytest
import tifffile
from click.testing import CliRunner
from PIL import Image
from scipy import ndimage

import volproc as vp
from volproc.algorithms.segmentation.cells import cells, render
from volproc.cli import main

IMAGE = render(cells((12, 40, 40), 10, keep=0.5))


@pytest.fixture
def segment(tmp_path):
    tifffile.imwrite(tmp_path / "raw.tif", IMAGE, imagej=True, metadata={"axes": "ZYX"})
    paths = [str(tmp_path / name) for name in ("raw.tif", "cells.ome.zarr")]
    return lambda flags: CliRunner().invoke(main, ["segment", *paths, "--workers=0", *flags.split()])


def test_the_flags_reach_the_watershed(segment, tmp_path):
    result = segment("--model watershed --diameter 10 --threshold 100 --block 12,20,20 --voxel-size 2,1,1")
    expected = vp.Watershed(10, 100)(IMAGE, (2, 1, 1))
    assert result.exit_code == 0 and f"{expected.max()} objects" in result.stderr
    np.testing.assert_array_equal(vp.open(tmp_path / "cells.ome.zarr").read(), expected)


def test_the_flags_reach_the_threshold_and_the_mask(segment, tmp_path):
    tifffile.imwrite(
        mask := tmp_path / "mask.tif", np.uint8([[[1, 0]]] * 2), imagej=True, metadata={"axes": "ZYX"}
    )
    assert segment(f"--model threshold --threshold 150 --connectivity 3 --mask {mask}").exit_code == 0
    expected = ndimage.label((IMAGE > 150) & (np.arange(40) < 20), np.ones((3, 3, 3)))[0]
    np.testing.assert_array_equal(vp.open(tmp_path / "cells.ome.zarr").read(), expected)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "cellpose, mutex-watershed, threshold, watershed. See"),
        ("--model watershed", "needs --diameter"),
        ("--model threshold --diameter 8", "--diameter has no effect"),
        ("--model threshold --block 8,8", "3 spatial axes"),
        ("--model threshold --mask nowhere.tif", "nowhere.tif"),
    ],
)
def test_a_mistake_is_refused_in_a_line(segment, tmp_path, flags, message):
    result = segment(flags)
    assert result.exit_code == 2 and message in result.stderr and len(result.stderr.splitlines()) == 1
    assert not (tmp_path / "cells.ome.zarr").exists()


@pytest.mark.slow
def test_the_demo_finds_no_difference_and_draws_a_picture(tmp_path):
    for _ in range(2):
        result = CliRunner().invoke(main, ["demo", str(tmp_path / "my demo"), "--workers=2"])
        assert result.exit_code == 0 and "Wrong objects: 0. Voxels that differ: 0." in result.stdout
    assert vp.open(tmp_path / "my demo" / "cells.ome.zarr").read().max() > 300
    assert np.ptp(np.asarray(Image.open(tmp_path / "my demo" / "demo.png")), axis=-1).mean() > 10  # colours


def test_a_message_about_a_python_option_names_its_flag(segment):
    assert "(on the command line: --channel)" in segment("--model threshold --axes cyx").stderr


def test_a_stack_without_a_voxel_size_gets_a_warning_from_the_watershed(segment):
    assert "count as cubes" in segment("--model watershed --diameter 10 --dry-run").output
    assert "cubes" not in segment("--model watershed --diameter 10 --voxel-size 2,1,1 --dry-run").output
