"""The commands that take labels."""

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from PIL import Image

import volproc as vp
from volproc.cli import main


def volproc(*words):
    result = CliRunner().invoke(main, [*map(str, words), "--workers=0"])
    assert result.exit_code == 0, result.output
    return result.output


@pytest.mark.parametrize("colours", [[9, 9, 9, 200, 0, 0, 0, 90, 7], [9, 9, 9, 5, 5, 5, 0, 0, 0]])
def test_a_picture_with_a_palette_counts_by_its_indices(tmp_path, colours):
    indices = np.uint8([[0, 1, 1], [2, 0, 1]])
    picture = Image.fromarray(indices)
    picture.putpalette(colours)
    picture.save(labels := tmp_path / "labels.png")

    volproc("measure", labels, tmp_path / "one.csv", "--voxel-size=2")
    volproc("measure", tmp_path / "*.png", tmp_path / "each.csv", "--each")
    volproc("select", labels, tmp_path / "large.zarr", "--table", tmp_path / "one.csv", "--where=volume > 4")

    for name in ("one.csv", "each.csv"):
        assert pd.read_csv(tmp_path / name)[["label", "voxels"]].to_numpy().tolist() == [[1, 3], [2, 1]]
    assert np.array_equal(vp.open(tmp_path / "large.zarr").read(), indices == 1)


def test_an_image_that_is_measured_in_place_of_labels_gets_a_warning(tmp_path):
    np.save(tmp_path / "image.npy", np.random.default_rng(0).integers(0, 256, (64, 64), np.uint8))
    np.save(tmp_path / "labels.npy", np.arange(64, dtype=np.uint8).repeat(64).reshape(64, 64))
    assert "looks like an image" in volproc("measure", tmp_path / "image.npy", tmp_path / "a.csv")
    assert "warning" not in volproc("measure", tmp_path / "labels.npy", tmp_path / "b.csv")
