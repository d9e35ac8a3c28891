import json

import numpy as np
import pytest
import tifffile
from click.testing import CliRunner

import volproc as vp
from tests.stores import noise
from volproc.cli import main
from volproc.storage.manifest import Manifest
from volproc.storage.zarr_n5.image_output import ImageOutput


def volproc(*words):
    return CliRunner().invoke(main, list(map(str, words)))


def facts(path):
    return json.loads(volproc("info", path, "--json").stdout)


def test_info_describes_a_file_and_its_converted_copy(tmp_path):
    source, out = tmp_path / "in.tif", tmp_path / "out.ome.zarr"
    info = {"axes": "ZYX", "unit": "um", "spacing": 2}
    tifffile.imwrite(source, noise(5, 20, 30), imagej=True, resolution=(2, 2), metadata=info)
    assert volproc("convert", source, out, "--chunks", "5,10,10", "--workers", 0).exit_code == 0
    np.testing.assert_array_equal(vp.open(out).read(), noise(5, 20, 30))
    both = {"shape": [5, 20, 30], "axes": "zyx", "dtype": "uint16", "voxel_size": [2, 0.5, 0.5]}
    assert facts(source).items() >= (both | {"complete": None, "recipe": None}).items()
    assert facts(out).items() >= (both | {"complete": True, "chunks": [5, 10, 10]}).items()
    assert "copy" in facts(out)["recipe"]
    assert "2 x 0.5 x 0.5 micrometer" in volproc("info", out).stdout


def test_info_says_that_an_output_is_unfinished(tmp_path):
    with pytest.raises(vp.RunFailed):
        vp.run(vp.map_blocks(noise(8, 9), tmp_path / "failed", fn=lambda a: a[9]), workers=0, progress=False)
    ImageOutput(tmp_path / "waiting").write_manifest(Manifest("fuse"))
    for name in ("failed", "waiting"):
        assert facts(tmp_path / name)["complete"] is False
        assert "unfinished" in volproc("info", tmp_path / name).stdout


def test_info_refuses_a_missing_path_in_one_line(tmp_path):
    result = volproc("info", tmp_path / "absent.zarr")
    assert (result.exit_code, result.stderr) == (2, f"volproc: {tmp_path}/absent.zarr does not exist\n")
