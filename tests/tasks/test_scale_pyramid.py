import json
from pathlib import Path

import numpy as np
import pytest
import tensorstore as ts
import zarr

import volproc as vp
from tasks import scale_pyramid
from tests.scaled import files, levels, noise

DATA = noise((9, 14, 11))


def main(container, *flags, ds="volumes/raw"):
    scale_pyramid.main(["-f", str(container), "-d", ds, "--workers", "0", *flags])


def stored(tmp_path, zarr_format=2, **attributes):
    group = zarr.open_group(tmp_path / "sample.zarr", zarr_format=zarr_format)
    group.create_array("volumes/raw", data=DATA, chunks=(4, 4, 4), attributes=attributes)
    return tmp_path / "sample.zarr"


def on_world_grid(data, first, factor):
    """The means of the voxels that exist, in windows that begin at multiples of `factor`."""
    moved = ts.array(data)[ts.d[:].translate_to[first]]
    return ts.downsample(moved, [factor] * data.ndim, "mean").read().result()


@pytest.mark.parametrize(
    ("zarr_format", "attributes"),
    [(2, {"voxel_size": [40, 4, 4], "offset": [120, -20, 32]}), (3, {"voxel_size": [40, 4, 4]}), (2, {})],
)
@pytest.mark.slow
def test_funlib_lines_up_the_levels(tmp_path, zarr_format, attributes):
    from funlib.persistence import open_ds

    container = stored(tmp_path, zarr_format, **attributes)
    main(container, "-s", "2", "3", "-c", "3", "3", "3")
    found = [open_ds(container / f"volumes/raw/s{n}") for n in range(3)]
    np.testing.assert_array_equal(found[0][:], DATA)
    for finer, level, factor in zip(found, found[1:], (2, 3), strict=False):
        assert level.voxel_size == finer.voxel_size * factor
        assert level.roi == finer.roi.snap_to_grid(level.voxel_size, mode="grow")
        expected = on_world_grid(finer[:], tuple(finer.roi.begin / finer.voxel_size), factor)
        np.testing.assert_allclose(
            level[:].astype(int), expected, atol=factor == 3
        )  # thirds may round either way
    assert zarr.open_array(container / "volumes/raw/s1").chunks == (3, 3, 3)
    ours = levels(container / "volumes/raw")
    corners = [np.subtract(v.translation, np.divide(v.voxel_size, 2)) for v in ours]
    np.testing.assert_allclose(corners[2] - corners[0], found[2].roi.begin - found[0].roi.begin)


def test_an_n5_array_gets_levels(tmp_path):
    spec = {"driver": "n5", "kvstore": f"file://{tmp_path}/s.n5/raw", "metadata": {"resolution": [4, 4, 40]}}
    ts.open(spec, create=True, shape=DATA.T.shape, dtype="uint16").result().write(DATA.T).result()
    main(tmp_path / "s.n5", "-s", "1,2,2", ds="/raw")
    assert json.loads((tmp_path / "s.n5/raw/s1/attributes.json").read_text())["downsamplingFactors"] == [
        2,
        2,
        1,
    ]
    assert [(v.shape, v.voxel_size) for v in levels(tmp_path / "s.n5/raw")][1] == ((9, 7, 6), (40, 8, 8))


@pytest.mark.parametrize("renames", [0, 1, 2])
def test_the_move_to_s0_survives_a_kill_at_each_step(tmp_path, monkeypatch, renames):
    container, done, rename = stored(tmp_path), [], Path.rename
    before = files(container / "volumes/raw")

    def dying(path, target):
        if len(done) < renames:
            done.append(rename(path, target))
        if len(done) == renames:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "rename", dying)
        main(container, "-s", "2")
    main(container, "-s", "2")
    main(container, "-s", "2", ds="volumes/raw/s0")
    assert files(container / "volumes/raw/s0") == before
    assert sorted(path.name for path in (container / "volumes").iterdir() if path.is_dir()) == ["raw"]
    assert len(levels(container / "volumes/raw")) == 2


@pytest.mark.parametrize(
    "flags", [["-s", "0"], ["-s", "2", "-c", "4", "4"], ["-s", "2", "--method", "cubic"]]
)
def test_bad_flags_leave_the_array_where_it_is(tmp_path, flags):
    before = files(container := stored(tmp_path))
    with pytest.raises(vp.InputError):
        main(container, *flags)
    assert files(container) == before
